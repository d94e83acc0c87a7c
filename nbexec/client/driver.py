"""A thread for each backend makes its slow calls, so that a scheduler that hangs holds up nothing else."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from nbexec import config, processes
from nbexec.backends.base import Backend, Capability, FolderBackend, Status, Unreachable
from nbexec.client.callbacks import log
from nbexec.client.handle import Tracked
from nbexec.client.launch_queue import LaunchQueue
from nbexec.states import JobState
from nbexec.threads import start_thread

_FIRST_POLL_S = 2.0  # after a submit, to learn why a job is still queued
_URGENT_POLL_S = 0.5
_LONGEST_BACKOFF_S = 300.0
_MISSES = 2  # answers without a job before it counts as gone
_NEVER = float("inf")


class Courier:
    def __init__(self, backend: Backend, lock: threading.RLock, refresh: Callable[[Iterable[Tracked]], None]):
        self.backend = backend
        self.reads_folders = isinstance(backend, FolderBackend)
        self.trouble = ""
        self.grace = config.Settings.grace
        self.line = LaunchQueue(backend, lock, refresh)
        self._lock = lock
        self._refresh = refresh
        self._jobs: dict[Tracked, None] = {}
        self._adopted: list[Tracked] = []
        self._to_stop: dict[str, None] = {}
        self._unsent: dict[str, None] = {}  # cancels for when the backend answers again
        self._to_nudge: list[Tracked] = []
        self._wake = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._thread: threading.Thread | None = None
        self._interval = config.Settings.poll_interval
        self._next_poll = _NEVER
        self._early_poll = _NEVER
        self._last_poll = -_NEVER
        self._urgency = _URGENT_POLL_S
        self._failures = 0
        self._open = True

    # Called under the watcher's lock

    def take(self, job: Tracked, *, new: bool) -> None:
        self._jobs[job] = None
        now = time.monotonic()
        if not new:
            self._adopted.append(job)
            self._next_poll = now + 0.05  # a listing brings many at once
            self._rouse()
        elif self._next_poll == _NEVER:
            self._next_poll = now + self._read_settings()
            self._rouse()

    def drop(self, job: Tracked) -> None:
        self._jobs.pop(job, None)
        if not self.reads_folders and self.line.drop(job):
            self._rouse()

    def note(self, job: Tracked, *, ready: bool) -> None:
        """The watcher has just read this job's folder."""
        if self.reads_folders or job.scan.outcome:
            return
        if self.line.note(job, ready=ready):
            self._rouse()
        if job.native_id and job.gone_since is None and self._seems_over(job):
            self._poll_by(self._last_poll + self._urgency)

    def stop(self, job: Tracked) -> None:
        """Have the backend end a job that was cancelled or concluded."""
        if self.reads_folders:
            self._to_nudge.append(job)
        elif job.native_id and job.gone_since is None and Capability.CANCEL in self.backend.capabilities:
            self._to_stop[job.native_id] = None
        self._rouse()

    def trouble_for(self, job: Tracked) -> str:
        return self.trouble or ("" if job.scan.submitted or job.upstream else self.line.obstacle)

    def _seems_over(self, job: Tracked) -> bool:
        if job.scan.interrupted or job.misses:
            return True
        return job.scan.started and processes.alive(job.folder.start_of(job.scan.attempt) or {}) is False

    def _poll_by(self, moment: float) -> None:
        if moment < self._next_poll and not self._failures:
            self._next_poll = moment
            self._rouse()

    def _rouse(self) -> None:
        self._thread = self._thread or start_thread(f"nbexec-{self.backend.site.name}", self._serve)
        self._idle.clear()
        self._wake.set()

    # Called by the user's thread

    def launch(self, jobs: Sequence[Tracked]) -> None:
        """Hand over those of these new jobs that are ready, raising what the backend raises."""
        if isinstance(self.backend, FolderBackend):
            self.backend.hand_over([job.folder for job in jobs])
            self._refresh(jobs)
        else:
            self._read_settings()
            self.line.launch_new(jobs)
            self._launched()

    def set_held(self, jobs: Sequence[Tracked], held: bool) -> None:
        if isinstance(self.backend, FolderBackend):
            self.backend.nudge([job.folder for job in jobs])
        elif Capability.HOLD in self.backend.capabilities:
            with self.line.launching:  # so that a launch under way has its id
                queued = [job.native_id for job in jobs if job.native_id and job.gone_since is None]
            if held:
                for native_id in queued:
                    self.backend.hold(native_id)
            elif queued:
                self.backend.release_many(queued)
            with self._lock:
                for job in jobs:
                    if job.status and job.status.state is JobState.HELD:
                        self._hear(job, Status(JobState.QUEUED))
            self._launched()

    def settle(self, deadline: float) -> None:
        self._idle.wait(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        self._open = False
        self._wake.set()
        self.backend.close()

    # On the courier's thread

    def _read_settings(self) -> float:
        with contextlib.suppress(ValueError):  # a submit reports a broken config file
            settings = config.settings()
            self._interval, self.grace = settings.poll_interval, settings.grace
        self._interval = max(0.05, self.backend.poll_interval or self._interval)
        return self._interval

    def _launched(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._next_poll = min(self._next_poll, now + self._interval)
            self._early_poll = min(
                self._early_poll, max(now + _FIRST_POLL_S, self._last_poll + self._interval / 3)
            )
            self._rouse()

    def _serve(self) -> None:
        while True:
            self._wake.clear()
            if not self._open:
                return
            try:
                self._work()
            except Exception:
                log.exception(
                    "nbexec met an error with the backend %r, and carries on", self.backend.site.name
                )
                time.sleep(1.0)
            with self._lock:
                if not self._wake.is_set() and not self._adopted:
                    self._idle.set()
                pause = min(self._next_poll, self._early_poll, self.line.retry_at) - time.monotonic()
            self._wake.wait(None if pause == _NEVER else max(0.0, pause))

    def _work(self) -> None:
        self._send_stops()
        if not self.reads_folders and self.line.launch_ready():
            self._launched()
        with self._lock:
            now = time.monotonic()
            if now >= self._early_poll:
                self._early_poll = _NEVER
                if any(job.native_id and not job.scan.started for job in self._jobs) and not self._failures:
                    self._next_poll = now
            if now < self._next_poll:
                return
            adopted, self._adopted = self._adopted, []
            self._next_poll = _NEVER
        try:
            self._poll(adopted)
            trouble, self._failures = "", 0
        except Exception as error:
            trouble, self._failures = f"stale: the backend cannot be asked ({error})", self._failures + 1
        with self._lock:
            self._last_poll = time.monotonic()
            pause = self._interval if self.reads_folders and not adopted else self._read_settings()
            if self._failures and not self.reads_folders:
                self._next_poll = self._last_poll + min(
                    pause * 2 ** min(self._failures, 9), _LONGEST_BACKOFF_S
                )
            elif self._jobs or self._unsent:
                self._next_poll = min(self._next_poll, self._last_poll + pause)
            if trouble != self.trouble:
                self.trouble = trouble
                self._refresh(list(self._jobs))

    def _send_stops(self) -> None:
        with self._lock:
            if time.monotonic() >= self._next_poll:
                self._to_stop, self._unsent = {**self._unsent, **self._to_stop}, {}
            native_ids, self._to_stop = list(self._to_stop), {}
            nudged, self._to_nudge = self._to_nudge, []
        try:
            if nudged and isinstance(self.backend, FolderBackend):
                self.backend.nudge([job.folder for job in nudged])
            if native_ids:
                self.backend.cancel_many(native_ids)
        except Exception as error:  # the folder says cancelled, and a worker that starts will obey that
            log.debug("Could not cancel at the backend: %s", error)
            if isinstance(error, Unreachable):
                self._unsent.update(dict.fromkeys(native_ids))

    def _poll(self, adopted: Sequence[Tracked]) -> None:
        if isinstance(self.backend, FolderBackend):
            if adopted:
                self.backend.hand_over([job.folder for job in adopted])
            if self._jobs:
                self.backend.tend(lambda: [job.folder for job in list(self._jobs)])
            return
        self.line.recover(list(self._jobs))
        with self._lock:
            asked = {job: job.native_id for job in self._jobs if job.native_id}
        statuses = self.backend.poll(list(asked.values())) if asked else {}
        with self._lock:
            for job, native_id in asked.items():
                if job.native_id == native_id and not job.state.final:
                    self._hear(job, statuses.get(native_id))
            unexplained = any(
                job.gone_since is None and self._seems_over(job) for job in asked if job in self._jobs
            )
            self._urgency = min(self._urgency * 1.5, self._interval) if unexplained else _URGENT_POLL_S
            self._last_poll = time.monotonic()
            self._refresh(asked)

    def _hear(self, job: Tracked, status: Status | None) -> None:
        if status is None or status.owner not in (None, job.folder.id):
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
                note = {
                    "state": status.state,
                    "reason": status.reason,
                    "stuck": status.stuck,
                    "token": job.token,
                }
                job.folder.note_status(job.scan.attempt, note)
        job.status = status
