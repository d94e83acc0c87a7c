"""Jobs that no cell of this kernel is following: mentioning them, and claiming their names."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from nbexec import job_kinds
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.submissions import AttachedCell, FunctionValue
from nbexec.cells.messages import read_input
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job
from nbexec.errors import NbexecError
from nbexec.notebook import present
from nbexec.notebook.session import Session
from nbexec.states import JobState
from nbexec.store import JobFolder, Store

_MOST_NAMED = 3


def attach(session: Session, target: Job | JobGroup) -> None:
    """Show the card. For a cell, also claim its names, and bring its variables when it has ended."""
    table, first = session.table, handles_of(target)[0].folder
    entry = session.submission_of(target)
    if not job_kinds.of(first.record).has_variables:
        present.show(target)
        return
    if entry is None:
        meta, source = first.record.meta, read_input(first)[0].source
        # One item of a sweep, attached by itself, brings its own values.
        limits = Limits(swept=tuple(meta["swept"]) if isinstance(target, JobGroup) else ())
        names = {*meta["sets"], *meta["changes"]}
        entry = AttachedCell(names, source=source, limits=limits, cell=meta["cell"], run=session.run)
        table.acknowledge([each for each in table.failures if each.id in (target.id, first.record.resubmits)])
    if entry.superseded or not table.is_pending(entry):
        session.take_on(entry, target)
    session.cards[target.id] = present.show(target)
    if session.depth and session.thread is threading.current_thread():
        session.collect()
        session.announce()
    else:
        session.collect_when_idle()


def claim_result(session: Session, job: Job, name: str, card: Any) -> None:
    """A function's value will go to `name`, and until then cells that need the name wait."""
    session.cards[job.id] = card
    session.take_on(FunctionValue(name), job)
    session.collect_when_idle()


def mention(store: Store) -> str | None:
    """One line on the jobs that earlier kernels left behind. Nothing is unpickled."""
    running: dict[str, JobFolder] = {}
    ended: dict[str, JobFolder] = {}
    alive: dict[str, bool] = {}
    for folder in map(store.folder, store.ids() if store.check() else ()):
        with contextlib.suppress(NbexecError, OSError):
            if folder.delivered or job_kinds.of(folder.record).is_service or folder.record.parent:
                continue
            record, outcome = folder.record, folder.outcome()
            if record.client not in alive:
                alive[record.client] = store.client_alive(record.client)
            if not alive[record.client] and not (outcome and outcome.state is JobState.CANCELLED):
                (ended if outcome else running)[(record.group or {}).get("id", folder.id)] = folder
    ended = {key: folder for key, folder in ended.items() if key not in running}
    counts = [
        f"{len(found)} {how}" for how, found in (("unfinished", running), ("never collected", ended)) if found
    ]
    if not counts:
        return None
    newest = sorted((running | ended).items(), key=lambda item: -item[1].record.created)
    named = [
        f"{(f.record.group or {}).get('name', f.record.name)!r} ({key})" for key, f in newest[:_MOST_NAMED]
    ]
    more = ", ..." if len(newest) > _MOST_NAMED else ""
    return (
        f"nbexec: jobs from earlier kernels, {' and '.join(counts)}: {', '.join(named)}{more}. "
        "See %jobs, or %jobs attach NAME."
    )
