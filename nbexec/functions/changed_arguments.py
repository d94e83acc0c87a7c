"""Notices that a function has changed an argument and not returned it, so that the change is lost.

It only warns, so it may miss a change but must cost little, and must not alter what the call does. It
compares what is nearest to each argument, up to a budget, and holds no object while the function runs.
"""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbexec.functions.packing import named_arguments
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import Snapshots, state_digest
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of, kind_of, library_file
from nbexec.serialization.array_overlap import memory_of
from nbexec.serialization.buffers import LARGE, Hasher, name_if_untouched
from nbexec.serialization.kinds import ATOMS, FAULTS, Adapter, Kind, Snapshot, flat, quoted

_BUDGET = 10_000  # for each argument. An item costs 1, as does a KiB of memory
_OF_AN_OBJECT, _OF_A_PICKLE = 30, 100
_COLLECTIONS = (dict, list, set, bytearray, collections.deque, array.array)

States = dict[int, tuple[object, Collection[str]]]  # by id: a digest, and the attributes that it covers


class ArgumentWatch:
    def __init__(
        self,
        fn: Any,
        args: Sequence[Any],
        named: Mapping[str, Any],
        spared: Iterable[Any],
        *,
        with_self: bool,
    ) -> None:
        """Note the state of the arguments, but for the `spared` values, which the caller does not have."""
        self._before: dict[str, tuple[Any, States]] = {}
        while isinstance(fn, functools.partial):
            fn, args, named = fn.func, (*fn.args, *args), {**fn.keywords, **named}
        is_method = with_self and isinstance(fn, types.MethodType | types.BuiltinMethodType)
        own = {"self": fn.__self__} if is_method and kind_of(type(fn.__self__)) is not Kind.CONSTANT else {}
        if not own and set(map(type, (*args, *named.values()))) <= ATOMS:
            return
        self._name, self._spared = getattr(fn, "__name__", type(fn).__name__), set(map(id, spared))
        with contextlib.suppress(*FAULTS):
            for name, value in (own | named_arguments(fn, args, named)).items():
                if states := _Near(self._spared).add([value]).states(None):
                    self._before[name] = value, states

    def warning(self, result: Any) -> str:
        """Name the arguments that have changed in a part that is not in the result, if any."""
        names, returned = [], None
        with contextlib.suppress(*FAULTS):
            for name, (value, before) in self._before.items():
                after = {} if value is result else _Near(self._spared).add([value]).states(before)
                if changed := {key for key in after if after[key][0] != before[key][0]}:
                    returned = returned or Reach({}).add([result]).seen
                    if not changed <= returned.keys():
                        names.append(name)
        if not names:
            return ""
        return (
            f"`{self._name}` changed its argument{'s' * (len(names) > 1)} {quoted(names)} in the job, which "
            "has its own copy. Only the return value comes back, so yours is as it was. If you need that "
            "change, return what was changed, or make the change before you submit."
        )


class _Near(Reach):
    """Finds the data and the objects that are nearest to a value, and takes their states."""

    def __init__(self, spared: Collection[int]) -> None:
        super().__init__({})
        self._spared, self._room = spared, _BUDGET
        self._opened: list[Any] = []
        self._large_arrays: list[Any] = []
        self._forms: dict[int, Any] = {}  # of the values that are compared whole, by a pickle

    def _open(self, value: Any, adapter: Adapter) -> Iterable[Any]:
        if self._room <= 0 or id(value) in self._spared or adapter.kind in (Kind.FUNCTION, Kind.CLASS):
            return ()
        if (size := adapter.size(value)) >= LARGE:
            self._large_arrays += [value] * adapter.has_memory
            return ()
        self._room -= _OF_AN_OBJECT + (size >> 10)
        if (form := value if adapter.is_random_generator else _normal_form(value)) is not None:
            self._forms[id(value)], self._room = form, self._room - _OF_A_PICKLE
            return ()
        if isinstance(value, Iterator) or _is_a_value(value, adapter):  # reading one is no change
            return ()
        children = [] if adapter.holds_only_data else list(super()._open(value, adapter))
        if len(children) > _BUDGET:
            return ()
        self._room -= len(children) + _OF_A_PICKLE * adapter.has_memory
        if not (adapter.holds_only_data or id(value) in self.objects):
            return children
        self._opened.append(value)
        return children if _has_items(value) else _attributes(value).values()

    def states(self, before: States | None) -> States:
        """Return them all, or with `before` only those that are in it."""
        found: States = {}
        for large in self._large_arrays:
            if (before is None or id(large) in before) and (digest := _of_large_array(large, before is None)):
                found[id(large)] = digest, ()
        for key, form in self._forms.items():
            if (before is None or key in before) and (pickled := state_digest(form, LARGE)):
                found[key] = pickled[0], ()
        if not (values := [each for each in self._opened if before is None or id(each) in before]):
            return found
        snapshots = Snapshots({key: key for key in self.seen}, {})
        for value in values:
            if snapshots.signer.is_the_process_own(value):
                continue
            names = {} if _has_items(value) else _settled(value, before[id(value)][1] if before else None)
            if state := snapshots.of(value) if _has_items(value) else Snapshot(flat(names)):
                state = state._replace(items=_shortened(state.items))
                found[id(value)] = snapshots.signature(value, state), tuple(names)
        return found


def _normal_form(value: Any) -> Any:
    """Return what to compare in place of a value that its library rearranges on reading, or else None."""
    library = library_file(str(type(value).__module__).partition(".")[0])
    return library.normal_form(value) if hasattr(library, "normal_form") else None


def _is_a_value(value: Any, adapter: Adapter) -> bool:
    """Tell whether a library hashes it by content, so that whatever changes in it is only a memo."""
    cls = type(value)
    is_hashed = cls.__hash__ not in (None, object.__hash__) and cls.__eq__ is not object.__eq__
    return is_hashed and adapter.kind is Kind.OBJECT and not owned.is_users(cls.__module__)


def _has_items(value: Any) -> bool:
    """Tell an array or a collection from an object, whose compiled state is left out: it holds counters."""
    return issubclass(type(value), _COLLECTIONS) or adapter_of(type(value)).has_memory


def _attributes(value: Any) -> dict[str, Any]:
    """Leave out caches: those that are called so, and those of a cached property."""
    cls = type(value)
    found = {
        name: each
        for name, each in (owned.namespace_of(value) or {}).items()
        if not hasattr(getattr(cls, str(name), None), "__get__")
    }
    for name, slot in owned.slots_of(cls).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return {name: each for name, each in found.items() if "cache" not in str(name).lower()}


def _settled(value: Any, covered: Collection[str] | None) -> dict[str, Any]:
    """Leave out too the private attributes that had no value before the call, and may get one on use."""
    return {
        name: each
        for name, each in _attributes(value).items()
        if not str(name).startswith("_") or (each is not None if covered is None else name in covered)
    }


def _shortened(items: Sequence[Any]) -> Sequence[Any]:
    sized = (str, bytes, tuple)
    if set(map(type, items)).isdisjoint(sized):
        return items
    return [len(each) if type(each) in sized and len(each) > _BUDGET else each for each in items]


def _of_large_array(value: Any, is_first: bool) -> str | None:
    """Return its digest, if it is mapped from a blob. The page table tells whether that still holds."""
    memory = memory_of(value)
    if (
        memory is None
        or memory.dtype.hasobject
        or not (memory.flags.c_contiguous or memory.flags.f_contiguous)
    ):
        return None
    raw = memory.ravel("K").view("u1")
    return name_if_untouched(raw) if is_first else str(Hasher().put(raw))
