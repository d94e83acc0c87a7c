"""Lets a peek use names of the notebook that the job was not sent, where the job has the same thing.

With `trainer.train()` as the cell, `model` is the job's `trainer.model`, and `np` is its NumPy.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.submissions import Submission
from nbexec.cells.messages import PAIRS
from nbexec.store.requests import Aliases


def aliases(table: NameTable, job_id: str, names: Iterable[str]) -> Aliases:
    cell = next((each for each in table.pending if any(f.id == job_id for f in each.folders())), Submission())
    found: Aliases = {}
    for name in table.namespace.keys() & set(names) - cell.inputs.keys():
        if where := next(_places(table.namespace[name], cell), None):
            found[name] = where
    return found


def _places(value: Any, cell: Submission) -> Iterator[tuple[str, str | int]]:
    if type(value) is types.ModuleType:
        yield value.__name__, ""
    elif callable(value):
        module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
            yield module, name
    if cell.holder:
        yield from ((PAIRS, key) for key in [cell.holder.twins.keys.get(id(value))] if key)
        return
    for name, pairs in cell.tables.items():
        yield from ((name, key) for key, each in pairs.objects.items() if each is value)
