from __future__ import annotations

import asyncio
import contextlib
import selectors
import time
from collections.abc import Callable, Mapping

from nbexec.errors import NbexecError
from nbexec.pilot import allocation, rules
from nbexec.pilot.files import PilotFiles
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome
from nbexec.supervisor.process_pool import ProcessPool
from nbexec.system import wire
from nbexec.worker.time_limit import Allocation

_RETIRE_S = 5.0
_KEEP_FORK_SERVER_S = 10.0  # after the last job of a client that is gone
_VISIBLE_S = 60.0  # for a job's folder to show on a shared disk


class Node:
    def __init__(self, files: PilotFiles, variables: Mapping[str, str]) -> None:
        """`variables` are the allocation's. Set `report`, which takes "started" or "stopped" and an id."""
        self.report: Callable[[str, str], None] = lambda event, job_id: None
        self.halted = False
        self._files = files
        self._store = files.carrier.store
        self._inheritance = allocation.Inheritance(files)
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.DefaultSelector()
        self._pool = ProcessPool(
            self._store, self._selector, self._started, self._stopped, variables, self._inheritance.variables
        )
        self._pool.allocation = self._time_left
        self._free_gpus = allocation.gpus(files.carrier.record)
        self._jobs: dict[str, tuple[JobFolder, int, list[str]]] = {}  # with its attempt and its GPUs
        self._cores_freed: dict[str, asyncio.Event] = {}
        self._last_job: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_retirement = 0.0
        self._loop.add_reader(self._selector.fileno(), self._run_pool)  # type: ignore[attr-defined]

    async def run(self, job_id: str, attempt: int, backlog: bool) -> None:
        """Return when the attempt needs its cores no more."""
        deadline = time.monotonic() + _VISIBLE_S
        while not self._store.folder(job_id).exists() and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        folder = self._inheritance.folder(job_id)
        wanted = folder.record.options.get("gpus", 0)
        while len(self._free_gpus) < wanted and not folder.cancelling:  # a parent job may still hold them
            await asyncio.sleep(0.2)
        scan = folder.scan()
        if self.halted:
            return
        if scan.started or scan.outcome or scan.cancelling or scan.attempt != attempt:
            self.report("stopped", job_id)
            return
        gpus, self._free_gpus = self._free_gpus[:wanted], self._free_gpus[wanted:]
        self._jobs[job_id] = folder, attempt, gpus
        freed = self._cores_freed[job_id] = asyncio.Event()
        variables = {**self._inheritance.variables, **self._inheritance.own}
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._pool.backlog = backlog
        self._pool.start(folder, variables)
        self._run_pool()
        await freed.wait()

    def free_cores(self, job_id: str) -> None:
        if freed := self._cores_freed.pop(job_id, None):
            freed.set()

    def check_cancel(self, job_id: str) -> None:
        self._pool.check_cancel(job_id)

    def warm(self, client: str, message: wire.Message) -> None:
        self._last_job[client] = time.monotonic()
        with contextlib.suppress(OSError, NbexecError):  # a job will meet the same, and say so
            blob = message["environment"]
            if not self._store.blobs.keep(blob):  # cleaned up while the pilot was queued
                blob = self._files.carrier.record.environment
            if self._inheritance.variables:  # libraries read them as they are imported
                given = self._store.read_environment(blob)
                blob = self._store.put_environment(self._inheritance.apply_to(given))
            python = self._inheritance.python(message["python"])
            self._pool.warm(client, {**message, "environment": blob, "python": python})
        self._run_pool()

    def halt(self) -> None:
        """The pilot is ending. What the running jobs return from now on is no result."""
        self.halted = True
        for folder, attempt, _ in list(self._jobs.values()):
            with contextlib.suppress(OSError):
                folder.mark_stopping(attempt)

    def _time_left(self) -> Allocation | None:
        carrier = self._files.carrier
        limit, start = carrier.record.options.get("time"), carrier.start_of(carrier.scan().attempt)
        if not (limit and start):
            return None
        reason = rules.outcome_for_jobs(carrier.record, Outcome.stopped(Cause.TIMEOUT, "")).reason
        return Allocation(start["time"] + limit - time.time(), limit, reason)

    def _started(self, folder: JobFolder) -> None:
        self.report("started", folder.id)

    def _stopped(self, folder: JobFolder) -> None:
        self._free_gpus += self._jobs.pop(folder.id)[2]
        self._last_job[folder.record.client] = time.monotonic()
        self.free_cores(folder.id)
        self.report("stopped", folder.id)

    def _run_pool(self) -> None:
        if self._timer:
            self._timer.cancel()
        try:
            for key, events in self._selector.select(0):
                if not self.halted:
                    key.data(events)
            if not self.halted:
                self._pool.tick()
            if time.monotonic() >= self._next_retirement:
                self._next_retirement = time.monotonic() + _RETIRE_S
                self._pool.retire(self._needs_fork_server)
        finally:
            wait = self._pool.timeout
            self._timer = self._loop.call_later(_RETIRE_S if wait is None else wait, self._run_pool)

    def _needs_fork_server(self, client: str) -> bool:
        recent = time.monotonic() - self._last_job.get(client, 0.0) < _KEEP_FORK_SERVER_S
        return recent or self._store.client_alive(client)
