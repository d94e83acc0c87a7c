"""Turns a `%%submit` cell into a job, or rejoins the job that already does the same."""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from nbexec import config, job_kinds
from nbexec.cells import cache_key
from nbexec.cells.analysis import ipython_syntax, syntax
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.resident_plan import ResidentPlan
from nbexec.cells.kernel.submissions import AttachedCell, Submission
from nbexec.cells.messages import CellItem
from nbexec.client import residents
from nbexec.client.group import JobGroup, handles_of, jobs_of, submit_group
from nbexec.client.handle import JobHandle
from nbexec.client.job import Job, job_for
from nbexec.client.submission import Task, prepare, submit
from nbexec.client.watcher import watcher
from nbexec.errors import OptionError, SubmitError, suggest
from nbexec.functions import packing
from nbexec.job_context import randomness
from nbexec.notebook import attaching, debugging, everywhere, present, preview, rejoining, resuming, waits
from nbexec.notebook import flags as line_flags
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session, stopped_among, title_of
from nbexec.notebook.sweeps import Items, generator_warnings
from nbexec.notebook.waits import showing_progress
from nbexec.notebook.widgets import frontend
from nbexec.options import Options
from nbexec.serialization import cell_sources
from nbexec.serialization.exceptions import PackedError, blame, load_error
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Payload, current_store, digest

_FUTURES = __future__.annotations.compiler_flag
_LONGEST_LABEL = 40
_QUICK_S = 0.005  # a cell on a resident may end sooner than its card's widgets are made, and then needs none
_NOT_IN_KEYS = ("on", "idle", "resident", "given")  # so that a job of an earlier release is rejoined


def submit_cell(session: Session, line: str, source: str) -> None:
    table = session.table
    table.notice_writes()
    rerun = session.cell if table.earlier_runs(session.cell, session.run) else None
    if expanded := line_flags.names_expanded(line):
        waits.for_names(session, expanded, rerun)
    flags = line_flags.parse(line, table.namespace)
    if everywhere.is_one(source):
        raise SubmitError(everywhere.NOT_BOTH)
    _check_syntax(source)
    _submit(session, source, flags, rerun, frontend.cell_number())


def _run_again(
    session: Session, source: str, flags: Flags, job: Submission, number: int, limits: dict[str, Any]
) -> None:
    """Do what running the cell again would do, so that the job has the kernel's present objects."""
    flags = dataclasses.replace(flags, options={**flags.options, **limits, "hold": False}, wait=False)
    session.cell, session.run = job.cell, session.run + 1
    session.table.notice_writes()
    session.table.acknowledge([job])
    _submit(session, source, flags, job.cell, number)


def _submit(session: Session, source: str, flags: Flags, rerun: str | None, number: int) -> None:
    table = session.table
    options = prepare(config.resolve(flags.options))
    if options.on:
        residents.check(options)
    wait = _will_wait(flags, options)
    _check_names(session, flags, source)
    items = Items(session, flags.each, rerun)
    if flags.dry_run:
        preview.show(session, source, flags, options, items, rerun)
        return
    while True:
        with (
            showing_progress() as on_write,
            current_store().blobs.staging(on_write),
            residents.visit(options) as visit,
        ):
            packed = _PackedCell(session, source, flags, visit, items, rerun)
            submission = packed.submission
            if not (first := packed.wait_first):
                packed.sent.number = number
                if not submission.holder and rejoining.rejoin(session, submission, packed.sent, options):
                    note = f"Rejoined {submission.title}, which has the same code and inputs. No new job."
                    packed.notes.insert(0, note)
                    break
                if submission.holder or not (repeats := rejoining.repeated_upstream(session, submission)):
                    packed.start()
                    break
                first = functools.partial(_await_repeats, session, repeats)
        try:
            first()
        except KeyboardInterrupt as error:
            is_ours = "_render_traceback_" in vars(error)
            raise (
                error if is_ours else waits.stopped("Stopped waiting. This cell was not submitted.")
            ) from None
    older = [each for each in table.earlier_runs(session.cell, session.run) if each.id != submission.id]
    running = next((each.target for each in older if table.is_pending(each) and not each.superseded), None)
    table.supersede(submission)
    cell_sources.name(packed.sent.filename, number)
    if not submission.sweep:
        session.again[submission.id] = functools.partial(
            _run_again, session, source, flags, submission, number
        )
    imports = preview.loaded_imports(submission)
    table.namespace.update(imports)
    table.record_writes(list(imports))
    if packed.starts_resident and (carrier := session.pairings.carrier(submission.holder)):
        present.show_resident(job_for(carrier))
    elif submission.holder and not submission.sweep and len(submission.holder.pending()) == 1:
        submission.target.wait(timeout=_QUICK_S)
    card = present.show(submission.target, notes=packed.notes, superseded=running, wait=wait)
    session.cards[submission.id] = card
    if wait:
        _follow(session, submission)


def _check_syntax(source: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the job shows them
            for statement in ipython_syntax.parse(source).body:
                tree = ast.Module([statement], [])
                compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        number, lines = getattr(error, "lineno", None) or 0, source.lstrip("\n").splitlines()
        shown = f"\n    {lines[number - 1].strip()}" if 0 < number <= len(lines) else ""
        raise SubmitError(
            f"{type(error).__name__} on line {number}: {getattr(error, 'msg', error)}{shown}\n"
            "Nothing was submitted."
        ) from None


def _will_wait(flags: Flags, options: Options) -> bool:
    wait = config.wait_default() if flags.wait is None else flags.wait
    wait = frontend.is_headless() if wait is None else wait
    if wait and options.hold and not flags.dry_run:
        why = "Leave one out" if flags.wait else "Waiting is the default here, so add --no-wait"
        raise OptionError(f"--hold and --wait together would wait for ever. {why}.")
    return wait


def _check_names(session: Session, flags: Flags, source: str) -> None:
    table, usage = session.table, syntax.of_cell(source)
    known = {*table.namespace, *table.all_claims.names, *flags.swept}
    for flag, names in (("--in", flags.limits.also), ("--readonly", flags.limits.readonly)):
        for name in set(names) - known:
            raise OptionError(f"{flag} names `{name}`, which is not defined.{suggest(name, known)}")
    if usage.invisible or usage.stars:
        return  # it may set any name out of sight
    for name in set(flags.limits.out or ()) - known - usage.writes:
        if name not in source and not _set_by_functions(session, name):
            hint = suggest(name, usage.writes)
            raise OptionError(f"--out names `{name}`, which the cell never sets.{hint}")


def _set_by_functions(session: Session, name: str) -> bool:
    table = session.table
    pending = (syntax.of_definitions(submission.source).writes for submission in table.pending)
    return name in table.reach().add_names(table.namespace).writes.union(*pending)


def _await_repeats(session: Session, repeats: list[Submission]) -> None:
    for other in repeats:
        text = f"Waiting for {other.title}, to see if this cell can rejoin its job from an earlier kernel."
        waits.until_done(jobs_of(other.target), "This cell waits", text)
        session.collect(other)


def _label(source: str) -> str:
    lines = [line.strip() for line in source.splitlines() if line.strip()]
    telling = (line for line in lines if not line.startswith(("import ", "from ", "#", "%")))
    label = " ".join(next(telling, lines[0] if lines else "cell").split())
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


class _PackedCell:
    """It takes the snapshot at once. Unless an earlier job can be rejoined, `start` makes a job of it.

    If the cell needs something that only the kernel can hand on, it has no snapshot, but a `wait_first`.
    """

    starts_resident = False

    def __init__(
        self,
        session: Session,
        source: str,
        flags: Flags,
        visit: residents.Visit,
        items: Items,
        rerun: str | None,
    ) -> None:
        options = visit.options
        self._session, self._visit, self._options, self._items = session, visit, options, items
        self._store = store = current_store()
        items.pack(store.blobs)
        if isinstance(visit, residents.ResidentVisit):
            pairing = session.pairings.for_visit(visit)
            plan: Plan = ResidentPlan(pairing, visit.known, source, flags.limits, rerun, items.needed)
        else:
            plan = Plan(session.table, source, flags.limits, rerun, items.needed)
        self._plan, self.submission = plan, plan.cell
        self.wait_first = _obstacle(session, plan)
        if self.wait_first:
            return
        direct = (plan.reads - plan.usage.reads.keys()) | (plan.usage.needed & plan.reads)
        waits.check_reads(session, direct, plan.names - plan.usage.sure, plan.cell.holder)
        plan.packages |= items.packages
        self.sent, blobs = plan.snapshot(store.blobs, with_modules=True)
        self.wait_first = _obstacle(session, plan)  # pickling may have found more that it reads
        if self.wait_first:
            return
        context = packing.capture_context(store.blobs, options, plan.imports, plan.state, visit.known)
        self._blobs = (*context.payload.blobs, *blobs)
        self.sent.context, self.sent.context_key = context.payload.data, context.fingerprint
        self.sent.cache, self.sent.futures = options.cache, session.shell.compile.flags & _FUTURES
        self.sent.filename = f"<cell {digest(source.encode(errors='replace'))[:12]}>"
        submission = plan.cell
        submission.cell, submission.run = session.cell, session.run
        # Names of jobs are compared, not ids, since those are the same after a restart.
        after = tuple(job.record.name for job in options.after)
        fields = vars(dataclasses.replace(options, after=after)).items()
        asked = sorted(each for each in fields if each[0] not in _NOT_IN_KEYS)
        work = (source.strip(), flags.limits, items.digest(), context.fingerprint, asked)
        submission.key = "cell:" + digest(ascii((work, os.getcwd(), [])).encode())
        unlimited = [each for each in asked if each[0] not in resuming.LIMITS]
        self._resume_key = "resume:" + digest(ascii((*work[:3], unlimited, os.getcwd())).encode())
        self.notes = [*context.warnings, *preview.notes(plan)]
        for name in sorted(plan.usage.needed - session.table.namespace.keys() - vars(builtins).keys()):
            if not session.table.is_unsettled(name) and name not in flags.swept and not submission.holder:
                self.notes += filter(None, [attaching.whereabouts(name)])
        if submission.sweep and len(items) > 1:
            self.notes += generator_warnings(submission, session.table.namespace)

    def start(self) -> None:
        session, store, submission, sent = self._session, self._store, self.submission, self.sent
        content = self._plan.content_key(sent) if self._options.cache and not submission.upstream else None
        shared: bytes | str = sent.dumps()
        blobs = self._blobs
        if submission.sweep:
            shared = store.blobs.put(shared)
            blobs += (shared,)
        claims = submission.claims(session.table.namespace)
        meta = {"cell": submission.cell, "swept": list(submission.limits.swept), "sets": sorted(claims.names)}
        meta["changes"] = sorted({*claims.holders.values(), *claims.provisional} & set(sent.reads))
        needs = [job for other in submission.upstream for job in _with_own_needs(other)]
        tasks = []
        streams = randomness.next_streams(len(self._items), () if submission.sweep else sent.generators or ())
        for (item, own_blobs, of_item), stream in zip(self._items, streams, strict=True):
            data = CellItem(shared, item, of_item, stream).dumps()
            payload = Payload(data, tuple(dict.fromkeys((*blobs, *own_blobs))))
            key = content and cache_key.item_key(content, of_item)
            tasks.append(Task(job_kinds.CELL, payload, _label(submission.source), meta, needs, key, stream))
        if (self._options.time or self._options.mem or session.again) and not submission.holder:
            resumed = resuming.find(store, self._resume_key, sent, self._options)
            self.notes += [resumed.note] if resumed.note else []
            for task, checkpoint in zip(tasks, resumed.checkpoints, strict=False):
                task.checkpoint = checkpoint
        target: Job | JobGroup
        self.starts_resident = isinstance(self._visit, residents.ResidentVisit) and not self._visit.is_alive
        options = self._visit.start()
        if isinstance(self._visit, residents.ResidentVisit):
            session.pairings.started(submission.holder, self._visit)
        if submission.sweep:
            target = submit_group(tasks, options)
        else:
            target = job_for(submit(tasks, prepare(options))[0])
        if isinstance(self._plan, ResidentPlan):
            self._plan.commit()
        if self._plan.reach:
            submission.id = target.id
            session.table.note_use(title_of(target), self._plan.reach, submission)
        session.take_on(submission, target)
        with contextlib.suppress(OSError):
            for key in () if submission.holder else (submission.key, self._resume_key):
                store.index.add(key, jobs_of(target)[0].id)


def _obstacle(session: Session, plan: Plan) -> Callable[[], object] | None:
    """Return the wait that must come before the submit, if there is one."""
    waits.raise_failures(session, plan.blocks)
    if blocks := [block for block in plan.blocks if _must_end_first(plan, block.submission)]:
        return functools.partial(waits.for_first, session, blocks, waits.StopWatch())
    wanted = waits.next_fetch(session, plan.wanted())
    return functools.partial(waits.fetch, session, wanted) if wanted else None


def _must_end_first(plan: Plan, submission: Submission) -> bool:
    """A stop would cancel a job that followed."""
    return plan.must_end_first(submission) or bool(waits.being_stopped(handles_of(submission.target)))


def _with_own_needs(submission: Submission) -> list[JobHandle]:
    """The result of a job from another kernel is rebuilt from its own upstream jobs."""
    jobs = handles_of(submission.target)
    needs = jobs[0].record.needs if isinstance(submission, AttachedCell) else ()
    return [*(watcher.follow(jobs[0].folder.store.folder(job_id)) for job_id in needs), *jobs]


def _follow(session: Session, submission: Submission) -> None:
    jobs = jobs_of(submission.target)
    waits.refuse_if_held(jobs, "This cell waits for its job")
    try:
        with waits.interruptible():
            present.follow(submission.target, _at_breakpoint)
    except KeyboardInterrupt:
        raise waits.stopped() from None
    report = session.collect(submission)[submission]
    session.first_use(set(report.returned))
    session.announce()
    if all(job.state is JobState.DONE for job in jobs):
        return
    session.table.acknowledge([submission])
    first = handles_of(submission.target)[0]
    if stopped := stopped_among(handles_of(submission.target)):
        raise blame(waits.halted(first.folder.store.folder(min(stopped))), first.folder)
    if report.error and not submission.sweep and first.outcome and first.outcome.cause is not Cause.TIMEOUT:
        _raise_own(report.error, first.folder)
    raise waits.failure(submission)


def _at_breakpoint(job: Job) -> None:
    if frontend.is_headless() or not debugging.join(job):
        waits.refuse_if_held([job], "This cell waits for its job")


def _raise_own(packed: PackedError, folder: JobFolder) -> None:
    """Raise the cell's exception as a plain cell would, with the job's traceback and none of ours."""
    error = load_error(packed, current_store().blobs)
    is_group = hasattr(error, "exceptions")
    if isinstance(error, Exception) and not isinstance(error, SyntaxError) and not is_group:
        error.__cause__ = None
        with contextlib.suppress(AttributeError):
            vars(error)["_render_traceback_"] = lambda: packed[1]["traceback"].splitlines()
        raise blame(error, folder)
