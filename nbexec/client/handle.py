"""What this process knows of one job. It changes only under the watcher's lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from nbexec.backends.base import Capability, Status
from nbexec.states import JobState
from nbexec.store import JobFolder, Outcome, Scan

if TYPE_CHECKING:
    from nbexec.client.driver import Courier


class Tracked:
    state = JobState.WAITING
    reason = ""
    scan = Scan()
    listener: Callable[[JobState], None] | None = None
    courier: Courier | None = None
    trouble = ""  # why it has no courier
    driven = True  # False for a job of a copied store, until the user asks for it
    broken: Outcome | None = None
    _told = True

    # Its place in the backend, for the current attempt
    native_id: str | None = None
    token: str | None = None
    status: Status | None = None
    gone_since: float | None = None
    misses = 0

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.been: set[JobState] = set()
        self.upstream: dict[Tracked, None] = {}  # those not finished yet
        self.dependents: list[Tracked] = []

    def leave_backend(self) -> None:
        self.native_id = self.token = self.status = self.gone_since = None
        self.misses = 0

    def waits_for(self) -> str:
        if not self.upstream:
            return ""
        first, others = next(iter(self.upstream)).folder, len(self.upstream) - 1
        return f"job {first.record.name!r} ({first.id})" + (f" and {others} more" if others else "")

    def backend_can_wait(self) -> bool:
        """Whether the backend knows every upstream job by an id that will last."""
        can = self.courier.backend.capabilities if self.courier else frozenset()
        return Capability.DEPENDENCIES in can and all(
            job.courier is self.courier
            and job.native_id
            and job.gone_since is None
            and (Capability.RETRIES in can or job.scan.attempt > job.folder.record.retries)
            for job in self.upstream
        )

    def enter(self, state: JobState) -> None:
        """Move to a state, through any steps that went by between two looks."""
        ran = self.scan.started and (state.final or state is JobState.RUNNING)
        steps = [state]
        if ran and self.state not in (JobState.RUNNING, JobState.SUSPENDED):
            steps = list(dict.fromkeys([JobState.QUEUED, JobState.RUNNING, state]))
        for step in steps:
            if step is not self.state or not self.been:
                self.state = step
                self.been.add(step)
                self._told = False
            if self.listener and not self._told:  # also after an interrupt came between the two
                self.listener(step)
            self._told = True
