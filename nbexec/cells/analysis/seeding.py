"""Tells which global random generators a cell visibly seeds."""

from __future__ import annotations

import ast
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

from nbexec.cells.analysis.scopes import Function

_ALL = frozenset({"random", "numpy", "torch"})
_SEEDS = re.compile(r"seed|manual_seed(_all)?|set_?state|set_rng_state")
_SEED_NAMES = frozenset({"seed", "manual_seed"})
_CALLED = re.compile(r"\b(\w+)\(")
_SEEDS_ALL = re.compile(r"(set|fix|reset)_\w*seeds?|seed_(everything|all)")


def seeded_by(tree: ast.AST, namespace: Mapping[str, Any]) -> dict[str, ast.Call]:
    """Return the call that seeds each. One in a function's body, or on a generator object, does not count."""
    found: dict[str, ast.Call] = {}
    pending = [tree]
    for node in pending:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            first, *rest = ast.unparse(node.func).split(".")
            name = (first, *rest)[-1]
            if _SEEDS_ALL.fullmatch(name) or (not rest and _SEEDS.fullmatch(name)):
                found |= dict.fromkeys(_ALL, node)
            elif _SEEDS.fullmatch(name) and all(map(str.isidentifier, rest)):
                known = namespace.get(first)  # None if this very cell imports it
                module = {"np": "numpy"}.get(first, first) if known is None else ""
                module = known.__name__ if isinstance(known, types.ModuleType) else module
                found |= dict.fromkeys(_ALL & {module.partition(".")[0]}, node)
        if not isinstance(node, Function):
            pending += ast.iter_child_nodes(node)
    return found


def may_seed(source: str, namespace: Mapping[str, Any]) -> bool:
    return (
        "seed" in source
        or "state" in source
        or any(_seeds(namespace.get(n)) for n in _CALLED.findall(source))
    )


def _seeds(function: Any) -> bool:
    return type(function) is types.FunctionType and not _SEED_NAMES.isdisjoint(function.__code__.co_names)


def calls_that_seed(tree: ast.AST, namespace: Mapping[str, Any]) -> dict[str, ast.Call]:
    """Return the calls of functions that seed something, if only a generator of their own."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {name: call for call in calls if _seeds(namespace.get(name := getattr(call.func, "id", "")))}


def describe(call: ast.Call, namespace: Mapping[str, Any]) -> str:
    """Return the call with its scalar variables filled in. Nothing is run for this."""
    values = []
    for node in ast.walk(call):
        name, _, attribute = ast.unparse(node).partition(".") if isinstance(node, ast.expr) else ("", "", "")
        value = (
            inspect.getattr_static(namespace.get(name), attribute, None) if attribute else namespace.get(name)
        )
        values += [value] if type(value) in (int, float, str) else []
    return f"{ast.unparse(call)} {values}"
