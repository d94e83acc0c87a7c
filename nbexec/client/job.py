"""A `Job` is a future that is a view of a job's folder."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures import TimeoutError as FutureTimeout
from pathlib import Path
from types import TracebackType
from typing import Any

from nbexec import boot
from nbexec.client import control, downloads, provenance, questions, remarks, views, waiting
from nbexec.client.callbacks import call_soon
from nbexec.client.handle import JobHandle
from nbexec.client.submission import resubmit
from nbexec.client.views import OfOneJob
from nbexec.client.watcher import watcher
from nbexec.errors import JobFailed, JobLost, JobTimeout, NbexecError, StoreError, suggest, warn
from nbexec.functions.results import load_other_ranks
from nbexec.serialization.exceptions import blame
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, cleanup, files, job_kinds, open_store, ranks
from nbexec.system.units import first_few

StateCallback = Callable[["Job", JobState], object]

_jobs: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
pickled = threading.local()  # while `count` is set, it counts the jobs that this thread pickles


def job_for(handle: JobHandle) -> Job:
    """Return this process's one Job for that job, whether just submitted or found after a restart."""
    with watcher.lock:
        if (job := _jobs.get(handle.folder.path)) is None:
            job = _jobs[handle.folder.path] = Job(handle)
        return job


def open_job(folder: JobFolder) -> Job:
    return _jobs.get(folder.path) or job_for(watcher.follow(folder))


def _reopen(root: str, job_id: str) -> Job:
    store = open_store(root)
    store.check()
    return open_job(store.folder(job_id))


def parse_states(states: str | Iterable[str]) -> set[JobState]:
    words = [states] if isinstance(states, str) else list(states)
    known = [state.value for state in JobState]
    for word in words:
        if str(word).lower() not in known:
            hint = suggest(str(word).lower(), known)
            raise ValueError(f"{word!r} is not a job state.{hint} Choose from: {', '.join(known)}.")
    return {JobState(word.lower()) for word in words}


class Job(OfOneJob, Future):  # type: ignore[type-arg]
    """A job is a submitted cell, function or command. It outlives this object and this process."""

    _loaded: tuple[Any, BaseException | None, TracebackType | None] | None = None
    _others: list[Any] | None = None  # the values of the ranks after the first
    _collected = False

    def __init__(self, handle: JobHandle) -> None:
        super().__init__()
        self._state_callbacks: list[StateCallback] = []
        self._load_lock = threading.RLock()
        self._handle, self._folder = handle, handle.folder
        if handle.state.final:
            self._advance(handle.state)
        else:
            handle.listener = self._advance

    def _advance(self, state: JobState) -> None:
        if self.done():
            return
        for fn in self._state_callbacks:
            call_soon(self._call_unless_removed, fn, state)
        if state is JobState.CANCELLED:
            Future.cancel(self)
            Future.set_running_or_notify_cancel(self)
        elif state is JobState.FAILED:  # stand-ins: the real ones are loaded when someone asks
            Future.set_exception(self, JobFailed(self._handle.reason))
        elif state is JobState.DONE:
            Future.set_result(self, None)
        if state.final:
            self._done_callbacks.clear()  # type: ignore[attr-defined]

    def _call_unless_removed(self, fn: StateCallback, state: JobState) -> None:
        if fn in self._state_callbacks:
            fn(self, state)

    # What it is

    @property
    def folder(self) -> Path:
        return Path(self._folder.path)

    @property
    def state(self) -> JobState:
        return self._handle.state

    @property
    def reason(self) -> str:
        """Say why the job is waiting, queued, held, failed or cancelled."""
        return self._handle.reason

    @property
    def exit_code(self) -> int | None:
        """Return the exit code. It is negative for a signal, as in `subprocess`."""
        outcome = self._handle.outcome
        return outcome.exit_code if outcome else None

    @property
    def attempts(self) -> int:
        """Count the attempts that have started."""
        return self._folder.scan().attempts

    @property
    def progress(self) -> tuple[float, float | None] | None:
        """Return `(done, total)`, from `nbexec.progress` or a tqdm bar."""
        return self._handle.progress

    def as_dict(self) -> dict[str, Any]:
        """Return what ran, where, when and with what, ready for JSON."""
        facts, outcome = views.as_dict(self._handle), self._handle.outcome
        facts["gpus_used"] = [dict(each) for each in outcome.notes.gpus] if outcome else []
        return facts | provenance.facts(self._folder, outcome)

    @property
    def source(self) -> str:
        """Return the code of the cell or the function, or the command line."""
        return provenance.source_of(self._folder)

    def peek(self, expression: str, timeout: float | None = None) -> Any:
        """Return a copy of an expression's value in the running job, which goes on."""
        return questions.peek(self._handle, expression, timeout)

    def stack(self) -> str:
        """Return the running job's Python stacks as text, also if it hangs in compiled code."""
        return questions.stack(self._handle)

    def fetch(self, pattern: str | os.PathLike[str], *more: str | os.PathLike[str]) -> list[Path]:
        """Copy files from its folder on another machine, also while it runs. Return their paths here."""
        return [*map(Path, downloads.fetch(self._folder, [os.fspath(each) for each in (pattern, *more)]))]

    # Waiting for it

    def running(self) -> bool:
        return self.state is JobState.RUNNING

    def wait(self, state: str | Iterable[str] | None = None, timeout: float | None = None) -> JobState:
        """Return the state once it is, or has been, one of those asked for, or is final, or time is up."""
        wanted = set() if state is None else parse_states(state)
        waiting.block([self._handle], timeout, lambda job: bool(wanted & job.been))
        return self.state

    def result(self, timeout: float | None = None) -> Any:
        """Return the function's value or the dict of a cell's outputs, or raise what the job raised."""
        value, error, trace = self._outcome(timeout)
        self._mark_collected()
        if error is not None:
            raise error.with_traceback(trace)
        return value

    def results(self, timeout: float | None = None) -> list[Any]:
        """Return what the function returned on each rank, in order. A job without ranks has one value."""
        kind, count = job_kinds.of(self._folder.record), ranks.count(self._folder.record)
        if count > 1 and kind is not job_kinds.CALL:
            advice = "Name the variables that you want from each in --gather" if kind.has_variables else ""
            raise NbexecError(
                f"{self._handle.title} is a {kind.name}, and has only rank 0's result. "
                f"{advice or 'Its card has the output of each rank'}."
            )
        first = self.result(timeout)
        with self._load_lock:
            if self._others is None:
                self._others = load_other_ranks(self._folder) if count > 1 else []
        return [first, *self._others]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := self._outcome(timeout)[1]) is not None:
            self._mark_collected()
        return error

    def _outcome(self, timeout: float | None) -> tuple[Any, BaseException | None, TracebackType | None]:
        if not self.done() and not waiting.block([self._handle], timeout):
            raise FutureTimeout(f"{self._handle.title} is still {self.state}.")
        if self.cancelled():
            raise CancelledError(f"{self._handle.title} was cancelled: {self.reason}")
        with self._load_lock:
            if self._loaded is None:
                for remark in remarks.of([self._folder]):
                    warn(remark)
                try:
                    self._loaded = _load(self._handle), None, None
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) and self.state is JobState.DONE:
                        raise
                    if self.state is JobState.DONE:  # it may load next time, say once a package is installed
                        return None, error, error.__traceback__
                    self._loaded = None, blame(error, self._folder), _without_our_frames(error)
            return self._loaded

    def _mark_collected(self) -> None:
        if self._loaded is not None and not self._collected:
            self._collected = True
            self._folder.mark_delivered()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        watcher.drive(self._handle)
        # Shielded, because an interrupt cancels the task that waits, and must leave the job running.
        return asyncio.shield(asyncio.wrap_future(self)).__await__()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(job)` at the end. If the job has not ended yet, that happens on the callback thread."""
        with self._condition:
            if not self.done():
                return super().add_done_callback(lambda job: call_soon(fn, job))
        return super().add_done_callback(fn)

    def add_state_callback(self, fn: StateCallback) -> None:
        """Call `fn(job, state)` for each state from now on, in order; once, if the job has ended."""
        with watcher.lock:
            self._state_callbacks.append(fn)
            if self.state.final:
                call_soon(self._call_unless_removed, fn, self.state)

    def remove_state_callback(self, fn: StateCallback) -> None:
        with watcher.lock, contextlib.suppress(ValueError):
            self._state_callbacks.remove(fn)

    # Changing its course

    def cancel(self) -> bool:
        """End it and its child processes, and cancel the jobs that wait on it. Return False if too late."""
        control.cancel([self._handle])
        return self.cancelled()

    def stop(self) -> bool:
        """Raise KeyboardInterrupt in the job. A cell's variables come back as they stand.

        Return whether it has ended within five seconds. A job that has not started is cancelled.
        """
        return control.stop([self._handle])

    def hold(self) -> None:
        """Keep a job that has not started from starting."""
        control.hold(self._handle)

    def release(self) -> None:
        control.release([self._handle])

    def pin(self) -> None:
        """Have clean-up spare it, and all that it needs to load."""
        set_pinned([self._folder], True)

    def unpin(self) -> None:
        set_pinned([self._folder], False)

    def resubmit(self, **options: Any) -> Job:
        """Submit a new job with the same code and inputs. After a failure it has the last checkpoint too."""
        return job_for(resubmit([self._handle], options)[0])

    def set_result(self, result: Any) -> None:
        raise InvalidStateError("Only its worker can finish a job.")

    def set_exception(self, exception: BaseException | None) -> None:
        raise InvalidStateError("Only its worker can finish a job.")

    def __reduce__(self) -> tuple[Any, ...]:
        pickled.count = getattr(pickled, "count", 0) + 1
        return _reopen, (self._folder.store.root, self.id)


def set_pinned(folders: Sequence[JobFolder], pinned: bool) -> None:
    for folder in folders:
        if not folder.exists():
            raise StoreError(f"Job {folder.id} is no longer in the store at {folder.store.root}.")
        try:
            folder.set_pinned(pinned)
        except OSError as error:
            raise files.unwritable(folder.path, error) from None
    if pinned and folders:
        cells = (folder for folder in folders if job_kinds.of(folder.record).has_variables)
        needed = cleanup.with_all_they_read(cells).union(folder.id for folder in folders)
        if dropped := sorted(each for each in needed if folders[0].store.folder(each).dropped):
            warn(f"Clean-up has already dropped the values of job {first_few(dropped)}, for good.")


def _load(job: JobHandle) -> Any:
    kind, outcome = job_kinds.of(job.record), job.outcome
    assert outcome
    if outcome.state is JobState.DONE:
        downloads.values([job.folder])
    has_own_error = outcome.result or (outcome.error and kind.result_is_output)
    if outcome.state is JobState.DONE or (has_own_error and outcome.cause is not Cause.TIMEOUT):
        return kind.load_result(job.folder)
    raise failure_of(job.folder, outcome)


def failure_of(folder: JobFolder, outcome: Outcome) -> JobFailed:
    """Build the error for a job that has no exception of its own to give."""
    tries = f" after {outcome.attempt} attempts" if outcome.attempt > 1 else ""
    lines = [f"Job {folder.record.name!r} ({folder.id}) failed{tries}: {outcome.reason.rstrip('.')}."]
    if outcome.error and outcome.error["traceback"]:
        lines.append(outcome.error["traceback"])
    elif not outcome.notes.rank and (tail := folder.read_log("stderr", outcome.attempt, 1500).strip()):
        lines += [] if tail in outcome.reason else ["Its stderr ends:", tail]
    if outcome.cause is Cause.LOST:
        lines.append("`job.resubmit()` runs it again, or picks up its result if that has arrived since.")
    error = {Cause.TIMEOUT: JobTimeout, Cause.LOST: JobLost}.get(outcome.cause or Cause.EXIT, JobFailed)
    return blame(error("\n".join(lines)), folder)


def _without_our_frames(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(boot.FOLDER):
        trace = trace.tb_next
    return trace
