from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from nbexec.client import callbacks, control, lookup, registry, search, submission, waiting
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job, job_for, open_job, parse_states
from nbexec.client.supervisor_driver import SupervisorDriver
from nbexec.client.views import OfOneJob
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.pilot import pilot_options, staging
from nbexec.pilot.files import PilotFiles
from nbexec.states import JobState
from nbexec.store import JobFolder, Payload, job_kinds, open_store

StateCallback = Callable[["Pilot", JobState], object]

_POLL_S = 0.05

_pilots: weakref.WeakValueDictionary[str, Pilot] = weakref.WeakValueDictionary()
_naming = threading.Lock()


class Pilot(OfOneJob):
    """A pilot is an allocation that runs the jobs whose `backend` is its name. It outlives this process.

    It takes a job's `name`, `backend`, `cpus`, `mem` and `gpus` (all three per node), `time`, `queue`,
    `account`, `native`, `env`, `setup`, `python`, `workdir`, `host`, `sync` and `after`, and also:

    nodes: how many; more than one needs the `slurm` backend.
    idle_timeout: it gives its allocation back after this long with no job. Default "30m"; None for never.
    engine: "dask", or "radical", which needs `trust_network=True`.
    interface: the network that it listens on, such as "ib0". Default: that of each node's host name.
    """

    def __init__(self, name: str | None = None, **options: Any) -> None:
        with _naming:
            asked, meta = pilot_options.parse({"name": name, **options})
            task = submission.Task(job_kinds.PILOT, Payload(b""), "pilot", meta)
            self._begin(job_for(submission.submit([task], submission.prepare(asked))[0]))
            self._files.prepare()
            self._files.take_name()
        self._warm_up()

    def _begin(self, carrier: Job) -> None:
        self._carrier, self._handle = carrier, handle_of(carrier)
        self._folder = self._handle.folder
        self._files = PilotFiles(self._folder)
        self._ready = False
        self._listeners: list[_Listener] = []
        _pilots[self._folder.path] = self

    @property
    def _host(self) -> str | None:
        return self._folder.record.options.get("host")

    @property
    def _driver(self) -> SupervisorDriver:
        return cast(
            SupervisorDriver, watcher.driver(self._folder.store, Options(pilot=self.id, host=self._host))
        )

    def _warm_up(self) -> None:
        if not self._carrier.done():
            self._driver.warm_up()

    # What it is

    @property
    def state(self) -> JobState:
        """A pilot is `running` once it takes jobs, a few seconds after it got its allocation."""
        state = self._carrier.state
        return JobState.QUEUED if state is JobState.RUNNING and not self._took_jobs() else state

    @property
    def reason(self) -> str:
        starting = self._carrier.running() and not self._took_jobs()
        return self._carrier.reason or ("starting" if starting else "")

    @property
    def resources(self) -> dict[str, Any]:
        """Give its `hosts` by name, and its `cores` and `gpus` in all. It has none before it runs."""
        nodes = self._files.nodes() or {}
        return {
            "hosts": list(nodes),
            "cores": sum(node["cpus"] for node in nodes.values()),
            "gpus": sum(node["gpus"] for node in nodes.values()),
        }

    @property
    def log(self) -> list[tuple[float, str]]:
        """Each event of its life is a pair of `time.time()` and text. The oldest comes first."""
        entries = [(self._folder.record.created, f"submitted to {self.backend}"), *self._files.log()]
        if self._carrier.done() and (outcome := self._folder.outcome()):
            entries.append((max(outcome.ended, entries[-1][0]), f"{outcome.state}: {outcome.reason}"))
        return entries

    def as_dict(self) -> dict[str, Any]:
        """Return a job's facts, with the pilot's own settings, and with what it got among `resources`."""
        facts, meta = self._carrier.as_dict(), self._folder.record.meta
        return {
            **facts,
            "state": self.state.value,
            "reason": self.reason,
            **{key: meta[key] for key in ("engine", "nodes", "idle_timeout")},
            "resources": {**facts["resources"], **self.resources},
            "sandbox": None if self._host else self._files.sandbox,
            "log": [list(entry) for entry in self.log],
        }

    def _took_jobs(self) -> bool:
        self._ready = self._ready or self._files.nodes() is not None
        return self._ready

    # Its files

    @property
    def sandbox(self) -> Path:
        """Its jobs find this folder in `$NBEXEC_PILOT_SANDBOX`. `nbexec gc` removes it with the pilot."""
        if self._host:
            raise NbexecError(
                f"The sandbox of the pilot {self.name!r} is on {self._host}. Its jobs' files travel as those "
                "of any job there do: see `ship` and `job.fetch`."
            )
        return Path(self._files.sandbox)

    def stage_in(self, source: staging.Paths, target: str | os.PathLike[str] | None = None) -> Any:
        """Copy a file or folder into the sandbox, and return its path there; for a list, a list."""
        return staging.stage_in(self.sandbox, source, target)

    def stage_out(self, source: staging.Paths, target: str | os.PathLike[str] | None = None) -> Any:
        """Copy from the sandbox to `target`, by default the working folder, also after the pilot's end."""
        return staging.stage_out(self.sandbox, source, target)

    # Following it

    def wait(self, state: str | Iterable[str] | None = None, timeout: float | None = None) -> JobState:
        """Return the state once it is, or has been, one of those asked for, or is final, or time is up."""
        wanted = set() if state is None else parse_states(state)
        others = wanted - {JobState.RUNNING}

        def reached(job: JobHandle) -> bool:
            return bool(others & job.been) or (JobState.RUNNING in wanted & job.been and self._took_jobs())

        waiting.block([self._handle], timeout, reached)
        self._warm_up()
        return self.state

    def add_state_callback(self, fn: StateCallback) -> None:
        """Call `fn(pilot, state)` for each state from now on, in order; once, if the pilot has ended."""
        with watcher.lock:
            self._listeners.append(listener := _Listener(self, fn))
            self._carrier.add_state_callback(listener.on_state)
            if self._carrier.running() and not self._took_jobs():
                callbacks.call_soon(listener.on_state, self._carrier, JobState.RUNNING)

    def remove_state_callback(self, fn: StateCallback) -> None:
        with watcher.lock:
            if listener := next((each for each in self._listeners if each.fn == fn), None):
                self._listeners.remove(listener)
                self._carrier.remove_state_callback(listener.on_state)

    # Ending it

    def cancel(self) -> bool:
        """Give the allocation back, and cancel the jobs that are left. Return False if it ended otherwise."""
        cancelled = self._carrier.cancel()
        left = self._unfinished()
        if self._host:
            control.cancel(left)
        else:
            self._driver.backend.tend(lambda: [job.folder for job in left])
        return cancelled

    def _unfinished(self) -> list[JobHandle]:
        with watcher.lock:
            return [job for job in watcher.tracked.values() if job.record.options.get("pilot") == self.id]

    def __enter__(self) -> Pilot:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Wait for this process's jobs in the pilot, unless the block raised, and then cancel it."""
        if error is None:
            waiting.block(self._unfinished(), None, _is_held)
        if not (isinstance(error, KeyboardInterrupt) and self._unfinished()):  # jobs outlive an interrupt
            self.cancel()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._folder.store.root, self.id)


class _Listener:
    """Passes the carrier's states on, on the callback thread, but `running` only once jobs are taken."""

    def __init__(self, pilot: Pilot, fn: StateCallback) -> None:
        self.pilot = pilot
        self.fn = fn
        self._starting = False

    def on_state(self, carrier: Job, state: JobState) -> None:
        try:
            self._announce_running(repeat=False)
        finally:
            self._starting = state is JobState.RUNNING
            if self._starting:
                self._announce_running(repeat=True)
            else:
                self.fn(self.pilot, state)

    def _announce_running(self, repeat: bool) -> None:
        if not self._starting or self not in self.pilot._listeners:
            return
        if self.pilot._took_jobs():
            self._starting = False
            self.fn(self.pilot, JobState.RUNNING)
        elif repeat:
            callbacks.call_later(_POLL_S, self._announce_running, True)


def _is_held(job: JobHandle) -> bool:
    chain = [job]
    for link in chain:
        if link.state is JobState.HELD:
            return True
        chain += [upstream for upstream in list(link.upstream) if upstream not in chain]
    return False


def open_pilot(folder: JobFolder) -> Pilot:
    with watcher.lock:
        if (pilot := _pilots.get(folder.path)) is None:
            pilot = Pilot.__new__(Pilot)
            pilot._begin(open_job(folder))
        return pilot


def _reopen(root: str, pilot_id: str) -> Pilot:
    store = open_store(root)
    store.check()
    return open_pilot(store.folder(pilot_id))


def pilots(state: str | Iterable[str] | None = None) -> list[Pilot]:
    """List the store's pilots, oldest first, including those of earlier kernels."""
    return lookup.services(lambda kind: kind is job_kinds.PILOT, state)


def get_pilot(name: str) -> Pilot:
    """Find a pilot by id, name (the newest), native id, or a unique start of an id."""
    pilot = search.among_services(name, pilots(), "pilot")
    pilot._warm_up()
    return pilot


def backend_names() -> list[str]:
    running = [pilot.name for pilot in pilots() if not pilot.state.final]
    names = (f"{name}:slurm" if name == "psij" else name for name in registry.names())
    return list(dict.fromkeys([*config.profiles(), *running, *names]))
