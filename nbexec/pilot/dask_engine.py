"""Runs a pilot's jobs with Dask: its scheduler is in the head, and a worker is on each node.

Dask keeps the count of each node's cores, GPUs and memory as its resources, and chooses among the nodes. But
it weighs only what a worker has in all, and would queue a job behind one worker's while another is free. So
the head offers a job only when Dask's count shows room, and only to the workers that have it.
"""

from __future__ import annotations

import asyncio
import itertools
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import distributed

from nbexec import boot
from nbexec.carrier.link import LOOPBACK
from nbexec.errors import NbexecError
from nbexec.pilot import dask_worker, rules
from nbexec.pilot.head import Engine, Head
from nbexec.pilot.node import Node, listen_address, node_name
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, files

_JOIN_S = 300.0
_LOSS_S = 2.5  # for a lost worker's node to end its jobs, or for the signal that ends the whole pilot


class _Scheduler(dask_worker.WithoutHttp, distributed.Scheduler):
    pass


@dataclass
class _Task:
    job_id: str
    wanted: rules.Amounts
    future: Any
    worker: str | None = None  # its address, once Dask has placed the task


class DaskEngine(Engine):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._node = Node(self.files, self.node_reported)
        self._names: dict[str, str] = {}  # of nodes, by their workers' addresses
        self._tasks: dict[str, _Task] = {}  # that hold cores, by key
        self._jobs: dict[str, _Task] = {}  # that have not stopped, by id
        self._serials = itertools.count()
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        dask_worker.configure()
        files.publish(self.files.key, [dask_worker.new_key()])
        security, count = dask_worker.security(self.files), self.record.meta.nodes
        host = listen_address(self.record) if count > 1 else LOOPBACK
        scheduler = _Scheduler(host=host, port=0, protocol="tls", security=security, dashboard=False)
        self._scheduler = await scheduler
        self._scheduler.add_plugin(_Events(self), name="nbexec")
        others = self._start_others(count - 1) if count > 1 else None
        self._worker = await dask_worker.start(self.files, self._node, self._scheduler.address, host)
        self._client = client = await distributed.Client(
            self._scheduler.address, security=security, asynchronous=True, set_as_default=False
        )
        await self._await_nodes(count, others)
        # Dask holds messages back for some milliseconds, to send them together.
        streams = [client.scheduler_comm, self._worker.batched_stream, *self._scheduler.stream_comms.values()]
        for stream in streams:
            stream.interval = 0
        for address, worker in self._scheduler.workers.items():
            self._names[address] = worker.name
            self.nodes[worker.name] = {key: int(amount) for key, amount in worker.resources.items()}

    def _start_others(self, count: int) -> subprocess.Popen[bytes]:
        argv = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
        argv += [f"--exclude={node_name(self.record)}", "--export=ALL", "--mpi=none"]
        argv += ["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]  # the other nodes outlive one that fails
        if cpus := self.record.options.get("cpus"):
            argv.append(f"--cpus-per-task={cpus}")
        argv += boot.command(dask_worker.__name__, self.files.carrier.path, self._scheduler.address)
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL)

    async def _await_nodes(self, count: int, others: subprocess.Popen[bytes] | None) -> None:
        deadline = time.monotonic() + _JOIN_S
        while len(self._scheduler.running) < count:
            if (others and others.poll() is not None) or time.monotonic() > deadline:
                raise NbexecError(
                    f"only {len(self._scheduler.running)} of its {count} nodes reached "
                    f"{self._scheduler.address}. Its stderr may say why. If the nodes cannot reach that "
                    "address, name their network with `interface`."
                )
            await asyncio.sleep(0.05)

    # What the head asks

    def has_room(self, folder: JobFolder) -> bool:
        return bool(self._with_room(rules.demand(folder)))

    def _with_room(self, wanted: rules.Amounts) -> list[str]:
        needed = Counter(wanted)
        for task in self._tasks.values():
            if task.worker is None:  # it is on its way to the scheduler, which has yet to count it
                needed.update(task.wanted)
        return [
            address
            for address, worker in self._scheduler.workers.items()
            if rules.fits(needed + Counter(worker.used_resources), worker.resources)
        ]

    def launch(self, folder: JobFolder, backlog: bool) -> None:
        counted = next(iter(self.nodes.values()))
        wanted = {key: n for key, n in rules.demand(folder).items() if key in counted}
        future = self._client.submit(
            dask_worker.run_job,
            *(folder.id, folder.scan().attempt, backlog),
            key=f"job-{folder.id}-{next(self._serials)}",
            resources=wanted,
            workers=self._with_room(wanted),
            priority=-next(self._serials),
        )
        self._tasks[future.key] = self._jobs[folder.id] = _Task(folder.id, wanted, future)

    def tell_nodes(self, method: str, *args: Any) -> None:
        getattr(self._node, method)(*args)
        if others := [address for address in self._names if address != self._worker.address]:
            call = self._client.run(dask_worker.tell_node, method, *args, workers=others, on_error="ignore")
            self._calls.add(running := asyncio.ensure_future(call))
            running.add_done_callback(self._calls.discard)

    def halt(self) -> None:
        super().halt()
        self._node.halt()

    # What Dask and the nodes report

    def node_reported(self, event: str, job_id: str) -> None:
        if event == "started":
            self.head.door.announce(job_id)
        elif self._jobs.pop(job_id, None):
            self.head.stopped(job_id)

    def task_changed(self, key: str, state: str) -> None:
        if (task := self._tasks.get(key)) is None:
            return
        if state == "processing":
            task.worker = self._scheduler.tasks[key].processing_on.address
        elif state in ("memory", "erred", "no-worker"):
            del self._tasks[key]
            if state == "no-worker":  # its nodes were lost before it got to one
                self._loop.call_soon(self._abandon, task, None)
            elif state == "erred" and task.worker in self._scheduler.workers:
                said = self._scheduler.tasks[key].exception_text
                failure = Outcome.stopped(Cause.SETUP, f"it could not be started: {said}")
                self._loop.call_soon(self._abandon, task, failure)
            self._loop.call_soon(task.future.release)
        else:
            return
        self._loop.call_soon(self.head.dispatch)

    def _abandon(self, task: _Task, fallback: Outcome | None) -> None:
        if self._jobs.get(task.job_id) is task:
            del self._jobs[task.job_id]
            self.head.stopped(task.job_id, fallback)

    def worker_lost(self, address: str) -> None:
        if name := self._names.pop(address, None):
            self._loop.call_later(_LOSS_S, self._remove_node, address, name)

    def _remove_node(self, address: str, name: str) -> None:
        if self.halted:
            return
        if address == self._worker.address:
            self.head.fail(f"Dask closed its worker on {name}")
        del self.nodes[name]
        self.files.note(f"lost the node {name}")
        reason = f"its node {name} dropped out of the pilot {self.record.name!r}"
        for task in [task for task in self._jobs.values() if task.worker == address]:
            self._abandon(task, Outcome.stopped(Cause.NODE, reason))
        self.head.nodes_changed()


class _Events(distributed.SchedulerPlugin):
    def __init__(self, engine: DaskEngine) -> None:
        self.engine = engine

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        self.engine.task_changed(key, finish)

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.engine.worker_lost(worker)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == dask_worker.TOPIC:
            self.engine.node_reported(*msg)


ENGINE = DaskEngine
