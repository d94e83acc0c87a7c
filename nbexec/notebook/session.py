"""A session follows the jobs of one kernel's submitted cells, and merges their results."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from nbexec.cells.kernel import interrupts, merging
from nbexec.cells.kernel.merging import MergeReport
from nbexec.cells.kernel.name_states import MissingVariable, Remote
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.remembered import Followed, Remembered, Results
from nbexec.cells.kernel.resident_cell import ResidentCell
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import LoadedResult
from nbexec.client import control, downloads, lookup, remarks, waiting
from nbexec.client.group import JobGroup, catch_up, handles_of, jobs_of, on_retry
from nbexec.client.handle import JobHandle
from nbexec.client.job import Job, open_job
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.errors import StoreError
from nbexec.notebook import present
from nbexec.notebook.attendance import Attendance
from nbexec.notebook.memory import Memory
from nbexec.notebook.pairings import Pairings
from nbexec.notebook.widgets.plain import TextCard
from nbexec.serialization import context_variables
from nbexec.serialization.kinds import quoted
from nbexec.states import JobState
from nbexec.store import JobFolder, gaps

_ANY_CELL = "*"  # stands for the name of a job that set none


def stopped_among(jobs: Iterable[JobHandle]) -> set[str]:
    """Return the ids of the jobs whose stops have ended any of these."""
    return {job.outcome.stopped_job for job in jobs if job.outcome and job.outcome.stopped_job}


def title_of(target: Job | JobGroup) -> str:
    if isinstance(target, JobGroup):
        return f"the sweep {target.name!r}"
    return f"job {target.name!r} ({target.id})"


def target_of(folder: JobFolder) -> Job | JobGroup:
    """Return the job, or the whole sweep that it is an item of."""
    return lookup.get_group(folder.record.group["id"]) if folder.record.group else open_job(folder)


def tell(text: str) -> None:
    print(f"nbexec: {text}", file=sys.stderr, flush=True)


class Session:
    """Follows a kernel's submitted cells.

    Other threads only put submissions into the queues; all else happens on the kernel's thread.
    """

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.table = NameTable(shell.user_global_ns)
        self.pairings = Pairings(shell, self.table, lambda warning: self._warnings.append(warning))
        self.memory = Memory(self.table)
        self.attendance = Attendance()
        self.cell: str | None = None  # the id of the running cell
        self.run = 0
        self.is_plain_cell = True  # else the running cell has %%submit
        self.cell_reads: Mapping[str, int] = {}  # of the running plain cell
        self.thread: threading.Thread | None = None  # that it runs on
        self.depth = 0  # of cells that are running, one inside another
        self.cards: dict[str, Any] = {}  # by the id of each job or sweep that has yet to be merged
        self.unseen: dict[str, Any] = {}  # by name: the job that it came from, until a cell uses it
        self.held_back: dict[Submission, JobFolder] = {}  # rejoined jobs that are merged only when needed
        self.last_error = 0, 0.0  # the id of the last exception that ended a cell, and when that was
        self.again: dict[
            str, Callable[[dict[str, Any]], object]
        ] = {}  # by a failed job's id: submits its cell anew
        self.context = contextvars.Context()  # as the last cell left it
        self._set_while_idle: dict[Any, Any] = {}  # the context variables that the next cell is to see
        self.loop: asyncio.AbstractEventLoop | None = None
        self._ended: collections.deque[Submission] = collections.deque()
        self._retried: collections.deque[Submission] = collections.deque()
        self._chores: collections.deque[Callable[[], object]] = collections.deque()
        self._ready: set[Submission] = set()
        self._failed_sweeps: set[Submission] = set()
        self._uncollected: dict[JobFolder, float] = {}  # with when each was merged
        self._warnings: list[str] = []

    def submission_of(self, target: Job | JobGroup) -> Submission | None:
        self._reopen()
        return next((each for each in self.table.pending if each.target is target), None)

    def take_on(
        self, submission: Submission, target: Job | JobGroup, in_place_of: Submission | None = None
    ) -> None:
        """Enter a submission's claims, and have its result merged once the job ends."""
        if submission.target is not target:
            submission.target, submission.id, submission.title = target, target.id, title_of(target)
            submission.folders = lambda: [job.folder for job in handles_of(target)]
            if isinstance(target, JobGroup):
                on_retry(target, lambda _: self._wake_retried(submission))
        self.table.add(submission, in_place_of)
        self._listen(submission)

    def _listen(self, submission: Submission) -> None:
        if last := next((job for job in reversed(handles_of(submission.target)) if not job.ended), None):
            last.when_ended(lambda: self._wake(submission))
        else:
            self._ready.add(submission)

    def _wake(self, submission: Submission) -> None:
        self._ended.append(submission)
        self.collect_when_idle()

    def _wake_retried(self, submission: Submission) -> None:
        self._retried.append(submission)
        self.collect_when_idle()

    def collect_when_idle(self) -> None:
        if self.loop and not self.depth and (self._ended or self._ready or self._retried or self._chores):
            with contextlib.suppress(RuntimeError):  # the kernel is shutting down
                self.loop.call_soon_threadsafe(self._collect_if_idle, context=contextvars.Context())

    def _collect_if_idle(self) -> None:
        if not self.depth and self.loop:
            context_variables.noted.set(self._set_while_idle)
            self.collect()
            while self._chores:
                self.context.copy().run(self._chores.popleft())

    def between_cells(self, chore: Callable[[], object]) -> None:
        """Do a chore when the kernel is idle. A click may come on another thread, and while a cell runs."""
        self._chores.append(chore)
        self.collect_when_idle()

    def _reopen(self) -> None:
        for sweep in self._failed_sweeps:
            catch_up(sweep.target)
        while self._retried:
            submission = self._retried.popleft()
            self._ready.discard(submission)
            may_be_read = submission in self._failed_sweeps or self.table.downstream(submission)
            if may_be_read and not submission.superseded and submission.folders()[0].record.keeps_going:
                self._warnings.append(
                    f"The failed items of {submission.title} were submitted again. The cells that have read "
                    "its lists so far, or were submitted to, have None for those. Run those cells again."
                )
            if submission in self._failed_sweeps and not submission.superseded:
                self._failed_sweeps.remove(submission)
                self.table.reopen(submission)
            self._listen(submission)

    def collect(self, ended: Submission | None = None) -> dict[Submission, MergeReport]:
        """Merge the results that have arrived. `ended` is known to have, though no thread has said so yet."""
        self.pairings.forget_if_reset()
        with interrupts.deferred():
            while self.depth and self._set_while_idle:
                contextvars.ContextVar.set(*self._set_while_idle.popitem())
            self._reopen()
            if ended:
                self._ended.append(ended)
            while self._ended:
                self._listen(self._ended.popleft())
        reports: dict[Submission, MergeReport] = {}
        if self._ready:
            for submission in self.table.pending:
                if submission in self._ready:
                    self._collect(submission, reports)
            self._ready = {each for each in self._ready if self.table.is_pending(each)}
            for cell, needless in self.table.drop_needless_upstream().items():
                for job in handles_of(cell.target):
                    control.waive(job, [folder.id for each in needless for folder in each.folders()])
        self.pairings.forget_if_reset()
        self.table.drop_unneeded_parts()
        self.pairings.follow()
        while self.depth and self.table.arrived:
            with interrupts.deferred():
                submission, outside = self.table.arrived.pop(0)
                submission.apply_outside(outside, self.table.clock)
        return reports

    def narrow_claims(self) -> bool:
        """Merge, during a wait, what has ended, if that may free a job or a cell. Return whether it did."""
        guessing = (each for each in self.table.pending if isinstance(each, SubmittedCell))
        may_help = self._ended and any(each.tentative or each.follows_fetch for each in guessing)
        return bool(may_help and self.collect())

    def _collect(self, submission: Submission, reports: dict[Submission, MergeReport]) -> None:
        jobs = jobs_of(submission.target)
        if not self.table.is_pending(submission) or not all(job.done() for job in jobs):
            return
        submission.reinstate()
        for earlier in [each for each in submission.upstream if not each.is_part]:
            self._collect(earlier, reports)  # it has ended too, unless this one was cancelled
        if submission in self.held_back or not self._has_all_it_needs(submission):
            return
        if submission.holder and not self._collect_earlier(submission, reports):
            return
        result = merging.load(self.table, submission)
        with interrupts.deferred():
            self._merge(submission, result, reports)

    def _merge(
        self, submission: Submission, result: LoadedResult, reports: dict[Submission, MergeReport]
    ) -> None:
        jobs = jobs_of(submission.target)
        failed = not all(job.folder.lets_others_go for job in handles_of(submission.target))
        report = reports[submission] = merging.apply(self.table, submission, result, failed=failed)
        if isinstance(submission, ResidentCell) and submission.is_fetch:
            self.table.acknowledge([submission])
            self._warnings += report.warnings
            self._uncollected |= dict.fromkeys(submission.folders(), -math.inf)
            return
        if not any(job.state is JobState.FAILED for job in jobs):
            self.again.pop(submission.id, None)
            if stopped_among(handles_of(submission.target)):  # as after an interrupt, later cells go on
                self.table.acknowledge([submission])
        is_incomplete = (failed and submission.sweep) or submission.has_gaps
        may_retry = is_incomplete and not (submission.superseded or submission.holder)
        # It has none if an interrupt came at the end of its submit.
        card = self.cards.get(submission.id) if may_retry else self.cards.pop(submission.id, None)
        if submission.superseded:
            note = f"Its cell was run again. `%jobs attach {submission.id}` brings its variables."
            if card:
                card.report([], {}, [note])
            return
        if may_retry:
            self._failed_sweeps.add(submission)
        if result.patches:
            targets = {id(patch.target) for patch in result.patches}
            self.memory.note_changes(submission.folders()[0].id, targets, report.returned)
        if report.whole:
            self._uncollected |= dict.fromkeys(submission.folders(), time.monotonic())
        self.unseen |= dict.fromkeys(
            [*report.returned, *report.stayed] or [f"{_ANY_CELL}{submission.id}"], submission.target
        )
        warnings = [*gaps.warnings(submission.folders()), *report.warnings, *remarks.of(submission.folders())]
        if card:
            card.report(report.returned, report.missing, warnings, report.stayed)
        if not isinstance(card, TextCard):  # which has printed them
            self._warnings += warnings

    def _has_all_it_needs(self, submission: Submission) -> bool:
        """Tell whether a job can be merged with no download, and with no large part loaded for it."""
        if not any(job.outcome and job.outcome.result for job in handles_of(submission.target)):
            return True
        if isinstance(submission, Followed) and any(map(self.table.is_pending, submission.after)):
            return False
        is_behind = any(not each.is_part for each in submission.upstream) or submission.needed_parts()
        return not (is_behind or submission.absent_results() or self._remote_inputs(submission))

    def _remote_inputs(self, submission: Submission) -> dict[str, Remote]:
        """Return the resumed variables that a result will be applied to, and that are not loaded yet."""
        linked = submission.linked() if isinstance(submission, Followed) else ()
        remote = self.table.remote() if linked else {}
        return {name: each for name, each in remote.items() if name in linked and each.holder.is_part}

    def take_in(self, submission: Submission, name: str = "") -> dict[Submission, MergeReport]:
        """Merge a job that has ended, and first bring whatever that takes."""
        for each in (*submission.upstream, submission):
            self.held_back.pop(each, None)
        reports, what = self.collect(submission), quoted([name]) if name else ""
        for earlier in filter(self.table.is_pending, getattr(submission, "after", ())):
            reports |= self.take_in(earlier, name) | self.collect(submission)
        while self.table.is_pending(submission):
            first = next(each for each in (*submission.upstream, submission) if not each.is_part)
            if not all(job.done() for job in jobs_of(first.target)):
                break
            with contextlib.suppress(MissingVariable):  # then the values that refer to it are lost
                self.bring(first.needed_parts(), what)
            while remote := self._remote_inputs(first):
                if isinstance(place := remote[min(remote)].holder, Remembered):
                    self.recall(place, [min(remote)])
                else:
                    self.bring([place], what)
            downloads.values(first.absent_results(), what)
            reports |= self.collect(first)
            if self.table.is_pending(first):
                break
        return reports

    def bring(self, parts: Iterable[StoredPart], what: str = "") -> None:
        """Merge these parts and those that they need. `what` names them in a message."""
        wanted = {earlier for each in parts for earlier in (each, *each.upstream)}
        chain = [each for each in self.table.parts if each in wanted]
        absent = {blob for each in chain for blob in each.part.absent_blobs()}
        downloads.values((folder for each in chain for folder in each.folders()), what, only=absent)
        for part in chain:
            if self.table.is_pending(part):
                self._warnings += merging.merge_part(self.table, part).warnings
        self.widen_claims()

    def widen_claims(self) -> None:
        """Have the jobs that `%jobs resume` follows claim the objects that have just been loaded."""
        for job in self.table.pending:
            if isinstance(job, Followed) and not job.superseded:
                job.claim_objects(self.table)

    def recall(self, place: Remembered, names: Collection[str]) -> None:
        """Load names that `%jobs resume` has bound. Large values may then still be in the store."""
        steps = place.steps if isinstance(place, Results) else ()
        with contextlib.suppress(StoreError):  # loading it will say that it is gone
            place.target = target_of(steps[-1].folder) if steps else None
            downloads.values(place.absent_results(), quoted(names))
        try:
            self._warnings += place.bring(self.table, names)
        finally:
            self.widen_claims()
        for step in (each for each in steps if not each.folder.delivered):
            target = target_of(step.folder)
            self._uncollected |= {job.folder: time.monotonic() for job in handles_of(target)}
            self.unseen |= dict.fromkeys([*step.sets, *step.changes], target)

    def _collect_earlier(self, submission: Submission, reports: dict[Submission, MergeReport]) -> bool:
        """Merge a resident's earlier answers, which go in order. Return whether it is this one's turn."""
        if not any(job.scan.started for job in handles_of(submission.target)):
            return True
        for earlier in itertools.takewhile(lambda each: each is not submission, submission.holder.pending()):
            # It has ended too, but a shared disk may show that later.
            watcher.refresh(handles_of(earlier.target))
            waiting.block(handles_of(earlier.target), config.Settings.grace)
            self._collect(earlier, reports)
            if self.table.is_pending(earlier):
                return False
        return True

    def announce(self) -> None:
        """Show the warnings, and count as delivered what was merged while somebody was here.

        Call this only in a cell.
        """
        warnings, self._warnings = self._warnings, []
        for warning in warnings:
            tell(warning)
        if seen := [
            folder for folder, merged in self._uncollected.items() if merged <= self.attendance.until
        ]:
            waiting = {folder.id for part in self.table.parts for folder in part.folders()}
            for folder in seen:
                if folder.id not in waiting:
                    del self._uncollected[folder]
                    folder.mark_delivered()

    def first_use(self, names: set[str]) -> None:
        used = (t for name, t in self.unseen.items() if name in names or name.startswith(_ANY_CELL))
        for target in {id(t): t for t in used}.values():
            self.unseen = {name: other for name, other in self.unseen.items() if other is not target}
            present.replay_if_unseen(target)
