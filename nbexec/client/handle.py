"""A handle is what this process knows of one job. Users get a `Job`, and nbexec itself uses this."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nbexec.backends.base import Capability, Status
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, Outcome, Scan
from nbexec.store.requests import Notice, Phase
from nbexec.system import processes

if TYPE_CHECKING:
    from nbexec.client.driver import Driver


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
        """Unlike a final `state`, this says that the Job is done too."""
        with self.changed:
            return self.state.final and self._listener_told

    @property
    def ends_only_there(self) -> bool:
        """Behind `host`, a resident may have run it unseen, and later jobs build on that."""
        return bool(self.record.replica.host) and "resident" in self.record.options

    @property
    def supervised(self) -> bool:
        return bool(self.driver and self.driver.supervised)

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
        """This is known only of a worker on this very host."""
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
        if not self.upstream:
            return ""
        first, others = next(iter(self.upstream)), len(self.upstream) - 1
        return f"job {first.record.name!r} ({first.id})" + (f" and {others} more" if others else "")

    def backend_can_wait(self) -> bool:
        """Tell whether the backend knows every upstream job by an id that will last."""
        can = self.driver.capabilities if self.driver else frozenset()
        return Capability.DEPENDENCIES in can and all(
            job.driver is self.driver
            and job.native_id
            and job.gone_since is None
            and (Capability.RETRIES in can or job.scan.attempt > job.record.retries)
            for job in self.upstream
        )

    def enter(self, states: Iterable[JobState]) -> None:
        """Only the watcher calls this, with what the state machine has decided."""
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
