"""What code does with names, as far as its text tells."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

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


class Import(NamedTuple):
    module: str  # what must be imported
    attribute: str | None = None  # from ... import attribute
    top: bool = False  # the name is bound to the top package


@dataclass
class Usage:
    reads: dict[str, int] = field(default_factory=dict)  # may be read before it is set; with the line
    guessed: set[str] = field(default_factory=set)  # seen only in strings, or after being set in a branch
    used: set[str] = field(default_factory=set)  # those read for more than an attribute's value
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=dict)  # the attributes read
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
    calls: list[Call] = field(default_factory=list)
    functions: dict[str, list[Signature]] = field(default_factory=dict)

    queries: bool = False  # it has `query` or `eval` methods, which read @name from strings
    invisible: set[str] = field(default_factory=set)  # eval, exec or globals

    @property
    def needed(self) -> set[str]:
        """Return the names that it cannot do without, as far as that can be told."""
        return self.reads.keys() - self.guessed - (self.writes - self.deletes)
