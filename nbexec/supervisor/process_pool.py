"""The processes that run jobs: forks of a client's warm template, or interpreters started afresh."""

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

from nbexec import boot, environment, processes, wire
from nbexec.errors import NbexecError
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, Store, files
from nbexec.supervisor.fork_server import SOON, SPARE
from nbexec.worker.launch_script import Launcher
from nbexec.worker.limits_monitor import LimitsMonitor, anonymous_memory

_TICK_S = 0.1
_ANNOUNCE_S = 0.02  # a job that is over sooner is never reported as running
_QUIET_S = 0.004  # after a lone job, leave the cores to the client for this long
_LINGER_S = 5.0  # for a finished job's exit handlers
_FALSE_STARTS = 3


def can_fork() -> bool:
    """On macOS, system libraries that NumPy and others load do not survive a fork."""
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


@dataclass(eq=False)
class _Worker:
    template: _ForkServer | None = None
    channel: wire.Channel | None = None
    process: subprocess.Popen[bytes] | None = None
    who: wire.Message | None = None  # of a process that is neither our child nor a live template's
    pid: int = 0
    folder: JobFolder | None = None
    attempt: int = 0
    watch: LimitsMonitor | None = None
    since: float = 0.0
    announced: bool = False


class ProcessPool:
    """Runs inside a selector loop, which calls `tick` again within `timeout` seconds."""

    def __init__(
        self,
        store: Store,
        selector: selectors.BaseSelector,
        on_start: Callable[[JobFolder], None],
        on_stop: Callable[[JobFolder], None],
        node: Mapping[str, str] | None = None,
    ) -> None:
        """`on_stop`: the job has no process any more; its folder says whether it is over.

        `node` holds the variables of the allocation that this runs in, if that is not the kernel's.
        """
        self.store = store
        self.hurry = False  # more jobs are in line
        self._selector = selector
        self._on_start = on_start
        self._on_stop = on_stop
        self._node = None if node is None else dict(node)
        self._launcher = Launcher()
        self._templates: dict[str, _ForkServer] = {}
        self._active: dict[str, _Worker] = {}
        self._leaving: list[_Worker] = []
        self._forks: dict[int, _Worker] = {}
        self._retired: list[subprocess.Popen[bytes]] = []
        self._false_starts: Counter[str] = Counter()
        self._refill: dict[_ForkServer, float] = {}
        self._next_tick = 0.0

    @property
    def timeout(self) -> float | None:
        moments = [*self._refill.values()]
        moments += [w.since + _QUIET_S for w in self._leaving if w.channel and not w.channel.closed]
        if self._active or self._leaving or self._retired:
            moments.append(self._next_tick)
        return max(0.0, min(moments) - time.monotonic()) if moments else None

    @property
    def busy(self) -> bool:
        return bool(self._active or self._leaving)

    def has(self, job_id: str) -> bool:
        return job_id in self._active

    # Templates

    def warm(self, client: str, message: wire.Message) -> None:
        """A template serves one client: after a restart of the kernel, libraries are imported anew."""
        if can_fork():
            self._template(client, message["python"], message["environment"]).control.send(message)

    def retire(self, keep: Callable[[str], bool]) -> None:
        for client, template in list(self._templates.items()):
            in_use = any(w.template is template for w in (*self._active.values(), *self._leaving))
            if not in_use and not keep(client):
                self._lose_template(client)

    def _template(self, client: str, python: str, blob: str) -> _ForkServer:
        if client not in self._templates:
            env = self._variables(self.store.read_environment(blob).kernel)
            (control, its_control), (requests, its_requests) = socket.socketpair(), socket.socketpair()
            with its_control, its_requests:
                fds = [its_control.fileno(), its_requests.fileno()]
                command = boot.command(
                    "nbexec.supervisor.fork_server", self.store.root, *map(str, fds), python=python
                )
                process = subprocess.Popen(command, env=env, pass_fds=fds, stdin=subprocess.DEVNULL)
            channel = wire.Channel(
                self._selector,
                control,
                partial(self._from_template, client),
                partial(self._lose_template, client),
            )
            self._templates[client] = _ForkServer(process, channel, requests)
            channel.send({"environment": blob})
        return self._templates[client]

    def _variables(self, kernel: Mapping[str, str]) -> dict[str, str]:
        return environment.for_template(
            kernel if self._node is None else environment.on_node(kernel, self._node)
        )

    def _from_template(self, client: str, message: wire.Message) -> None:
        if (template := self._templates.get(client)) is None:
            return
        if "exit" not in message:
            template.forkable, template.memory = message["forkable"], anonymous_memory(template.process.pid)
            self._dismiss_spares(template)  # they lack the latest imports
            self._refill[template] = 0.0
        elif worker := self._forks.pop(message["pid"], None):
            self._gone(worker, message["exit"])
        else:
            template.exits[message["pid"]] = message["exit"]

    def _dismiss_spares(self, template: _ForkServer) -> None:
        while template.spares:
            spare = template.spares.pop()
            if spare.channel:
                spare.channel.close()

    def _lose_template(self, client: str) -> None:
        template = self._templates.pop(client)
        self._dismiss_spares(template)
        self._refill.pop(template, None)
        template.control.close()
        template.requests.close()
        template.process.kill()
        self._retired.append(template.process)
        for pid, worker in list(self._forks.items()):
            if worker.template is template:  # nobody will report its exit now
                worker.who = processes.identity(pid)
                del self._forks[pid]

    def _fork(self, template: _ForkServer, request: bytes = SOON) -> _Worker:
        ours, its = socket.socketpair()
        worker = _Worker(template)
        with its, contextlib.suppress(OSError):  # if the template is dead, our end reads as closed
            socket.send_fds(template.requests, [request], [its.fileno()])
        worker.channel = wire.Channel(
            self._selector, ours, partial(self._from_fork, worker), partial(self._hung_up, worker)
        )
        return worker

    def _from_fork(self, worker: _Worker, message: wire.Message) -> None:
        assert worker.template
        if "pid" in message:
            worker.pid = message["pid"]
            self._watch(worker)
            if worker.pid in worker.template.exits:
                self._gone(worker, worker.template.exits.pop(worker.pid))
            elif worker.template.control.closed:
                worker.who = processes.identity(worker.pid)
            else:
                self._forks[worker.pid] = worker
        elif worker.folder and self._active.get(worker.folder.id) is worker:
            if worker.watch and worker.watch.verdict:
                worker.watch.tree.send(signal.SIGKILL)
                return
            worker.since = time.monotonic()
            self._leaving.append(worker)
            self._release(worker)

    def _hung_up(self, worker: _Worker) -> None:
        if not worker.pid:
            self._gone(worker, None)

    # Jobs

    def start(self, folder: JobFolder, variables: Mapping[str, str]) -> None:
        """Start the job's next attempt, with these environment variables besides its own."""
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
        self._watch(worker)
        self._next_tick = min(self._next_tick, worker.since + _ANNOUNCE_S)

    def look(self, job_id: str) -> None:
        """See to a running job's cancel now."""
        if (worker := self._active.get(job_id)) and worker.watch:
            worker.watch.tick()

    def _adopt(self, folder: JobFolder, attempt: int) -> _Worker:
        """Take over a job from a supervisor that died."""
        who = folder.start_of(attempt) or {}
        return _Worker(who=who, pid=who["pid"] if processes.alive(who) else 0)

    def _warm_start(self, folder: JobFolder, variables: Mapping[str, str]) -> _Worker | None:
        record = folder.record
        # Libraries read variables as they are imported, so `env` needs an interpreter of its own.
        if not can_fork() or record.custom_environment or "python" in record.options:
            return None
        template = self._template(record.client, record.python, record.environment)
        if not template.forkable or self._false_starts[folder.id]:
            return None
        worker = template.spares.pop(0) if template.spares else self._fork(template)
        assert worker.channel
        worker.channel.send({"job": folder.id, "variables": dict(variables), "node": self._node})
        self._refill[template] = 0.0 if self.hurry else time.monotonic() + _ANNOUNCE_S
        return worker

    def _cold_start(self, folder: JobFolder, variables: Mapping[str, str]) -> _Worker:
        argv, env = self._launcher.prepare(folder, ["--bare"])
        with open(files.open_append(folder.launch_log), "wb") as log:
            process = subprocess.Popen(
                argv,
                env={**self._variables(env.kernel), **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return _Worker(process=process, pid=process.pid)

    def _watch(self, worker: _Worker) -> None:
        if worker.folder and worker.pid and not worker.watch:
            age = time.time() - worker.who["time"] if worker.who and "time" in worker.who else 0.0
            inherited = worker.template.memory if worker.template else 0
            if worker.template and "mem" in worker.folder.record.options:
                inherited = anonymous_memory(worker.template.process.pid)
            worker.watch = LimitsMonitor(
                worker.folder, worker.attempt, worker.pid, age=age, inherited=inherited
            )

    def _release(self, worker: _Worker) -> None:
        assert worker.folder
        del self._active[worker.folder.id]
        if worker.template in self._refill:
            self._refill[worker.template] = min(self._refill[worker.template], time.monotonic() + _QUIET_S)
        if worker.folder.outcome():
            self._false_starts.pop(worker.folder.id, None)
        self._on_stop(worker.folder)

    def _gone(self, worker: _Worker, exit_code: int | None) -> None:
        if worker.channel:
            worker.channel.close()
        if worker.template and worker in worker.template.spares:
            worker.template.spares.remove(worker)
        if worker in self._leaving:
            self._leaving.remove(worker)
            if worker.watch:
                worker.watch.kill_leftovers()
        elif (folder := worker.folder) and self._active.get(folder.id) is worker:
            outcome = self._explain(worker, folder, exit_code)
            if outcome and folder.exists() and not folder.outcome_of(worker.attempt):
                try:
                    folder.conclude(worker.attempt, outcome)
                except OSError:  # the disk is full: say it again at the next tick
                    worker.who, worker.process = {}, None
                    return
            self._release(worker)

    def _explain(self, worker: _Worker, folder: JobFolder, exit_code: int | None) -> Outcome | None:
        """What became of an attempt whose process is gone; None if it should be started again."""
        lost = Outcome.stopped(Cause.LOST, "its process is gone and left no result, as after a reboot")
        outcome = worker.watch.finish(exit_code) if worker.watch else lost
        if start := folder.start_of(worker.attempt):
            # A fork that the last supervisor had just ordered may have got there first.
            return None if start.get("pid") != worker.pid and processes.alive(start) else outcome
        if worker.watch and worker.watch.verdict:
            return outcome
        if folder.scan().held and not folder.scan().started:
            return None
        self._false_starts[folder.id] += 1
        refused = worker.process and exit_code is not None and exit_code >= boot.CANNOT_START
        if not refused and self._false_starts[folder.id] < _FALSE_STARTS:
            return None
        return folder.failed_launch(exit_code)

    def tick(self) -> None:
        now = time.monotonic()
        for template, moment in list(self._refill.items()):
            if now >= moment:
                del self._refill[template]
                while template.forkable and len(template.spares) < 1 + self.hurry:
                    template.spares.append(self._fork(template, SOON if self.hurry else SPARE))
        for worker in self._leaving:
            if worker.channel and (self.hurry or now >= worker.since + _QUIET_S):
                worker.channel.close()
        if now < self._next_tick:
            return
        self._next_tick = now + _TICK_S
        self._retired = [process for process in self._retired if process.poll() is None]
        for worker in [*self._active.values(), *self._leaving]:
            self._tend(worker, now)

    def _tend(self, worker: _Worker, now: float) -> None:
        if worker.process and worker.process.poll() is not None:
            self._gone(worker, worker.process.returncode)
        elif worker.who is not None and not processes.alive(worker.who):
            self._gone(worker, None)
        elif worker in self._leaving:
            if now > worker.since + _LINGER_S and worker.watch:
                worker.watch.tree.send(signal.SIGKILL)
        elif worker.watch and worker.folder:
            worker.watch.tick()
            if not worker.announced and worker.folder.scan().started:
                worker.announced = True
                self._on_start(worker.folder)
            elif not worker.folder.exists():  # the store was deleted
                worker.watch.stop(None)
        if not worker.announced or worker.process:
            self._next_tick = min(self._next_tick, now + _ANNOUNCE_S)
