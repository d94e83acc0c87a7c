"""What the text of the notebook, a script or a module visibly writes to."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbexec.job_context.modules import imported_source
from nbexec.job_context.modules.origins import attributes

Step = str | tuple[Any]  # an attribute, or an item's key
Path = tuple[Any, ...]  # a name, then steps

_MUTATORS = re.compile(r"update|append|extend|insert|add|remove|pop|setdefault|fit|(merge|load|set)(_\w+)?")
_INDEXERS = ("loc", "iloc", "at", "iat")
_SENDERS = ("submit", "sweep", "map")
_WRAPPERS = ("capture", "time", "prun")  # magics that run their text in place
_UNNAMED = ""  # for code that runs with no mention of its name
_SUBMITTED = "%%submit"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class Edits:
    stores: set[Path] = field(default_factory=set)  # as in `a.b = ...` and `a["b"] = ...`
    changed: set[Path] = field(default_factory=set)  # `a` in `a[key] = ...` and `a.update(...)`
    methods: set[Path] = field(default_factory=set)  # others that a statement calls with arguments
    calls: set[Path] = field(default_factory=set)  # all that a statement calls so
    called: set[str] = field(default_factory=set)  # the last names of all that is called at all
    mentioned: set[str] = field(default_factory=set)  # other than as what to submit
    parameters: set[str] = field(default_factory=set)
    inner: dict[str, Edits] = field(default_factory=dict)  # of its functions by name, and its submitted cells
    texts: list[str] = field(default_factory=list)

    @property
    def names(self) -> set[str]:
        return {step for path in self.stores | self.changed for step in path if isinstance(step, str)}

    @property
    def later(self) -> set[str]:
        """Return the names that its functions write through, or its last cell if that is submitted."""
        last = Edits().read(parse("".join(self.texts[-1:]))).inner if _SUBMITTED in self.inner else {}
        parts = [*(part for name, part in self.inner.items() if name != _SUBMITTED), *last.values()]
        return {path[0] for part in parts for path in part.stores | part.changed}

    @functools.cached_property
    def that_have_run(self) -> Edits:
        """Add those of the functions that it names, but for what they do to their parameters."""
        parts, left = [self], dict(self.inner)
        for part in parts:
            parts += [left.pop(name) for name in left.keys() & {*part.mentioned, _UNNAMED}]
        return _joined(parts, through_parameters=False)

    def that_may_have_run(self) -> Edits:
        """Return those of all its functions and of submitted cells, since their changes come back."""
        return _joined(self.inner.values(), through_parameters=True)

    def read(self, tree: ast.AST, *, flat: bool = False) -> Edits:
        """With `flat`, the functions in it count as part of it."""
        vars(self).pop("that_have_run", None)
        pending = [tree]
        for node in pending:
            self._see(node)
            if flat or not isinstance(node, _FUNCTIONS):
                sends = isinstance(node, ast.Call) and _last_name(node.func) in _SENDERS
                sent = node.args[:1] if sends else []  # type: ignore[attr-defined]
                pending += (child for child in ast.iter_child_nodes(node) if child not in sent)
            else:
                name = getattr(node, "name", "__")
                self._read_inner(_UNNAMED if name[:2] == "__" else name, node)
            for decorator in getattr(node, "decorator_list", ()):
                self.called.add(_last_name(getattr(decorator, "func", decorator)))
        return self

    def _read_inner(self, name: str, tree: ast.AST) -> None:
        self.inner.setdefault(name, Edits()).read(tree, flat=True)

    def _see(self, node: ast.AST) -> None:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._add(self.stores, node)
        elif isinstance(node, ast.Name | ast.Attribute):
            self.mentioned.add(_last_name(node))
        elif isinstance(node, ast.arg):
            self.parameters.add(node.arg)
        elif isinstance(node, ast.Global):
            self.stores.update((name,) for name in node.names)
        elif isinstance(node, ast.Call):
            self.called.add(_last_name(node.func))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._see_statement(node.value, _last_name(node.value.func))

    def _see_statement(self, call: ast.Call, name: str) -> None:
        texts = [getattr(argument, "value", None) for argument in call.args]
        if name == "run_cell_magic" and texts[:1] == ["submit"]:
            self._read_inner(_SUBMITTED, parse(str(texts[-1])))
        elif name in ("run_cell_magic", "run_line_magic") and texts and texts[0] in _WRAPPERS:
            self.read(parse(str(texts[-1])))
        elif name == "setattr" and len(texts) == 3 and isinstance(texts[1], str):
            self._add(self.stores, ast.Attribute(call.args[0], texts[1]))
        elif name == "setattr" and texts:
            self._add(self.changed, call.args[0])
        elif call.args or call.keywords:
            self._add(self.calls, call.func)
            in_place = any(keyword.arg == "inplace" for keyword in call.keywords)
            if isinstance(call.func, ast.Attribute) and (in_place or _MUTATORS.fullmatch(name)):
                self._add(self.changed, call.func.value)
            elif isinstance(call.func, ast.Attribute):
                self._add(self.methods, call.func)

    def _add(self, paths: set[Path], node: ast.expr) -> None:
        steps: list[Step] = []
        is_write = paths is self.stores or paths is self.changed
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                steps.insert(0, node.attr)
            elif is_write and isinstance(indexer := node.value, ast.Attribute) and indexer.attr in _INDEXERS:
                steps, paths, node = [], self.changed, indexer
            elif isinstance(node.slice, ast.Constant):
                steps.insert(0, (node.slice.value,))
            elif not is_write:
                return
            else:  # which item is not known, so its container has changed
                steps, paths = [], self.changed
            node = node.value
        if isinstance(node, ast.Name):
            paths.add((node.id, *steps))


def _joined(parts: Iterable[Edits], *, through_parameters: bool) -> Edits:
    whole = Edits()
    for part in parts:
        hidden = () if through_parameters else part.parameters
        for name in ("stores", "changed", "methods", "calls"):
            getattr(whole, name).update(path for path in getattr(part, name) if path[0] not in hidden)
    return whole


def _last_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or str(getattr(node, "attr", ""))


def parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])


_of_cells = Edits()


def of_main() -> Edits:
    """Read all the cells so far, also those from before nbexec was loaded, or else the script."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not getattr(shell, "history_manager", None):
        return _of_script(getattr(sys.modules["__main__"], "__file__", None) or "")
    cells, read = shell.history_manager.input_hist_parsed, _of_cells.texts  # type: ignore[union-attr]
    for cell in cells[len(read) :] if cells[: len(read)] == read else cells:  # else it was reset
        _of_cells.read(parse(cell))
    _of_cells.texts = list(cells)
    return _of_cells


@functools.cache
def _of_script(path: str) -> Edits:
    source = imported_source.read(path) or b""
    return Edits(texts=[source.decode(errors="replace")]).read(parse(source))


@functools.lru_cache(maxsize=4096)
def of_module(source: bytes) -> tuple[Edits, dict[str, Edits]]:
    tree, functions = parse(source), collections.defaultdict(Edits)  # type: ignore[var-annotated]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            functions[node.name].read(node, flat=True)
    return Edits().read(tree), dict(functions)


def take(owner: Any, step: Step) -> Any:
    if not isinstance(step, str):
        if isinstance(owner, dict) and step[0] not in owner:  # a defaultdict would make it
            raise KeyError(step[0])
        return owner[step[0]]
    return vars(owner)[step] if isinstance(owner, type) and step in vars(owner) else getattr(owner, step)


def along(path: Path, namespace: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the object at each step of a path, as far as it is stored. A function may import the first."""
    at = namespace.get(path[0], sys.modules.get(path[0]))
    for step in (*path[1:], None):
        if at is None:
            return
        yield at
        at = attributes(at).get(step) if isinstance(step, str) else None
