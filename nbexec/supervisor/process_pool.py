"""Starts jobs' processes, by a fork or anew, watches them, and says what became of one that died."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from nbexec import boot
from nbexec.configuration import environment
from nbexec.errors import NbexecError
from nbexec.states import Cause
from nbexec.store import JobFolder, JobRecord, Outcome, Store, code_copies, files
from nbexec.supervisor.fork_server import SOON, SPARE
from nbexec.system import processes, wire
from nbexec.worker.launch_script import Launcher
from nbexec.worker.limits_monitor import LimitsMonitor, anonymous_memory
from nbexec.worker.resident_monitor import monitor_for
from nbexec.worker.time_limit import Allocation

_TICK_S = 0.1
_ANNOUNCE_S = 0.02  # a job that is over sooner is never reported as running
_QUIET_S = 0.004  # after a lone job, leave the cores to the client for this long
_LINGER_S = 5.0  # for a finished job's exit handlers
_MOST_FAILED_STARTS = 3
_LIGHT = "/light"  # after a client's id, it names the fork server that imports no library
_LIGHT_FROM_JOBS, _LIGHT_FROM_BYTES = 4, 80 << 20


def can_fork() -> bool:
    """Tell whether jobs are forked. On macOS, system libraries that NumPy loads do not survive that."""
    return os.environ.get("NBEXEC_START_METHOD", "fork" if sys.platform == "linux" else "spawn") == "fork"


@dataclass(eq=False)
class _ForkServer:
    process: subprocess.Popen[bytes]
    control: wire.Channel
    requests: socket.socket
    spares: list[_Worker] = field(default_factory=list)
    exits: dict[int, int] = field(default_factory=dict)  # that were reported before the fork's first word
    forkable: bool = True
    memory: int = 0
    plan: wire.Message = field(default_factory=dict)  # the last that its client sent
    plain_jobs: int = 0


@dataclass(eq=False)
class _Worker:
    server: _ForkServer | None = None
    channel: wire.Channel | None = None
    process: subprocess.Popen[bytes] | None = None
    identity: wire.Message | None = None  # of a process that is neither our child nor a live fork server's
    pid: int = 0
    folder: JobFolder | None = None
    attempt: int = 0
    monitor: LimitsMonitor | None = None
    since: float = 0.0
    announced: bool = False


class ProcessPool:
    """Runs jobs from inside a selector loop, which must call `tick` again within `timeout` seconds."""

    def __init__(
        self,
        store: Store,
        selector: selectors.BaseSelector,
        on_start: Callable[[JobFolder], None],
        on_stop: Callable[[JobFolder], None],
        node: Mapping[str, str] | None = None,
        pilot_variables: Mapping[str, str] | None = None,
    ) -> None:
        """Make a pool. `on_stop` says that a job has no process any more; its folder says if it is over.

        In a pilot, `node` holds the allocation's variables, and `pilot_variables` those that the pilot sets.
        """
        self.store = store
        self.backlog = False  # more jobs are waiting to start
        self.allocation: Callable[[], Allocation | None] = lambda: None  # a pilot sets it
        self._selector = selector
        self._on_start = on_start
        self._on_stop = on_stop
        self._node = None if node is None else dict(node)
        self._pilot_variables = pilot_variables or {}
        self._launcher = Launcher()
        self._servers: dict[str, _ForkServer] = {}
        self._active: dict[str, _Worker] = {}
        self._exiting: list[_Worker] = []
        self._forks: dict[int, _Worker] = {}
        self._retired: list[subprocess.Popen[bytes]] = []
        self._failed_starts: Counter[str] = Counter()
        self._refill: dict[_ForkServer, float] = {}
        self._next_tick = 0.0

    @property
    def timeout(self) -> float | None:
        moments = [*self._refill.values()]
        moments += [w.since + _QUIET_S for w in self._exiting if w.channel and not w.channel.closed]
        if self._active or self._exiting or self._retired:
            moments.append(self._next_tick)
        return max(0.0, min(moments) - time.monotonic()) if moments else None

    @property
    def busy(self) -> bool:
        return bool(self._active or self._exiting)

    def has(self, job_id: str) -> bool:
        return job_id in self._active

    # Fork servers

    def warm(self, client: str, message: wire.Message) -> None:
        """Pass on a client's imports. Each has its own fork server, so a new kernel's are imported anew."""
        if can_fork():
            server = self._server(client, message["python"], message["environment"])
            server.plan = message
            server.control.send(message)

    def retire(self, keep: Callable[[str], bool]) -> None:
        for client, server in list(self._servers.items()):
            in_use = any(w.server is server for w in (*self._active.values(), *self._exiting))
            if not in_use and not keep(client.removesuffix(_LIGHT)):
                self._drop_server(client)

    def _server(self, client: str, python: str, blob: str) -> _ForkServer:
        if client not in self._servers:
            env = self._variables(self.store.read_environment(blob).kernel)
            (control, its_control), (requests, its_requests) = socket.socketpair(), socket.socketpair()
            with its_control, its_requests:
                fds = [its_control.fileno(), its_requests.fileno()]
                args = [self.store.root, *map(str, fds)]
                command = boot.command("nbexec.supervisor.fork_server", *args, python=python)
                process = subprocess.Popen(command, env=env, pass_fds=fds, stdin=subprocess.DEVNULL)
            on_message, on_close = partial(self._from_server, client), partial(self._drop_server, client)
            channel = wire.Channel(self._selector, control, on_message, on_close)
            self._servers[client] = _ForkServer(process, channel, requests)
            channel.send({"environment": blob})
        return self._servers[client]

    def _variables(self, kernel: Mapping[str, str]) -> dict[str, str]:
        own = {**kernel, **self._pilot_variables, processes.HOST_VARIABLE: processes.HOST}
        return environment.for_template(own if self._node is None else environment.on_node(own, self._node))

    def _from_server(self, client: str, message: wire.Message) -> None:
        if (server := self._servers.get(client)) is None:
            return
        if "exit" not in message:
            server.forkable, server.memory = message["forkable"], anonymous_memory(server.process.pid)
            self._dismiss_spares(server)  # they lack the latest imports
            self._refill[server] = 0.0
        elif worker := self._forks.pop(message["pid"], None):
            self._exited(worker, message["exit"])
        else:
            server.exits[message["pid"]] = message["exit"]

    def _dismiss_spares(self, server: _ForkServer) -> None:
        while server.spares:
            spare = server.spares.pop()
            if spare.channel:
                spare.channel.close()

    def _drop_server(self, client: str) -> None:
        server = self._servers.pop(client)
        self._dismiss_spares(server)
        self._refill.pop(server, None)
        server.control.close()
        server.requests.close()
        server.process.kill()
        self._retired.append(server.process)
        for pid, worker in list(self._forks.items()):
            if worker.server is server:  # nobody will report its exit now
                worker.identity = processes.identity(pid)
                del self._forks[pid]

    def _fork(self, server: _ForkServer, request: bytes = SOON) -> _Worker:
        ours, its = socket.socketpair()
        worker = _Worker(server)
        with its, contextlib.suppress(OSError):  # if the server is dead, our end reads as closed
            socket.send_fds(server.requests, [request], [its.fileno()])
        on_message, on_close = partial(self._from_fork, worker), partial(self._fork_closed, worker)
        worker.channel = wire.Channel(self._selector, ours, on_message, on_close)
        return worker

    def _from_fork(self, worker: _Worker, message: wire.Message) -> None:
        assert worker.server
        if "pid" in message:
            worker.pid = message["pid"]
            self._start_monitor(worker)
            if worker.pid in worker.server.exits:
                self._exited(worker, worker.server.exits.pop(worker.pid))
            elif worker.server.control.closed:
                worker.identity = processes.identity(worker.pid)
            else:
                self._forks[worker.pid] = worker
        elif worker.folder and self._active.get(worker.folder.id) is worker:
            if worker.monitor and worker.monitor.verdict:
                worker.monitor.tree.send(signal.SIGKILL)
                return
            worker.since = time.monotonic()
            self._exiting.append(worker)
            self._release(worker)

    def _fork_closed(self, worker: _Worker) -> None:
        if not worker.pid:
            self._exited(worker, None)

    # Jobs

    def start(self, folder: JobFolder, variables: Mapping[str, str]) -> None:
        scan = folder.scan()
        try:
            if scan.started:
                worker = self._adopt(folder, scan.attempt)
            else:
                worker = self._warm_start(folder, variables) or self._cold_start(folder, variables)
        except (OSError, NbexecError) as error:
            folder.conclude(scan.attempt, Outcome.stopped(Cause.SETUP, f"it could not be started: {error}"))
            self._on_stop(folder)
            return
        worker.folder, worker.attempt, worker.since = folder, scan.attempt, time.monotonic()
        self._active[folder.id] = worker
        self._start_monitor(worker)
        self._next_tick = min(self._next_tick, worker.since + _ANNOUNCE_S)

    def check_cancel(self, job_id: str) -> None:
        if (worker := self._active.get(job_id)) and worker.monitor:
            worker.monitor.tick()

    def _adopt(self, folder: JobFolder, attempt: int) -> _Worker:
        identity = folder.start_of(attempt) or {}
        return _Worker(identity=identity, pid=identity["pid"] if processes.alive(identity) else 0)

    def _warm_start(self, folder: JobFolder, variables: Mapping[str, str]) -> _Worker | None:
        record = folder.record
        # Libraries read variables as they are imported, so `env` needs an interpreter of its own.
        if not can_fork() or record.custom_environment or record.options.keys() & {"python", "container"}:
            return None
        if record.code != code_copies.own_name():  # its launch script starts the code that it names
            return None
        server = self._server(record.client, record.python, record.environment)
        server = self._lighter(server, record) if record.meta.plain else server
        if not server.forkable or self._failed_starts[folder.id]:
            return None
        worker = server.spares.pop(0) if server.spares else self._fork(server)
        assert worker.channel
        worker.channel.send({"job": folder.id, "variables": dict(variables), "node": self._node})
        self._refill[server] = 0.0 if self.backlog else time.monotonic() + _ANNOUNCE_S
        return worker

    def _lighter(self, server: _ForkServer, record: JobRecord) -> _ForkServer:
        """Choose a fork server with no library for a job that uses none: they double a fork's cost."""
        server.plain_jobs += 1
        if server.plain_jobs < _LIGHT_FROM_JOBS or server.memory < _LIGHT_FROM_BYTES:
            return server
        light = self._server(record.client + _LIGHT, record.python, record.environment)
        if not light.plan:
            light.plan = {**server.plan, "environment": record.environment, "modules": []}
            light.control.send(light.plan)
        return light if light.memory else server  # which is known once it is ready

    def _cold_start(self, folder: JobFolder, variables: Mapping[str, str]) -> _Worker:
        argv, env = self._launcher.prepare(folder, ["--bare"])
        environ = {**self._variables(env.kernel), **variables}
        with open(files.open_append(folder.launch_log), "wb") as log:
            process = subprocess.Popen(
                argv, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return _Worker(process=process, pid=process.pid)

    def _start_monitor(self, worker: _Worker) -> None:
        if (folder := worker.folder) and worker.pid and not worker.monitor:
            started = (worker.identity or {}).get("time")  # only an adopted job has a time
            age = 0.0 if started is None else time.time() - started
            inherited = worker.server.memory if worker.server else 0
            if worker.server and "mem" in folder.record.options:
                inherited = anonymous_memory(worker.server.process.pid)
            worker.monitor = monitor_for(
                folder, worker.attempt, worker.pid, age=age, inherited=inherited, allocation=self.allocation
            )

    def _release(self, worker: _Worker) -> None:
        assert worker.folder
        del self._active[worker.folder.id]
        if worker.server in self._refill:
            self._refill[worker.server] = min(self._refill[worker.server], time.monotonic() + _QUIET_S)
        if worker.folder.outcome():
            self._failed_starts.pop(worker.folder.id, None)
        self._on_stop(worker.folder)

    def _exited(self, worker: _Worker, exit_code: int | None) -> None:
        if worker.channel:
            worker.channel.close()
        if worker.server and worker in worker.server.spares:
            worker.server.spares.remove(worker)
        if worker in self._exiting:
            self._exiting.remove(worker)
            if worker.monitor:
                worker.monitor.kill_leftovers()
        elif (folder := worker.folder) and self._active.get(folder.id) is worker:
            outcome = self._explain(worker, folder, exit_code)
            if outcome and folder.exists() and not folder.outcome_of(worker.attempt):
                try:
                    folder.conclude(worker.attempt, outcome)
                except OSError:  # the disk is full: say it again at the next tick
                    worker.identity, worker.process = {}, None
                    return
            self._release(worker)

    def _explain(self, worker: _Worker, folder: JobFolder, exit_code: int | None) -> Outcome | None:
        """Say what became of an attempt whose process is gone, or return None to have it started again."""
        lost = Outcome.stopped(Cause.LOST, "its process is gone and left no result, as after a reboot")
        outcome = worker.monitor.finish(exit_code) if worker.monitor else lost
        if start := folder.start_of(worker.attempt):
            # A fork that the last supervisor had just ordered may have got there first.
            return None if start.get("pid") != worker.pid and processes.alive(start) else outcome
        if worker.monitor and worker.monitor.verdict:
            return outcome
        if folder.scan().held and not folder.scan().started:
            return None
        self._failed_starts[folder.id] += 1
        refused = worker.process and exit_code is not None and exit_code >= boot.CANNOT_START
        if not refused and self._failed_starts[folder.id] < _MOST_FAILED_STARTS:
            return None
        return folder.failed_launch(exit_code)

    def tick(self) -> None:
        now = time.monotonic()
        for server, moment in list(self._refill.items()):
            if now >= moment:
                del self._refill[server]
                while server.forkable and len(server.spares) < 1 + self.backlog:
                    server.spares.append(self._fork(server, SOON if self.backlog else SPARE))
        for worker in self._exiting:
            if worker.channel and (self.backlog or now >= worker.since + _QUIET_S):
                worker.channel.close()
        if now < self._next_tick:
            return
        self._next_tick = now + _TICK_S
        self._retired = [process for process in self._retired if process.poll() is None]
        for worker in [*self._active.values(), *self._exiting]:
            self._check(worker, now)

    def _check(self, worker: _Worker, now: float) -> None:
        if worker.process and worker.process.poll() is not None:
            self._exited(worker, worker.process.returncode)
        elif worker.identity is not None and not processes.alive(worker.identity):
            self._exited(worker, None)
        elif worker in self._exiting:
            if now > worker.since + _LINGER_S and worker.monitor:
                worker.monitor.tree.send(signal.SIGKILL)
        elif worker.monitor and worker.folder:
            worker.monitor.tick()
            if not worker.announced and worker.folder.scan().started:
                worker.announced = True
                self._on_start(worker.folder)
            elif not worker.folder.exists():  # the store was deleted
                worker.monitor.stop(None)
        if not worker.announced or worker.process:
            self._next_tick = min(self._next_tick, now + _ANNOUNCE_S)
