"""Follows names through Python's scopes, for the reader of syntax."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from nbexec.cells.analysis.usage import Roots, joined

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
State = tuple[dict[str, Roots], set[str]]


@dataclass
class Scope:
    kind: Literal["module", "function", "class", "comprehension"]
    parent: Scope | None = None
    roots: dict[str, Roots] = field(default_factory=dict)
    bound: set[str] = field(default_factory=set)  # surely, at this point
    declared_global: set[str] = field(default_factory=set)
    returns: Roots = field(default_factory=dict)
    class_name: str | None = None

    def owner(self, name: str) -> Scope:
        scope, hidden = self, False
        while scope.parent is not None:
            hidden = hidden or name in scope.declared_global
            # A class's variables are its body's alone, and are globals until they are bound.
            visible = scope.kind != "class" or (scope is self and name in scope.bound)
            if not hidden and visible and name in scope.roots:
                return scope
            scope = scope.parent
        return scope

    def roots_of(self, name: str) -> Roots:
        return self.roots.get(name, {name: 0} if self.kind == "module" else {})

    def state(self) -> State:
        return dict(self.roots), set(self.bound)

    def restore(self, state: State) -> None:
        self.roots, self.bound = dict(state[0]), set(state[1])

    def join(self, other: State) -> None:
        """The code may also have come here with that state."""
        for name in self.roots.keys() | other[0].keys():
            unset = {name: 0} if self.kind == "module" else {}
            self.roots[name] = joined(self.roots.get(name, unset), other[0].get(name, unset))
        self.bound &= other[1]


def function_scope(body: Iterable[ast.AST], parent: Scope) -> Scope:
    scope = Scope("function", parent)
    assigned, outer = set(), set()
    pending = list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            assigned.add(node.id)
        elif isinstance(node, ast.Global):
            scope.declared_global.update(node.names)
        elif isinstance(node, ast.Nonlocal):
            outer.update(node.names)
        elif isinstance(node, ast.alias):
            assigned.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            assigned.add(name)  # a definition, a handler or a pattern
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, Function | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    scope.roots = {name: {} for name in assigned - outer - scope.declared_global}
    return scope
