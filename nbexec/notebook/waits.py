"""Blocks a cell until the jobs in its way have ended, or raises the error that stops it instead."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from IPython.display import DisplayHandle, display

from nbexec import job_kinds
from nbexec.cells.kernel.name_table import Block, Failed, Lost
from nbexec.cells.kernel.submissions import Submission
from nbexec.client.callbacks import call_later
from nbexec.client.group import handles_of, jobs_of
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job, failure_of, open_job
from nbexec.client.search import listed_id
from nbexec.client.waiting import TerminalBar
from nbexec.errors import JobFailed, NbexecError
from nbexec.notebook.session import Session, stopped_among, tell, title_of
from nbexec.notebook.widgets import frontend
from nbexec.objects.reach import Reach
from nbexec.serialization.exceptions import blame
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder
from nbexec.units import format_size

_POLL_S = 0.05
_HELD_CHECK_S = 1.0
_INTERRUPT = " Interrupt to stop waiting; the job goes on."


class JobHeld(NbexecError):
    """Waiting would never end, since the kernel could not run the cell that releases the job."""


class MissingVariable(NbexecError, NameError):
    """A job could not bring this variable back."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mNameError\x1b[0m: {self}"]


def stopped(text: str = "Stopped waiting. The job is still running.") -> KeyboardInterrupt:
    error = KeyboardInterrupt(text)
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m: {text}"]
    return error


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """In a cell with top-level `await`, ipykernel has put in a handler that a blocking wait never sees."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def refuse_if_held(jobs: Iterable[Job], why: str) -> None:
    """A job that waits for a held job counts as held, and so does one that is paused at a breakpoint."""
    pending = [j for j in jobs if j.state in (JobState.HELD, JobState.WAITING) or handle_of(j).paused]
    seen = {job.id for job in pending}
    for job in pending:
        folder = handle_of(job).folder
        if handle_of(job).paused and not handle_of(job).scan.cancelling:
            raise JobHeld(f"{why}, but {title_of(job)} is {job.reason}.")
        if job.state is JobState.HELD or (not job.done() and folder.scan().held):
            name = listed_id(folder.record)
            raise JobHeld(f"{why}, but {title_of(job)} is held. Run `%jobs release {name}` first.")
        earlier = [] if job.done() else [job_id for job_id in folder.record.after if job_id not in seen]
        seen.update(earlier)
        pending += [open_job(folder.store.folder(job_id)) for job_id in earlier]


class Notice:
    """A notice is one line in the waiting cell, which is no part of the cell's own text."""

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None
        self.text = ""

    def show(self, text: str) -> None:
        if text == self.text:
            return
        self.text = text
        if frontend.kernel() is None:
            tell(text)
        elif self._handle:
            self._handle.update({"text/plain": text}, raw=True)
        else:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)

    def __enter__(self) -> Notice:
        return self

    def __exit__(self, *_: object) -> None:
        """However the wait ends, its line says that it has."""
        if self._handle:
            self.show(self.text.replace("Waiting for", "Waited for", 1).replace(_INTERRUPT, ""))


class StopWatch:
    """A stop halts the cells that were waiting when it was asked for. A cell that comes later goes on."""

    def __init__(self) -> None:
        self._jobs: dict[JobHandle, None] = {}
        self._earlier: set[str] = set()

    def add(self, jobs: Iterable[JobHandle]) -> None:
        new = [job for job in jobs if job not in self._jobs]
        self._jobs |= dict.fromkeys(new)
        self._earlier |= stopped_among(new) | being_stopped(new)

    def check(self) -> None:
        if stopped := stopped_among(self._jobs) - self._earlier:
            folder = next(iter(self._jobs)).folder.store.folder(min(stopped))
            raise blame(halted(folder), folder)


def being_stopped(jobs: Iterable[JobHandle]) -> set[str]:
    """Return the ids of the jobs that were asked to stop, among these and those that they wait for."""
    chain = list(jobs)
    seen = set(chain)
    for job in chain:
        chain += (earlier := [each for each in list(job.upstream) if each not in seen])
        seen.update(earlier)
    return {job.id for job in chain if job.scan.stop_asked and not job.ended}


def halted(folder: JobFolder) -> KeyboardInterrupt:
    return stopped(f"Job {folder.record.name!r} ({folder.id}) was stopped, so this cell halts too.")


def until_done(jobs: Sequence[Job], why: str, text: str, notice: Notice | None = None) -> None:
    checked, shown = -_HELD_CHECK_S, contextlib.nullcontext(notice) if notice else Notice()
    with shown as own, interruptible(), TerminalBar([*map(handle_of, jobs)]) as bar:
        for job in reversed(jobs):
            while not job.done():
                if time.monotonic() - checked > _HELD_CHECK_S:
                    refuse_if_held(jobs, why)
                    checked = time.monotonic()
                if not job.wait(timeout=_POLL_S).final:
                    own.show(text + _INTERRUPT)
                    bar.tick()


def for_names(session: Session, names: Collection[str], rerun: str | None = None) -> Reach:
    return for_reach(session, lambda: session.table.reach(rerun).add_names(names), rerun)


def for_reach(session: Session, find: Callable[[], Reach], rerun: str | None = None) -> Reach:
    stops = StopWatch()
    with Notice() as notice:
        while True:
            reach = find()
            blocks = session.table.blocks(reach, rerun)
            raise_failures(session, blocks)
            if not blocks:
                return reach
            for block in blocks:
                refuse_if_held(jobs_of(block.submission.target), f"This cell needs `{block.name}`")
                stops.add(handles_of(block.submission.target))
            submission, name, guess = blocks[0]
            text = f"Waiting for {submission.title}, which may {'change' if guess else 'write'} `{name}`."
            if guess:
                text += f" If it only reads that, submit it with --readonly {name}."
            until_done(jobs_of(submission.target), f"This cell needs `{name}`", text, notice)
            session.collect(submission)
            stops.check()


def raise_failures(session: Session, blocks: Sequence[Block]) -> None:
    table = session.table
    failed = [block for block in blocks if block.submission in table.failures]
    if failed:
        table.acknowledge([block.submission for block in failed])
        raise failure(failed[0].submission, f"This cell needs `{failed[0].name}`, and did not run. ")


def failure(submission: Submission, lead: str = "") -> JobFailed:
    jobs = jobs_of(submission.target)
    bad = [job for job in jobs if job.state is not JobState.DONE]
    if submission.sweep:
        failed = [job for job in bad if job.state is JobState.FAILED]
        advice = f"`nbexec.get_group({submission.target.name!r}).retry_failed()` runs the failed ones again. "
        how = f"did not succeed. {advice}" if failed else "were cancelled. "
        lead, bad = f"{lead}{len(bad)} of the {len(jobs)} items of {submission.title} {how}", failed or bad
    return explain(bad[0], lead)


def explain(job: Job, lead: str = "") -> JobFailed:
    """The error has the traceback of the job, or of the upstream one whose failure cancelled it."""
    handle = handle_of(job)
    folder, outcome = handle.folder, handle.outcome
    if outcome and job.state is JobState.FAILED:
        error = failure_of(folder, outcome)
        is_kept = (
            outcome.cause is Cause.TIMEOUT and outcome.result and job_kinds.of(folder.record).has_variables
        )
        kept = "\nIts variables came back as they stood, and the cells that you run now get them."
        return blame(type(error)(f"{lead}{error}{kept if is_kept else ''}"), folder)
    text = f"{lead}The {title_of(job)} was cancelled: {job.reason.rstrip('.')}."
    if outcome and outcome.cause is Cause.UPSTREAM:
        for earlier in map(folder.store.folder, folder.record.after):
            if (ended := earlier.outcome()) and ended.state is JobState.FAILED:
                return blame(JobFailed(f"{text}\n{failure_of(earlier, ended)}"), earlier)
    return JobFailed(text)


def check_reads(session: Session, direct: Collection[str], reached: Collection[str]) -> None:
    table = session.table
    states = {name: table.state(name) for name in sorted(table.troubles) if name in direct or name in reached}
    for name, state in states.items():
        if isinstance(state, Lost) and name in direct:
            raise MissingVariable(state.error)
    for name, state in states.items():
        if isinstance(state, Failed):
            tell(state.warning + " This is an older value." * (state.never_set and name in table.namespace))


_PATIENCE_S = 1.0
_EVERY_S = 0.5


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._lock = threading.Lock()
        self._written = 0
        self._notice = Notice()
        self._over = False

    def wrote(self, length: int) -> None:
        self._written += length

    def tick(self) -> None:
        # From the callback thread, whose messages go to the running cell: this one, until it is over.
        with self._lock:
            if not self._over:
                written = f"{format_size(self._written)} written, " if self._written else ""
                elapsed = time.monotonic() - self._start
                self._notice.show(f"Submitting: {written}{elapsed:.0f} s. Interrupt to give up.")
                call_later(_EVERY_S, self.tick)

    def close(self, outcome: str) -> None:
        with self._lock:
            self._over = True
            if self._notice.text:
                self._notice.show(f"{outcome} after {time.monotonic() - self._start:.1f} s.")


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the length of each piece written."""
    progress = _Progress()
    if frontend.kernel() is not None:
        call_later(_PATIENCE_S, progress.tick)
    try:
        yield progress.wrote
    except BaseException as error:
        progress.close("Not submitted,")
        if isinstance(error, KeyboardInterrupt):
            raise stopped("Interrupted. Nothing was submitted.") from None
        raise
    progress.close("Submitted")
