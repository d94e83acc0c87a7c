"""A handle is what this process knows of one job, and a driver takes handles to their backend.

Users get a `Job`, and nbexec itself uses the handle.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbexec.backends.base import BaseBackend, Capability, Status
from nbexec.client.callbacks import log
from nbexec.configuration import config
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, Outcome, Scan
from nbexec.store.requests import Notice, Phase, read_notice
from nbexec.system import processes
from nbexec.system.threads import start_thread

NEVER = float("inf")
Refresh = Callable[[Iterable["JobHandle"]], None]


def handle_of(job: Any) -> JobHandle:
    """Return the handle of a Job, or of the job that holds a Pilot's allocation."""
    return job._handle  # noqa: SLF001


class JobHandle:
    """A handle changes only under the watcher's lock."""

    state = JobState.WAITING
    reason = ""
    scan = Scan()
    notice = Notice()
    listener: Callable[[JobState], None] | None = None
    driver: Driver | None = None
    trouble = ""  # why it has no driver
    driven = True  # False for a job of a copied store, until the user asks for it
    only_read = False  # see `Watcher.only_reads`
    broken: Outcome | None = None
    _listener_told = True

    # Its place in the backend, for the current attempt
    native_id: str | None = None
    token: str | None = None
    status: Status | None = None
    gone_since: float | None = None
    misses = 0

    def __init__(self, folder: JobFolder) -> None:
        self.folder, self.id = folder, folder.id
        self.changed = threading.Condition()  # held while a state is entered, and then notified
        self._when_ended: list[Callable[[], object]] = []
        self.been: set[JobState] = set()
        self.upstream: dict[JobHandle, None] = {}  # those not finished yet
        self.fetching: list[JobFolder] = []  # those that are done elsewhere, while what it needs comes
        self.dependents: list[JobHandle] = []

    @property
    def record(self) -> JobRecord:
        return self.folder.record

    @property
    def title(self) -> str:
        return f"Job {self.record.name!r} ({self.id})"

    @property
    def outcome(self) -> Outcome | None:
        return self.scan.outcome

    @property
    def ended(self) -> bool:
        """Tell whether the state is final and the Job is done too."""
        with self.changed:
            return self.state.final and self._listener_told

    @property
    def ends_only_there(self) -> bool:
        """Tell whether a resident behind `host` may have run it unseen. Later jobs build on that."""
        return bool(self.record.replica.host) and "resident" in self.record.options

    @property
    def supervised(self) -> bool:
        return self.driver.supervised if self.driver else self.only_read

    @property
    def stuck(self) -> bool:
        return bool(self.status and self.status.stuck)

    @property
    def paused(self) -> bool:
        return self.notice.phase == Phase.PAUSED

    @property
    def progress(self) -> tuple[float, float | None] | None:
        attempts = self.folder.scan().attempts
        note = self.folder.read_progress(attempts) if attempts else None
        return (note["done"], note.get("total")) if note and "done" in note else None

    def worker_is_dead(self) -> bool:
        """Tell whether its worker has died. That is known only of one on this very host."""
        return self.scan.started and processes.alive(self.folder.start_of(self.scan.attempt) or {}) is False

    def when_ended(self, fn: Callable[[], object]) -> None:
        """Call `fn` on whichever thread sees the end. It must be quick and take no lock."""
        with self.changed:
            if not self.ended:
                return self._when_ended.append(fn)
        fn()

    def leave_backend(self) -> None:
        self.native_id = self.token = self.status = self.gone_since = None
        self.misses = 0

    def waits_for(self) -> str:
        if self.fetching and not self.upstream:
            there = self.fetching[0]
            said = read_notice(there, there.scan().attempt).text
            what = f"what job {there.record.name!r} ({there.id}) left on {there.record.replica.host}"
            return f"{what}: {said}" if said else what
        if not self.upstream:
            return ""
        first, others = next(iter(self.upstream)), len(self.upstream) - 1
        return f"job {first.record.name!r} ({first.id})" + (f" and {others} more" if others else "")

    def backend_can_wait(self) -> bool:
        """Tell whether the backend knows every upstream job by an id that will last."""
        can = self.driver.capabilities if self.driver else frozenset()
        return (
            Capability.DEPENDENCIES in can
            and not self.fetching
            and all(
                job.driver is self.driver
                and job.native_id
                and job.gone_since is None
                and (Capability.RETRIES in can or job.scan.attempt > job.record.retries)
                for job in self.upstream
            )
        )

    def enter(self, states: Iterable[JobState]) -> None:
        """Pass through the states that the state machine has decided on. Only the watcher calls this."""
        with self.changed:
            for state in states:
                if state is not self.state or not self.been:
                    self.state, self._listener_told = state, False
                    self.been.add(state)
                if self.listener and not self._listener_told:  # also after an interrupt came between the two
                    self.listener(state)
                self._listener_told = True
                self.changed.notify_all()
            while self._when_ended and self.state.final:
                self._when_ended.pop(0)()


class Driver:
    """Sends the client's requests to one backend, and polls it.

    Each has a thread for the slow calls, so that a backend that hangs holds up nothing else.
    """

    supervised = False  # a process of ours launches the jobs, also with no client alive
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, backend: BaseBackend, lock: threading.RLock, refresh: Refresh) -> None:
        self.backend = backend
        self.trouble = ""
        self.grace = config.Settings.grace
        self.launching = threading.RLock()  # taken before the watcher's lock, never after
        self._lock = lock
        self._refresh = refresh
        self._jobs: dict[JobHandle, None] = {}
        self._wake, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        self._thread: threading.Thread | None = None
        self._interval = config.Settings.poll_interval
        self._next_poll, self._last_poll = NEVER, -NEVER
        self._first_poll_due = False  # jobs of an earlier client wait for their first poll
        self._failures = 0
        self._open = True

    # The watcher calls these under its lock.

    def take(self, job: JobHandle, *, new: bool) -> None:
        self._jobs[job] = None
        if not new or self._next_poll == NEVER:
            self._first_poll_due |= not new
            pause = self._read_settings() if new else 0.05  # many come at once
            self._next_poll = time.monotonic() + pause
            self._wake_thread()

    def drop(self, job: JobHandle) -> None:
        self._jobs.pop(job, None)

    def note(self, job: JobHandle, *, ready: bool) -> None:
        """Take in what the watcher has just read of a job. With `ready`, the job should be launched."""

    def stop(self, job: JobHandle) -> None:
        raise NotImplementedError

    def tell(self, job: JobHandle) -> None:
        """There is a new request in this running job's folder. A node that shares the folder finds it."""

    def trouble_for(self, job: JobHandle) -> str:
        return self.trouble

    def announces(self, job: JobHandle) -> bool:
        return False

    # The user's thread calls these.

    def launch(self, jobs: Sequence[JobHandle]) -> None:
        """Hand over those of these new jobs that are ready, and raise what the backend raises."""
        raise NotImplementedError

    def set_held(self, jobs: Sequence[JobHandle], held: bool) -> None:
        raise NotImplementedError

    def pass_on_waiver(self, job: JobHandle) -> None:
        """Have the backend wait no more for the jobs that this one has just waived."""
        with self._lock:
            self.tell(job)

    def warm_up(self) -> None:
        """Get ready in the background for a job that is likely to come."""

    def settle(self, deadline: float) -> None:
        self._idle.wait(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        self._open = False
        self._wake.set()
        self.backend.close()

    # The rest runs on the driver's own thread.

    def _send(self) -> float:
        """Tell the backend what is due. Return the time by which to come back, at the latest."""
        raise NotImplementedError

    def _poll(self) -> None:
        raise NotImplementedError

    def _seconds_to_next_poll(self) -> float:
        raise NotImplementedError

    def _wake_thread(self) -> None:
        self._thread = self._thread or start_thread(f"nbexec-{self.backend.site.name}", self._serve)
        self._idle.clear()
        self._wake.set()

    def _read_settings(self) -> float:
        with contextlib.suppress(ValueError):  # a submit reports a broken config file
            settings = config.settings()
            self._interval, self.grace = settings.poll_interval, settings.grace
        self._interval = max(0.05, self.backend.poll_interval or self._interval)
        return self._interval

    def _serve(self) -> None:
        while True:
            self._wake.clear()
            if not self._open:
                return
            try:
                due = self._send()
                self._poll_if_due()
            except Exception:
                log.exception("nbexec met an error with the backend %r, and goes on", self.backend.site.name)
                due = time.monotonic() + 1.0
            with self._lock:
                if not self._wake.is_set() and not self._first_poll_due:
                    self._idle.set()
                pause = min(self._next_poll, due) - time.monotonic()
            self._wake.wait(None if pause == NEVER else max(0.0, pause))

    def _poll_if_due(self) -> None:
        with self._lock:
            if time.monotonic() < self._next_poll:
                return
            self._next_poll, self._first_poll_due = NEVER, False
        try:
            self._poll()
            trouble, self._failures = "", 0
        except Exception as error:
            trouble, self._failures = f"stale: the backend cannot be asked ({error})", self._failures + 1
        with self._lock:
            self._last_poll = time.monotonic()
            self._next_poll = min(self._next_poll, self._last_poll + self._seconds_to_next_poll())
            if trouble != self.trouble:
                self.trouble = trouble
                self._refresh(list(self._jobs))
