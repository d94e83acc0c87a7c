"""Mentions the jobs that no cell of this kernel is following, and claims their names on request."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbexec import job_kinds
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.submissions import AttachedCell
from nbexec.cells.messages import read_input
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job
from nbexec.client.search import listed_id, listed_name, oldest_first
from nbexec.errors import NbexecError
from nbexec.notebook import present
from nbexec.notebook.session import Session
from nbexec.store import JobRecord, Store, current_store

_MOST_NAMED = 3


def attach(session: Session, target: Job | JobGroup) -> None:
    """Show the card. For a cell, also claim its names, and bring its variables when it has ended."""
    table, first = session.table, handles_of(target)[0].folder
    submission = session.submission_of(target)
    if not job_kinds.of(first.record).has_variables:
        present.show(target)
        return
    if submission is None:
        meta, source = first.record.meta, read_input(first)[0].source
        # One item of a sweep, attached by itself, brings its own values.
        limits = Limits(swept=tuple(meta["swept"]) if isinstance(target, JobGroup) else ())
        names = {*meta["sets"], *meta["changes"]}
        submission = AttachedCell(names, source=source, limits=limits, cell=meta["cell"], run=session.run)
        table.acknowledge([each for each in table.failures if each.id in (target.id, first.record.resubmits)])
    if submission.superseded or not table.is_pending(submission):
        session.take_on(submission, target)
    session.cards[target.id] = present.show(target)
    if session.depth and session.thread is threading.current_thread():
        session.collect()
        session.announce()
    else:
        session.collect_when_idle()


def whereabouts(name: str) -> str:
    """Say how to get a variable that a job of another kernel has set, if one has."""
    with contextlib.suppress(NbexecError, OSError):
        store = current_store()
        for folder in reversed(oldest_first(store)):
            record, outcome = folder.record, folder.outcome()
            is_lost = folder.dropped or (outcome and not outcome.result)
            if name in record.meta.get("sets", ()) and record.client != store.client_id and not is_lost:
                job = f"{listed_name(record)!r} of an earlier kernel {'set' if outcome else 'will set'}"
                return f"The job {job} `{name}`. `%jobs attach {listed_id(record)}` brings it."
    return ""


def show_traceback(usual: Callable[..., None], *args: Any, **options: Any) -> None:
    """It stands in for the shell's method, and adds to a NameError where the variable is."""
    error = sys.exc_info()[1]
    if type(error) is NameError and error.name and (hint := whereabouts(error.name)) not in str(error):
        error.args = (f"{error}. {hint}",)
    usual(*args, **options)


def mention(store: Store) -> str | None:
    running: dict[str, JobRecord] = {}
    ended: dict[str, JobRecord] = {}
    alive: dict[str, bool] = {}
    for folder in map(store.folder, store.ids() if store.check() else ()):
        with contextlib.suppress(NbexecError, OSError):
            if folder.delivered or job_kinds.of(folder.record).is_service or folder.record.parent:
                continue
            record, outcome = folder.record, folder.outcome()
            if record.client not in alive:
                alive[record.client] = store.client_alive(record.client)
            if not alive[record.client] and not (outcome and outcome.is_void):
                (ended if outcome else running)[listed_id(record)] = record
    ended = {key: record for key, record in ended.items() if key not in running}
    kinds = {"unfinished": running, "never collected": ended}
    counts = [f"{len(found)} {kind}" for kind, found in kinds.items() if found]
    if not counts:
        return None
    newest = sorted((running | ended).values(), key=lambda record: -record.created)
    named = [f"{listed_name(record)!r} ({listed_id(record)})" for record in newest[:_MOST_NAMED]]
    more = ", ..." if len(newest) > _MOST_NAMED else ""
    return (
        f"nbexec: jobs from earlier kernels, {' and '.join(counts)}: {', '.join(named)}{more}. "
        "See %jobs, or %jobs attach NAME."
    )
