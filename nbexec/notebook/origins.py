"""Describes a submitted cell's code and inputs, for its job's record."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from nbexec.cells.kernel.name_states import Pending, Remote
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.planning import Plan
from nbexec.client.provenance import Origin
from nbexec.notebook.sweeps import Items
from nbexec.objects import descriptions


def of_cell(table: NameTable, plan: Plan, items: Items) -> Iterator[Origin]:
    """Yield the origin of each item's job. Call it once the plan has its snapshot."""
    cell, names = (
        plan.cell,
        sorted((plan.reads | plan.needed) - plan.left_out.keys() - {*plan.cell.limits.swept}),
    )
    elsewhere = (Pending, Remote) if cell.upstream or cell.holder else Remote
    coming = [name for name in names if table.is_unsettled(name) and isinstance(table.state(name), elsewhere)]
    here = {name: cell.inputs[name] for name in names if name in cell.inputs and name not in coming}
    shared = descriptions.describe_all(here) | {name: dict(descriptions.PENDING) for name in coming}
    made_by = {name: job for name in shared if (job := _maker(table, name))}
    by_flag = [
        [dict(zip(swept, map(descriptions.describe_swept, row), strict=True)) for row in rows]
        for swept, rows in items.values.items()
    ]
    for parts in itertools.product(*by_flag):
        own = {name: each for part in parts for name, each in part.items()}
        yield Origin(cell.source, own | shared, made_by)


def _maker(table: NameTable, name: str) -> str:
    state = table.state(name)
    return state.submission.id if isinstance(state, Pending) else table.makers.of(name)
