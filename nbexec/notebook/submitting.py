"""`%%submit`: from a cell to a job, or back to the job that already does the same."""

from __future__ import annotations
import __future__

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Iterator
from typing import Any

from nbexec import config, environment
from nbexec.cells import cache_key
from nbexec.cells.job_namespace import canonical_table
from nbexec.cells.kernel import rejoining
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.submissions import Entry
from nbexec.cells.loaded_result import INPUT
from nbexec.client import lookup, submission
from nbexec.client.group import JobGroup, jobs_of
from nbexec.client.job import Job, open_job
from nbexec.client.submission import Task
from nbexec.errors import NbexecError
from nbexec.functions import packing
from nbexec.job_context import randomness
from nbexec.notebook import checks, present, preview, sweeps, waits
from nbexec.notebook import flags as line_flags
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session, title_of
from nbexec.notebook.submit_progress import showing_progress
from nbexec.options import Options
from nbexec.serialization.results import load_error
from nbexec.states import JobState
from nbexec.store import JobFolder, Payload, current_store, digest

_FUTURES = __future__.annotations.compiler_flag
_LONGEST_LABEL = 40
_MOST_CANDIDATES = 8


def submit_cell(session: Session, line: str, source: str) -> None:
    name_table = session.name_table
    name_table.notice_writes()
    again = session.cell if name_table.of_cell(session.cell, session.run) else None
    if expanded := line_flags.names_expanded(line):
        waits.for_names(session, expanded, again)
    flags = line_flags.parse(line, name_table.namespace)
    checks.check_syntax(source)
    options = submission.prepare(config.resolve(flags.options))
    wait = checks.will_wait(flags, options)
    checks.check_names(session, flags, source)
    items = sweeps.Items(session, flags.each, again)
    if flags.dry_run:
        preview.show(session, source, flags, options, items, again)
        return
    while True:
        with showing_progress() as on_write, current_store().blobs.staging(on_write):
            submit = _Submit(session, source, flags, options, items, again)
            entry = submit.rejoin()
            repeats = [] if entry else submit.repeated_upstream()
            if not repeats:
                entry = entry or submit.start()
                break
        _await_repeats(session, repeats)
    older = [each for each in name_table.of_cell(session.cell, session.run) if each in name_table.pending]
    running = [each.target for each in older if not each.superseded and each.target is not entry.target]
    name_table.supersede(entry)
    name_table.wrote(preview.bind_loaded_imports(entry, name_table.namespace))
    entry.card = present.show(
        entry.target, notes=submit.notes, superseded=next(iter(running), None), wait=wait
    )
    if wait:
        _follow(session, entry)


def _await_repeats(session: Session, repeats: list[Entry]) -> None:
    for other in repeats:
        text = f"Waiting for {other.title}, to see if this cell can rejoin its job from an earlier kernel."
        try:
            waits.until_done(jobs_of(other.target), "This cell waits", text)
        except KeyboardInterrupt:
            raise waits.stopped("Stopped waiting. This cell was not submitted.") from None
        session.collect(other)


def _label(source: str) -> str:
    lines = [line.strip() for line in source.splitlines() if line.strip()]
    telling = (line for line in lines if not line.startswith(("import ", "from ", "#", "%")))
    label = " ".join(next(telling, lines[0] if lines else "cell").split())
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


class _Submit:
    """Takes the snapshot at once; then either `rejoin` or `start` makes an entry of it."""

    def __init__(
        self,
        session: Session,
        source: str,
        flags: Flags,
        options: Options,
        items: sweeps.Items,
        again: str | None,
    ) -> None:
        self._session, self._options, self._items = session, options, items
        self._store = store = current_store()
        name_table = session.name_table
        items.pack(store.blobs)
        self._plan = plan = _plan(session, source, flags, again, items.needed)
        self._sent, blobs = plan.snapshot(store.blobs)
        waits.raise_failures(session, plan.blocks)
        context = packing.capture_context(store.blobs, options, plan.imports)
        self._blobs = (*context.payload.blobs, *blobs)
        self._sent |= {
            "context": context.payload.data,
            "modules": context.fingerprint,
            "cache": options.cache,
            "futures": session.shell.compile.flags & _FUTURES,
            "filename": f"<cell {digest(source.encode(errors='replace'))[:12]}>",
        }
        entry = plan.entry
        entry.cell, entry.run = session.cell, session.run
        # Names of jobs are compared, not ids, since those are the same after a restart.
        asked = dataclasses.replace(options, after=tuple(job.name for job in options.after))
        work = (
            source.strip(),
            flags.limits,
            items.digest(),
            context.fingerprint,
            sorted(vars(asked).items()),
        )
        entry.key = "cell:" + digest(ascii((work, os.getcwd(), sorted(session.seeds.items()))).encode())
        self.notes = [*context.warnings, *preview.notes(plan)]
        if entry.sweep and len(items) > 1:
            self.notes += sweeps.copied_generators(entry, name_table.namespace)

    def rejoin(self) -> Entry | None:
        entry = self._plan.entry
        for older, target in self._candidates():
            first = jobs_of(target)[0]._folder
            if {job.id for job in self._options.after} - set(first.record.after):
                continue
            try:
                if not _same_environment(first):
                    continue
                tables = rejoining.tables_for(first, self._sent, entry.tables[INPUT])
            except Exception:
                continue  # inputs that cannot be compared are not known to be equal
            if tables is None:
                continue
            entry.tables = tables
            attached = self._session.entry_of(target)
            if attached and not any(attached in other.upstream for other in self._session.name_table.pending):
                older = attached
            if older:  # later jobs refer to this very entry
                kept = {name: getattr(older, name) for name in ("target", "title", "folders")}
                vars(older).update(vars(entry), **kept)
                entry = older
            self._session.take_on(entry, target)
            self.notes.insert(
                0, f"Rejoined {title_of(target)}, which has the same code and inputs. No new job."
            )
            return entry
        return None

    def repeated_upstream(self) -> list[Entry]:
        """After a restart: the upstream jobs whose results tell if this cell's earlier job still fits."""
        store = self._store
        own = [e for e in self._plan.entry.upstream if e.folders()[0].record.client == store.client_id]
        if not own or not any(older is None for older, _ in self._candidates()):
            return []
        held = any(job.state is JobState.HELD for each in own for job in jobs_of(each.target))
        return [] if held or any(len(store.index.find(each.key)) < 2 for each in own) else own

    def _candidates(self) -> Iterator[tuple[Entry | None, Job | JobGroup]]:
        session, store, entry = self._session, self._store, self._plan.entry
        for older in reversed(session.name_table.of_cell(entry.cell, entry.run)):
            if older.key == entry.key and older in session.name_table.pending and _may_deliver(older.target):
                yield older, older.target
        taken = {
            folder.id
            for other in session.name_table.pending
            if other.key == entry.key
            for folder in other.folders()
        }
        found = []
        for job_id in store.index.find(entry.key)[:_MOST_CANDIDATES]:
            with contextlib.suppress(NbexecError):
                folder = store.folder(job_id)
                if (
                    job_id not in taken
                    and not folder.delivered
                    and not store.client_alive(folder.record.client)
                ):
                    found.append(folder)
        for folder in sorted(reversed(found), key=lambda each: each.record.meta.get("cell") != entry.cell):
            with contextlib.suppress(NbexecError):
                group = folder.record.group
                target = lookup.get_group(group["id"]) if group else open_job(folder)
                if _may_deliver(target):
                    yield None, target

    def start(self) -> Entry:
        session, store, entry, sent = self._session, self._store, self._plan.entry, self._sent
        namespace = session.name_table.namespace
        content = self._content_key() if self._options.cache and not entry.upstream else None
        shared: bytes | str = pickle.dumps(sent, 5)
        blobs = self._blobs
        if entry.sweep:
            shared = store.blobs.put(shared)
            blobs += (shared,)
        claims = entry.claims(namespace)
        meta = {"cell": entry.cell, "swept": list(entry.limits.swept), "sets": sorted(claims.names)}
        meta["changes"] = sorted({*claims.holders.values(), *claims.provisional} & set(sent["reads"]))
        needs = [job for other in entry.upstream for job in _with_own_needs(other)]
        tasks = []
        streams = randomness.next_streams(len(self._items))
        for (item, own_blobs, of_item), stream in zip(self._items, streams, strict=True):
            data = pickle.dumps({"shared": shared, "item": item, "digest": of_item, "stream": stream}, 5)
            payload = Payload(data, tuple(dict.fromkeys((*blobs, *own_blobs))))
            key = content and cache_key.item_key(content, of_item)
            tasks.append(Task("cell", payload, _label(entry.source), meta, needs, key, stream))
        target: Job | JobGroup
        target = (
            submission.submit_group(tasks, self._options)
            if entry.sweep
            else submission.submit_task(tasks[0], self._options)
        )
        if self._plan.reach and session.name_table.pending:
            session.name_table.note_use(title_of(target), self._plan.reach, entry)
        session.take_on(entry, target)
        with contextlib.suppress(OSError):
            store.index.add(entry.key, jobs_of(target)[0].id)
        return entry

    def _content_key(self) -> str:
        entry, namespace = self._plan.entry, self._session.name_table.namespace
        fingerprint = cache_key.fingerprint(self._sent, namespace, namespace)
        keys = {id(value): key for key, value in entry.tables[INPUT].objects.items()}
        self._sent["canonical"] = [keys.get(id(value), -1) for value in fingerprint.objects]
        entry.tables |= canonical_table(self._sent["canonical"], entry.tables[INPUT])
        return fingerprint.digest()


def _plan(session: Session, source: str, flags: Flags, again: str | None, needed: set[str]) -> Plan:
    while True:
        plan = Plan(session.name_table, source, flags.limits, again, needed)
        waits.raise_failures(session, plan.blocks)
        # A function job's value has no twin in a later job, so it has to pass through the kernel.
        if not (names := [block.name for block in plan.blocks if block.entry.into]):
            break
        waits.for_names(session, names, again)
    usage = plan.usage
    coming = session.name_table.everything.names
    waits.check_reads(
        session,
        (plan.reads - usage.reads.keys() | usage.needed & plan.reads) - coming,
        plan.names - coming - usage.sure,
    )
    return plan


def _same_environment(folder: JobFolder) -> bool:
    """Another kernel may lack a variable only because it had not imported the library that sets it."""
    then, ours = folder.read_environment().kernel, folder.record.client == folder.store.client_id
    now = environment.changed_since_import()
    return all(then.get(name, None if ours else value) == value for name, value in now.items())


def _may_deliver(target: Job | JobGroup) -> bool:
    return not any(
        job.done() and not getattr(job._tracked.scan.outcome, "result", None) for job in jobs_of(target)
    )


def _with_own_needs(entry: Entry) -> list[Job]:
    """The result of a job from another kernel is rebuilt from its own upstream jobs."""
    jobs = list(jobs_of(entry.target))
    folder = jobs[0]._folder
    return [*(open_job(folder.store.folder(i)) for i in folder.record.needs if entry.detached), *jobs]


def _follow(session: Session, entry: Entry) -> None:
    jobs = jobs_of(entry.target)
    waits.refuse_if_held(jobs, "This cell waits for its job")
    try:
        with waits.interruptible():
            present.follow(entry.target)
    except KeyboardInterrupt:
        raise waits.stopped() from None
    report = session.collect(entry)[entry]
    session.first_use(set(report.returned))
    session.announce()
    if all(job.state is JobState.DONE for job in jobs):
        return
    waits.forgive(session, [entry])
    if report.error and not entry.sweep:
        _raise_own(report.error)
    raise waits.failure(entry)


def _raise_own(packed: Any) -> None:
    """The cell's exception as a plain cell would raise it, with the job's traceback and none of ours."""
    error = load_error(packed, current_store().blobs)
    if (
        isinstance(error, Exception)
        and not isinstance(error, SyntaxError)
        and not hasattr(error, "exceptions")
    ):
        error.__cause__ = None
        with contextlib.suppress(AttributeError):
            vars(error)["_render_traceback_"] = lambda: packed[1]["traceback"].splitlines()
        raise error
