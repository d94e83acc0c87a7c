"""Adapts classes whose own pickling leaves attributes out, or makes the object anew from its arguments.

A job is no file: the object should go on as it would have. So it is pickled in its own way, and each
attribute which that did not carry as it is follows. That shares the pickle's memo, so shared parts stay
shared. But it comes after the whole value, since a class may leave out a link just to break a cycle.

What belongs to one process stays, and survives an update in place: a handle, a weak reference, an address, a
view of an array. A library's object that has such a part is the library's to rebuild. Of what it leaves out,
only the notebook's own variables and code follow.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import itertools
import os
import sys
import threading
import types
import weakref
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from nbexec.serialization import clean_up, code, loading, owned
from nbexec.serialization.buffers import Sink
from nbexec.serialization.instances import (
    PICKLING,
    ByOwnPickling,
    has_only_attributes,
    has_own_pickling,
    set_state,
)
from nbexec.serialization.kinds import ATOMS, FAULTS, Comparison, Deferred, is_an_id
from nbexec.serialization.owned import ABSENT

# Of what a library does not pickle at all, such as the table of a file that it has mapped.
_LARGEST = 64 << 20
_LOSES_STATE = (
    "keeps state in compiled code, behind its attribute `{}`, and its pickle has none of that. So a copy "
    "lacks all that is only in memory. Make it in a cell with --on NAME, and submit those that use it there"
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_WEAK = (
    weakref.ref,
    weakref.WeakSet,
    weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary,
    weakref.finalize,
)
_BLANK_MAKERS = (copyreg.__newobj__, copyreg.__newobj_ex__, copyreg._reconstructor, object.__new__)  # type: ignore[attr-defined]  # noqa: SLF001


class _Sorted(NamedTuple):
    going: dict[str, Any]
    staying: dict[str, Any]

    has_handle: bool


def _is_users(cls: type) -> bool:
    return owned.is_users(cls.__module__)


def has_attributes(cls: type) -> bool:
    if owned.package_of(cls.__module__) == "nbexec":  # ours leave out nothing that is needed
        return False
    return bool(cls.__dictoffset__ or (_is_users(cls) and owned.slots_of(cls)))


def _attributes(value: Any) -> dict[str, Any]:
    names = owned.namespace_of(value)
    found = dict(names) if type(names) is dict else {}
    if issubclass(type(value), collections.defaultdict):  # a subclass's constructor may not take it
        found["default_factory"] = value.default_factory
    is_scalar = issubclass(type(value), tuple(ATOMS))
    for name, slot in owned.slots_of(type(value)).items():
        if is_scalar or _is_users(slot.__objclass__):  # a library's own may be a table by hashes
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
    return found


def _carried(reduced: tuple[Any, ...]) -> dict[str, Any]:
    """Return the attributes that a pickle's state has by name, also in a dict of its own."""
    state = (*reduced, None)[2]
    found: dict[str, Any] = {}
    for part in state if type(state) is tuple else [state]:
        if type(part) is dict:
            found |= part | (inner if type(inner := part.get("__dict__")) is dict else {})
    return found


def _left_out(value: Any, carried: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in _attributes(value).items() if carried.get(name, ABSENT) is not each}


def _is_blank(value: Any) -> bool:
    return value is None or value is ABSENT or (type(value) in (dict, list, set, tuple) and not value)


def near_parts(value: Any, depth: int = 3) -> Iterator[Any]:
    yield value
    if depth and type(value) in (dict, list, set, tuple, frozenset):
        parts = itertools.chain.from_iterable(value.items()) if type(value) is dict else value
        for part in itertools.islice(parts, 20):
            yield from near_parts(part, depth - 1)


def points_into_process(value: Any) -> bool:
    """Tell whether a value is, or directly holds, an address or a weak reference."""
    return any(is_an_id(each) or issubclass(type(each), _WEAK) for each in near_parts(value))


def _owns_memory(value: Any) -> bool:
    """Tell whether it holds the address of compiled state, which it frees when it is dropped."""
    names = owned.namespace_of(value)
    return type(names) is dict and any(map(is_an_id, names.values())) and clean_up.has_destructor(type(value))


def _is_of_this_process(name: str, value: Any, owner: Any, sink: Sink) -> bool:
    """Tell whether a copy of an attribute would be wrong, although it can be made."""
    if type(value) is not int:
        return points_into_process(value) or _owns_memory(value) or any(map(sink.is_view, near_parts(value)))
    if abs(value) > 1 << 32:
        return is_an_id(value) or (type(type(owner).__hash__) is types.FunctionType and hash(owner) == value)
    is_closed = any({"os", "close", name} <= names for names in _names_in_methods(type(owner)))
    return (value > 1 << 8 and value == os.getpid()) or (is_closed and os.path.exists(f"/dev/fd/{value}"))


def _names_in_methods(cls: type) -> list[set[str]]:
    members = (each for base in cls.__mro__ for each in vars(base).values())
    return [{*each.__code__.co_names} for each in members if type(each) is types.FunctionType]


def _drops_on_purpose(cls: type) -> bool:
    """Tell whether it starts from all its attributes, and not from the arguments that it was made with."""
    methods = (getattr(cls, name, None) for name in PICKLING[:3])
    codes = (each.__code__ for each in methods if type(each) is types.FunctionType)
    names = {name for each in codes for name in (*each.co_names, *code.global_names(each)[0])}
    return not names.isdisjoint({"__dict__", "vars", "__getstate__"})


def _is_constructed_again(cls: type) -> bool:
    """Tell whether a library's `__setstate__` runs the constructor."""
    setters = (vars(base).get("__setstate__") for base in cls.__mro__ if not _is_users(base))
    return any(type(each) is types.FunctionType and "__init__" in each.__code__.co_names for each in setters)


def _is_given(value: Any, variables: set[int]) -> bool:
    """Tell whether it is, or directly holds, a variable or the notebook's code, such as a callback."""
    homes = (
        getattr(each if callable(each) else type(each), "__module__", None) for each in near_parts(value, 1)
    )
    return type(value) not in ATOMS and (id(value) in variables or "__main__" in homes)


def _can_follow(name: str, part: Any, owner: Any, sink: Sink) -> bool:
    if type(part) in _LOCKS or _is_of_this_process(name, part, owner, sink):
        return False
    if type(part) in ATOMS or _is_blank(part):
        return True
    try:
        size = sink.measure(part)
        return size < _LARGEST or _is_users(type(owner)) or sink.measure(owner) > size / 2
    except FAULTS:
        return False


class WithAttributes(ByOwnPickling):
    rebuilds_itself = False  # its library does that even where it has no handle
    starts_anew = False  # its pickle has none of its state, so all that can follow does

    def _sort(self, value: Any, reduced: tuple[Any, ...], sink: Sink) -> _Sorted:
        """Sort the attributes that its own pickling leaves out."""
        left_out = _left_out(value, _carried(reduced))
        going = {name: each for name, each in left_out.items() if _can_follow(name, each, value, sink)}
        staying = {name: each for name, each in left_out.items() if name not in going}
        owns_one = bool(left_out) and clean_up.has_destructor(type(value))  # such as a temporary file
        has_handle = self.rebuilds_itself or owns_one or any(type(e) not in _LOCKS for e in staying.values())
        found = _Sorted(going, staying, has_handle)
        if not has_handle:
            return found
        sink.has_left_handles = True
        if self.starts_anew or (_is_users(type(value)) and not _drops_on_purpose(type(value))):
            return found
        if _is_users(type(value)):  # a flag may describe the handle
            going = {name: each for name, each in found.going.items() if type(each) is not bool}
        else:
            variables = {id(each) for name, each in vars(sys.modules["__main__"]).items() if name[:1] != "_"}
            going = {name: each for name, each in found.going.items() if _is_given(each, variables)}
        staying = {name: each for name, each in left_out.items() if name not in going}
        return _Sorted(going, staying, has_handle)

    def reduce(self, value: Any, sink: Sink, bases: Any) -> Any:
        if (special := super().reduce(value, sink, bases)) or sink.is_a_trial:
            return special
        reduced = sink.own_reduce(value)
        if isinstance(reduced, str) or not (going := self._sort(value, reduced, sink).going):
            return reduced
        make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        cls = type(value)
        is_plain = cls.__new__.__class__ is not types.FunctionType and type(cls).__call__ is type.__call__
        if not (_is_users(cls) or (is_plain and (make is cls or make in _BLANK_MAKERS))):
            make, arguments = rebuild_noting, (make, arguments)
        return make, arguments, (state, tuple(going.items()), setter), items, pairs, fill_left_out

    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        return self.left_in_job(value) if is_sent else ""

    def left_in_job(self, value: Any) -> str:
        attributes = _attributes(value)
        with contextlib.suppress(*FAULTS):
            for name in (name for name, each in attributes.items() if _owns_memory(each)):
                carried = _carried(Sink.own_reduce(value))
                if carried and all(attributes.get(key, ABSENT) is each for key, each in carried.items()):
                    return "" if name in carried else _LOSES_STATE.format(name)
        return ""

    def is_assembled(self, value: Any, sink: Sink) -> bool:
        if not _is_constructed_again(type(value)):
            return False
        try:
            return self._sort(value, sink.own_reduce(value), sink).has_handle
        except FAULTS:
            return False

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        """Send the attributes that the twin should take. Only a handle needs its `__setstate__`."""
        try:
            if super().reduce(value, change.sink, None) or isinstance(
                reduced := change.sink.own_reduce(value), str
            ):
                return super().patch(value, change)
            found = self._sort(value, reduced, change.sink)
        except FAULTS:
            return None
        # A blank or a flag may only be what the twin's handle became on its way here.
        is_default = lambda name, each: name not in change.rebound and (_is_blank(each) or each is False)  # noqa: E731
        more = {name: each for name, each in found.going.items() if not is_default(name, each)}
        if has_only_attributes(type(value)) and not found.has_handle:
            others = found.going | found.staying
            carried = {n: e for n, e in vars(value).items() if n not in others and not is_default(n, e)}
            return "filtered", (None, (("__class__", type(value)), *(carried | more).items()), change.removed)
        if not (own := super().patch(value, change._replace(reduce=change.sink.own_reduce))):
            return None
        return "filtered", (None, tuple(more.items()), change.removed, own)

    def apply(self, target: Any, how: str, content: Any) -> None:
        if how != "filtered":
            super().apply(target, how, content)
            return
        state, more, removed, *own = content
        if state is not None or own:
            left_out = _left_out(target, _carried(Sink().own_reduce(target)))
            super().apply(target, *(own[0] if own else ("state", (state, removed))))
            now = _attributes(target)
            wiped = (e for e in left_out.items() if _is_blank(now.get(e[0])) or type(e[1]) in _LOCKS)
            more = (*(each for each in wiped if each[0] not in removed), *more)
        for name in removed:
            vars(target).pop(name, None)
        _set_attributes(target, more)


def tied_parts(value: Any) -> list[Any]:
    """Return the objects of its library that it holds, and that its pickle has only as compiled state.

    They pickle themselves too. A new handle of the value has copies of those, and no link to them.
    """
    package, left_out = owned.package_of(type(value).__module__), {}
    with contextlib.suppress(*FAULTS):
        reduced = Sink.own_reduce(value)
        named = _carried(reduced)
        left_out = {name: each for name, each in _attributes(value).items() if name not in named}
        if not named.keys() & _attributes(value).keys():  # its state has other names, so it may have them all
            return []
    parts = (each for part in left_out.values() for each in near_parts(part, 1))
    own = (each for each in parts if owned.package_of(type(each).__module__) == package)
    return [each for each in own if has_own_pickling(type(each))]


def _set_attributes(value: Any, attributes: tuple[tuple[str, Any], ...]) -> None:
    slots = owned.slots_of(type(value))
    for name, each in attributes:
        if name == "__class__" and each is type(value):
            continue
        if name in slots or name == "__class__" or (name == "default_factory" and isinstance(value, dict)):
            object.__setattr__(value, name, each)
        else:
            vars(value)[name] = each


def rebuild_noting(make: Any, arguments: tuple[Any, ...]) -> Any:
    """Make an object. If that only finds one which its library keeps, note that it must stay as it is."""
    probe, value = object(), make(*arguments)
    if sys.getrefcount(value) > sys.getrefcount(probe):
        loading.current().found_here.add(id(value))
    return value


def split(value: Any, reduced: tuple[Any, ...]) -> tuple[tuple[Any, ...], Deferred]:
    """Divide what `WithAttributes.reduce` gave into the object's own pickle, and the call that follows."""
    make, arguments, (state, attributes, setter), items, pairs, _ = reduced
    call = fill_left_out, (value, (None, attributes), type(value))
    return (make, arguments, state, items, pairs, setter), Deferred(lambda sink, bases: call)


def fill_left_out(value: Any, content: tuple[Any, ...], cls: type | None = None) -> None:
    if content[0] is not None:
        set_state(value, content[0], ())
    if cls in (None, type(value)) and id(value) not in loading.current().found_here:
        _set_attributes(value, content[1])
