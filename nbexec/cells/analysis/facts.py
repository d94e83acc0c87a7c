"""What one reading of a cell or a function tells: its names, and the sites where it acts.

The facts hold no value, so they can be cached. This cell has the sites on the right, in that order:

    path = folder / "a.csv"      Read("folder"), Binding("path", <folder / "a.csv">)
    if fresh:                    Read("fresh"), not sure from here on
        table.to_csv(path)       Read("table"), Read("path"), Call("to_csv", ...)
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.cells.analysis.ipython_syntax import WORD, Escape, escape_in
from nbexec.serialization.kinds import ATOMS

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LEAVES = {ast.Name, ast.Constant, ast.Load, ast.Store}
_ACTIONS = {ast.Call, ast.For, ast.comprehension, ast.Attribute, ast.Subscript}
# Where a value may come from. A root is a global's name, a parameter ("$...") or a call's result ("#...").
# Its number says how many fresh containers are around it: at 0, writing to the value writes to the root.
Roots = dict[str, int]
_DEEPEST = 3


def joined(*many: Roots) -> Roots:
    roots: Roots = {}
    for each in many:
        for root, depth in each.items():
            roots[root] = min(depth, roots.get(root, depth))
    return roots


def part_of(roots: Roots) -> Roots:
    return {root: max(depth - 1, 0) for root, depth in roots.items()}


def holding(roots: Roots) -> Roots:
    return {root: min(depth + 1, _DEEPEST) for root, depth in roots.items()}


class Signature(NamedTuple):
    positional: dict[str, str]  # each parameter's root, in order
    named: dict[str, str]
    rest: tuple[str, ...]  # *args and **kwargs
    returns: Roots
    is_method: bool


class Call(NamedTuple):
    name: str | None  # of the function or method; None if it is computed
    receiver: Roots | None  # None for a plain function
    args: list[Roots]
    named: dict[str, Roots]
    spread: Roots  # from *args and **kwargs
    passed: list[str]  # names among the arguments, which may be functions
    result: str
    node: ast.Call
    is_statement: bool  # or a decorator


class Import(NamedTuple):
    module: str  # what must be imported
    attribute: str | None = None  # from ... import attribute
    top: bool = False  # the name is bound to the top package


class Item(NamedTuple):
    """One of a container's items, which a loop or an unpacking gives."""

    of: Origin
    is_unpacked: bool = False


#: What a name is bound to: an expression, a definition, an import or an item. It is None if nothing tells.
Origin = ast.AST | Import | Item | None


class Read(NamedTuple):
    name: str


class Binding(NamedTuple):
    name: str
    origin: Origin


class Store(NamedTuple):
    target: ast.Attribute | ast.Subscript  # it is assigned to, or deleted


class Lookup(NamedTuple):
    container: ast.expr  # it is subscripted, or compared as in `key in container`
    key: ast.expr


class Loop(NamedTuple):
    over: ast.expr


class Return(NamedTuple):
    value: ast.expr | None


Site = Read | Binding | Store | Lookup | Loop | Return | Call | Escape
#: The sites of a cell or of a function's body, in order, each with whether it is sure to be reached.
Sites = list[tuple[Site, bool]]


@dataclass(eq=False)
class CellFacts:
    """What code does. That includes the functions which it defines and mentions, except in `sites`."""

    reads: dict[str, int] = field(default_factory=dict)  # may be read before it is set; with the line
    guessed: set[str] = field(default_factory=set)  # seen only in strings, or after being set in a branch
    used: set[str] = field(default_factory=set)  # those read for more than an attribute's value
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=dict)  # the attributes read
    keys: dict[str, list[Any]] = field(default_factory=dict)  # each read's subscript, or None for the whole
    local: set[str] = field(default_factory=set)  # read as a parameter, or as another scope's own variable
    writes: set[str] = field(default_factory=set)  # may be set or deleted
    sure: set[str] = field(default_factory=set)  # set, if the code runs to its end
    indirect: set[str] = field(default_factory=set)  # written other than by a statement at the top level
    timed: set[str] = field(default_factory=set)  # the dumps of the code that `%time` runs in the namespace
    deletes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # written by more than imports and definitions
    computed: set[str] = field(default_factory=set)  # those whose values may hold something mutable
    imports: dict[str, Import] = field(default_factory=dict)  # names that one sure import binds
    modules: list[str] = field(default_factory=list)  # every dotted name that may be a module it imports
    stars: list[str] = field(default_factory=list)  # from ... import *

    mutated: set[str] = field(default_factory=set)  # roots that are visibly written to
    mutated_attributes: set[str] = field(default_factory=set)  # as in `anything.log.append(...)`
    stored: dict[str, Roots] = field(default_factory=dict)  # as in `anything.log = root`
    assigned_to: set[str] = field(default_factory=set)  # the text before the dot of such an assignment
    calls: list[Call] = field(default_factory=list)
    magics: dict[str, list[Escape]] = field(default_factory=dict)
    functions: dict[str, list[Signature]] = field(default_factory=dict)  # those that it mentions
    defined: dict[Function, str | None] = field(default_factory=dict)  # all but inner ones, with their class

    queries: bool = field(default_factory=bool)  # it calls a `query` or `eval` that reads @name in strings
    invisible: set[str] = field(default_factory=set)  # eval, exec or globals

    sites: Sites = field(default_factory=list)
    tree: ast.AST = field(default_factory=ast.Pass)

    @property
    def needed(self) -> set[str]:
        """Return the names that it cannot do without, as far as that can be told."""
        return self.reads.keys() - self.guessed - (self.writes - self.deletes)

    # These need no scopes, and so come cheaply from the tree. They cover all functions that it defines.

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        """Return all nodes, also of the code in magics. `ast.walk` takes several times as long."""
        nodes = [self.tree]
        for node in nodes:  # grows as it goes
            if type(node) in _LEAVES:
                continue
            for name in node._fields:  # a traceback's library adds `parent`, also to nodes that trees share
                part = getattr(node, name, None)
                if type(part) is list:
                    nodes += [each for each in part if isinstance(each, ast.AST)]
                elif isinstance(part, ast.AST):
                    nodes.append(part)
            if type(node) is ast.Call and (escape := escape_in(node)):
                nodes += escape.code
        return nodes

    @functools.cached_property
    def call_nodes(self) -> list[ast.Call]:
        return [node for node in self._nodes if type(node) is ast.Call]

    @functools.cached_property
    def called(self) -> set[str]:
        """Return the names of its calls, and their keywords with a "=" after each."""
        keywords = {f"{keyword.arg}=" for call in self.call_nodes for keyword in call.keywords}
        return keywords | {function_name(call.func) or "" for call in self.call_nodes}

    @property
    def is_inert(self) -> bool:
        """Tell whether it only binds names and computes with them, and so touches nothing else."""
        return _ACTIONS.isdisjoint(map(type, self._nodes))

    @property
    def sets_attribute(self) -> bool:
        return ast.Store in [type(node.ctx) for node in self._nodes if type(node) is ast.Attribute]

    @functools.cached_property
    def strings(self) -> list[str]:
        return [node.value for node in self._nodes if type(node) is ast.Constant and type(node.value) is str]

    @functools.cached_property
    def words(self) -> set[str]:
        """Return every word of its code and its strings."""
        parts = [getattr(node, name, None) for node in self._nodes for name in node._fields]
        return set(WORD.findall(" ".join([part for part in parts if type(part) is str])))

    def entries(self, values: Mapping[str, Any], unsettled: set[str]) -> dict[str, list[Any]]:
        """Return the keys of each dict of which it uses only certain entries, as in `results["a"] = fit()`.

        The values of the names in `unsettled` may yet change.
        """
        names = self.keys.keys() & values.keys() - self.writes - unsettled
        known = {name: values[name] for name in names - self.local}
        found = {}
        for name in names:
            if type(values[name]) is dict and not self.invisible:
                with contextlib.suppress(LookupError):
                    found[name] = [_exact(key, known) for key in self.keys[name]]
        return found


def function_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Lambda):
        return f"<lambda {node.lineno}:{node.col_offset}>"
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _exact(node: ast.expr | None, known: Mapping[str, Any]) -> Any:
    """Return the value of a subscript, or raise LookupError unless that is certain."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name) and type(known[node.id]) in ATOMS:
        return known[node.id]
    if isinstance(node, ast.Tuple):
        return tuple(_exact(each, known) for each in node.elts)
    if isinstance(node, ast.JoinedStr):
        return "".join(_exact(each, known) for each in node.values)
    if isinstance(node, ast.FormattedValue) and node.conversion == -1 and not node.format_spec:
        return format(_exact(node.value, known))
    raise LookupError
