"""Runs code around each import, so that a job pays only for the libraries that it uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from nbexec.system import private_names

Hook = Callable[[Any], object]

#: Each is given a module's spec, and is entered for as long as that module runs, its hooks included.
around: list[Callable[[Any], AbstractContextManager[Any]]] = []
_pending: dict[str, list[Hook]] = {}
_first: list[Callable[[], object]] = []


def when_imported(name: str, hook: Hook) -> None:
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    else:
        _pending.setdefault(name, []).append(hook)


def cancel(name: str, hook: Hook) -> None:
    if hook in _pending.get(name, ()):
        _pending[name].remove(hook)


def before_next_import(hook: Callable[[], object]) -> None:
    _first.append(hook)


def _hooked(load: Any, spec: Any, *module: Any) -> Any:
    while _first:
        _first.pop()()
    with ExitStack() as stack:
        for each in around:
            stack.enter_context(each(spec))
        loaded = load(spec, *module)
        for hook in _pending.pop(spec.name, ()):
            hook(loaded)
        return loaded


private_names.wrap_module_loading(_hooked)
