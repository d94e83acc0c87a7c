"""Ordinary classes that plain pickling gets wrong, since it runs their own methods on a blank object."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import types
from collections.abc import Callable
from typing import Any

from nbexec.serialization import code
from nbexec.serialization.arrays import fill_attributes
from nbexec.stored_names import stored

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


def has_only_attributes(cls: type) -> bool:
    """Whether its instances hold nothing outside their `__dict__`."""
    bare = bool(cls.__dictoffset__) and cls.__basicsize__ <= _BARE_SIZE and not cls.__itemsize__
    return bare and not _has_slots(cls)


def _has_slots(cls: type) -> bool:
    return any(vars(each).get("__slots__") for each in cls.__mro__)


def pickles_as(cls: type, base: type) -> bool:
    return all(getattr(cls, name, None) is getattr(base, name, None) for name in PICKLING)


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    if not cls.__dictoffset__ or _has_slots(cls):
        return None
    if (base := base_of(cls)) and pickles_as(cls, base):
        return _reduce_container
    if issubclass(cls, BaseException) and pickles_as(cls, BaseException):
        return _reduce_exception if type(cls.__init__) is types.FunctionType else None
    if hasattr(cls, "__getattr__") and has_only_attributes(cls) and pickles_as(cls, object):
        return _reduce_wrapper
    return None


def _reduce_wrapper(value: Any) -> Any:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(value),), tuple(vars(value).items()), None, None, fill_attributes


def base_of(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def content_of(value: Any) -> tuple[Any, Any]:
    """Its items, and its attributes; None for those if they are its items."""
    base, own = base_of(type(value)), getattr(value, "__dict__", {})
    items = tuple(list.__iter__(value) if base is list else base.items(value))
    return items, None if own is value else tuple(own.items())


def _reduce_container(value: Any) -> Any:
    if not code.by_value(type(value)) and vars(value) is not value:
        return None
    return rebuild_container, (type(value),), content_of(value), None, None, fill_container


@stored
def rebuild_container(cls: Any) -> Any:
    return base_of(cls).__new__(cls)


@stored
def fill_container(value: Any, content: tuple[Any, Any]) -> None:
    (items, attributes), base = content, base_of(type(value))
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    elif hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update(attributes)
    base.clear(value)
    if base is list:
        list.extend(value, items)
    else:
        for key, item in items:
            base.__setitem__(value, key, item)


def _reduce_exception(error: BaseException) -> Any:
    return (
        rebuild_exception,
        (type(error), error.args),
        tuple(vars(error).items()),
        None,
        None,
        fill_attributes,
    )


@stored
def rebuild_exception(cls: Any, args: tuple[Any, ...]) -> BaseException:
    base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = base.__new__(cls, *args)
    with contextlib.suppress(TypeError):  # it sets such things as SyntaxError's `msg`
        base.__init__(error, *args)
    object.__setattr__(error, "args", args)
    return error


def is_plain(cls: type) -> bool:
    """Whether its instances are their items or their attributes, and pickle as such."""
    if cls in (set, tuple, types.SimpleNamespace):
        return True
    base = base_of(cls)
    return pickles_as(cls, base) if base else has_only_attributes(cls) and pickles_as(cls, object)
