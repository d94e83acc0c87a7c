"""The Usage of a cell, of the functions that it defines, and of a function object."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
import weakref
from collections.abc import Iterable, Iterator

from nbexec.cells.analysis import ipython_syntax, known_mutators
from nbexec.cells.analysis.expressions import serial
from nbexec.cells.analysis.scopes import Function
from nbexec.cells.analysis.statements import StatementReader, takes_self
from nbexec.cells.analysis.usage import Signature, Usage
from nbexec.serialization.code import global_names


def of_tree(tree: ast.Module) -> Usage:
    reader = StatementReader()
    reader.block(tree.body)
    return reader.finish()


@functools.lru_cache(maxsize=256)
def tree_of(source: str) -> ast.Module:
    """It is shared, so it must not be changed."""
    return ipython_syntax.parse(source)


@functools.lru_cache(maxsize=256)
def of_cell(source: str) -> Usage:
    return of_tree(tree_of(source))


def _outermost(node: ast.AST, owner: str | None = None) -> Iterator[tuple[Function, str | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield child, owner
        elif isinstance(child, ast.Call) and getattr(child.func, "attr", "") in ipython_syntax.CALLS:
            strings = [str(getattr(arg, "value", "")) for arg in child.args]
            yield from _outermost(ast.Module(ipython_syntax.read(child.func.attr, strings or [""]).code, []))  # type: ignore[attr-defined]
        else:
            yield from _outermost(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _of_functions(functions: Iterable[tuple[Function, str | None]]) -> Usage:
    reader = StatementReader()
    for node, owner in functions:
        name = getattr(node, "name", "<lambda>")
        names = [name, owner] if owner and name == "__init__" else [name]
        reader.enter(node, reader.module, names, bool(owner) and takes_self(node))
    return reader.finish()


@functools.lru_cache(maxsize=256)
def of_definitions(source: str) -> Usage:
    """Return what the functions that a cell defines do when they are called later."""
    return _of_functions(_outermost(tree_of(source)))


_by_code: weakref.WeakKeyDictionary[types.CodeType, Usage] = weakref.WeakKeyDictionary()


def of_function(function: types.FunctionType) -> Usage:
    """The variables of its closure count as globals here."""
    code = function.__code__
    if code not in _by_code:
        owner = (["<locals>", *function.__qualname__.split(".")])[-2]
        found = [(node, None if owner == "<locals>" else owner) for node in nodes_of(function)]
        _by_code[code] = _of_functions(found) if found else _of_bytecode(code)
    return _by_code[code]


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


def _of_bytecode(code: types.CodeType) -> Usage:
    """With no source, code that writes to anything is taken to write to all that it has."""
    reads, writes = global_names(code)
    names = reads | set(code.co_freevars)
    usage = Usage(dict.fromkeys(names, 0), used=set(names), writes=set(writes))
    number = next(serial)
    parameters = {name: f"${number}.{name}" for name in code.co_varnames[: code.co_argcount]}
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    if operations & {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"} or known_mutators.WRITING & set(
        code.co_names
    ):
        usage.mutated = {*names, *parameters.values()}
    usage.functions[code.co_name] = [Signature(parameters, parameters, (), {}, False)]
    return usage
