"""Drives a backend that has a process of ours behind it. That process needs only to hear of each job."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from nbexec.backends.base import Capability
from nbexec.client.callbacks import log
from nbexec.client.handle import NEVER, Driver, JobHandle, Refresh
from nbexec.supervisor.base import SupervisedBackend


class SupervisorDriver(Driver):
    supervised, capabilities = True, frozenset(Capability)
    backend: SupervisedBackend

    def __init__(self, backend: SupervisedBackend, lock: threading.RLock, refresh: Refresh) -> None:
        super().__init__(backend, lock, refresh)
        self._adopted: list[JobHandle] = []  # from an earlier client, which may have died before it told
        self._stopped: list[JobHandle] = []  # or asked something

    def take(self, job: JobHandle, *, new: bool) -> None:
        if not new:
            self._adopted.append(job)
        super().take(job, new=new)

    def stop(self, job: JobHandle) -> None:
        self._stopped.append(job)
        self._wake_thread()

    tell = stop

    def announces(self, job: JobHandle) -> bool:
        return self.backend.announces(job.folder)

    def launch(self, jobs: Sequence[JobHandle]) -> None:
        self.backend.hand_over([job.folder for job in jobs])
        self._refresh(jobs)

    def set_held(self, jobs: Sequence[JobHandle], held: bool) -> None:
        self.backend.nudge([job.folder for job in jobs])

    def warm_up(self) -> None:
        self.backend.warm_up()

    def _send(self) -> float:
        with self._lock:
            stopped, self._stopped = self._stopped, []
        try:
            if stopped:
                self.backend.nudge([job.folder for job in stopped])
        except Exception as error:  # the folder says cancelled, and whoever runs the job looks there
            log.debug("Could not cancel at the backend: %s", error)
        return NEVER

    def _poll(self) -> None:
        if adopted := self._adopted[:]:
            self.backend.hand_over([job.folder for job in adopted])
            with self._lock:  # only now, so that after a failure the next poll hands them over
                del self._adopted[: len(adopted)]
        if self._jobs:
            self.backend.tend(lambda: [job.folder for job in list(self._jobs)])

    def _seconds_to_next_poll(self) -> float:
        return (self.backend.poll_interval or self._interval) if self._jobs else NEVER
