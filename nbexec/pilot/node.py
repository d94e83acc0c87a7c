"""Reads what a node of a pilot offers, and runs jobs on it with the pilot's variables."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import selectors
import socket
import sys
import time
from collections.abc import Callable

import psutil

from nbexec.carrier.link import LOOPBACK
from nbexec.configuration import environment
from nbexec.errors import NbexecError
from nbexec.pilot import rules
from nbexec.pilot.files import PilotFiles
from nbexec.states import Cause
from nbexec.store import Environment, JobFolder, JobRecord, Outcome
from nbexec.supervisor.job_queue import visible_gpus
from nbexec.supervisor.process_pool import ProcessPool
from nbexec.system import processes, wire
from nbexec.worker.time_limit import Allocation

VISIBLE_S = 60.0  # for what another host wrote to show on a shared disk
_RETIRE_S = 5.0
_KEEP_FORK_SERVER_S = 10.0  # after the last job of a client that is gone
_NOT_FROM_SETUP = {"PWD", "OLDPWD", "SHLVL", "_", environment.JOB_VARIABLE, *environment.THREAD_VARIABLES}


def node_name(carrier: JobRecord) -> str:
    return (carrier.backend != "local" and os.environ.get("SLURMD_NODENAME")) or processes.HOST


def node_gpus(carrier: JobRecord) -> list[str]:
    asked = carrier.options.get("gpus", 0)
    return visible_gpus(os.environ)[:asked] if asked else []


def node_amounts(carrier: JobRecord) -> dict[str, int]:
    if carrier.backend == "local":
        given = processes.usable_cpus()
    else:
        given = int(os.environ.get("SLURM_CPUS_ON_NODE") or 1)
    memory = {"mem": carrier.options["mem"]} if "mem" in carrier.options else {}
    return {"cpus": carrier.options.get("cpus") or given, "gpus": len(node_gpus(carrier)), **memory}


def listen_address(carrier: JobRecord) -> str:
    if interface := carrier.meta.interface:
        known = psutil.net_if_addrs()
        for entry in known.get(interface, []):
            if entry.family == socket.AF_INET:
                return entry.address
        raise NbexecError(
            f"{processes.HOST} has no network interface {interface!r} with an IPv4 address. "
            f"Choose `interface` from: {', '.join(known)}."
        )
    if carrier.backend == "local":
        return LOOPBACK
    try:
        return socket.gethostbyname(processes.HOST)
    except OSError as error:
        raise NbexecError(
            f"the node's name {processes.HOST!r} has no address ({error}). Give the pilot an `interface`."
        ) from None


class Inheritance:
    """Passes the pilot's `setup`, `env` and `python` on to its jobs."""

    def __init__(self, files: PilotFiles) -> None:
        self.store = files.carrier.store
        self.own = {"NBEXEC_PILOT_SANDBOX": files.sandbox, "NBEXEC_PILOT_NAME": files.carrier.record.name}
        self.variables: dict[str, str] = {}
        if files.carrier.record.custom_environment:
            given = files.carrier.read_environment()
            self.variables = {
                key: value
                for key, value in environment.outside_allocation(os.environ).items()
                if key in given.env or (key not in _NOT_FROM_SETUP and given.kernel.get(key) != value)
            }

    def folder(self, job_id: str) -> JobFolder:
        return _InheritingFolder(self, job_id)

    def apply_to(self, given: Environment) -> Environment:
        return given._replace(kernel={**given.kernel, **self.variables})

    @staticmethod
    def python(submitted_with: str) -> str:
        return submitted_with if os.path.exists(submitted_with) else sys.executable


class _InheritingFolder(JobFolder):
    def __init__(self, inheritance: Inheritance, job_id: str) -> None:
        record = inheritance.store.folder(job_id).record
        record = dataclasses.replace(record, python=inheritance.python(record.python))
        super().__init__(inheritance.store, job_id, record)
        self._inheritance = inheritance

    def read_environment(self) -> Environment:
        return self._inheritance.apply_to(super().read_environment())


class Node:
    """Runs jobs in a process pool, on the event loop of this node's Dask worker."""

    def __init__(self, files: PilotFiles, report: Callable[[str, str], None]) -> None:
        self._report = report  # it takes "started" or "stopped", and a job's id
        self.halted = False
        self._files = files
        self._store = files.carrier.store
        self._inheritance = Inheritance(files)
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.DefaultSelector()
        self._pool = ProcessPool(
            self._store, self._selector, self._started, self._stopped, os.environ, self._inheritance.variables
        )
        self._pool.allocation = self._time_left
        self._free_gpus = node_gpus(files.carrier.record)
        self._jobs: dict[str, tuple[JobFolder, int, list[str]]] = {}  # with its attempt and its GPUs
        self._cores_freed: dict[str, asyncio.Event] = {}
        self._last_job: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_retirement = 0.0
        self._loop.add_reader(self._selector.fileno(), self._run_pool)  # type: ignore[attr-defined]

    async def run(self, job_id: str, attempt: int, backlog: bool) -> None:
        """Start an attempt, and return when it needs its cores no more."""
        deadline = time.monotonic() + VISIBLE_S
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
            self._report("stopped", job_id)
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
        """Start no more jobs, since the pilot is ending. What running ones return now is no result."""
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
        self._report("started", folder.id)

    def _stopped(self, folder: JobFolder) -> None:
        self._free_gpus += self._jobs.pop(folder.id)[2]
        self._last_job[folder.record.client] = time.monotonic()
        self.free_cores(folder.id)
        self._report("stopped", folder.id)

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
