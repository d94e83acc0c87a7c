"""Blocks a cell until the jobs in its way have ended, or raises the error that stops it instead."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from IPython.display import DisplayHandle, display

from nbexec.carrier.inbox import Inbox
from nbexec.cells.kernel.name_states import Failed, Lost, MissingVariable, Remote, Wanted
from nbexec.cells.kernel.name_table import Block
from nbexec.cells.kernel.remembered import Remembered
from nbexec.cells.kernel.resident_plan import FetchPlan
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission
from nbexec.client.callbacks import call_later
from nbexec.client.group import handles_of, jobs_of
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job, failure_of, open_job
from nbexec.client.search import listed_id
from nbexec.client.waiting import TerminalBar
from nbexec.errors import JobFailed, NbexecError
from nbexec.notebook import fetching
from nbexec.notebook.session import Session, stopped_among, tell, title_of
from nbexec.notebook.widgets import frontend, relayed
from nbexec.objects.reach import Reach
from nbexec.serialization.exceptions import blame
from nbexec.serialization.kinds import quoted
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, current_store, job_kinds
from nbexec.store.resident_files import ResidentFiles
from nbexec.system.units import format_size

_POLL_S = 0.05
_HELD_CHECK_S = 1.0
_NOWAIT = " With %%nowait, the cell would run at once, on things as they stand."
_INTERRUPT = " Interrupt to stop waiting; the job goes on."

#: Given a remote name, it tells whether the code can do without that value here.
Skip = Callable[[str], bool]


def _nothing(name: str) -> bool:
    return False


class JobHeld(NbexecError):
    """Waiting would never end, since the kernel could not run the cell that releases the job."""


def stopped(text: str = "Stopped waiting. The job is still running.") -> KeyboardInterrupt:
    error = KeyboardInterrupt(text)
    vars(error)["_render_traceback_"] = lambda: [f"\x1b[31mKeyboardInterrupt\x1b[0m: {text}"]
    return error


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let an interrupt end a wait.

    In a cell with top-level `await`, ipykernel has put in a handler that a blocking wait never sees.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def refuse_if_held(jobs: Iterable[Job], why: str, *, may_pause: Collection[str] = ()) -> None:
    """Raise if a wait for these jobs would never end.

    A job that waits for a held job counts as held, and so does one that is paused at a breakpoint.

    `may_pause` has the ids of the jobs whose breakpoints the caller deals with itself.
    """
    jobs = [*(jobs := list(jobs)), *_first_in_queues(jobs)]
    pending = [j for j in jobs if j.state in (JobState.HELD, JobState.WAITING) or handle_of(j).paused]
    seen = {job.id for job in pending}
    for job in pending:
        folder = handle_of(job).folder
        if handle_of(job).paused and not handle_of(job).scan.cancelling and job.id not in may_pause:
            raise JobHeld(f"{why}, but {title_of(job)} is {job.reason}.")
        if job.state is JobState.HELD or (not job.done() and folder.scan().held):
            name = listed_id(folder.record)
            raise JobHeld(f"{why}, but {title_of(job)} is held. Run `%jobs release {name}` first.")
        earlier = [] if job.done() else [each.id for each in folder.awaited() if each.id not in seen]
        seen.update(earlier)
        pending += [open_job(folder.store.folder(job_id)) for job_id in earlier]


def _first_in_queues(jobs: Iterable[Job]) -> Iterator[Job]:
    """Yield the job at the head of each resident's queue, which the others there wait for."""
    folders = (handle_of(job).folder for job in jobs if job.state is JobState.QUEUED)
    for store, carrier in {(each.store, each.record.options.get("resident")) for each in folders}:
        if carrier:
            for job_id in Inbox.of(store.folder(carrier)).job_ids()[:1]:
                with contextlib.suppress(NbexecError):
                    yield open_job(store.folder(job_id))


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
            self._handle.update({"text/plain": text}, raw=True, metadata=relayed.PASSING)
        else:
            self._handle = display({"text/plain": text}, raw=True, display_id=True, metadata=relayed.PASSING)

    def __enter__(self) -> Notice:
        return self

    def __exit__(self, *_: object) -> None:
        """However the wait ends, its line says that it has."""
        if self._handle:
            self.show(
                self.text.replace("Waiting for", "Waited for", 1).replace(_INTERRUPT, "").replace(_NOWAIT, "")
            )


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


def until_done(
    jobs: Sequence[Job],
    why: str,
    text: str | Callable[[], str],
    notice: Notice | None = None,
    meanwhile: Callable[[], object] = lambda: False,
) -> bool:
    """Wait for jobs to end. Return False sooner if `meanwhile` returns something true."""
    checked, shown = -_HELD_CHECK_S, contextlib.nullcontext(notice) if notice else Notice()
    with shown as own, interruptible(), TerminalBar([*map(handle_of, jobs)]) as bar:
        for job in reversed(jobs):
            while not job.done():
                if time.monotonic() - checked > _HELD_CHECK_S:
                    refuse_if_held(jobs, why)
                    checked = time.monotonic()
                if not job.wait(timeout=_POLL_S).final:
                    own.show((text() if callable(text) else text) + _INTERRUPT)
                    bar.tick()
                    if meanwhile():
                        return False
    return True


def next_fetch(session: Session, needs: Iterable[Wanted], skip: Skip = _nothing) -> Wanted | None:
    """Return some of what the code needs from elsewhere, as long as there is any that can come."""
    for holder, names, stale in needs:
        if isinstance(holder, StoredPart | Remembered):
            return Wanted(holder, names, stale)
        remote = session.table.remote(holder)
        names = [n for n in names if not skip(n) and not fetching.why_it_stays(remote[n], n)]
        wanted = Wanted(holder, names, stale)
        if why := fetching.refusal(session, wanted):
            raise MissingVariable(why)
        if wanted.names or wanted.stale:
            return wanted
    return None


def fetch(session: Session, wanted: Wanted, notice: Notice | None = None) -> None:
    if isinstance(wanted.holder, Remembered):
        with interruptible():
            session.recall(wanted.holder, wanted.names)
        return
    if isinstance(part := wanted.holder, StoredPart):
        with interruptible():
            session.bring([part], quoted(wanted.names or part.part.changed))
        return
    pairing, what = wanted.holder, fetching.describe(session, wanted)
    errand = fetching.start(session, pairing, lambda: FetchPlan(pairing, current_store().blobs, *wanted[1:]))
    with contextlib.nullcontext(notice) if notice else Notice() as shown:
        for each in [errand] if errand else pairing.pending():
            jobs = jobs_of(each.target)
            until_done(jobs, f"This cell needs {what}", functools.partial(_fetch_text, what, jobs[0]), shown)
            session.collect(each)
    session.pairings.follow()
    carrier = session.pairings.carrier(pairing)
    if errand and errand.target.state is not JobState.DONE:
        session.table.acknowledge([errand])
        if carrier and not ResidentFiles(carrier.folder).is_ending:
            raise explain(errand.target, f"This cell needs {what}, and did not run. ")
    elif not errand and carrier and carrier.state.final:
        session.pairings.bring_home(pairing)


def _fetch_text(what: str, job: Job) -> str:
    written = job.progress
    state = f"{format_size(int(written[0]))} written" if written else job.reason
    return f"Waiting for {what}{state and f': {state}'}."


def for_names(session: Session, names: Collection[str], rerun: str | None = None) -> Reach:
    return for_reach(session, lambda: session.table.reach(rerun).add_names(names), rerun)


def for_reach(
    session: Session, find: Callable[[], Reach], rerun: str | None = None, *, skip: Skip = _nothing
) -> Reach:
    stops = StopWatch()
    with Notice() as notice:
        while True:
            reach = find()
            blocks = session.table.blocks(reach, rerun)
            raise_failures(session, blocks)
            if not blocks:
                if not (wanted := next_fetch(session, session.table.remote_in(reach), skip)):
                    return reach
                fetch(session, wanted, notice)
            else:
                for_first(session, blocks, stops, notice)


def for_first(
    session: Session, blocks: Sequence[Block], stops: StopWatch, notice: Notice | None = None
) -> None:
    for block in blocks:
        refuse_if_held(jobs_of(block.submission.target), f"This cell needs `{block.name}`")
        stops.add(handles_of(block.submission.target))
    submission, name, guess, only_reads = blocks[0]
    verb = "read" if only_reads else "change" if guess else "write"
    text = f"Waiting for {submission.title}, which may {verb} `{name}`."
    if guess:
        text += f" If it only reads that, submit it with --readonly {name}."
    if session.is_plain_cell:
        text += _NOWAIT
    if until_done(
        jobs_of(submission.target), f"This cell needs `{name}`", text, notice, session.narrow_claims
    ):
        session.take_in(submission, name)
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
    """Return the error for a job that did not succeed.

    The error has the traceback of the job, or of the upstream one whose failure cancelled it.
    """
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
        for earlier in folder.awaited():
            if (ended := earlier.outcome()) and ended.state is JobState.FAILED:
                return blame(JobFailed(f"{text}\n{failure_of(earlier, ended)}"), earlier)
    return JobFailed(text)


def check_reads(
    session: Session, direct: Collection[str], reached: Collection[str], home: Any = None
) -> None:
    """Raise or warn for the names that are in trouble.

    `home` is the pairing with the resident that the code will run on.
    """
    table = session.table
    states = {name: table.state(name) for name in sorted(table.troubles) if name in direct or name in reached}
    for name, state in states.items():
        if isinstance(state, Lost) and name in direct:
            raise MissingVariable(state.error)
        if (
            isinstance(state, Remote)
            and name in direct
            and state.holder is not home
            and fetching.why_it_stays(state, name)
        ):
            raise MissingVariable(fetching.advice(name, state))
    for name, state in states.items():
        if isinstance(state, Remote) and state.failed:
            tell(f"{state.failed.warning}{' This is an older value.' * state.failed.never_set}")
        elif isinstance(state, Failed):
            tell(state.warning + " This is an older value." * (state.never_set and name in table.namespace))
            table.note_warned(name)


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
