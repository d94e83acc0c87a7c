"""Jobs that no cell of this kernel is following: mentioning them, and claiming their names."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from nbexec.cells.job_namespace import read_input
from nbexec.cells.kernel.claims import Claims, Limits
from nbexec.cells.kernel.submissions import Entry
from nbexec.client.group import JobGroup, jobs_of
from nbexec.client.job import Job
from nbexec.errors import NbexecError
from nbexec.notebook import present
from nbexec.notebook.session import Session
from nbexec.states import JobState
from nbexec.store import JobFolder, Store

_MOST_NAMED = 3


def attach(session: Session, target: Job | JobGroup) -> None:
    """Show the card. For a cell, also claim its names, and bring its variables when it has ended."""
    name_table, first = session.name_table, jobs_of(target)[0]._folder
    entry = session.entry_of(target)
    if first.record.kind != "cell":
        present.show(target)
        return
    if entry is None:
        meta, sent = first.record.meta, read_input(first)[0]
        names = {*meta["sets"], *meta["changes"]}
        # One item of a sweep, attached by itself, brings its own values.
        limits = Limits(swept=tuple(meta["swept"]) if isinstance(target, JobGroup) else ())
        entry = Entry(sent["source"], limits, fixed_claims=Claims(names), cell=meta["cell"], run=session.run)
        name_table.failures = [
            each for each in name_table.failures if each.target.id not in (target.id, first.record.resubmits)
        ]
    if entry.superseded or entry not in name_table.pending:
        entry.superseded = False
        session.take_on(entry, target)
    entry.card = present.show(target)
    if session.depth and session.thread is threading.current_thread():
        session.collect()
        session.announce()
    else:
        session.collect_when_idle()


def claim_result(session: Session, job: Job, name: str, card: Any) -> None:
    """A function's value will go to `name`, and until then cells that need the name wait."""
    entry = Entry("", fixed_claims=Claims({name}, {name}), into=name, card=card)
    session.take_on(entry, job)
    session.collect_when_idle()


def mention(store: Store) -> str | None:
    """One line on the jobs that earlier kernels left behind. Nothing is unpickled."""
    running: dict[str, JobFolder] = {}
    ended: dict[str, JobFolder] = {}
    alive: dict[str, bool] = {}
    for folder in map(store.folder, store.ids() if store.check() else ()):
        with contextlib.suppress(NbexecError, OSError):
            if folder.delivered or folder.record.kind == "pilot" or folder.record.parent:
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
