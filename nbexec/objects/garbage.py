"""Finds the objects in a table that would be freed without it. Lists and dicts allow no weak reference.

It works as Python's collector does: an object with more references than the table and the other objects
account for is in use, and so is all that it holds.
"""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

_LINKS = (dict, list, tuple, set, types.CellType, types.MethodType)  # they may lie between two of the objects


def held_only_by(table: Mapping[Any, Any], others: Sequence[Any]) -> set[int]:
    """Return the ids. References from `others` count as the table's own."""
    nodes = _with_links(table)
    nodes[0] = object()  # to measure the references that this function makes itself
    own = {id(each): each for each in (table, *others)}.values()
    inner = collections.Counter(map(id, gc.get_referents(*own, *nodes.values())))
    counts = dict(zip(nodes, map(sys.getrefcount, nodes.values()), strict=True))
    level = [nodes.pop(key) for key, count in counts.items() if count - inner[key] > counts[0]]
    while level:
        level = [nodes.pop(id(each)) for each in gc.get_referents(*level) if id(each) in nodes]
    return set(nodes)


def _with_links(table: Mapping[Any, Any]) -> dict[int, Any]:
    nodes = {id(each): each for each in table.values()}
    level = list(nodes.values())
    while level:
        links = (each for each in gc.get_referents(*level) if type(each) in _LINKS and id(each) not in nodes)
        new = {id(each): each for each in links if type(each) is not dict or "__name__" not in each}
        nodes |= new
        level = list(new.values())
    return nodes
