"""Gives the facts of a cell, of the functions that it defines, and of a function object. Each is cached."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.analysis.expressions import serial
from nbexec.cells.analysis.facts import CellFacts, Function, Signature, Sites
from nbexec.cells.analysis.rules import effects_of
from nbexec.cells.analysis.statements import StatementReader, bodies, takes_self
from nbexec.serialization.code import global_names


def _read(tree: Any, rules: Callable[[str], Collection[str]]) -> CellFacts:
    reader = StatementReader(rules)
    reader.facts.tree = tree
    reader.block(tree.body)
    return reader.finish()


class _OfPlainCell(CellFacts):
    """Reads its tree only once a field is asked for. Most plain cells need no more than their words."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree

    def __getattr__(self, name: str) -> Any:
        try:
            facts = _read(self.tree, effects_of)
        except RecursionError:  # too deep to follow, so every word may be a name that it reads
            facts = CellFacts(dict.fromkeys(self.words, 0), tree=self.tree)
        if any(call.name == "dir" and call.receiver is None and not call.node.args for call in facts.calls):
            facts.invisible.add("dir()")  # it lacks the names whose values are elsewhere
        vars(self).update(vars(facts))
        return getattr(facts, name)


@functools.lru_cache(maxsize=8)
def of_tree(tree: ast.Module) -> CellFacts:
    """Return the facts of code that is to run here, which IPython has parsed."""
    return _OfPlainCell(tree)


@functools.lru_cache(maxsize=256)
def of_cell(source: str) -> CellFacts:
    return _read(ipython_syntax.parse(source), effects_of)


@functools.lru_cache(maxsize=8)
def in_job(source: str) -> CellFacts:
    """Return a cell's facts without what it mutates. A job compares instead, and so need load no rules."""
    return _read(ipython_syntax.parse(source), lambda name: ())


def _of_functions(functions: Iterable[tuple[Function, str | None]]) -> CellFacts:
    reader = StatementReader(effects_of)
    for node, owner in functions:
        name = getattr(node, "name", "<lambda>")
        names = [name, owner] if owner and name == "__init__" else [name]
        reader.enter(node, reader.module, names, bool(owner) and takes_self(node))
    return reader.finish()


@functools.lru_cache(maxsize=256)
def of_definitions(source: str) -> CellFacts:
    """Return what the functions that a cell defines do when they are called later."""
    return _of_functions(of_cell(source).defined.items())


_by_code: weakref.WeakKeyDictionary[types.CodeType, CellFacts] = weakref.WeakKeyDictionary()


def of_function(function: types.FunctionType) -> CellFacts:
    """Return what a function does when it is called. The variables of its closure count as globals."""
    code = function.__code__
    if code not in _by_code:
        owner = (["<locals>", *function.__qualname__.split(".")])[-2]
        found = [(node, None if owner == "<locals>" else owner) for node in nodes_of(function)]
        _by_code[code] = _of_functions(found) if found else _of_bytecode(code)
    return _by_code[code]


def sites_of(node: Function) -> Sites:
    if node not in bodies:
        _of_functions([(node, None)])
    return bodies[node]


def nodes_of(function: types.FunctionType) -> list[Function]:
    code = function.__code__
    return _nodes("".join(linecache.getlines(code.co_filename))).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=64)
def _nodes(source: str) -> dict[tuple[str, int], list[Function]]:
    found: dict[tuple[str, int], list[Function]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, Function):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return found


def _of_bytecode(code: types.CodeType) -> CellFacts:
    """Return the facts of code with no source. If it writes to anything, it may write to all that it has."""
    reads, writes = global_names(code)
    names = reads | set(code.co_freevars)
    facts = CellFacts(dict.fromkeys(names, 0), used=set(names), writes=set(writes))
    number = next(serial)
    parameters = {name: f"${number}.{name}" for name in code.co_varnames[: code.co_argcount]}
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    calls_writer = any("writes" in effects_of(name) for name in code.co_names)
    if calls_writer or operations & {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}:
        facts.mutated = {*names, *parameters.values()}
    facts.functions[code.co_name] = [Signature(parameters, parameters, (), {}, False)]
    return facts
