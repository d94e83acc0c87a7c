"""Runs code around each import, so that a job pays only for the libraries that it uses.

It is an ordinary finder on `sys.meta_path`. It asks the others for a module's spec, and lends that spec a
loader until the module runs.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

Hook = Callable[[Any], object]
Around = Callable[[Any], AbstractContextManager[Any]]


class ImportHook:
    def __init__(self) -> None:
        #: Each is given a module's spec, and is entered for as long as that module runs, its hooks included.
        self.around: list[Around] = []
        self.before_next: list[Callable[[], object]] = []
        #: By name: a module object to run the next import in.
        self.reused: dict[str, Any] = {}
        self._pending: dict[str, list[Hook]] = {}
        self._finding: set[tuple[int, str]] = set()

    def install(self) -> None:
        """Go first among the finders. Call it again whenever another may have gone in front."""
        if sys.meta_path[:1] != [self]:
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def surround(self, around: Around) -> None:
        self.install()
        if around not in self.around:
            self.around.append(around)

    def when_imported(self, name: str, hook: Hook) -> None:
        if (module := sys.modules.get(name)) is not None:
            hook(module)
        else:
            self.install()
            self._pending.setdefault(name, []).append(hook)

    def cancel(self, name: str, hook: Hook) -> None:
        if hook in self._pending.get(name, ()):
            self._pending[name].remove(hook)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        key, caller = (threading.get_ident(), name), sys._getframe(1).f_back
        only_looks = caller is not None and caller.f_globals is vars(importlib.util)
        if only_looks or key in self._finding:  # another hook is asking the others, as this one does
            return None
        while self.before_next:
            self.before_next.pop()()
        self._finding.add(key)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self._finding.discard(key)
        if spec and (spec.loader is None or hasattr(spec.loader, "exec_module")):
            spec.loader = _LentLoader(self, spec)
        return spec

    def run(self, spec: Any, module: Any, around: Sequence[Around]) -> None:
        """Run a module inside each of `around`. An ExitStack would itself import, from Python 3.15."""
        if around:
            with around[0](spec):
                self.run(spec, module, around[1:])
            return
        if spec.loader:
            spec.loader.exec_module(module)
        self.install()
        for hook in self._pending.pop(spec.name, ()):
            hook(sys.modules.get(spec.name, module))


class _LentLoader:
    def __init__(self, hook: ImportHook, spec: Any) -> None:
        self._hook, self._spec, self._loader = hook, spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def create_module(self, spec: Any) -> Any:
        if spec.name in self._hook.reused:
            return self._hook.reused[spec.name]
        lent, spec.loader = spec.loader, self._loader
        try:
            return importlib.util.module_from_spec(spec)
        finally:
            self._loader, spec.loader = spec.loader, lent  # a namespace package has only now got one

    def exec_module(self, module: Any) -> None:
        self._spec.loader = self._loader
        with contextlib.suppress(AttributeError):
            if module.__loader__ is self:  # it is being reloaded
                module.__loader__ = self._loader
        self._hook.run(self._spec, module, tuple(self._hook.around))


# Tracebacks and warnings leave out the frames of that file.
for _function in (ImportHook.run, _LentLoader.create_module, _LentLoader.exec_module):
    _function.__code__ = _function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
