"""Ordinary classes that plain pickling gets wrong, since it runs their own methods on a blank object."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

from nbexec.transport import code
from nbexec.transport.arrays import fill_attributes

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
    if (base := _base_of(cls)) and pickles_as(cls, base):
        return _reduce_container
    if issubclass(cls, BaseException) and pickles_as(cls, BaseException):
        return _reduce_exception if type(cls.__init__) is types.FunctionType else None
    if hasattr(cls, "__getattr__") and has_only_attributes(cls) and pickles_as(cls, object):
        return lambda value: (object.__new__, (cls,), tuple(vars(value).items()), None, None, fill_attributes)
    return None


def _base_of(cls: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def _content(value: Any) -> tuple[Any, Any]:
    """Its items, and its attributes; None for those if they are its items."""
    base, own = _base_of(type(value)), getattr(value, "__dict__", {})
    items = tuple(list.__iter__(value) if base is list else base.items(value))
    return items, None if own is value else tuple(own.items())


def _reduce_container(value: Any) -> Any:
    if not code.by_value(type(value)) and vars(value) is not value:
        return None
    return rebuild_container, (type(value),), _content(value), None, None, fill_container


def rebuild_container(cls: Any) -> Any:
    return _base_of(cls).__new__(cls)


def fill_container(value: Any, content: tuple[Any, Any]) -> None:
    (items, attributes), base = content, _base_of(type(value))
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


def rebuild_exception(cls: Any, args: tuple[Any, ...]) -> BaseException:
    error = next(base for base in cls.__mro__ if base.__module__ == "builtins").__new__(cls, *args)
    object.__setattr__(error, "args", args)
    return error


def overwrite(target: Any, source: Any) -> bool:
    """Make an object like another of its class, if it is a plain container or has only attributes."""
    cls = type(target)
    if cls is not type(source):
        return False
    if _base_of(cls):
        fill_container(target, _content(source))
    elif cls is set:
        target.clear()
        target.update(source)
    elif has_only_attributes(cls) or cls is types.SimpleNamespace:
        vars(target).update(vars(source))
    else:
        return False
    return True
