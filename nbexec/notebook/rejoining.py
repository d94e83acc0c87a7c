"""Finds a job that already does what a submitted cell asks for, so that no new one is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from nbexec.cells.kernel.file_order import FileUse
from nbexec.cells.kernel.rejoining import tables_for
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import CellInput
from nbexec.client import lookup, proofs, search
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job, open_job
from nbexec.client.search import listed_id
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.notebook.session import Session, title_of
from nbexec.states import JobState
from nbexec.store import JobFolder, current_store
from nbexec.store import trace as traces
from nbexec.system.units import format_duration
from nbexec.worker.reuse import Purpose

_MOST_CANDIDATES = 8
_LONG_S = 30.0


class Rejoining(NamedTuple):
    has_rejoined: bool
    note: str = ""


def rejoin(session: Session, cell: SubmittedCell, sent: CellInput, options: Options) -> Rejoining:
    """Have the cell take over an earlier job that does the same. If one nearly does, say why not."""
    if options.refresh:
        return Rejoining(False)
    refusal = ""
    for older, target in _candidates(session, cell):
        folders = [job.folder for job in handles_of(target)]
        if {job.id for job in options.after} - set(folders[0].record.after):
            continue
        try:
            if not (tables := tables_for(folders[0], sent, cell.tables[INPUT])):
                continue
            proof = proofs.for_submit(current_store(), options)
            why = next(filter(None, (proof.objection(each, Purpose.REJOIN) for each in folders)), "")
        except Exception:
            continue  # inputs that cannot be compared are not known to be equal
        if why:
            refusal = (
                refusal or f"Did not rejoin {title_of(target)}, which has the same code and inputs: {why}."
            )
            continue
        cell.tables, attached = tables, session.submission_of(target)
        cell.unknown_files = FileUse.since_submit(folders[-1])
        is_free = attached and not session.table.downstream(attached)
        session.take_on(cell, target, attached if is_free else older)
        return Rejoining(
            True,
            f"Rejoined {cell.title}, which has the same code and inputs. No new job.{_caveat(folders[0])}",
        )
    return Rejoining(False, refusal)


def has_candidates(session: Session, cell: SubmittedCell) -> bool:
    return any(_candidates(session, cell))


def _caveat(folder: JobFolder) -> str:
    trace = traces.of(folder)
    if not trace or trace.is_whole or not trace.all_variables:
        return ""
    return (
        " If its compiled code or a program would now find a new file, or a changed one outside this "
        "folder, add --refresh."
    )


def repeated_upstream(session: Session, cell: SubmittedCell) -> list[Submission]:
    """After a restart, return the upstream jobs whose results tell if this cell's earlier job still fits."""
    store = current_store()
    own = [
        each
        for each in cell.upstream
        if not (each.is_part and each.host) and each.folders()[0].record.client == store.client_id
    ]
    if not own or not any(older is None for older, _ in _candidates(session, cell)):
        return []
    held = any(job.state is JobState.HELD for each in own for job in handles_of(each.target))
    return [] if held or any(len(store.index.find(each.key)) < 2 for each in own) else own


def repeats(cell: SubmittedCell) -> list[str]:
    """Say so if an earlier kernel has run this cell to its end, and that took long."""
    store = current_store()
    for folder in map(store.folder, store.index.find(cell.key)[:_MOST_CANDIDATES]):
        with contextlib.suppress(NbexecError):
            if folder.record.client == store.client_id:
                break  # it has been said, or the user runs the cell again on purpose
            ends = (
                [job.outcome for job in search.find(listed_id(folder.record)).jobs]
                if folder.record.group
                else [folder.outcome()]
            )
            if folder.dropped or not all(end and end.state is JobState.DONE for end in ends):
                continue
            if (seconds := sum(end.ended - (end.started or end.ended) for end in ends if end)) >= _LONG_S:
                job = listed_id(folder.record)
                return [
                    f"An earlier kernel ran this cell to its end, which took {format_duration(seconds)}. If "
                    f"its inputs are the same, cancel this run: `%jobs attach {job}` brings that result. "
                    "With --cache, a cell whose inputs are the same never runs twice."
                ]
    return []


def _candidates(session: Session, cell: SubmittedCell) -> Iterator[tuple[Submission | None, Job | JobGroup]]:
    table, store = session.table, current_store()
    for older in reversed(table.earlier_runs(cell.cell, cell.run)):
        if older.key == cell.key and table.is_pending(older) and _may_deliver(older.target):
            yield older, older.target
    taken = {folder.id for other in table.pending if other.key == cell.key for folder in other.folders()}
    found = []
    for folder in map(store.folder, store.index.find(cell.key)[:_MOST_CANDIDATES]):
        with contextlib.suppress(NbexecError):
            if not (folder.id in taken or folder.delivered or store.client_alive(folder.record.client)):
                found.append(folder)
    for folder in sorted(reversed(found), key=lambda each: each.record.meta.cell != cell.cell):
        with contextlib.suppress(NbexecError):
            group = folder.record.group
            target = lookup.get_group(group["id"]) if group else open_job(folder)
            if _may_deliver(target):
                yield None, target


def _may_deliver(target: Job | JobGroup) -> bool:
    return not any(job.ended and not (job.outcome and job.outcome.result) for job in handles_of(target))
