"""The content key of a cell: its code and the inputs that it reads."""

from __future__ import annotations

from typing import Any

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.messages import CellInput
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization.namespace import is_sendable


def fingerprint(sent: CellInput, namespace: dict[str, Any], values: dict[str, Any]) -> Fingerprint:
    inputs = tuple((name, values[name]) for name in sent.reads if is_sendable(name, values))
    head = (
        "cell",
        ipython_syntax.essence(sent.source),
        sent.context_key,
        sent.out,
        sent.swept,
        tuple(sent.only_deleted),
    )
    return Fingerprint(namespace, values).add(ascii((*head, *(sent.gather or ())))).add(inputs)


def item_key(of_cell: str, item: str) -> str:
    return f"{of_cell}{item}"
