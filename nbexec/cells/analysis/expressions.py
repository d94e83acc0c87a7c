"""Reads expressions: which names they need, what their values may be part of, and what they write to."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.analysis.facts import (
    Call,
    CellFacts,
    Function,
    Item,
    Lookup,
    Loop,
    Read,
    Roots,
    Site,
    function_name,
    holding,
    joined,
    part_of,
)
from nbexec.cells.analysis.ipython_syntax import strings_in

serial = itertools.count()
_LISTINGS = ("dir", "globals", "locals", "vars")
_READING_STRINGS = ("eval", "evaluate", "exec", "sql", "sqldf", "timeit")  # their strings name variables
_BRANCHING = {"If", "IfExp", "BoolOp", "Match", "Try", "TryStar", "For", "AsyncFor", "While"}
_BRANCHING |= {"ListComp", "SetComp", "DictComp", "GeneratorExp"}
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
        """Merge in another state with which the code may have come here."""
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


def _is_false(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and not node.value


class ExpressionReader:
    """Reads a cell's expressions. `effects_of` gives the rules for the name of a call or a keyword."""

    # The reader of statements adds these methods.
    bind: Any
    mention: Any
    run_escape: Any

    def __init__(self, effects_of: Callable[[str], Collection[str]]) -> None:
        self.effects_of = effects_of
        self.facts = CellFacts()
        self.sites = self.facts.sites  # of the cell, or of the function that is being read
        self.is_sure = True  # there is no branch between the start of that and here
        self.statement: ast.expr | None = None  # the last expression that stands by itself
        self.module = self.scope = Scope("module")
        self.line = 0  # of the statement; a magic's code has lines of its own
        self.at_names: set[str] = set()
        self.valued: set[int] = set()  # ids of the calls whose result is assigned

    def note(self, site: Site) -> None:
        self.sites.append((site, self.is_sure))

    # Names

    def load(self, name: str, path: tuple[str, ...] = (), key: Any = None, *, guess: bool = False) -> Roots:
        """Note a read of a name, of a path of its attributes, or of the entry at the expression `key`."""
        owner, facts = self.scope.owner(name), self.facts
        if not guess:
            self.note(Read(name))
        if owner is not self.module:
            facts.local.add(name)
        elif name not in owner.bound:
            facts.keys.setdefault(name, []).append(key)
            if not guess and name not in owner.roots:  # else it may have been set by now
                facts.guessed.discard(name)
            elif name not in facts.reads:
                facts.guessed.add(name)
            facts.reads.setdefault(name, self.line)
            if path:
                facts.paths.setdefault(name, set()).add(path)
            else:
                facts.used.add(name)
        self.mention(name)
        return owner.roots_of(name)

    def guess(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self.load(name, guess=True)

    def write_to(self, node: ast.expr, roots: Roots, content: Roots | None = None) -> None:
        """Note a write to the value of `node`, which has these roots, and may hold `content` from now on."""
        self.facts.mutated.update(root for root, depth in roots.items() if not depth)
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                self.facts.mutated_attributes.add(node.attr)
            node = node.value
        if content and isinstance(node, ast.Name):
            owner = self.scope.owner(node.id)
            owner.roots[node.id] = joined(owner.roots_of(node.id), holding(content))

    # Expressions

    def value(self, node: ast.AST | None) -> Roots:
        if node is None:
            return {}
        kind, was_sure, roots = type(node).__name__, self.is_sure, {}
        self.is_sure &= kind not in _BRANCHING
        if method := getattr(self, f"_{kind}", None):
            roots = method(node)
        else:
            for child in ast.iter_child_nodes(node):
                self.value(child)
        self.is_sure = was_sure
        return roots

    def maybe(self, nodes: Iterable[ast.AST]) -> Roots:
        bound = set(self.module.bound)
        roots = joined(*map(self.value, nodes))
        self.module.bound = bound
        return roots

    def _Name(self, node: ast.Name) -> Roots:
        return self.load(node.id)

    def _Constant(self, node: ast.Constant) -> Roots:
        if isinstance(node.value, str) and "@" in node.value:
            self.at_names.update(ipython_syntax.AT_NAME.findall(node.value))
        return {}

    def _Attribute(self, node: ast.Attribute) -> Roots:
        path: list[str] = []
        base: ast.expr = node
        while isinstance(base, ast.Attribute):
            path.insert(0, base.attr)
            base = base.value
        roots = self.load(base.id, tuple(path)) if isinstance(base, ast.Name) else self.value(base)
        if "writes" in self.effects_of(node.attr):  # as in `add = rows.append`
            self.write_to(node.value, part_of(roots) if path[1:] else roots)
        return part_of(roots)

    def container_of(self, node: ast.Subscript) -> Roots:
        whole = node.value
        roots = self.load(whole.id, key=node.slice) if isinstance(whole, ast.Name) else self.value(whole)
        self.value(node.slice)
        return roots

    def _Subscript(self, node: ast.Subscript) -> Roots:
        roots = self.container_of(node)
        self.note(Lookup(node.value, node.slice))
        if isinstance(node.value, ast.Call) and getattr(node.value.func, "id", "") == "globals":
            self.guess(text for text in strings_in([node.slice]) if text.isidentifier())
        return roots if isinstance(node.slice, ast.Slice) else part_of(roots)

    def _Starred(self, node: ast.Starred) -> Roots:
        return part_of(self.value(node.value))

    def _List(self, node: Any) -> Roots:
        return holding(joined(*map(self.value, node.elts)))

    _Tuple = _Set = _List

    def _Dict(self, node: ast.Dict) -> Roots:
        items = []
        for key, item in zip(node.keys, node.values, strict=True):
            self.value(key)
            items.append(self.value(item) if key else part_of(self.value(item)))
        return holding(joined(*items))

    def _BinOp(self, node: ast.BinOp) -> Roots:
        operands, left = [], node
        while isinstance(left, ast.BinOp):  # a long sum is too deep for recursion
            operands.append(left.right)
            left = left.left  # type: ignore[assignment]
        roots = joined(*map(self.value, [left, *reversed(operands)]))
        return holding(part_of(roots)) if isinstance(node.op, ast.Add | ast.BitOr) else {}

    def _Compare(self, node: ast.Compare) -> Roots:
        name, last = getattr(node.left, "value", None), node.comparators[-1]
        listing = isinstance(last, ast.Call) and not last.args and getattr(last.func, "id", "") in _LISTINGS
        if listing and len(node.ops) == 1 and isinstance(name, str) and name.isidentifier():
            self.guess([name])  # as in `"model" not in dir()`
        else:
            for part in (node.left, *node.comparators):
                self.value(part)
            self.note(Lookup(last, node.left))
        return {}

    def _BoolOp(self, node: ast.BoolOp) -> Roots:
        return joined(self.value(node.values[0]), self.maybe(node.values[1:]))

    def _IfExp(self, node: ast.IfExp) -> Roots:
        self.value(node.test)
        return joined(self.maybe([node.body]), self.maybe([node.orelse]))

    def _Yield(self, node: Any) -> Roots:
        roots = self.value(node.value)
        self.scope.returns = joined(self.scope.returns, holding(roots) if type(node) is ast.Yield else roots)
        return {}

    _YieldFrom = _Yield

    def _NamedExpr(self, node: ast.NamedExpr) -> Roots:
        roots, inner = self.value(node.value), self.scope
        while self.scope.kind == "comprehension" and self.scope.parent:
            self.scope = self.scope.parent
        self.bind(node.target, roots, node.value)
        if self.scope is self.module:
            self.facts.indirect.add(node.target.id)
        self.scope = inner
        return roots

    def _ListComp(self, node: Any) -> Roots:
        first = self.value(node.generators[0].iter)
        outer, bound = self.scope, set(self.module.bound)
        self.scope = Scope("comprehension", outer)
        for position, generator in enumerate(node.generators):
            items = part_of(self.value(generator.iter) if position else first)
            for target in ast.walk(generator.target):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                    self.scope.roots[target.id] = {}
            self.note(Loop(generator.iter))
            self.bind(generator.target, items, Item(generator.iter))
            for condition in generator.ifs:
                self.value(condition)
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        roots = joined(*map(self.value, parts))
        self.scope, self.module.bound = outer, bound
        return holding(roots)

    _SetComp = _DictComp = _GeneratorExp = _ListComp

    # Calls

    def _Call(self, node: ast.Call) -> Roots:
        function, receiver, name = node.func, None, None
        is_statement = node is self.statement
        if escape := ipython_syntax.escape_in(node):
            self.run_escape(escape)
        if isinstance(function, ast.Attribute):
            name = function.attr
            receiver = self.value(function.value)
        else:
            self.value(function)
            name = getattr(function, "id", None)
        args = [(arg, self.value(arg)) for arg in node.args]
        named = [(keyword, self.value(keyword.value)) for keyword in node.keywords]
        nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        spread = [roots for arg, roots in args if isinstance(arg, ast.Starred)]
        call = Call(
            name,
            receiver,
            [roots for arg, roots in args if not isinstance(arg, ast.Starred)],
            {keyword.arg: roots for keyword, roots in named if keyword.arg},
            joined(*spread, *(part_of(roots) for keyword, roots in named if not keyword.arg)),
            [passed for arg in nodes if (passed := function_name(arg))],
            f"#{next(serial)}",
            node,
            is_statement,
        )
        self.facts.calls.append(call)
        self.note(escape or call)
        self._note_strings(node, name, nodes)
        self._note_writes(node, call, args, named)
        return joined({call.result: 0}, self._aliases(call))

    def _note_strings(self, node: ast.Call, name: str | None, arguments: list[ast.expr]) -> None:
        plain = isinstance(node.func, ast.Name)
        at_top = self.scope.kind != "function"
        whole = name == "globals" or (name in ("vars", "locals") and at_top)
        if plain and ((name in ("eval", "exec") and len(node.args) == 1) or (whole and not node.args)):
            self.facts.invisible.add(f"{name}()")
        of_frame = name == "eval" and getattr(getattr(node.func, "value", None), "id", "pd") != "pd"
        self.facts.queries |= name in ("query", "eval") and not plain and bool(arguments)
        for text in strings_in(arg for arg in arguments if isinstance(arg, ast.Constant | ast.JoinedStr)):
            if (name in _READING_STRINGS and not of_frame) or " ~ " in text:
                self.guess(ipython_syntax.WORD.findall(text))

    def _note_writes(self, node: ast.Call, call: Call, args: list[Any], named: list[Any]) -> None:
        effects = self.effects_of(call.name or "")
        in_place = "is_in_place" in effects
        pure = "may_be_pure" in effects and id(node) in self.valued
        for keyword, roots in named:
            asks, off = self.effects_of(f"{keyword.arg}="), _is_false(keyword.value)
            in_place |= "is_in_place" in asks and not off
            if "is_written" in asks:
                self.write_to(keyword.value, part_of(roots))
            elif ("spares_arguments" if off else "writes_arguments") in asks:
                for arg in args:
                    self.write_to(*arg)
        owner = getattr(node.func, "value", None)
        if owner and call.receiver is not None and (in_place or ("writes" in effects and not pure)):
            content = joined(*call.args, *call.named.values()) if "stores" in effects else {}
            self.write_to(owner, call.receiver, content)
        # `a.add_(b)` writes to a, but `nn.init.zeros_(b)` to b.
        while isinstance(owner, ast.Attribute):
            owner = owner.value
        of_module = call.receiver is None or "is_module" in self.effects_of(getattr(owner, "id", ""))
        if ("writes_first" in effects or (in_place and of_module)) and args and not pure:
            self.write_to(*args[0])

    def _aliases(self, call: Call) -> Roots:
        """Return the roots that a call's result may share with its object and its arguments."""
        own, given = part_of(call.receiver or {}), joined(*call.args, call.spread)
        effects = self.effects_of(call.name or "")
        return joined(*(shared(own, given, call) for effect, shared in _SHARED.items() if effect in effects))


_SHARED: dict[str, Callable[[Roots, Roots, Call], Roots]] = {
    "gives_own_part": lambda own, given, call: own,
    "gives_own_items": lambda own, given, call: holding(own),
    "gives_own_pairs": lambda own, given, call: holding(holding(own)),
    "gives_argument": lambda own, given, call: given,
    "gives_part": lambda own, given, call: part_of(given),
    "gives_items": lambda own, given, call: holding(joined(part_of(given), *call.named.values())),
    "gives_pairs": lambda own, given, call: holding(holding(part_of(given))),
}
