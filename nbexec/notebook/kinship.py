"""Finds the notebook that this one was renamed, moved or copied from, and takes over its journal.

The cells tell. Copying keeps a cell's id, and writing the same code in another notebook does not.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from nbexec.cells.analysis import ipython_syntax
from nbexec.store import digest, journal, notebooks
from nbexec.store.journal import Entry, Journal

_SHORTEST_ID = 6  # tools that strip a notebook number its cells from 0, so such ids tell nothing

_Cells = list[tuple[str, str]]  # each submitted cell's id, and the digest of its code


def code_of(source: str) -> str:
    """Return the digest of a cell's code, in which comments do not count."""
    return digest(ipython_syntax.essence(source).encode(errors="replace"))[:16]


def inherit(own: Journal) -> None:
    """Add to a journal what its notebook did under another path. A copy takes only its own cells' jobs."""
    path, run = own.notebook
    others = [
        each
        for each in journal.journals(own.store)
        if each.notebook.run == run and each.notebook.path != path and each.written > own.written
        if not own.written or not os.path.exists(each.notebook.path)
    ]
    if not (cells := _submitted_cells(path) if others else []):
        return
    shared = {each: _cells_in_common(path, cells, each) for each in others}
    other = max(others, key=lambda each: (shared[each], each.written))
    if not shared[other]:
        return
    known = {(each.job, each.turn) for each in own.entries() if each.job}
    entries = other.entries()
    start = next((at for at, each in enumerate(entries) if (each.job, each.turn) in known), None)
    if start is not None:  # it was itself taken over from this one
        entries = [each for each in entries[start:] if (each.job, each.turn) not in known]
    if os.path.exists(other.notebook.path):
        codes = {code for _, code in cells}
        own.add(each for each in entries if not each.job or each.code in codes)
    elif own.add(entries):
        other.remove()  # a new notebook may get that name


def _submitted_cells(path: str) -> _Cells:
    found = []
    for cell in notebooks.saved_cells(path):
        magic, _, body = cell.source.lstrip().partition("\n")
        if magic.split()[:1] == ["%%submit"]:
            found.append((cell.id if len(cell.id) >= _SHORTEST_ID else "", code_of(body)))
    return found


def _cells_in_common(own: str, cells: _Cells, other: Journal) -> int:
    """Count the other's cells that are surely these. Some front ends give a job no id, or not the file's."""
    latest: Sequence[Entry] = journal.latest(other.entries())
    ids, codes = {each for each, _ in cells if each}, {code for _, code in cells}
    if by_id := sum(each.cell in ids for each in latest):
        return by_id
    if not (alike := sum(each.code in codes for each in latest)):
        return 0
    path = other.notebook.path
    if not os.path.exists(path):
        return alike if alike > min(len(latest), len(cells)) / 2 else 0
    if ids:
        return alike if any(each[0] and each in cells for each in _submitted_cells(path)) else 0
    return alike if notebooks.saved_cells(path) == notebooks.saved_cells(own) else 0
