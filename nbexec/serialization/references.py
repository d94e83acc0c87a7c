"""Decides which of a module's objects travel as their address, and finds them on the other side."""

from __future__ import annotations

import collections
import enum
import sys
import types
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from nbexec.serialization import code, owned
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.kinds import Kind
from nbexec.serialization.owned import Address, Origin, Place

_PLAIN = (*owned.CONTAINERS, tuple, collections.OrderedDict, collections.defaultdict, collections.Counter)
_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)


class Refer(enum.IntEnum):
    NEVER = 0
    #: For a value that goes without the changes to modules, such as a function's result: a library's
    #: singletons, and those of the user's that have no state or cannot be pickled.
    TO_SINGLETONS = 1
    TO_NAMED = 2  # also containers that a module names, and all that the user's modules own
    TO_ALL = 3  # also what lies deep in a library, as a change to that library needs


def goes_as_address(place: Place, refer: Refer, can_be_pickled: Callable[[Any], bool]) -> bool:
    value, cls = place.value, type(place.value)
    kind = kind_of(cls)
    if not refer or place.parent is None or cls is tuple or cls is types.CellType:
        return False
    if kind in (Kind.CLASS, Kind.FUNCTION):
        return code.by_value(value) and (place.root.origin is Origin.USER or place.is_named)
    if kind in (Kind.CONSTANT, Kind.HOLDER) and cls is not object:
        return False
    if place.root.origin is Origin.USER:
        is_sentinel = cls is object or (place.baseline == ({}, None) and not owned.contents_of(value)[0])
        return refer >= Refer.TO_NAMED or is_sentinel or (cls not in _PLAIN and not can_be_pickled(value))
    if not (place.is_named or refer is Refer.TO_ALL) or not place.is_in_place():
        return False
    if place.is_leaf:  # a change to it would not be seen, so a copy is safer
        return cls is object or adapter_of(cls).is_random_generator or not can_be_pickled(value)
    return refer >= Refer.TO_NAMED or cls not in _PLAIN


def address_of(place: Place, *, hashing: bool) -> Address:
    name, path = place.address
    return name.rpartition(" ")[0] if hashing and name.startswith(owned.EVERYWHERE) else name, path


def rebuild_owned(module: str, path: tuple[owned.Step, ...]) -> Any:
    return owned.find((module, path))


def shared_namespace(value: Any) -> Place | None:
    """Return the place of its `__dict__`, if that is one which a module keeps for many instances."""
    return owned.places.get(id(owned.namespace_of(value)))


def fill_shared_namespace(value: Any, address: Address) -> None:
    object.__setattr__(value, "__dict__", owned.find(address))


def _is_unnamed_module(value: Any) -> bool:
    return type(value) is types.ModuleType and sys.modules.get(value.__name__) is not value


def _may_be_compiled(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return value.__module__ is not None and value.__module__ not in sys.modules
    if isinstance(value, type):
        methods = (each for each in vars(value).values() if type(each) in _COMPILED_METHODS)
        return any(
            getattr(each, "__objclass__", getattr(each, "__self__", None)) is value for each in methods
        )
    return _is_unnamed_module(value)


def compiled_address(value: Any) -> Address | None:
    """Find a submodule, class or function of an extension module that its own name does not lead to.

    Bindings to Rust and C++ often make those. A copy of one would lack its compiled code.
    """
    if not _may_be_compiled(value):
        return None
    homes: list[tuple[Address, Any]] = [
        ((name, ()), module)
        for name, module in sorted(sys.modules.items())
        if type(module) is types.ModuleType and type(vars(module).get("__loader__")) is ExtensionFileLoader
    ]
    for (name, path), home in homes:
        for key, member in list(vars(home).items()):
            if member is value:
                return name, (*path, key)
            if len(path) < 3 and _is_unnamed_module(member):
                homes.append(((name, (*path, key)), member))
    return None
