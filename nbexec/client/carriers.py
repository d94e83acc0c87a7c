"""Holds what pilots and residents share in a client: the object that users get, and their backends' base."""

# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from nbexec.carrier import link, orphans
from nbexec.carrier.inbox import Inbox
from nbexec.client import callbacks, waiting
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job, open_job, parse_states
from nbexec.client.views import OfOneJob
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, job_kinds, open_store
from nbexec.supervisor.base import SupervisedBackend

C = TypeVar("C", bound="Carrier")
StateCallback = Callable[[Any, JobState], object]

FRONT = 20  # so many of a carrier's oldest jobs get special care
_POLL_S = 0.05

_opened: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def index_name(carrier: JobFolder) -> None:
    """Let a new pilot or resident be found by its name."""
    carrier.store.index.add(f"{carrier.record.kind}:{carrier.record.name}", carrier.id)


class Carrier(OfOneJob):
    """Shows a job that stays and runs other jobs: a `Pilot` or a `Resident`."""

    def _attach(self, job: Job) -> None:
        self._job, self._handle = job, handle_of(job)
        self._folder = self._handle.folder
        self._relays: list[_StateRelay] = []
        _opened[self._folder.path] = self

    def _has_taken_jobs(self) -> bool:
        """Tell whether one that has started is, or has been, ready for jobs."""
        return True

    @property
    def _is_starting(self) -> bool:
        return self._job.running() and not self._has_taken_jobs()

    @property
    def state(self) -> JobState:
        """Say where it stands. A pilot is `running` once it takes jobs, seconds after its allocation."""
        state = self._job.state
        return JobState.QUEUED if state is JobState.RUNNING and not self._has_taken_jobs() else state

    @property
    def reason(self) -> str:
        return self._job.reason or ("starting" if self._is_starting else "")

    def as_dict(self) -> dict[str, Any]:
        """Return a job's facts."""
        return {**self._job.as_dict(), "state": self.state.value, "reason": self.reason}

    def wait(self, state: str | Iterable[str] | None = None, timeout: float | None = None) -> JobState:
        """Return the state once it is, or has been, one of those asked for, or is final, or time is up."""
        wanted = set() if state is None else parse_states(state)

        def reached(job: JobHandle) -> bool:
            return any(each is not JobState.RUNNING or self._has_taken_jobs() for each in wanted & job.been)

        waiting.block([self._handle], timeout, reached)
        return self.state

    def add_state_callback(self, fn: StateCallback) -> None:
        """Call `fn(self, state)` for each state from now on, in order; once, if it has ended."""
        with watcher.lock:
            self._relays.append(relay := _StateRelay(self, fn))
            self._job.add_state_callback(relay.on_state)
            if self._is_starting:
                callbacks.call_soon(relay.on_state, self._job, JobState.RUNNING)

    def remove_state_callback(self, fn: StateCallback) -> None:
        with watcher.lock:
            if relay := next((each for each in self._relays if each.fn == fn), None):
                self._relays.remove(relay)
                self._job.remove_state_callback(relay.on_state)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self._folder.store.root, self.id)


class _StateRelay:
    """Passes the job's states on, on the callback thread, but `running` only once jobs are taken."""

    def __init__(self, carrier: Carrier, fn: StateCallback) -> None:
        self.carrier = carrier
        self.fn = fn
        self._starting = False

    def on_state(self, job: Job, state: JobState) -> None:
        try:
            self._announce_running(repeat=False)
        finally:
            self._starting = state is JobState.RUNNING
            if self._starting:
                self._announce_running(repeat=True)
            else:
                self.fn(self.carrier, state)

    def _announce_running(self, repeat: bool) -> None:
        if not self._starting or self not in self.carrier._relays:
            return
        if self.carrier._has_taken_jobs():
            self._starting = False
            self.fn(self.carrier, JobState.RUNNING)
        elif repeat:
            callbacks.call_later(_POLL_S, self._announce_running, True)


def open_as(cls: type[C], folder: JobFolder) -> C:
    """Return this process's one object for that pilot or resident."""
    with watcher.lock:
        if (carrier := _opened.get(folder.path)) is None:
            carrier = cls.__new__(cls)
            carrier._attach(open_job(folder))
        return carrier


def reopen(root: str, job_id: str) -> Carrier:
    store = open_store(root)
    store.check()
    folder = store.folder(job_id)
    return job_kinds.of(folder.record).open(folder)


class CarrierBackend(SupervisedBackend):
    """Hands jobs to the pilot or the resident that its site names, and ends those that it leaves."""

    def __init__(self) -> None:
        self._unfinished: Callable[[], Sequence[JobFolder]] = list

    @functools.cached_property
    def _carrier(self) -> JobFolder:
        return self.site.store.folder(self.site.variant)

    @functools.cached_property
    def _bell(self) -> link.Bell:
        return link.Bell(self.site.changed, self._catch_up)

    def hand_over(self, folders: Sequence[JobFolder]) -> None:
        Inbox.of(self._carrier).add(folders)
        self._ring()

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        self._unfinished = folders
        if not self._end_orphans(folders):
            self._connect()
            # Only a client that follows the carrier learns of its sudden end.
            self._explain_wait(watcher.follow(self._carrier), folders)

    def close(self) -> None:
        self._bell.close()

    def _explain_wait(self, carrier: JobHandle, folders: Callable[[], Sequence[JobFolder]]) -> None:
        """Note in the jobs' folders why they have not started."""

    def _outcome_for(self, job: JobFolder, ended: Outcome) -> Outcome:
        """Say what becomes of a job whose carrier has ended in that way."""
        raise NotImplementedError

    def _connect(self) -> None:
        self._bell.connect_soon(self._carrier.file(link.CONTACT))

    def _ring(self) -> None:
        self._bell.ring()
        self._connect()

    def _catch_up(self) -> None:
        """Look for what the link could not tell, as it has only just come up, or has gone."""
        with contextlib.suppress(NbexecError, OSError):  # `tend` tries again
            if not self._end_orphans(self._unfinished):
                self.site.changed([folder.id for folder in self._unfinished()[:FRONT]])

    def _end_orphans(self, folders: Callable[[], Sequence[JobFolder]]) -> bool:
        """End the jobs that the carrier has left, and return True, if it has ended."""
        scan = self._carrier.scan()
        if not (scan.outcome or (scan.empty and os.path.isdir(self.site.store.jobs_path))):
            return False
        kind, _, carrier_id = self.site.name.partition(":")
        gone = Outcome.stopped(Cause.LOST, f"its {kind} ({carrier_id}) is gone from the store")
        for job in (left := folders()):
            orphans.kill(job)
            with contextlib.suppress(FileNotFoundError):
                orphans.give_up(job, self._outcome_for(job, scan.outcome) if scan.outcome else gone)
        self.site.changed([job.id for job in left])
        return True
