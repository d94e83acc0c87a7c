"""Run code when a module is imported, so that a job pays only for the libraries that it uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[Any], object]

_pending: dict[str, list[Hook]] = {}
_first: list[Callable[[], object]] = []


def when_imported(name: str, hook: Hook) -> None:
    if (module := sys.modules.get(name)) is not None:
        hook(module)
        return
    _pending.setdefault(name, []).append(hook)
    _install()


def before_next_import(hook: Callable[[], object]) -> None:
    _first.append(hook)
    _install()


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        while _first:
            _first.pop()()
        if name not in _pending:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is None or hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for the real loader until the module starts to run."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader  # None for a namespace package

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader and self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        if self._loader:
            self._loader.exec_module(module)
        for hook in _pending.pop(self._spec.name, ()):
            hook(sys.modules.get(self._spec.name, module))
