"""Blocking a cell until the jobs in its way have ended, and the errors that stop it instead."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from IPython.display import DisplayHandle, display

from nbexec.cells.kernel.name_table import Block, Failed, Lost
from nbexec.cells.kernel.submissions import Submission
from nbexec.client import results
from nbexec.client.group import jobs_of
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.errors import JobFailed, NbexecError
from nbexec.notebook import present
from nbexec.notebook.session import Session, tell, title_of
from nbexec.notebook.widgets import frontend
from nbexec.objects.reach import Reach
from nbexec.states import Cause, JobState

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
    """An interrupt that shows as one line."""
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
    """Also if one of them waits for a held job."""
    pending = [job for job in jobs if job.state in (JobState.HELD, JobState.WAITING)]
    seen = {job.id for job in pending}
    for job in pending:
        if job.state is JobState.HELD or (not job.done() and handle_of(job).folder.scan().held):
            name = (handle_of(job).record.group or {}).get("id", job.id)
            raise JobHeld(f"{why}, but {title_of(job)} is held. Run `%jobs release {name}` first.")
        earlier = [] if job.done() else [i for i in handle_of(job).record.after if i not in seen]
        seen.update(earlier)
        pending += [open_job(handle_of(job).folder.store.folder(job_id)) for job_id in earlier]


class _Notice:
    """One line in the waiting cell. It is no part of the cell's own text."""

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None
        self._text = ""

    def show(self, text: str) -> None:
        if text == self._text:
            return
        self._text = text
        if frontend.kernel() is None:
            tell(text)
        elif self._handle:
            self._handle.update({"text/plain": text}, raw=True)
        else:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)

    def close(self) -> None:
        if self._handle:
            self.show(self._text.replace("Waiting for", "Waited for", 1).replace(_INTERRUPT, ""))


def until_done(jobs: Sequence[Job], why: str, text: str, notice: _Notice | None = None) -> None:
    own, checked = notice or _Notice(), -_HELD_CHECK_S
    with interruptible(), present.waiting(jobs) as bar:
        for job in reversed(jobs):
            while not job.done():
                if time.monotonic() - checked > _HELD_CHECK_S:
                    refuse_if_held(jobs, why)
                    checked = time.monotonic()
                if not job.wait(timeout=_POLL_S).final:
                    own.show(text + _INTERRUPT)
                    bar.tick()
    if notice is None:
        own.close()


def for_names(session: Session, names: Collection[str], rerun: str | None = None) -> Reach:
    return for_reach(session, lambda: session.table.reach(rerun).add_names(names), rerun)


def for_reach(session: Session, find: Callable[[], Reach], rerun: str | None = None) -> Reach:
    """Wait until nothing within reach is claimed. Raise if a job that had claimed some of it failed."""
    table, notice = session.table, _Notice()
    while True:
        reach = find()
        blocks = table.blocks(reach, rerun)
        raise_failures(session, blocks)
        if not blocks:
            notice.close()
            return reach
        for block in blocks:
            refuse_if_held(jobs_of(block.submission.target), f"This cell needs `{block.name}`")
        entry, name, guess = blocks[0]
        text = f"Waiting for {entry.title}, which may {'change' if guess else 'write'} `{name}`."
        if guess:
            text += f" If it only reads that, submit it with --readonly {name}."
        until_done(jobs_of(entry.target), f"This cell needs `{name}`", text, notice)
        session.collect(entry)


def raise_failures(session: Session, blocks: Sequence[Block]) -> None:
    table = session.table
    failed = [block for block in blocks if block.submission in table.failures]
    if failed:
        table.acknowledge([block.submission for block in failed])
        raise failure(failed[0].submission, f"This cell needs `{failed[0].name}`, and did not run. ")


def failure(entry: Submission, lead: str = "") -> JobFailed:
    jobs = jobs_of(entry.target)
    bad = [job for job in jobs if job.state is not JobState.DONE]
    if entry.sweep:
        mend = f"`nbexec.get_group({entry.target.name!r}).retry_failed()` runs the failed ones again. "
        lead += f"{len(bad)} of the {len(jobs)} items of {entry.title} did not succeed. {mend}"
    return explain(bad[0], lead)


def explain(job: Job, lead: str = "") -> JobFailed:
    """With the traceback of the job, or of the upstream one whose failure cancelled it."""
    folder, outcome = handle_of(job).folder, handle_of(job).outcome
    if outcome and job.state is JobState.FAILED:
        error = results.failure(folder, outcome)
        return type(error)(f"{lead}{error}")
    text = f"{lead}The {title_of(job)} was cancelled: {job.reason.rstrip('.')}."
    if outcome and outcome.cause is Cause.UPSTREAM:
        for earlier in map(folder.store.folder, folder.record.after):
            if (ended := earlier.outcome()) and ended.state is JobState.FAILED:
                return JobFailed(f"{text}\n{results.failure(earlier, ended)}")
    return JobFailed(text)


def check_reads(session: Session, direct: Collection[str], reached: Collection[str]) -> None:
    """Raise for a lost name that is read directly, and warn of each failed one within reach."""
    table = session.table
    states = {name: table.state(name) for name in sorted(table.troubles) if name in direct or name in reached}
    for name, state in states.items():
        if isinstance(state, Lost) and name in direct:
            raise MissingVariable(state.error)
    for name, state in states.items():
        if isinstance(state, Failed):
            tell(state.warning + " This is an older value." * (state.never_set and name in table.namespace))
