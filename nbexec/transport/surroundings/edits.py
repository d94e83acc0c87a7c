"""What the text of the notebook, a script or a module visibly writes to."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbexec.transport.surroundings import versions
from nbexec.transport.surroundings.origins import attributes

Path = tuple[str, ...]  # a name, then attributes


@dataclass
class Edits:
    stores: set[Path] = field(default_factory=set)  # as in `a.b = ...`
    changed: set[Path] = field(default_factory=set)  # `a` in `a[k] = ...`, or in the statement `a.f(...)`
    calls: set[str] = field(default_factory=set)  # functions that a statement calls with arguments
    globals: set[str] = field(default_factory=set)  # that functions declare

    def read(self, tree: ast.AST) -> Edits:
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._add(self.stores, node)
            elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self._add(self.changed, node.value)
            elif isinstance(node, ast.Global):
                self.globals.update(node.names)
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                self._read_call(node.value)
        return self

    def _read_call(self, call: ast.Call) -> None:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        if name == "setattr" and len(call.args) == 3:
            if isinstance(attribute := getattr(call.args[1], "value", None), str):
                self._add(self.stores, ast.Attribute(call.args[0], attribute))
            else:
                self._add(self.changed, call.args[0])
        elif call.args or call.keywords:
            self.calls.add(name)
            if isinstance(call.func, ast.Attribute):
                self._add(self.changed, call.func.value)

    def _add(self, paths: set[Path], node: ast.expr) -> None:
        path: list[str] = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                path.insert(0, node.attr)
            else:  # what lies past an item is part of its container
                path, paths = [], self.changed
            node = node.value
        if isinstance(node, ast.Name):
            paths.add((node.id, *path))


def parse(source: str | bytes) -> ast.Module:
    """Empty if it is no Python."""
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])


class _History:
    def __init__(self) -> None:
        self.edits = Edits()
        self._read: list[str] = []

    def follow(self, cells: list[str]) -> Edits:
        known = len(self._read) if cells[: len(self._read)] == self._read else 0  # else it was reset
        for cell in cells[known:]:
            self.edits.read(parse(cell))
        self._read = list(cells)
        return self.edits


_history = _History()


def of_main() -> Edits:
    """In all the cells so far, which includes those from before nbexec was loaded; or in the script."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "history_manager", None):
        return _history.follow(shell.history_manager.input_hist_parsed)  # type: ignore[union-attr]
    return _of_script(getattr(sys.modules["__main__"], "__file__", None) or "")


@functools.cache
def _of_script(path: str) -> Edits:
    return Edits().read(parse(versions.read(path) or b""))


@functools.lru_cache(maxsize=256)
def of_functions(source: bytes) -> dict[str, set[str]]:
    """By function: the globals that it may set or change."""
    found: dict[str, set[str]] = {}
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.FunctionDef):
            edits = Edits().read(node)
            found.setdefault(node.name, set()).update(
                edits.globals, (p[0] for p in edits.stores | edits.changed)
            )
    return found


def along(path: Path, namespace: dict[str, Any]) -> Iterator[Any]:
    """The object at each step of a path, as far as it leads. A function may import its first name."""
    if (at := namespace.get(path[0], sys.modules.get(path[0]))) is None:
        return
    yield at
    for name in path[1:]:
        if (at := attributes(at).get(name)) is None:
            return
        yield at
