"""Reads statements, in order, into CellFacts.

A function's body counts from where its name is first mentioned, so defining one reads nothing.
"""

from __future__ import annotations

import ast
import collections
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from nbexec.cells.analysis.expressions import ExpressionReader, Scope, function_scope, serial
from nbexec.cells.analysis.facts import (
    Binding,
    CellFacts,
    Function,
    Import,
    Item,
    Lookup,
    Loop,
    Origin,
    Return,
    Roots,
    Signature,
    Sites,
    Store,
    function_name,
    holding,
    joined,
    part_of,
)
from nbexec.cells.analysis.ipython_syntax import Escape

_MOST_VISITS = 3  # to one function's body
_Definition = tuple[Function, Scope, Sequence[str], bool]  # with its names, and whether it is a method
#: The sites of each function that has been read.
bodies: weakref.WeakKeyDictionary[Function, Sites] = weakref.WeakKeyDictionary()


class StatementReader(ExpressionReader):
    def __init__(self, effects_of: Callable[[str], Collection[str]]) -> None:
        super().__init__(effects_of)
        self._definitions: dict[str, list[_Definition]] = {}
        self._wanted: set[str] = set()  # names that the functions entered so far mention
        self._visits: collections.Counter[int] = collections.Counter()
        self._entered: list[Function] = []
        self._bindings: collections.Counter[str] = collections.Counter()
        self._literal = False
        self._in_escape = self._untransformed = False
        self._loops = 0

    def finish(self) -> CellFacts:
        facts, sure = self.facts, set(self.module.bound)
        if facts.queries:
            self.module.bound = set()
            self.guess(self.at_names)
        facts.sure = sure & facts.writes
        facts.computed |= facts.mutated & facts.writes - facts.imports.keys()
        facts.imports = {
            name: source
            for name, source in facts.imports.items()
            if name in facts.sure and self._bindings[name] == 1 and name not in facts.reads
        }
        return facts

    # Names

    def _set(self, name: str, roots: Roots, origin: Origin = None, *, variable: bool = True) -> None:
        scope = self.scope
        if scope.kind != "class":
            self.note(Binding(name, origin))
        owner = scope if scope.kind == "class" and name not in scope.declared_global else scope.owner(name)
        if owner is self.module:
            self.facts.writes.add(name)
            self._bindings[name] += 1
            if scope is not owner or self._untransformed:
                self.facts.indirect.add(name)
            if variable:
                self.facts.variables.add(name)
            if variable and not self._literal:
                self.facts.computed.add(name)
        if owner is scope:
            owner.roots[name] = roots
            owner.bound.add(name)
        else:
            owner.roots[name] = joined(owner.roots_of(name), roots)

    def _unset(self, name: str) -> None:
        if self.scope.owner(name) is self.module:
            self._set(name, {})
            self.facts.deletes.add(name)
            self.module.bound.discard(name)

    def bind(self, target: ast.expr, roots: Roots, origin: Origin = None) -> None:
        if isinstance(target, ast.Name):
            self._set(target.id, roots, origin)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self.bind(element, part_of(roots), Item(origin, is_unpacked=True))
        elif isinstance(target, ast.Starred):
            self.bind(target.value, holding(roots))
        elif isinstance(target, ast.Subscript):
            self.write_to(target.value, self.container_of(target), roots)
            self.note(Store(target))
        elif isinstance(target, ast.Attribute):
            self.write_to(target.value, self.value(target.value), roots)
            self.facts.stored[target.attr] = joined(self.facts.stored.get(target.attr, {}), roots)
            self.facts.assigned_to.add(getattr(target.value, "id", None) or ast.unparse(target.value))
            self.note(Store(target))

    # Functions and classes

    def mention(self, name: str) -> None:
        if self._entered:
            self._wanted.add(name)
        for definition in self._definitions.get(name, ()):
            self.enter(*definition)

    def enter(self, node: Function, home: Scope, names: Sequence[str], is_method: bool) -> None:
        if node in self._entered or self._visits[id(node)] >= _MOST_VISITS:
            return
        self._visits[id(node)] += 1
        body: Any = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        outer, number = (self.scope, self.line, self._literal, self.sites, self.is_sure), next(serial)
        scope = self.scope = function_scope(body, home)
        given = node.args
        positional = {arg.arg: f"${number}.{arg.arg}" for arg in (*given.posonlyargs, *given.args)}
        named = positional | {arg.arg: f"${number}.{arg.arg}" for arg in given.kwonlyargs}
        rest = {arg.arg: f"${number}.{arg.arg}" for arg in (given.vararg, given.kwarg) if arg}
        scope.roots |= {name: {root: 0} for name, root in named.items()}
        scope.roots |= {name: {root: 1} for name, root in rest.items()}
        self._entered.append(node)
        self._literal, self.sites, self.is_sure = False, [], True
        self.block(body)
        bodies[node] = self.sites
        self._entered.pop()
        self.scope, self.line, self._literal, self.sites, self.is_sure = outer
        signature = Signature(positional, named, tuple(rest.values()), scope.returns, is_method)
        for name in names:
            self.facts.functions.setdefault(name, []).append(signature)

    def _define(self, node: Function, name: str, *, eager: bool) -> None:
        given = node.args
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
        hints = [getattr(parameter, "annotation", None) for parameter in parameters]
        for part in (*given.defaults, *given.kw_defaults, *hints, getattr(node, "returns", None)):
            self.value(part)
        owner = self.scope.class_name
        if not self._entered:
            self.facts.defined[node] = owner
        names = [name, owner] if owner and name == "__init__" else [name]
        definition = (node, self.scope, names, bool(owner) and takes_self(node))
        self._definitions.setdefault(owner or name, []).append(definition)
        if eager or (owner or name) in self._wanted:
            self.enter(*definition)

    def _Lambda(self, node: ast.Lambda) -> Roots:
        self._define(node, str(function_name(node)), eager=True)
        return {}

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        self.block(map(ast.Expr, node.decorator_list))
        in_class = self.scope.kind == "class"
        self._define(node, node.name, eager=bool(node.decorator_list) and not in_class)
        self._set(node.name, {}, node, variable=False)
        defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
        if self.scope is self.module and (node.decorator_list or not _are_literals(defaults)):
            self.facts.computed.add(node.name)

    _AsyncFunctionDef = _FunctionDef

    def _ClassDef(self, node: ast.ClassDef) -> None:
        self.block(map(ast.Expr, node.decorator_list))
        for part in (*node.bases, *node.keywords):
            self.value(part)
        outer = self.scope
        self.scope = Scope("class", outer, class_name=outer.class_name or node.name)
        self.block(node.body)
        self.scope = outer
        self._set(node.name, {}, node, variable=False)
        members = (each.value for each in node.body if isinstance(each, ast.Assign | ast.AnnAssign))
        if outer is self.module and not _are_literals(filter(None, members)):
            self.facts.computed.add(node.name)

    def _Return(self, node: ast.Return) -> None:
        roots = self.value(node.value)
        self.scope.returns = joined(self.scope.returns, roots)
        self.note(Return(node.value))

    def _Global(self, node: ast.Global) -> None:
        self.scope.declared_global.update(node.names)

    # Statements

    def block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            if not self._in_escape:
                self.line = getattr(statement, "lineno", self.line)
            self.value(statement)

    def run_escape(self, escape: Escape) -> None:
        self.facts.magics.setdefault(escape.name, []).append(escape)
        outer, nested = self.scope, (self._in_escape, self._untransformed)
        self.guess(escape.words)
        if escape.name == "run" and "-i" in escape.line.split():
            self.facts.invisible.add("%run -i")
        self._in_escape, self._untransformed = True, self._untransformed or not escape.is_transformed
        if escape.is_transformed and self.scope is self.module:
            self.facts.timed.add(ast.dump(ast.Module([*escape.code], [])))
        if escape.has_own_scope:
            self.scope = function_scope(escape.code, outer)
        self.block(escape.code)
        self.scope, (self._in_escape, self._untransformed) = outer, nested
        for name in escape.binds:
            self._set(name, {})

    def _Expr(self, node: ast.Expr) -> None:
        self.statement = node.value
        self.value(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        self.valued.add(id(node.value))
        first = node.targets[0]
        if len(node.targets) == 1 and _pair_up(first, node.value):
            values = [self.value(element) for element in node.value.elts]  # type: ignore[attr-defined]
            for element, value, roots in zip(first.elts, node.value.elts, values, strict=True):  # type: ignore[attr-defined]
                self._literal = isinstance(value, ast.Constant)
                self.bind(element, roots, Item(node.value, is_unpacked=True))
            self._literal = False
            return
        if isinstance(node.value, ast.Lambda) and isinstance(first, ast.Name):
            self._define(node.value, first.id, eager=len(node.targets) > 1)
            roots = {}
        else:
            roots = self.value(node.value)
        self._literal = isinstance(node.value, ast.Constant)
        for target in node.targets:
            self.bind(target, roots, node.value)
        self._literal = False

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        self.value(node.annotation)
        if node.value is not None:
            self._Assign(ast.Assign([node.target], node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            roots = self.load(target.id)
            self.write_to(target, roots)
            self._set(target.id, joined(roots, holding(part_of(self.value(node.value)))))
        else:
            if isinstance(target, ast.Attribute):
                self.facts.mutated_attributes.add(target.attr)
            else:
                self.note(Lookup(target.value, target.slice))
            self.bind(target, self.value(node.value))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._unset(target.id)
            elif isinstance(target, ast.Tuple | ast.List):
                self._Delete(ast.Delete(target.elts))
            else:
                self.bind(target, {})

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self._import(name, Import(alias.name, top=not alias.asname))

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if alias.name == "*":
                self.facts.stars.append(module)
                self.facts.modules.append(module)
            else:
                self._import(alias.asname or alias.name, Import(module, alias.name))

    def _import(self, name: str, source: Import) -> None:
        self._set(name, {}, source, variable=False)
        self.facts.modules.append(".".join(filter(None, source[:2])))
        if self.scope is self.module:
            self.facts.imports[name] = source

    def _either(self, *branches: Sequence[ast.stmt]) -> None:
        start, ends = self.scope.state(), []
        for branch in branches:
            self.scope.restore(start)
            self.block(branch)
            ends.append(self.scope.state())
        for end in ends[:-1]:
            self.scope.join(end)

    def _If(self, node: ast.If) -> None:
        self.value(node.test)
        self._either(node.body, node.orelse)

    def _loop(self, node: Any, items: Roots) -> None:
        # Twice, since the end of one round may pass a value to the start of the next.
        counts = []
        for _ in range(1 if self._loops > 2 else 2):
            start = self.scope.state()
            self._loops += 1
            if isinstance(node, ast.While):
                self.value(node.test)
            else:
                self.note(Loop(node.iter))
                self.bind(node.target, items, Item(node.iter))
            self.block(node.body)
            self._loops -= 1
            self.scope.join(start)
            counts.append(len(self.sites))
        del self.sites[counts[0] :]  # the second round has the same
        self._either(node.orelse, [])

    def _For(self, node: ast.For) -> None:
        self._loop(node, part_of(self.value(node.iter)))

    _AsyncFor = _For

    def _While(self, node: ast.While) -> None:
        self.value(node.test)
        self._loop(node, {})

    def _With(self, node: ast.With) -> None:
        for item in node.items:
            roots = self.value(item.context_expr)
            if item.optional_vars:
                self.bind(item.optional_vars, roots)
        managers = (function_name(getattr(item.context_expr, "func", item)) for item in node.items)
        if {"suppress", "raises"} & set(managers):
            self._either(node.body, [])
        else:
            self.block(node.body)

    _AsyncWith = _With

    def _Try(self, node: ast.Try) -> None:
        start = self.scope.state()
        self.block(node.body)
        complete = self.scope.state()
        self.scope.join(start)
        partial, ends = self.scope.state(), []
        for handler in node.handlers:
            self.scope.restore(partial)
            self.value(handler.type)
            if handler.name:
                self._set(handler.name, {})
            self.block(handler.body)
            if handler.name:
                self._unset(handler.name)
            ends.append(self.scope.state())
        if node.finalbody:  # it also runs after a failure, with less bound
            self.scope.restore(partial)
            self.block(node.finalbody)
        self.scope.restore(complete)
        self.block(node.orelse)
        for end in ends:
            self.scope.join(end)
        self.block(node.finalbody)

    _TryStar = _Try

    def _Match(self, node: ast.Match) -> None:
        subject, start = part_of(self.value(node.subject)), self.scope.state()
        ends = []
        for case in node.cases:
            self.value(case.pattern)
            for pattern in ast.walk(case.pattern):
                if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                    self._set(name, subject)
                    if self.scope is self.module:
                        self.facts.indirect.add(name)
            self.value(case.guard)
            self.block(case.body)
            ends.append(self.scope.state())
            self.scope.restore(start)
        for end in ends:
            self.scope.join(end)

    def _TypeAlias(self, node: Any) -> None:
        self.bind(node.name, self.value(node.value))


def _are_literals(nodes: Iterable[ast.expr]) -> bool:
    return all(isinstance(node, ast.Constant) for node in nodes)


def _pair_up(target: ast.expr, value: ast.expr) -> bool:
    if not isinstance(target, ast.Tuple) or not isinstance(value, ast.Tuple):
        return False
    elements = [*target.elts, *value.elts]
    return len(target.elts) == len(value.elts) and not any(isinstance(e, ast.Starred) for e in elements)


def takes_self(node: Function) -> bool:
    return not any(function_name(each) == "staticmethod" for each in getattr(node, "decorator_list", ()))
