"""Blocking a cell until the jobs in its way have ended, and the errors that stop it instead."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from IPython.display import DisplayHandle, display

from nbexec.cells.kernel.name_table import Block
from nbexec.cells.kernel.submissions import Entry
from nbexec.client import results
from nbexec.client.group import jobs_of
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
        if job.state is JobState.HELD or (not job.done() and job._folder.scan().held):
            name = (job._folder.record.group or {}).get("id", job.id)
            raise JobHeld(f"{why}, but {title_of(job)} is held. Run `%jobs release {name}` first.")
        earlier = [] if job.done() else [i for i in job._folder.record.after if i not in seen]
        seen.update(earlier)
        pending += [open_job(job._folder.store.folder(job_id)) for job_id in earlier]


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


def for_names(session: Session, names: Iterable[str], again: str | None = None) -> Reach:
    """Wait until nothing that these names reach is claimed. Raises if a job that had claimed some failed."""
    name_table, notice, names = session.name_table, _Notice(), list(names)
    while True:
        reach = name_table.reach(again).add_names(names)
        blocks = name_table.blocks(reach, again)
        raise_failures(session, blocks)
        if not blocks:
            notice.close()
            return reach
        for block in blocks:
            refuse_if_held(jobs_of(block.entry.target), f"This cell needs `{block.name}`")
        entry, name, guess = blocks[0]
        text = f"Waiting for {entry.title}, which may {'change' if guess else 'write'} `{name}`."
        if guess:
            text += f" If it only reads that, submit it with --readonly {name}."
        until_done(jobs_of(entry.target), f"This cell needs `{name}`", text, notice)
        session.collect(entry)


def raise_failures(session: Session, blocks: Sequence[Block]) -> None:
    name_table = session.name_table
    failed = [block for block in blocks if block.entry in name_table.failures]
    if failed:
        forgive(session, [block.entry for block in failed])
        raise failure(failed[0].entry, f"This cell needs `{failed[0].name}`, and did not run. ")


def forgive(session: Session, entries: Sequence[Entry]) -> None:
    """Their failure has been raised, which happens once."""
    session.name_table.failures = [entry for entry in session.name_table.failures if entry not in entries]
    session.name_table.changed()


def failure(entry: Entry, lead: str = "") -> JobFailed:
    jobs = jobs_of(entry.target)
    bad = [job for job in jobs if job.state is not JobState.DONE]
    if entry.sweep:
        mend = f"`nbexec.get_group({entry.target.name!r}).retry_failed()` runs the failed ones again. "
        lead += f"{len(bad)} of the {len(jobs)} items of {entry.title} did not succeed. {mend}"
    return explain(bad[0], lead)


def explain(job: Job, lead: str = "") -> JobFailed:
    """With the traceback of the job, or of the upstream one whose failure cancelled it."""
    folder, outcome = job._folder, job._tracked.scan.outcome
    if outcome and job.state is JobState.FAILED:
        error = results.failure(folder, outcome)
        return type(error)(f"{lead}{error}")
    text = f"{lead}The {title_of(job)} was cancelled: {job.reason.rstrip('.')}."
    if outcome and outcome.cause is Cause.UPSTREAM:
        for earlier in map(folder.store.folder, folder.record.after):
            if (ended := earlier.outcome()) and ended.state is JobState.FAILED:
                return JobFailed(f"{text}\n{results.failure(earlier, ended)}")
    return JobFailed(text)


def check_reads(session: Session, direct: Iterable[str], reached: Any) -> None:
    """Raises for a name that could not come back, and warns of those that a failed job left unset."""
    name_table = session.name_table
    for name in sorted(name_table.missing.keys() & direct):
        if name not in name_table.namespace:
            raise MissingVariable(name_table.missing[name])
    for name in sorted(name_table.unset.keys() & reached):
        older = (
            " This is an older value."
            if name in name_table.namespace and "never" in name_table.unset[name]
            else ""
        )
        tell(name_table.unset[name] + older)
