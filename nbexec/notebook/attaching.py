"""Mentions the jobs that no cell of this kernel is following, and claims their names on request."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.resident_plan import FetchPlan
from nbexec.cells.kernel.submissions import AttachedCell
from nbexec.cells.messages import read_input
from nbexec.client import resident_names, residents, search
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job
from nbexec.client.search import listed_id, listed_name
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.notebook import fetching, present
from nbexec.notebook.session import Session
from nbexec.serialization.kinds import quoted
from nbexec.store import JobFolder, JobRecord, Store, current_store, job_kinds
from nbexec.store.resident_files import ResidentFiles
from nbexec.system.units import shorten

_MOST_NAMED = 3


def attach(session: Session, target: Job | JobGroup) -> None:
    """Show the card. For a cell, also claim its names, and bring its variables when it has ended."""
    table, first = session.table, handles_of(target)[0].folder
    submission = session.submission_of(target)
    if job_kinds.of(first.record).keeps_variables:
        present.show(target, notes=_gains(first, attach_resident(session, first)))
        return
    if submission is None and (carrier := lasting_resident(first)):
        only = {*first.record.meta.sets, *first.record.meta.changes}
        present.show(target, notes=_gains(carrier, attach_resident(session, carrier, only)))
        return
    if not job_kinds.of(first.record).has_variables:
        present.show(target)
        return
    if submission is None:
        meta, source = first.record.meta, read_input(first)[0].source
        # One item of a sweep, attached by itself, brings its own values.
        limits = Limits(swept=tuple(meta.swept) if isinstance(target, JobGroup) else ())
        names = {*meta.sets, *meta.changes}
        submission = AttachedCell(names, source=source, limits=limits, cell=meta.cell, run=session.run)
        table.acknowledge([each for each in table.failures if each.id in (target.id, first.record.resubmits)])
    if submission.superseded or not table.is_pending(submission):
        session.take_on(submission, target)
    session.cards[target.id] = present.show(target)
    if session.depth and session.thread is threading.current_thread():
        session.collect()
        session.announce()
    else:
        session.collect_when_idle()


def lasting_resident(folder: JobFolder) -> JobFolder | None:
    """Return the resident that has this cell's variables.

    A cell's variables are best had from its resident, but a sweep's are only in its results.
    """
    record = folder.record
    if not (job_kinds.of(record).has_variables and "resident" in record.options) or record.group:
        return None
    if not (carrier := folder.store.folder(record.options["resident"])).exists():
        newest = resident_names.own(folder.store, record.options["on"])
    else:
        lasts = resident_names.last_of_each_line(folder.store, record.options["on"])
        line = resident_names.line_of(carrier)
        newest = next((each for each in lasts if resident_names.line_of(each) == line), None)
    return newest if newest and (not newest.outcome() or residents.save_of(newest)) else None


def attach_resident(session: Session, carrier: JobFolder, only: Collection[str] | None = None) -> list[str]:
    """Claim a resident's variables, or `only` some, and return their names."""
    pairings, name = session.pairings, carrier.record.name
    if not carrier.outcome():
        residents.adopt(carrier)
    with residents.visit(Options(on=name)) as visit:
        assert isinstance(visit, residents.ResidentVisit)
        is_current = visit.newest and visit.newest.id == carrier.id
        if is_current and visit.goes_on:
            pairing = pairings.for_visit(visit)
            pairings.started(pairing, visit)
            names = pairings.claim(pairing, visit, only)
            pairings.follow()
            if names:
                fetching.start(
                    session,
                    pairing,
                    lambda: FetchPlan(pairing, carrier.store.blobs, names, (), only_small=True),
                )
        else:
            names = pairings.take_ended(carrier)
    if session.depth:
        session.announce()
    return list(names)


def _gains(carrier: JobFolder, names: list[str]) -> list[str]:
    note = f"This kernel now has {shorten(quoted(names), 400)} from the resident {carrier.record.name!r}."
    return [note] if names else []


def whereabouts(session: Session, name: str) -> str:
    """Say how to get a variable that a job of this notebook has set for an earlier kernel, if one has."""
    with contextlib.suppress(NbexecError, OSError):
        store, memory = current_store(), session.memory
        entries = (each for each in reversed(memory.journal.entries()) if name in (*each.sets, *each.deletes))
        if not (entry := next(entries, None)) or not entry.job or memory.is_own(entry):
            return ""
        folder = store.folder(entry.job)
        record, outcome = folder.record, folder.outcome()
        if entry.resident and not record.group:
            return _on_a_resident(session, folder, name)
        if not (entry.resident or folder.dropped or (outcome and not outcome.result)):
            job = f"{listed_name(record)!r} of an earlier kernel {'set' if outcome else 'will set'}"
            how = f"`%jobs attach {listed_id(record)}` brings it, and `%jobs resume` all the notebook's."
            return f"The job {job} `{name}`. {how}"
    return ""


def _on_a_resident(session: Session, cell: JobFolder, name: str) -> str:
    """Name the last resident that has what this cell set. A later one of its name may not have kept that."""
    store, on = cell.store, cell.record.options["on"]
    lasting, first = lasting_resident(cell), store.folder(cell.record.options["resident"])
    if lasting and name in ResidentFiles(lasting).names():
        how = f"`%jobs attach {_key_of(lasting)}` brings it."
        return "" if session.pairings.has_used(on) else f"The resident {on!r} has `{name}`. {how}"
    for carrier in map(store.folder, store.index.find(f"resident:{on}") if first.exists() else ()):
        is_of_its_line = carrier.exists() and resident_names.line_of(carrier) == resident_names.line_of(first)
        is_saved = is_of_its_line and (outcome := carrier.outcome()) and outcome.result
        if is_saved and name in ResidentFiles(carrier).names():
            how = f"`%jobs attach {carrier.id}` brings it, as it was then."
            return f"An earlier resident {on!r} saved `{name}` when it ended. {how}"
        if carrier.id == first.id:
            break
    return ""


def _key_of(carrier: JobFolder) -> str:
    """Return its name, or its id if `%jobs attach` would take the name for another job's."""
    name = carrier.record.name
    return (
        name if re.fullmatch(r"[\w.-]+", name) and search.find(name).jobs[0].id == carrier.id else carrier.id
    )


def show_traceback(session: Session, usual: Callable[..., None], *args: Any, **options: Any) -> None:
    """Show a traceback as the shell's `usual` method does, and add to a NameError where the variable is."""
    error = sys.exc_info()[1]
    if type(error) is NameError and error.name:
        hint = fetching.explain_absence(session.table, error) or whereabouts(session, error.name)
        if hint not in str(error):
            error.args = (f"{error}. {hint}",)
    usual(*args, **options)


def mention(store: Store) -> str | None:
    running: dict[str, JobRecord] = {}
    ended: dict[str, JobRecord] = {}
    alive: dict[str, bool] = {}
    services: dict[str, str] = {}
    for folder in map(store.folder, store.ids() if store.check() else ()):
        with contextlib.suppress(NbexecError, OSError):
            kind = job_kinds.of(folder.record)
            if kind.keeps_variables and not folder.delivered and resident_names.is_of_this_notebook(folder):
                outcome = folder.outcome()
                if not outcome or outcome.notes.saved:
                    services[folder.record.name] = "has saved its variables" if outcome else "is alive"
            if folder.delivered or kind.is_service or kind.is_errand or folder.record.parent:
                continue
            record, outcome = folder.record, folder.outcome()
            if record.client not in alive:
                alive[record.client] = store.client_alive(record.client)
            if not alive[record.client] and not (outcome and outcome.is_void):
                (ended if outcome else running)[listed_id(record)] = record
    ended = {key: record for key, record in ended.items() if key not in running}
    kinds = {"unfinished": running, "never collected": ended}
    counts = [f"{len(found)} {kind}" for kind, found in kinds.items() if found]
    lines = [
        f"nbexec: the resident {name!r} {how}. See %jobs attach {name}." for name, how in services.items()
    ]
    if not counts:
        return "\n".join(lines) or None
    newest = sorted((running | ended).values(), key=lambda record: -record.created)
    named = [f"{listed_name(record)!r} ({listed_id(record)})" for record in newest[:_MOST_NAMED]]
    more = ", ..." if len(newest) > _MOST_NAMED else ""
    lines.append(
        f"nbexec: jobs from earlier kernels, {' and '.join(counts)}: {', '.join(named)}{more}. "
        "See %jobs, or %jobs attach NAME."
    )
    return "\n".join(lines)
