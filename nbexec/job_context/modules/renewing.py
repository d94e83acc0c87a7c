"""Imports a module again from nothing, into the same module object, and gives old objects the new code."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from nbexec.job_context import on_import
from nbexec.serialization.kinds import FAULTS

_set_aside: dict[str, types.ModuleType] = {}
_earlier: dict[tuple[str, str], list[weakref.ref[Any]]] = {}  # functions and classes, by module and name


def set_aside(name: str) -> None:
    """Have the next import of a module run it again. So imports decide the order, as in a new process."""
    _set_aside[name] = sys.modules.pop(name)
    if _renewing not in on_import.around:
        on_import.around.append(_renewing)


@contextlib.contextmanager
def _renewing(spec: Any) -> Iterator[None]:
    module = _set_aside.get(spec.name)
    if module is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        yield
        return
    names = vars(module)
    before = dict(names)
    names.clear()
    names["__doc__"] = None
    names.update({k: v for k, v in before.items() if v is sys.modules.get(f"{spec.name}.{k}", names)})
    vars(spec.loader)["create_module"] = lambda _: module
    try:
        yield
    except BaseException:
        names.clear()
        names.update(before)
        raise
    finally:
        del vars(spec.loader)["create_module"]
    del _set_aside[spec.name]
    for name, old in before.items():
        if issubclass(type(old), type | types.FunctionType) and old.__module__ == spec.name:
            _earlier.setdefault((spec.name, name), []).append(weakref.ref(old))
    for name, new in list(names.items()):
        for old in (each() for each in _earlier.get((spec.name, name), ())):
            _upgrade(old, new)


def _upgrade(old: Any, new: Any) -> None:
    """Do as `%autoreload` does, also for the function inside a decorator."""
    update = importlib.import_module("IPython.extensions.autoreload").update_generic
    with contextlib.suppress(*FAULTS):
        while old is not None and old is not new:
            inner = vars(old).get("__wrapped__"), vars(new).get("__wrapped__")
            update(old, new)
            old, new = inner
