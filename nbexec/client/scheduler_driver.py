"""Drives a backend that only starts, polls and stops command lines. The client does the rest for it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbexec.backends.base import Backend, Capability, JobSpec, QueueFull, Status, Unreachable
from nbexec.client.callbacks import log
from nbexec.client.handle import NEVER, Driver, JobHandle, Refresh
from nbexec.configuration import environment
from nbexec.errors import SubmitError
from nbexec.states import Cause, JobState
from nbexec.store import JobRecord, Outcome, files, job_kinds, layout
from nbexec.system import processes
from nbexec.worker.launch_script import Launcher

_FIRST_POLL_S = 2.0  # after a submit, to learn why a job is still queued
_URGENT_POLL_S = 0.5
_LONGEST_BACKOFF_S = 300.0
_MISSES = 2  # answers without a job before it counts as gone
_FULL_RETRY_S = (1.0, 30.0)
_ABANDONED_S = 600.0  # an intent from another host with no native id after this long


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

    def pass_on_waiver(self, job: JobHandle) -> None:
        """Replace a launch that waits in the scheduler's queue. The watcher sees that it was returned."""
        with self.launching, self._lock:
            if Capability.DEPENDENCIES in self.capabilities and job.native_id and job.token:
                job.folder.mark_returned(job.token)
                if not job.folder.scan().started:  # so that launch never will, and may be cancelled
                    self.stop(job)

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


class LaunchQueue:
    """Hands ready jobs to a backend: in order, under their limits, as arrays where it has them, and once."""

    def __init__(self, backend: Backend, lock: threading.RLock, launching: threading.RLock, refresh: Refresh):
        self.backend = backend
        self.launching = launching
        self.retry_at = NEVER
        self.obstacle = ""  # why the backend last took no job
        self._lock = lock
        self._refresh = refresh
        self._launcher = Launcher()
        self._ready: dict[str | None, dict[JobHandle, None]] = defaultdict(dict)  # by limit key
        self._active: dict[str | None, set[JobHandle]] = defaultdict(set)
        self._pause = _FULL_RETRY_S[0]

    def note(self, job: JobHandle, *, ready: bool) -> bool:
        """Return whether there may be something new to launch."""
        key = job.record.limit_key
        news = ready and job not in self._ready[key]
        if ready:
            self._ready[key][job] = None
        else:
            self._ready[key].pop(job, None)
        if job.scan.submitted:
            self._active[key].add(job)
        else:
            self._active[key].discard(job)
        return news

    def drop(self, job: JobHandle) -> bool:
        key = job.record.limit_key
        self._ready[key].pop(job, None)
        self._active[key].discard(job)
        if not self._ready[key] and not self._active[key]:
            del self._ready[key], self._active[key]
        return bool(self._ready.get(key))

    def launch_new(self, jobs: Sequence[JobHandle]) -> None:
        """Launch those that are ready."""
        # If the backend refuses the first, this raises, and nothing is queued.
        with self.launching:
            self._refresh(jobs)
            new, first = set(jobs), True
            while (batch := self._next_batch(new)) and self._launch(batch, tell_user=first):
                first = False

    def launch_ready(self) -> bool:
        if time.monotonic() >= self.retry_at:
            self.retry_at = NEVER
        launched = False
        while self.retry_at == NEVER:
            with self.launching:  # a batch at a time, so that a user's submit gets its turn
                if not (batch := self._next_batch()):
                    break
                launched |= self._launch(batch, tell_user=False)
        return launched

    def _launch(self, batch: list[JobHandle], *, tell_user: bool) -> bool:
        try:
            self._submit(batch)
        except Exception as error:
            self._refused(batch, error, tell_user=tell_user)
            launched = False
        else:
            launched, self._pause, self.obstacle = True, _FULL_RETRY_S[0], ""
        self._refresh([*batch, *(dependent for job in batch for dependent in job.dependents)])
        return launched

    def _refused(self, batch: list[JobHandle], error: Exception, *, tell_user: bool) -> None:
        said = str(error) if isinstance(error, SubmitError) else f"{type(error).__name__}: {error}"
        if tell_user and not isinstance(error, QueueFull):
            if isinstance(error, SubmitError) or files.is_full(error):
                raise error
            raise SubmitError(f"The backend {self.backend.site.name!r} failed: {said}") from error
        if isinstance(error, QueueFull | Unreachable) or files.is_full(error):
            self.obstacle, self.retry_at = said, time.monotonic() + self._pause
            self._pause = min(self._pause * 2, _FULL_RETRY_S[1])
        else:
            for job in batch:
                reason = f"the backend refused {'its next attempt' if job.scan.attempt > 1 else 'it'}: {said}"
                job.folder.conclude(job.scan.attempt, Outcome.stopped(Cause.SETUP, reason))

    def _next_batch(self, among: set[JobHandle] | None = None) -> list[JobHandle]:
        with self._lock:
            for key, all_ready in self._ready.items():
                # Under a limit the order is strict; otherwise a new job need not wait for older ones.
                ready = (job for job in all_ready if key or among is None or job in among)
                first, active = next(ready, None), len(self._active.get(key, ()))
                if first is None or (among is not None and first not in among):
                    continue
                room = first.record.options["limit"] - active if key else len(all_ready)
                if room <= 0:
                    continue
                if Capability.ARRAYS not in self.backend.capabilities or not first.record.group:
                    return [first]
                alike = itertools.takewhile(functools.partial(_alike, first), ready)
                # An array enforces the limit itself, but only among its own items.
                return [first, *itertools.islice(alike, room - 1 if active else None)]
        return []

    def _submit(self, batch: list[JobHandle]) -> None:
        """Queue a batch. The intent is saved first, so that no two clients queue one attempt."""
        token = os.urandom(6).hex()
        attempts = {job: job.scan.attempt for job in batch}
        intended: list[JobHandle] = []
        native_ids: Sequence[str] = ()
        try:
            intended.extend(job for job in batch if job.folder.intend(attempts[job], token))
            specs = [self._spec(job, token) for job in intended]
            if len(specs) > 1:
                native_ids = self.backend.submit_array(specs, batch[0].record.options.get("limit"))
                if not native_ids:
                    raise QueueFull("The backend took none of the jobs.")
            elif specs:
                native_ids = [self.backend.submit(specs[0])]
        finally:
            for job in intended[len(native_ids) :]:
                job.folder.withdraw(attempts[job])
        for job, native_id in zip(intended, map(str, native_ids), strict=False):
            with contextlib.suppress(OSError):  # this process still knows it
                job.folder.note_submitted(attempts[job], native_id, token=token)
            with self._lock:
                if job.scan.attempt == attempts[job]:
                    job.native_id, job.token = native_id, token
                if job.state.final and not job.scan.started and job.driver:  # cancelled meanwhile
                    job.driver.stop(job)

    def _spec(self, job: JobHandle, token: str) -> JobSpec:
        with self._lock:
            after = {upstream.native_id: upstream.record for upstream in job.upstream if upstream.native_id}
        hold = job.folder.scan().held and Capability.HOLD in self.backend.capabilities
        flags = ["--token", token, *(["--released"] if hold else [])]
        if self.backend.leaves_room:
            flags.append("--room")
        if self.backend.node_hooks:
            flags += ["--hooks", self.backend.node_hooks]
        job.folder.set_interrupted(False)
        argv, env = self._launcher.prepare(job.folder, flags)
        asked = job.folder.allowance(job.scan.attempt).options
        return JobSpec(
            id=job.id,
            name=_public_name(job.record),
            argv=argv,
            env=environment.outside_allocation(env.kernel),
            folder=Path(job.folder.path),
            log=Path(job.folder.launch_log),
            hold=hold,
            after=tuple(after),
            may_fail={native_id for native_id, record in after.items() if record.keeps_going},
            native=asked.get("native", {}),
            retries=job.record.retries,
            layout=layout.of(asked),
            **{key: asked.get(key) for key in ("cpus", "mem", "gpus", "time", "queue", "account")},
        )

    def recover(self, jobs: Iterable[JobHandle]) -> None:
        """Find the jobs whose submitter died between saving its intent and noting the native id."""
        for job in jobs:
            if job.scan.started and (job.native_id or not job.scan.submitted):
                self._follow_starter(job)
            if job.native_id or not job.scan.submitted:
                continue
            with self.launching:
                attempt = job.scan.attempt
                intent = job.folder.submission(attempt) or {}
                alive = processes.alive(intent)
                recent = time.time() - intent.get("time", 0) < _ABANDONED_S
                if intent.get("native_id") or alive or (alive is None and recent):
                    continue
                if native_id := self.backend.find(job.id):
                    job.folder.note_submitted(attempt, native_id, token=intent.get("token"))
                elif not job.scan.started:
                    job.folder.withdraw(attempt)  # if it is queued after all, one of the two gets to run it
                elif processes.alive(job.folder.start_of(attempt) or {}) is False:
                    lost = Outcome.stopped(Cause.LOST, "its worker died with no result")
                    job.folder.conclude(attempt, lost)
            self._refresh([job])

    def _follow_starter(self, job: JobHandle) -> None:
        """Follow the launch that started the job. One that got no answer may win over a later one."""
        attempt = job.scan.attempt
        token = (job.folder.start_of(attempt) or {}).get("token")
        if (
            token
            and token != job.token
            and (native_id := self.backend.find(job.id)) not in (None, job.native_id)
        ):
            job.folder.note_submitted(attempt, str(native_id), token=token)
            with self._lock:
                job.leave_backend()
                self._refresh([job])


def _alike(first: JobHandle, job: JobHandle) -> bool:
    ours, its = job.record, first.record
    return (
        bool(ours.group and its.group and ours.group["id"] == its.group["id"])
        and (ours.options, ours.environment, ours.cwd) == (its.options, its.environment, its.cwd)
        and job.folder.allowance(job.scan.attempt) == first.folder.allowance(first.scan.attempt)
        and job.scan.held == first.scan.held
        and job.upstream.keys() == first.upstream.keys()
    )


def _public_name(record: JobRecord) -> str:
    """Every user of a cluster sees a job's name, and a cell's default name is a line of its code."""
    if job_kinds.of(record).has_variables and record.name.startswith(record.label):
        return "nbexec-cell" + record.name.removeprefix(record.label)
    return record.name
