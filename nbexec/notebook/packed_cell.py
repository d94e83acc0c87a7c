"""Takes the snapshot of a submitted cell, and makes a job of it."""

from __future__ import annotations
import __future__

import builtins
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbexec.cells import cache_key
from nbexec.cells.analysis import footprint, ipython_syntax, named_files
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import Block
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.remembered import Remembered
from nbexec.cells.kernel.resident_plan import FetchPlan, ResidentPlan
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import AttachedCell, Submission
from nbexec.cells.messages import CellItem
from nbexec.client import remote_inputs, residents
from nbexec.client.group import JobGroup, handles_of, jobs_of, submit_group
from nbexec.client.handle import JobHandle
from nbexec.client.job import Job, job_for
from nbexec.client.submission import Task, prepare, submit
from nbexec.client.watcher import watcher
from nbexec.configuration import secrets
from nbexec.configuration.options import Options
from nbexec.functions import packing
from nbexec.job_context import randomness
from nbexec.job_context.shipping import Named
from nbexec.notebook import attaching, fetching, origins, preview, resuming, waits
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session, title_of
from nbexec.notebook.sweeps import Items, generator_warnings
from nbexec.objects.reach import Reach
from nbexec.store import Meta, Payload, current_store, digest, job_kinds, layout
from nbexec.worker.reuse import Basis

_FUTURES = __future__.annotations.compiler_flag
_LONGEST_LABEL = 40
_LEAST_LIMIT = 4096
_NOT_IN_KEYS = (
    "on",
    "idle",
    "resident",
    "given",
    "sync",
    "refresh",
    "notify",
    *layout.OPTIONS,
)  # so that an older job is rejoined
_IN_KEYS_IF_SET = ("container", "steps", "keep_going")  # likewise
# These say how a job gets its turn, and do not change the result of one that has succeeded.
_ONLY_SCHEDULING = {"name", "backend", "pilot", "queue", "account", "cpus", "mem", "time"}
_ONLY_SCHEDULING |= {"after", "hold", "retries", "steps", "cache", "limit", "keep_going"}


def _label(source: str) -> str:
    lines = [line.strip() for line in source.splitlines() if line.strip()]
    telling = (line for line in lines if not line.startswith(("import ", "from ", "#", "%")))
    label = " ".join(next(telling, lines[0] if lines else "cell").split())
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


def _entry_basis(work: tuple[object, ...], asked: Sequence[tuple[Any, ...]], home: str) -> dict[str, str]:
    """Return a digest of each thing that a job is given besides code and inputs, wherever the project is."""
    scheduling = [each for each in asked if each[0] in _ONLY_SCHEDULING]
    parts = dict(zip(("flags", "items", "context"), work, strict=True))
    parts |= {"options": [each for each in asked if each not in scheduling], "scheduling": scheduling}
    parts["folder"] = os.getcwd()
    here = ascii(os.path.realpath(home))[1:-1]
    return {key: digest(ascii(part).replace(here, ".").encode())[:12] for key, part in parts.items()}


class PackedCell:
    """Takes a cell's snapshot at once, unless it must `wait_first`. Then `start` makes a job of it."""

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
        self._plan = plan = self._make_plan(source, flags.limits, rerun, items.needed)
        self.submission, plan.host = plan.cell, options.host
        self.residents = plan.residents
        self.wait_first = _obstacle(session, plan, options.host)
        if self.wait_first:
            return
        direct = (plan.reads - plan.usage.reads.keys()) | (plan.usage.needed & plan.reads)
        waits.check_reads(session, direct, plan.names - plan.usage.sure, plan.cell.holder)
        plan.packages |= items.packages
        self.sent, blobs = plan.snapshot(store.blobs, with_modules=True)
        self.wait_first = _obstacle(session, plan, options.host)  # pickling may have found more that it reads
        if self.wait_first:
            return
        self._files = self._named_files()
        context = packing.capture_context(
            store.blobs, options, plan.imports, plan.state, visit.known, self._files
        )
        self._meta = context.meta | visit.meta
        self._blobs = (*context.payload.blobs, *blobs)
        self.sent.context, self.sent.context_key = context.payload.data, context.fingerprint
        self.sent.cache, self.sent.futures = options.cache, session.shell.compile.flags & _FUTURES
        self.sent.filename = f"<cell {digest(source.encode(errors='replace'))[:12]}>"
        submission = plan.cell
        explicit = set(options.after)
        submission.tentative = {
            each for each in submission.tentative if explicit.isdisjoint(handles_of(each.target))
        }
        submission.cell, submission.run = session.cell, session.run
        # Names of jobs are compared, not ids, since those are the same after a restart.
        after = tuple(job.record.name for job in options.after)
        fields = vars(dataclasses.replace(options, after=after)).items()
        fields = {key: value for key, value in fields if value or key not in _IN_KEYS_IF_SET}.items()
        asked = sorted(each for each in fields if each[0] not in _NOT_IN_KEYS)
        asked += [("ranks", spread, flags.limits.gather)] if (spread := layout.of(vars(options))) else []  # type: ignore[list-item]
        work = (ipython_syntax.essence(source), flags.limits, items.digest(), context.fingerprint, asked)
        submission.key = "cell:" + digest(ascii((work, os.getcwd(), [])).encode())
        self.entry_basis = _entry_basis(
            (*work[1:3], context.without_modules), asked, session.shell.starting_dir
        )
        self._basis = Basis.of(*work[:2], context=context.fingerprint)
        self._meta.items = work[2]
        self.notes = [*context.warnings, *preview.notes(plan)]
        for name in sorted(plan.usage.needed - session.table.namespace.keys() - vars(builtins).keys()):
            if not session.table.is_unsettled(name) and name not in flags.swept and not submission.holder:
                self.notes += filter(None, [attaching.whereabouts(session, name)])
        if submission.sweep and len(items) > 1:
            self.notes += generator_warnings(submission, session.table.namespace)

    def _named_files(self) -> Named:
        cell, namespace, store = self.submission, self._session.table.namespace, self._store
        upstream = [job for each in cell.upstream for job in handles_of(each.target)[:1]]
        if not remote_inputs.may_matter(store, self._options, upstream):
            return Named()
        inputs = [*map(namespace.get, self._plan.names), *self._items.values.values()]
        named = named_files.of_cell(
            cell.outside, Reach(namespace, namespace).add(inputs), inputs, self._plan.usage.strings
        )
        remote_inputs.bring_files(store, self._options, named.reads | named.words)
        return named

    def _make_plan(self, source: str, limits: Limits, rerun: str | None, needed: set[str]) -> Plan:
        return Plan(self._session.table, source, limits, rerun, needed)

    def ask_residents(self) -> bool:
        """Have residents put the inputs that they hold into the store. Return False if one has ended."""
        for pairing in self._plan.residents:
            plan = functools.partial(FetchPlan.for_plan, pairing, self._store.blobs, self._plan)
            if not (fetch := fetching.start(self._session, pairing, plan)):
                return False
            self._plan.follow_fetch(fetch, self.sent)
        return True

    def wait_for_inputs(self, rerun: str | None) -> None:
        """Wait until the kernel has all that the cell reads."""
        waits.for_names(self._session, self._plan.names, rerun)

    def skip_streams(self) -> None:
        """Count the random streams that a new job would have had, since the cell has taken an earlier one."""
        self._next_streams()

    def _next_streams(self) -> list[str]:
        exact = () if self.submission.sweep else self.sent.generators or ()
        return randomness.next_streams(len(self._items), exact)

    @property
    def work(self) -> str:
        return self._basis.work

    @property
    def needed(self) -> set[str]:
        """Return the globals of the functions among its inputs and items."""
        return self._plan.needed | self._items.needed

    def start(self) -> None:
        session, submission = self._session, self.submission
        target = self._submit(self._tasks())
        if self._plan.reach:
            submission.id = target.id
            session.table.note_use(title_of(target), self._plan.reach, submission)
        session.take_on(submission, target)

    def _tasks(self) -> list[Task]:
        session, store, submission, sent = self._session, self._store, self.submission, self.sent
        content = self._plan.content_key(sent) if self._options.cache and not submission.upstream else None
        if sent.limit and submission.sweep:  # the kernel gets the values of all items
            sent.limit = max(sent.limit // len(self._items), min(sent.limit, _LEAST_LIMIT))
        shared: bytes | str = sent.dumps()
        blobs = self._blobs
        remote_inputs.refuse_absent_files(store, self._options, [sent.dumps()] if self._options.host else ())
        if submission.sweep:
            shared = store.blobs.put(shared)
            blobs += (shared,)
        claims = submission.claims(session.table.namespace)
        changes = sorted({*claims.holders.values(), *claims.provisional} & set(sent.reads))
        meta = Meta(
            cell=submission.cell, swept=submission.limits.swept, sets=sorted(claims.names), changes=changes
        )
        meta |= self._meta | Meta(beside=bool(submission.beside)).trimmed()
        if not (meta.plain or self._options.host):
            meta |= Meta(
                elsewhere=named_files.elsewhere(submission.outside, self._plan.usage.strings)
            ).trimmed()
        needs = [job for other in submission.upstream for job in _with_own_needs(other)]
        failed = (each for each in submission.upstream if isinstance(each, StoredPart) and each.has_failed)
        unawaited = [job for each in (*failed, *self._plan.borrowed()) for job in _with_own_needs(each)]
        blobs_read: dict[str, list[str]] = {}
        for part in (each for each in submission.upstream if isinstance(each, StoredPart)):
            for folder in part.folders():
                blobs_read.setdefault(folder.id, []).extend(part.part.absent_blobs())
        needs += unawaited
        tasks, origin = [], origins.of_cell(session.table, self._plan, self._items)
        label = _label(secrets.here(self._options.env).in_code(submission.source))
        for (item, own_blobs, of_item), stream in zip(self._items, self._next_streams(), strict=True):
            data = CellItem(shared, item, of_item, stream).dumps()
            payload = Payload(data, tuple(dict.fromkeys((*blobs, *own_blobs))))
            basis = self._basis._replace(content=cache_key.item_key(content, of_item) if content else "")
            tasks.append(
                Task(
                    job_kinds.CELL,
                    payload,
                    label,
                    meta,
                    needs,
                    basis,
                    stream,
                    files=self._files.reads | self._files.words,
                    blobs_read=blobs_read,
                    unawaited=[job.id for job in unawaited],
                    origin=next(origin),
                )
            )
        return tasks

    def _submit(self, tasks: list[Task]) -> Job | JobGroup:
        resumed = resuming.find(self._store, self._basis.work, self._meta.items, self.sent, self._options)
        self.notes += [resumed.note] if resumed.note else []
        for task, checkpoint in zip(tasks, resumed.checkpoints, strict=False):
            task.checkpoint = checkpoint
        target = self._hand_over(tasks, self._options)
        with contextlib.suppress(OSError):
            for key in (self.submission.key, self._basis.work):
                self._store.index.add(key, jobs_of(target)[0].id)
        return target

    def _hand_over(self, tasks: list[Task], options: Options) -> Job | JobGroup:
        if self.submission.sweep:
            return submit_group(tasks, options)
        return job_for(submit(tasks, prepare(options))[0])


class PackedForResident(PackedCell):
    """A cell for a resident. It is never rejoined or resumed, since it builds on those before it."""

    _visit: residents.ResidentVisit
    _plan: ResidentPlan
    starts_resident = False

    def _make_plan(self, source: str, limits: Limits, rerun: str | None, needed: set[str]) -> Plan:
        pairing = self._session.pairings.for_visit(self._visit)
        return ResidentPlan(pairing, self._visit.known, source, limits, rerun, needed)

    def _submit(self, tasks: list[Task]) -> Job | JobGroup:
        self.starts_resident = not self._visit.is_alive
        options = self._visit.start()
        self._session.pairings.started(self.submission.holder, self._visit)
        target = self._hand_over(tasks, options)
        self._plan.commit()
        return target


def _obstacle(session: Session, plan: Plan, host: str | None) -> Callable[[], object] | None:
    """Return the wait that must come before the submit, if there is one."""
    waits.raise_failures(session, plan.blocks)
    # A stop would cancel a job that followed.
    is_stopping = waits.being_stopped(
        job for each in plan.blocks for job in handles_of(each.submission.target)
    )
    if blocks := [each for each in plan.blocks if _must_end_first(plan, each.submission, bool(is_stopping))]:
        return functools.partial(waits.for_first, session, blocks, waits.StopWatch())
    if blocks := [*_across_machines(session, plan, host)]:
        return functools.partial(waits.for_first, session, blocks, waits.StopWatch())
    for each in plan.elsewhere:
        if isinstance(each.holder, Remembered):
            return functools.partial(waits.fetch, session, each)
        if each.holder in plan.residents and not each.holder.pending():
            waits.next_fetch(session, [each])  # it raises if a change cannot leave its resident
    wanted = waits.next_fetch(session, plan.wanted())
    return functools.partial(waits.fetch, session, wanted) if wanted else None


def _across_machines(session: Session, plan: Plan, host: str | None) -> Iterator[Block]:
    """Yield the jobs elsewhere that write a file which a job behind `host` names. It comes through here."""
    for each in plan.cell.upstream:
        claims = each.claims(session.table.namespace)
        if host and each.host != host and plan.reach:
            named = plan.reach.outside.reads | plan.reach.outside.writes  # type: ignore[attr-defined]
            for path in footprint.among(named, claims.outside.writes):
                yield Block(each, footprint.shown(path), False)


def _must_end_first(plan: Plan, submission: Submission, may_be_stopping: bool) -> bool:
    is_stopping = may_be_stopping and waits.being_stopped(handles_of(submission.target))
    return plan.must_end_first(submission) or bool(is_stopping)


def _with_own_needs(submission: Submission) -> list[JobHandle]:
    """Return the jobs whose results a follower reads.

    The result of a job from another kernel is rebuilt from its own upstream jobs.
    """
    if isinstance(submission, StoredPart):  # its sweep may have other items by now
        return [*map(watcher.follow, submission.folders())]
    jobs = handles_of(submission.target)
    needs = jobs[0].record.needs if isinstance(submission, AttachedCell) else ()
    return [*(watcher.follow(jobs[0].folder.store.folder(job_id)) for job_id in needs), *jobs]
