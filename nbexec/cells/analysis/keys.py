"""Finds the dicts of which a cell uses only certain entries, as in `results["a"] = fit()`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.analysis.usage import Usage
from nbexec.serialization.kinds import ATOMS


def used_by(
    tree: ast.Module, usage: Usage, values: Mapping[str, Any], unsettled: set[str]
) -> dict[str, list[Any]]:
    """Return the keys by the dict's name. The values of the names in `unsettled` may yet change."""
    dicts = {name for name in usage.reads if type(values.get(name)) is dict} - usage.writes - unsettled
    if not dicts or usage.invisible:
        return {}
    known = {name: values[name] for name in usage.reads.keys() & values.keys() - usage.writes - unsettled}
    nodes = list(ast.walk(tree))
    for node in nodes:  # a parameter or a comprehension's variable hides the global of that name
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)):
            known.pop(node.arg if isinstance(node, ast.arg) else node.id, None)
    found: dict[str, list[Any]] = {}
    subscripted = set()
    for node in nodes:  # an expression comes before its parts
        if isinstance(node, ast.Subscript) and (name := getattr(node.value, "id", "")) in dicts:
            try:
                found.setdefault(name, []).append(_key(node.slice, known))
                subscripted.add(node.value)
            except LookupError:
                continue
        elif isinstance(node, ast.Name) and node not in subscripted:
            dicts.discard(node.id)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ipython_syntax.CALLS:
            dicts -= set(ipython_syntax.WORD.findall(ast.unparse(node).replace("\\n", " ")))
    return {name: keys for name, keys in found.items() if name in dicts}


def _key(node: ast.expr, known: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name) and type(known[node.id]) in ATOMS:
        return known[node.id]
    if isinstance(node, ast.Tuple):
        return tuple(_key(each, known) for each in node.elts)
    if isinstance(node, ast.JoinedStr):
        return "".join(_key(each, known) for each in node.values)
    if isinstance(node, ast.FormattedValue) and node.conversion == -1 and not node.format_spec:
        return format(_key(node.value, known))
    raise LookupError
