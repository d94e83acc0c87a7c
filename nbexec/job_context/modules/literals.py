"""The constants of a module, as its source gives them."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

from nbexec.serialization.kinds import ATOMS

_ASSIGNMENT = re.compile(r"^([A-Za-z]\w*) *(?::[^=\n]+)?=(?!=) *(.*(?:\n[ \t)\]}].*|\n(?=\n[ \t]))*)", re.M)
_MOST_ITEMS = 100_000


@functools.lru_cache(maxsize=256)
def of(source: bytes) -> dict[str, Any]:
    """Return the public names that the top level sets to one literal, so that their first value is sure."""
    text = source.decode(errors="replace").replace("\r\n", "\n")
    literals = {}
    for name, literal in _ASSIGNMENT.findall(text.rpartition(" import *")[2]):  # which may set any name
        try:
            value = ast.literal_eval(literal)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            continue
        stores = re.findall(
            rf"^[ \t]*(?:(?:else|try|except.*|if.*): *)?{name} *(?::[^=\n]+)?\S?=(?!=)", text, re.M
        )
        if len(stores) == 1 or re.search(rf"^[ \t]+global .*\b{name}\b", text, re.M):
            literals[name] = value
    return literals


def is_literal(value: Any) -> bool:
    pending = [value]
    for _ in range(_MOST_ITEMS):
        if not pending:
            return True
        item = pending.pop()
        if type(item) is dict:
            pending += [*item, *item.values()]
        elif type(item) in (list, tuple, set, frozenset):
            pending += item
        elif type(item) not in ATOMS:
            return False
    return False


def differs(live: Any, literal: Any) -> bool:
    if is_literal(live):
        return type(live) is not type(literal) or live != literal
    return type(live) is not type(literal) and literal is not None
