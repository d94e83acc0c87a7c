"""Reads expressions: which names they need, what their values may be part of, and what they write to."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from typing import Any

from nbexec.cells.analysis import ipython_syntax, known_mutators
from nbexec.cells.analysis.scopes import Scope
from nbexec.cells.analysis.usage import Call, Roots, Usage, holding, joined, part_of

serial = itertools.count()
_LISTINGS = ("dir", "globals", "locals", "vars")


def _is_false(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and not node.value


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    found = (inner for node in nodes for inner in ast.walk(node))
    return [node.value for node in found if isinstance(node, ast.Constant) and isinstance(node.value, str)]


class ExpressionReader:
    # The reader of statements adds these methods.
    bind: Any
    mention: Any
    run_escape: Any

    def __init__(self) -> None:
        self.usage = Usage()
        self.module = self.scope = Scope("module")
        self.line = 0  # of the statement; a magic's code has lines of its own
        self.at_names: set[str] = set()
        self.valued: set[int] = set()  # ids of the calls whose result is assigned

    # Names

    def load(self, name: str, path: tuple[str, ...] = (), *, guess: bool = False) -> Roots:
        owner, usage = self.scope.owner(name), self.usage
        if owner is self.module and name not in owner.bound:
            if not guess and name not in owner.roots:  # else it may have been set by now
                usage.guessed.discard(name)
            elif name not in usage.reads:
                usage.guessed.add(name)
            usage.reads.setdefault(name, self.line)
            if path:
                usage.paths.setdefault(name, set()).add(path)
            else:
                usage.used.add(name)
        self.mention(name)
        return owner.roots_of(name)

    def guess(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self.load(name, guess=True)

    def write_to(self, node: ast.expr, roots: Roots, content: Roots | None = None) -> None:
        """The value of `node`, which has these roots, is written to, and may hold `content` from now on."""
        self.usage.mutated.update(root for root, depth in roots.items() if not depth)
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                self.usage.mutated_attributes.add(node.attr)
            node = node.value
        if content and isinstance(node, ast.Name):
            owner = self.scope.owner(node.id)
            owner.roots[node.id] = joined(owner.roots_of(node.id), holding(content))

    # Expressions

    def value(self, node: ast.AST | None) -> Roots:
        if node is None:
            return {}
        if method := getattr(self, f"_{type(node).__name__}", None):
            return method(node)
        for child in ast.iter_child_nodes(node):
            self.value(child)
        return {}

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
        if node.attr in known_mutators.WRITING:  # as in `add = rows.append`
            self.write_to(node.value, part_of(roots) if path[1:] else roots)
        return part_of(roots)

    def _Subscript(self, node: ast.Subscript) -> Roots:
        roots = self.value(node.value)
        self.value(node.slice)
        if isinstance(node.value, ast.Call) and getattr(node.value.func, "id", "") == "globals":
            self.guess(text for text in _texts([node.slice]) if text.isidentifier())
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
        self.bind(node.target, roots)
        self.usage.indirect.update([node.target.id] if self.scope is self.module else [])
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
            self.bind(generator.target, items)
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
        if isinstance(function, ast.Attribute):
            name, of = function.attr, function.value
            if name in ipython_syntax.CALLS and getattr(getattr(of, "func", None), "id", "") == "get_ipython":
                self.run_escape(ipython_syntax.read(name, _texts(node.args) or [""]))
            receiver = self.value(of)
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
        )
        self.usage.calls.append(call)
        self._note_strings(node, name, nodes)
        self._note_writes(node, call, args, named)
        return joined({call.result: 0}, self._aliases(call))

    def _note_strings(self, node: ast.Call, name: str | None, arguments: list[ast.expr]) -> None:
        plain = isinstance(node.func, ast.Name)
        at_top = self.scope.kind != "function"
        whole = name == "globals" or (name in ("vars", "locals") and at_top)
        if plain and ((name in ("eval", "exec") and len(node.args) == 1) or (whole and not node.args)):
            self.usage.invisible.add(f"{name}()")
        of_frame = name == "eval" and getattr(getattr(node.func, "value", None), "id", "pd") != "pd"
        self.usage.queries |= name in ("query", "eval") and not plain and bool(arguments)
        for text in _texts(arg for arg in arguments if isinstance(arg, ast.Constant | ast.JoinedStr)):
            if (name in known_mutators.READING_STRINGS and not of_frame) or " ~ " in text:
                self.guess(ipython_syntax.WORD.findall(text))

    def _note_writes(self, node: ast.Call, call: Call, args: list[Any], named: list[Any]) -> None:
        name = call.name or ""
        in_place = name.endswith("_") and not name.endswith("__")  # PyTorch's mark
        pure = name in known_mutators.WRITING_UNLESS_USED and id(node) in self.valued
        asked = False
        for keyword, roots in named:
            word, off = keyword.arg or "", _is_false(keyword.value)
            asked |= word in ("inplace", "in_place") and not off
            if word == "out":
                self.write_to(keyword.value, part_of(roots))
            elif (word == "copy" and off) or (word.startswith("overwrite_") and not off):
                for arg in args:
                    self.write_to(*arg)
        writes = asked or in_place or (name in known_mutators.WRITING and not pure)
        if writes and isinstance(node.func, ast.Attribute) and call.receiver is not None:
            content = joined(*call.args, *call.named.values()) if name in known_mutators.STORING else {}
            self.write_to(node.func.value, call.receiver, content)
        # `a.add_(b)` writes to a, but `nn.init.zeros_(b)` to b.
        of_module = call.receiver is None or ast.unparse(node.func).startswith(
            ("torch.", "nn.", "init.", "F.")
        )
        to_first = name in known_mutators.WRITING_FIRST_ARGUMENT or ((in_place or asked) and of_module)
        if to_first and args and not pure:
            self.write_to(*args[0])

    def _aliases(self, call: Call) -> Roots:
        given, own = joined(*call.args, call.spread), call.receiver or {}
        name, found = call.name, []
        if name in known_mutators.PART_METHODS:
            found += [part_of(own), given if name in ("get", "setdefault") else {}]
        if name in known_mutators.PART_FUNCTIONS:
            found.append(part_of(given))
        if name in known_mutators.COPY_METHODS:
            found.append(holding(part_of(own)))
        if name in known_mutators.COPY_FUNCTIONS:
            found += [holding(part_of(given)), holding(joined(*call.named.values()))]
        if name in known_mutators.PAIR_METHODS:
            found.append(holding(holding(part_of(own))))
        if name in known_mutators.PAIR_FUNCTIONS:
            found.append(holding(holding(part_of(given))))
        return joined(*found)


def function_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Lambda):
        return f"<lambda {node.lineno}:{node.col_offset}>"
    return getattr(node, "id", None) or getattr(node, "attr", None)
