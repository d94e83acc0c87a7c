"""`%%submit`: from a cell to a job, or back to the job that already does the same."""

from __future__ import annotations
import __future__

import contextlib
import dataclasses
import os

from nbexec import config, job_kinds
from nbexec.cells import cache_key
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.submissions import AttachedCell, FunctionValue, Submission
from nbexec.cells.messages import CellItem
from nbexec.client import submission
from nbexec.client.group import JobGroup, handles_of, jobs_of, submit_group
from nbexec.client.handle import JobHandle
from nbexec.client.job import Job, job_for
from nbexec.client.submission import Task
from nbexec.client.watcher import watcher
from nbexec.functions import packing
from nbexec.job_context import randomness
from nbexec.notebook import checks, present, preview, rejoining, sweeps, waits
from nbexec.notebook import flags as line_flags
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session, title_of
from nbexec.notebook.submit_progress import showing_progress
from nbexec.options import Options
from nbexec.serialization.exceptions import PackedError, load_error
from nbexec.states import JobState
from nbexec.store import Payload, current_store, digest

_FUTURES = __future__.annotations.compiler_flag
_LONGEST_LABEL = 40


def submit_cell(session: Session, line: str, source: str) -> None:
    table = session.table
    table.notice_writes()
    rerun = session.cell if table.earlier_runs(session.cell, session.run) else None
    if expanded := line_flags.names_expanded(line):
        waits.for_names(session, expanded, rerun)
    flags = line_flags.parse(line, table.namespace)
    checks.check_syntax(source)
    options = submission.prepare(config.resolve(flags.options))
    wait = checks.will_wait(flags, options)
    checks.check_names(session, flags, source)
    items = sweeps.Items(session, flags.each, rerun)
    if flags.dry_run:
        preview.show(session, source, flags, options, items, rerun)
        return
    while True:
        with showing_progress() as on_write, current_store().blobs.staging(on_write):
            submit = _Submit(session, source, flags, options, items, rerun)
            entry = submit.cell
            if rejoining.rejoin(session, entry, submit.sent, options):
                note = f"Rejoined {entry.title}, which has the same code and inputs. No new job."
                submit.notes.insert(0, note)
                break
            if not (repeats := rejoining.repeated_upstream(session, entry)):
                submit.start()
                break
        _await_repeats(session, repeats)
    older = [each for each in table.earlier_runs(session.cell, session.run) if table.is_pending(each)]
    running = next((each.target for each in older if not each.superseded and each.id != entry.id), None)
    table.supersede(entry)
    table.record_writes(preview.bind_loaded_imports(entry, table.namespace))
    session.cards[entry.id] = present.show(entry.target, notes=submit.notes, superseded=running, wait=wait)
    if wait:
        _follow(session, entry)


def _await_repeats(session: Session, repeats: list[Submission]) -> None:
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
    """Takes the snapshot at once. Unless an earlier job can be rejoined, `start` makes a job of it."""

    def __init__(
        self,
        session: Session,
        source: str,
        flags: Flags,
        options: Options,
        items: sweeps.Items,
        rerun: str | None,
    ) -> None:
        self._session, self._options, self._items = session, options, items
        self._store = store = current_store()
        table = session.table
        items.pack(store.blobs)
        self._plan = plan = _plan(session, source, flags, rerun, items.needed)
        self.sent, blobs = plan.snapshot(store.blobs)
        waits.raise_failures(session, plan.blocks)
        context = packing.capture_context(store.blobs, options, plan.imports)
        self._blobs = (*context.payload.blobs, *blobs)
        self.sent.context, self.sent.context_key = context.payload.data, context.fingerprint
        self.sent.cache, self.sent.futures = options.cache, session.shell.compile.flags & _FUTURES
        self.sent.filename = f"<cell {digest(source.encode(errors='replace'))[:12]}>"
        entry = self.cell = plan.cell
        entry.cell, entry.run = session.cell, session.run
        # Names of jobs are compared, not ids, since those are the same after a restart.
        asked = dataclasses.replace(options, after=tuple(job.record.name for job in options.after))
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
            self.notes += sweeps.copied_generators(entry, table.namespace)

    def start(self) -> None:
        session, store, entry, sent = self._session, self._store, self._plan.cell, self.sent
        namespace = session.table.namespace
        content = self._plan.content_key(sent) if self._options.cache and not entry.upstream else None
        shared: bytes | str = sent.dumps()
        blobs = self._blobs
        if entry.sweep:
            shared = store.blobs.put(shared)
            blobs += (shared,)
        claims = entry.claims(namespace)
        meta = {"cell": entry.cell, "swept": list(entry.limits.swept), "sets": sorted(claims.names)}
        meta["changes"] = sorted({*claims.holders.values(), *claims.provisional} & set(sent.reads))
        needs = [job for other in entry.upstream for job in _with_own_needs(other)]
        tasks = []
        streams = randomness.next_streams(len(self._items))
        for (item, own_blobs, of_item), stream in zip(self._items, streams, strict=True):
            data = CellItem(shared, item, of_item, stream).dumps()
            payload = Payload(data, tuple(dict.fromkeys((*blobs, *own_blobs))))
            key = content and cache_key.item_key(content, of_item)
            tasks.append(Task(job_kinds.CELL, payload, _label(entry.source), meta, needs, key, stream))
        target: Job | JobGroup
        if entry.sweep:
            target = submit_group(tasks, self._options)
        else:
            target = job_for(submission.submit(tasks, submission.prepare(self._options))[0])
        if self._plan.reach:
            entry.id = target.id
            session.table.note_use(title_of(target), self._plan.reach, entry)
        session.take_on(entry, target)
        with contextlib.suppress(OSError):
            store.index.add(entry.key, jobs_of(target)[0].id)


def _plan(session: Session, source: str, flags: Flags, rerun: str | None, needed: set[str]) -> Plan:
    while True:
        plan = Plan(session.table, source, flags.limits, rerun, needed)
        waits.raise_failures(session, plan.blocks)
        # A function job's value has no twin in a later job, so it has to pass through the kernel.
        if not (
            names := [block.name for block in plan.blocks if isinstance(block.submission, FunctionValue)]
        ):
            break
        waits.for_names(session, names, rerun)
    usage = plan.usage
    waits.check_reads(
        session, plan.reads - usage.reads.keys() | usage.needed & plan.reads, plan.names - usage.sure
    )
    return plan


def _with_own_needs(entry: Submission) -> list[JobHandle]:
    """The result of a job from another kernel is rebuilt from its own upstream jobs."""
    jobs = handles_of(entry.target)
    needs = jobs[0].record.needs if isinstance(entry, AttachedCell) else ()
    return [*(watcher.follow(jobs[0].folder.store.folder(job_id)) for job_id in needs), *jobs]


def _follow(session: Session, entry: Submission) -> None:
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
    session.table.acknowledge([entry])
    if report.error and not entry.sweep:
        _raise_own(report.error)
    raise waits.failure(entry)


def _raise_own(packed: PackedError) -> None:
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
