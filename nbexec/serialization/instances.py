"""Adapters for ordinary classes, and for any type that is known only through its own way of pickling."""

from __future__ import annotations

import array
import collections
import contextlib
import copyreg
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbexec.serialization import code
from nbexec.serialization.kinds import Adapter, Comparison, Kind, Snapshot, flat
from nbexec.system import private_names

PICKLING = (
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
)
_BARE_SIZE = type("Bare", (), {}).__basicsize__
_CONTAINERS = (collections.OrderedDict, dict, list)
_COLLECTIONS = (*_CONTAINERS, set, collections.deque, bytearray, array.array)
# A `__setstate__` in C may expect a blank object. Those of these modules are known not to.
_SETTABLE = ("builtins", "_io", "functools", "numpy.random", "random", "_random", "torch._C")


class ByOwnPickling(Adapter):
    """Compares a value by its pickle, and patches it with the state and the items in that."""

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        cls = type(value)
        try:
            reduced = change.reduce(value)
        except Exception:
            return None
        if reduced[-1] is fill_container:
            return "content", reduced[2]
        state = reduced[2] if len(reduced) > 2 else None
        state = dict(state) if type(state) is dict else state
        if base := _collection_type(value):
            items = tuple(base.items(value) if issubclass(base, dict) else value)
            factory = (value.default_factory,) if isinstance(value, collections.defaultdict) else ()
            return "container", (items, state, change.removed, *factory)
        setter = getattr(cls, "__setstate__", None)
        settable = setter is None or (
            state is not None
            and (
                isinstance(setter, types.FunctionType)
                or _is_cythons(setter)
                or cls.__module__.startswith(_SETTABLE)
            )
        )
        if change.same_arguments and settable and len(reduced) < 6 and not any(reduced[3:]):
            return "state", (state, change.removed)
        return ("attributes", (cls, tuple(vars(value).items()))) if has_only_attributes(cls) else None

    def apply(self, target: Any, how: str, content: Any) -> None:
        if how == "attributes":
            if type(target) is not content[0]:
                object.__setattr__(target, "__class__", content[0])
            set_items(vars(target), content[1])
        elif how == "content":
            fill_container(target, content)
        elif how == "state":
            set_state(target, *content)
        else:
            set_items(target, content[0])
            set_state(target, *content[1:3])
            if len(content) > 3:
                target.default_factory = content[3]


class ByAttributes(ByOwnPickling):
    def snapshot(self, value: Any) -> Snapshot:
        return Snapshot([type(value), *flat(vars(value))])

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "attributes", (type(value), tuple(vars(value).items()))


class RandomGenerator(ByOwnPickling):
    """Adapts a generator object. These methods suit `random.Random`, and a library's file has its own."""

    is_random_generator = True

    def state(self, value: Any) -> Any:
        return value.getstate()

    def set_state(self, value: Any, state: Any) -> None:
        value.setstate(state)

    def is_seeded(self, value: Any) -> bool:
        return bool(getattr(value, "_is_seeded_", False))  # see `job_context/seeded.py`

    def seed_by_chance(self, value: Any) -> None:
        value.seed()


class OtherData(ByOwnPickling):
    """Adapts a library's array or table that needs nothing but its own pickling."""

    kind, holds_only_data = Kind.DATA, True


CONSTANT, HOLDER, BY_OWN_PICKLING = Adapter(Kind.CONSTANT), Adapter(Kind.HOLDER), ByOwnPickling()


def adapter_for(cls: type) -> Adapter:
    if issubclass(cls, tuple | frozenset) and not cls.__dictoffset__:
        return HOLDER
    # Importing Dask registers every exception, in a way that loses some of its text.
    if cls in copyreg.dispatch_table and not issubclass(cls, BaseException):
        return BY_OWN_PICKLING
    reducer = _reducer_for(cls)
    plain = not reducer and _pickles_as(cls, object) and has_only_attributes(cls)
    return ByAttributes() if plain or cls is types.SimpleNamespace else ByOwnPickling(reducer=reducer)


def has_own_pickling(cls: type) -> bool:
    """Tell whether it is pickled in another way than the built-in type that it is made from."""
    if issubclass(cls, tuple | frozenset | BaseException) or cls is types.SimpleNamespace:
        return False
    return cls in copyreg.dispatch_table or not _pickles_as(cls, _base_of(cls) or object)


def _is_cythons(setter: Any) -> bool:
    """Tell whether Cython has written a `__setstate__`, which then only assigns the fields."""
    return getattr(setter, "__name__", "") == "__setstate_cython__"


def is_frozen(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def _collection_type(value: Any) -> Any:
    return next((base for base in _COLLECTIONS if isinstance(value, base)), None)


def set_items(target: Any, items: tuple[Any, ...]) -> None:
    # Through the base type: a subclass's methods have had their say in the job.
    base = _collection_type(target)
    if base is array.array:
        target[:] = array.array(target.typecode, items)
        return
    base.clear(target)
    if base is collections.OrderedDict:
        for key, item in items:
            base.__setitem__(target, key, item)
    else:
        (base.update if base in (dict, set) else base.extend)(target, items)


def set_state(target: Any, state: Any, removed: Iterable[str]) -> None:
    for name in removed:
        vars(target).pop(name, None)
    if hasattr(type(target), "__setstate__"):
        if state is not None:
            target.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    if getattr(type(target), "__getstate__", None) is getattr(object, "__getstate__", None):
        for name in {*private_names.slot_names(type(target))} - slots.keys():
            with contextlib.suppress(AttributeError):
                object.__delattr__(target, name)
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


def fill_attributes(value: Any, attributes: tuple[tuple[str, Any], ...]) -> None:
    vars(value).update(attributes)


def has_only_attributes(cls: type) -> bool:
    bare = bool(cls.__dictoffset__) and cls.__basicsize__ <= _BARE_SIZE and not cls.__itemsize__
    return bare and not _has_slots(cls)


def _has_slots(cls: type) -> bool:
    return any(vars(each).get("__slots__") for each in cls.__mro__)


def _pickles_as(cls: type, base: type) -> bool:
    return all(getattr(cls, name, None) is getattr(base, name, None) for name in PICKLING)


def _reducer_for(cls: type) -> Callable[[Any], Any] | None:
    """Return a reducer for a class whose own methods plain pickling would run on a blank object."""
    if not cls.__dictoffset__ or _has_slots(cls):
        return None
    if (base := _base_of(cls)) and _pickles_as(cls, base):
        return _reduce_container
    if issubclass(cls, BaseException) and _pickles_as(cls, BaseException):
        return _reduce_exception if type(cls.__init__) is types.FunctionType else None
    if hasattr(cls, "__getattr__") and has_only_attributes(cls) and _pickles_as(cls, object):
        return _reduce_wrapper
    return None


def _reduce_wrapper(value: Any) -> Any:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(value),), tuple(vars(value).items()), None, None, fill_attributes


def _base_of(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def _content_of(value: Any) -> tuple[Any, Any]:
    """Return its items and its attributes. The latter are None if they are the items."""
    base, own = _base_of(type(value)), getattr(value, "__dict__", {})
    items = tuple(list.__iter__(value) if base is list else base.items(value))
    return items, None if own is value else tuple(own.items())


def _reduce_container(value: Any) -> Any:
    cls = type(value)
    fillers = (getattr(cls, name, None) for name in ("__setitem__", "append", "extend"))
    fills_itself = types.FunctionType in map(type, fillers)
    if not (fills_itself or code.by_value(cls) or vars(value) is value):
        return None
    return rebuild_container, (cls,), _content_of(value), None, None, fill_container


def rebuild_container(cls: Any) -> Any:
    return _base_of(cls).__new__(cls)


def fill_container(value: Any, content: tuple[Any, Any]) -> None:
    items, attributes = content
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    elif hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update(attributes)
    set_items(value, items)


def _reduce_exception(error: BaseException) -> Any:
    attributes = tuple(vars(error).items())
    return rebuild_exception, (type(error), error.args), attributes, None, None, fill_attributes


def rebuild_exception(cls: Any, args: tuple[Any, ...]) -> BaseException:
    base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = base.__new__(cls, *args)
    with contextlib.suppress(TypeError):  # it sets such things as SyntaxError's `msg`
        base.__init__(error, *args)
    object.__setattr__(error, "args", args)
    return error
