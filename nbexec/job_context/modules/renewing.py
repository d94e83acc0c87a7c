"""Imports a module again from nothing, into the same module object, and gives old objects the new code."""

from __future__ import annotations

import contextlib
import enum
import gc
import importlib
import importlib.util
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization import owned
from nbexec.serialization.kinds import FAULTS


def set_aside(name: str) -> None:
    """Have the next import of a module run it again. So imports decide the order, as in a new process."""
    tracker.hook.reused[name] = sys.modules.pop(name)
    tracker.hook.surround(_renewing)


@contextlib.contextmanager
def _renewing(spec: Any) -> Iterator[None]:
    if (module := tracker.hook.reused.get(spec.name)) is None:
        yield
        return
    names = vars(module)
    before = dict(names)
    names.clear()
    names.update(vars(importlib.util.module_from_spec(spec)))
    names.update({k: v for k, v in before.items() if v is sys.modules.get(f"{spec.name}.{k}", names)})
    try:
        yield
    except BaseException:
        names.clear()
        names.update(before)
        raise
    del tracker.hook.reused[spec.name]
    earlier = tracker.received.definitions  # functions and classes, by their dotted names
    for key, old in _definitions(spec.name, before):
        earlier.setdefault(key, []).append(weakref.ref(old))
    for key, new in list(_definitions(spec.name, names)):
        for old in (each() for each in earlier.get(key, ())):
            with contextlib.suppress(*FAULTS):  # as when a class has other slots now
                _upgrade(old, new)


def _definitions(module: str, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the module's own classes, methods and functions, each with its dotted name."""
    for name, value in names.items():
        if issubclass(type(value), type | types.FunctionType) and value.__module__ == module:
            yield f"{module}.{name}", value
            members = vars(value).items() if isinstance(value, type) else ()
            yield from ((f"{module}.{name}.{k}", v) for k, v in members if _is_own_function(v, module))


def _is_own_function(value: Any, module: str) -> bool:
    return type(value) is types.FunctionType and value.__module__ == module


def _upgrade(old: Any, new: Any) -> None:
    """Do as `%autoreload` does, which leaves out closures and the members of enums."""
    if old is None or old is new:
        return
    if isinstance(old, enum.EnumMeta):
        members: list[Any] = list(old)
        _replace({id(each): new[each.name] for each in members if each.name in new.__members__}, members)
        return
    importlib.import_module("IPython.extensions.autoreload").update_generic(old, new)
    if type(old) is types.FunctionType:
        for own, cell in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            own.cell_contents = cell.cell_contents


def _replace(by_id: dict[int, Any], old: list[Any]) -> None:
    """Put new objects in the place of `old` ones, wherever a dict, a list or an instance holds those."""
    for holder in gc.get_referrers(*old):
        entries: Any = holder if type(holder) in (dict, list) else owned.namespace_of(holder)
        if type(entries) in (dict, list) and entries is not old:
            for key, value in list(entries.items() if type(entries) is dict else enumerate(entries)):
                if id(value) in by_id:
                    entries[key] = by_id[id(value)]
