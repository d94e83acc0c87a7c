"""Drives a backend that only starts, polls and stops command lines. The client does the rest for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from nbexec.backends.base import Backend, Capability, Status, Unreachable
from nbexec.client.callbacks import log
from nbexec.client.handle import NEVER, Driver, JobHandle, Refresh
from nbexec.client.launch_queue import LaunchQueue
from nbexec.states import JobState

_FIRST_POLL_S = 2.0  # after a submit, to learn why a job is still queued
_URGENT_POLL_S = 0.5
_LONGEST_BACKOFF_S = 300.0
_MISSES = 2  # answers without a job before it counts as gone


class SchedulerDriver(Driver):
    backend: Backend

    def __init__(self, backend: Backend, lock: threading.RLock, refresh: Refresh) -> None:
        super().__init__(backend, lock, refresh)
        self.capabilities = backend.capabilities
        self._queue = LaunchQueue(backend, lock, self.launching, refresh)
        self._to_stop: dict[str, None] = {}
        self._unsent: dict[str, None] = {}  # cancels for when the backend answers again
        self._early_poll = NEVER
        self._urgent_pause = _URGENT_POLL_S

    def drop(self, job: JobHandle) -> None:
        super().drop(job)
        if self._queue.drop(job):
            self._wake_thread()

    def note(self, job: JobHandle, *, ready: bool) -> None:
        if job.outcome:
            return
        if self._queue.note(job, ready=ready):
            self._wake_thread()
        soon = self._last_poll + self._urgent_pause
        if job.native_id and self._seems_over(job) and soon < self._next_poll and not self._failures:
            self._next_poll = soon
            self._wake_thread()

    def stop(self, job: JobHandle) -> None:
        if job.native_id and job.gone_since is None and Capability.CANCEL in self.capabilities:
            self._to_stop[job.native_id] = None
        self._wake_thread()

    def trouble_for(self, job: JobHandle) -> str:
        return self.trouble or ("" if job.scan.submitted or job.upstream else self._queue.obstacle)

    def _seems_over(self, job: JobHandle) -> bool:
        """Tell whether the job shows signs of an end that the backend has yet to confirm."""
        return job.gone_since is None and bool(job.scan.interrupted or job.misses or job.worker_is_dead())

    def launch(self, jobs: Sequence[JobHandle]) -> None:
        self._read_settings()
        self._queue.launch_new(jobs)
        self._poll_soon()

    def set_held(self, jobs: Sequence[JobHandle], held: bool) -> None:
        if Capability.HOLD not in self.capabilities:
            return
        with self.launching:  # so that a launch under way has its id
            queued = [job.native_id for job in jobs if job.native_id and job.gone_since is None]
        if held:
            for native_id in queued:
                self.backend.hold(native_id)
        elif queued:
            self.backend.release_many(queued)
        with self._lock:
            for job in jobs:
                if job.status and job.status.state is JobState.HELD:
                    self._take_status(job, Status(JobState.QUEUED))
        self._poll_soon()

    def _poll_soon(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._next_poll = min(self._next_poll, now + self._interval)
            early = max(now + _FIRST_POLL_S, self._last_poll + self._interval / 3)
            self._early_poll = min(self._early_poll, early)
            self._wake_thread()

    def _send(self) -> float:
        self._send_stops()
        if self._queue.launch_ready():
            self._poll_soon()
        with self._lock:
            if (now := time.monotonic()) >= self._early_poll:
                self._early_poll = NEVER
                if any(job.native_id and not job.scan.started for job in self._jobs) and not self._failures:
                    self._next_poll = now
            return min(self._early_poll, self._queue.retry_at)

    def _seconds_to_next_poll(self) -> float:
        pause = self._read_settings()
        if self._failures:
            return min(pause * 2 ** min(self._failures, 9), _LONGEST_BACKOFF_S)
        return pause if self._jobs or self._unsent else NEVER

    def _send_stops(self) -> None:
        with self._lock:
            if time.monotonic() >= self._next_poll:
                self._to_stop, self._unsent = {**self._unsent, **self._to_stop}, {}
            native_ids, self._to_stop = list(self._to_stop), {}
        try:
            if native_ids:
                self.backend.cancel_many(native_ids)
        except Exception as error:  # the folder says cancelled, and a worker that starts will obey that
            log.debug("Could not cancel at the backend: %s", error)
            if isinstance(error, Unreachable):
                self._unsent.update(dict.fromkeys(native_ids))

    def _poll(self) -> None:
        self._queue.recover(list(self._jobs))
        with self._lock:
            asked = {job: job.native_id for job in self._jobs if job.native_id}
        statuses = self.backend.poll(list(asked.values())) if asked else {}
        with self._lock:
            for job, native_id in asked.items():
                if job.native_id == native_id and not job.state.final:
                    self._take_status(job, statuses.get(native_id))
            unsure = any(self._seems_over(job) for job in asked if job in self._jobs)
            self._urgent_pause = min(self._urgent_pause * 1.5, self._interval) if unsure else _URGENT_POLL_S
            self._last_poll = time.monotonic()
            self._refresh(asked)

    def _take_status(self, job: JobHandle, status: Status | None) -> None:
        if status is None or status.owner not in (None, job.id):
            job.misses += 1
            if job.misses >= _MISSES and job.gone_since is None:
                job.status, job.gone_since = Status(None), time.monotonic()
            return
        job.misses = 0
        if status.state is None:
            status = Status(job.status.state if job.status else None, status.reason)
        if status.state and status.state.final:
            job.gone_since = job.gone_since or time.monotonic()
        else:
            job.gone_since = None
            if status != job.status:
                note = {"state": status.state, "reason": status.reason, "stuck": status.stuck}
                job.folder.note_status(job.scan.attempt, {**note, "token": job.token})
        job.status = status
