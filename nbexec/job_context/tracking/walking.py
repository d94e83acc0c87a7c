"""Walks from a module to the objects that it owns, and decides which of them to look into."""

from __future__ import annotations

import contextvars
import enum
import itertools
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from nbexec.job_context.tracking import origins
from nbexec.serialization import owned
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.owned import Contents, Origin, Place, Step, package_of

_DEEPEST = {Origin.INSTALLED: 4, Origin.USER: 14}
_MOST_ITEMS = 1000  # a larger container is not looked into, or for the user's modules is compared as a whole
_NEVER = owned.ATOMS | {
    types.BuiltinFunctionType,
    property,
    classmethod,
    staticmethod,
    types.MethodType,
    frozenset,
}
_NEVER |= {types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, range}
_NEVER_IDS = frozenset(map(id, _NEVER))  # a metaclass may make its classes unhashable
_BOUND = (types.MethodType, types.BuiltinFunctionType)
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__", "__closure__", "__wrapped__")
_PYTHONS_HANDLES = sys.stdlib_module_names - {"builtins", "ctypes"}  # such as files and locks
PER_THREAD = (contextvars.ContextVar, threading.local)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SKIP, _LEAF, _OPEN, _MACHINERY, _COMPILED = range(5)  # the last is a leaf that only its own pickle shows

_treatments: dict[tuple[int, bool], tuple[type, int]] = {}


def _entries(place: Place) -> Iterator[tuple[Step, Any]]:
    """Yield those that may be worth watching. Most are functions and scalars, which C code sorts out."""
    (attributes, items), deep = place.baseline, place.root.origin is Origin.USER
    if place.depth >= _DEEPEST[max(place.root.origin, Origin.INSTALLED)]:
        return
    if place.root.is_shallow:
        members = attributes.items() if attributes and not place.depth else ()
        yield from (each for each in members if issubclass(type(each[1]), type))
        return
    for name, value in (attributes or {}).items():
        cls = type(value)
        if cls is types.FunctionType and not deep and (place.depth or value.__code__ is not owned.DISPATCHER):
            if place.depth or "<" not in value.__qualname__:  # else it is a closure, which only we can name
                continue
        elif type(cls) is type and cls in _NEVER and not (deep and cls in _BOUND):
            continue
        if type(name) is str and (not name[:2] == name[-2:] == "__" or (deep and name in _OF_FUNCTIONS)):
            yield name, value
    if items and len(items) <= _MOST_ITEMS and (deep or type(place.value) is not tuple):
        pairs = enumerate(items) if type(items) is list else items.items()
        for key, value in pairs:
            cls = type(value)
            if (
                not (type(cls) is type and cls in _NEVER) and (type(key) is str or (deep and _is_key(key)))
            ) or (type(key) is int and id(cls) not in _NEVER_IDS and place.depth < 3 and len(items) < 20):
                yield (key,), value


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else id(type(key)) in _NEVER_IDS and not callable(key)


def children(parent: Place) -> Iterator[tuple[Step, Any, Contents | None]]:
    """Yield the objects in it that are to be watched and have no place yet, with what they hold.

    An object that is to be copied has None for that.
    """
    root, deep = parent.root, parent.root.origin is Origin.USER
    for step, value in _entries(parent):
        if id(value) in owned.places:
            continue
        cls = type(value)
        treatment = _treatment_of(cls, deep)
        if treatment == _MACHINERY:  # a client that the user has made is theirs
            treatment = _LEAF if root.name.startswith(owned.EVERYWHERE) and not parent.depth else _SKIP
        try:
            if deep and not root.name.startswith(owned.EVERYWHERE) and _is_copied(value):
                yield step, value, None
                continue
            if deep and treatment == _OPEN and _pickles_a_handle(value):
                treatment = _LEAF
            if treatment == _SKIP or not _belongs(value, cls, parent):
                continue
            contents = owned.contents_of(value) if treatment == _OPEN else (None, None)
        except Exception:  # a metaclass can do anything
            continue
        if (cls is types.FunctionType and not deep and value.__code__ is not owned.DISPATCHER) or (
            deep and len(contents[1] or ()) > _MOST_ITEMS and not _are_atoms(contents[1])
        ):
            contents = None, None
        yield step, value, contents


def _treatment_of(cls: type, deep: bool) -> int:
    if (id(cls), deep) not in _treatments:
        _treatments[id(cls), deep] = cls, _treatment(cls, deep)
    return _treatments[id(cls), deep][1]


def _pickles_a_handle(value: Any) -> bool:
    """Tell whether an attribute leads to compiled state, which only the object's own pickling can read."""
    from nbexec.objects.snapshot import state_digest
    from nbexec.serialization.instances import has_own_pickling

    if issubclass(type(value), (type, *owned.CONTAINERS)) or not has_own_pickling(type(value)):
        return False
    parts = (
        each for each in origins.attributes(value).values() if _treatment_of(type(each), True) == _COMPILED
    )
    others = (each for each in parts if package_of(type(each).__module__) not in _PYTHONS_HANDLES)
    return not all(map(state_digest, others)) and bool(state_digest(value))


def _is_copied(value: Any, depth: int = 3) -> bool:
    """Tell whether an object takes no patch, or holds such a one where no entry can be set by its name."""
    from nbexec.objects.snapshot import Snapshots

    cls = type(value)
    if id(value) in owned.places:
        return False
    if cls in (*_BOUND, types.MethodWrapperType):
        return _is_copied(value.__self__, depth)
    if cls in (tuple, list, set, frozenset, dict):
        parts = itertools.islice(value, _MOST_ITEMS if depth else 0)
        return any(_is_copied(each, depth - 1) for each in parts if id(type(each)) not in _NEVER_IDS)
    treatment = _treatment_of(cls, True)
    is_compiled = treatment == _COMPILED or (treatment == _OPEN and _pickles_a_handle(value))
    return is_compiled and Snapshots([], main_namespace()).can_only_be_replaced(value)


def _are_atoms(items: Any) -> bool:
    return _NEVER_IDS.issuperset(map(id, map(type, items if type(items) is list else items.values())))


def _belongs(value: Any, cls: type, parent: Place) -> bool:
    """Tell whether it is the module's own, and no class or namespace that it has from elsewhere."""
    name = parent.root.name
    if cls is dict:
        is_of_imports = value is sys.modules or value is sys.path_importer_cache
        return not is_of_imports and "__builtins__" not in value and "__loader__" not in value
    if cls is tuple:
        return not _are_atoms(list(value))
    if issubclass(cls, type):
        home = type.__getattribute__(value, "__dict__").get("__module__")
        if value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return False
    elif cls is types.FunctionType:
        home = value.__module__
    else:
        return all(value is not each for each in (os.environ, sys.path, sys.stdout, sys.stderr, sys.stdin))
    if home == "__main__" or origins.is_machinery(home):
        return name.startswith(owned.EVERYWHERE) and home == "__main__"
    # One that its own module lists is found there.
    listed = (owned.namespace_of(sys.modules.get(home)) or {}).get(value.__name__) is value
    return not listed or (home == name and not parent.depth)


def _treatment(cls: type, deep: bool) -> int:
    try:
        package = package_of(cls.__module__)
        if issubclass(cls, (type, types.FunctionType, types.CellType, *PER_THREAD)):
            return _OPEN
        of_the_process = package in ("weakref", "_weakrefset", "typing", "re", "_frozen_importlib", "enum")
        logs = issubclass(cls, getattr(sys.modules.get("logging"), "Logger", ()))
        if (of_the_process and not origins.is_users(package)) or logs or issubclass(cls, types.ModuleType):
            return _SKIP
        if origins.is_machinery(package) and package != "__main__":
            return _MACHINERY
        if issubclass(cls, enum.Enum) or (issubclass(cls, tuple) and not deep):
            return _SKIP
        if deep:
            return _users_treatment(cls)
        if issubclass(cls, owned.CONTAINERS) or _is_pure_python(cls):
            return _OPEN
        return _SKIP if hasattr(cls, "__get__") or issubclass(cls, tuple(owned.ATOMS)) else _LEAF
    except Exception:
        return _SKIP


def _is_pure_python(cls: type) -> bool:
    """Tell whether its instances keep all their state in attributes."""
    fields = len(owned.slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    is_bare = cls.__basicsize__ <= object.__basicsize__ + fields * tuple.__itemsize__ and not cls.__itemsize__
    is_written = cls is not object and all(base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1])
    return cls is types.SimpleNamespace or (is_bare and is_written)


def _users_treatment(cls: type) -> int:
    # Not at the top, since `import nbexec` loads this file and must stay quick.
    from nbexec.serialization.adapters import adapter_of
    from nbexec.serialization.kinds import Kind

    adapter = adapter_of(cls)
    if cls is object or adapter.is_random_generator:
        return _LEAF
    if issubclass(cls, tuple) or (adapter.can_change and issubclass(cls, owned.CONTAINERS)):
        return _OPEN
    if adapter.kind is not Kind.OBJECT:
        return _LEAF if adapter.can_change else _SKIP
    if _is_pure_python(cls):
        return _OPEN
    return _LEAF if adapter.has_memory else _COMPILED
