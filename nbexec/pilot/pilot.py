"""Has `Pilot`, the object that users get, and finds the store's pilots."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from nbexec.client import carriers, control, lookup, registry, search, submission, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.job import job_for
from nbexec.client.supervisor_driver import SupervisorDriver
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.pilot import pilot_options, staging
from nbexec.pilot.files import PilotFiles
from nbexec.states import JobState
from nbexec.store import Payload, job_kinds

_naming = threading.Lock()


class Pilot(carriers.Carrier):
    """Starts an allocation that runs the jobs whose `backend` is its name. It outlives this process.

    It takes a job's `name`, `backend`, `cpus`, `mem` and `gpus` (all three per node), `time`, `queue`,
    `account`, `native`, `env`, `setup`, `python`, `workdir`, `host`, `sync` and `after`, and also:

    nodes: how many; more than one needs the `slurm` backend.
    idle_timeout: it gives its allocation back after this long with no job. Default "30m"; None for never.
    engine: "dask", or "radical", which needs `trust_network=True`.
    interface: the network that it listens on, such as "ib0". Default: that of each node's host name.
    """

    _is_ready = False

    def __init__(self, name: str | None = None, **options: Any) -> None:
        with _naming:
            asked, meta = pilot_options.parse({"name": name, **options})
            task = submission.Task(job_kinds.PILOT, Payload(b""), "pilot", meta)
            self._attach(job_for(submission.submit([task], submission.prepare(asked))[0]))
            self._files.prepare()
            carriers.index_name(self._folder)
        self._warm_up()

    @functools.cached_property
    def _files(self) -> PilotFiles:
        return PilotFiles(self._folder)

    @property
    def _host(self) -> str | None:
        return self._folder.record.replica.host

    @property
    def _driver(self) -> SupervisorDriver:
        return cast(
            SupervisorDriver, watcher.driver(self._folder.store, Options(pilot=self.id, host=self._host))
        )

    def _warm_up(self) -> None:
        if not self._job.done():
            self._driver.warm_up()

    # What it is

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
        """List the events of its life, oldest first, as pairs of `time.time()` and text."""
        entries = [(self._folder.record.created, f"submitted to {self.backend}"), *self._files.log()]
        if self._job.done() and (outcome := self._folder.outcome()):
            entries.append((max(outcome.ended, entries[-1][0]), f"{outcome.state}: {outcome.reason}"))
        return entries

    def as_dict(self) -> dict[str, Any]:
        """Return a job's facts, with the pilot's own settings, and with what it got among `resources`."""
        facts, meta = super().as_dict(), self._folder.record.meta
        return {
            **facts,
            "engine": meta.engine,
            "nodes": meta.nodes,
            "idle_timeout": meta.idle_timeout,
            "resources": {**facts["resources"], **self.resources},
            "sandbox": None if self._host else self._files.sandbox,
            "log": [list(entry) for entry in self.log],
        }

    def _has_taken_jobs(self) -> bool:
        self._is_ready = self._is_ready or self._files.nodes() is not None
        return self._is_ready

    # Its files

    @property
    def sandbox(self) -> Path:
        """Give the folder that its jobs find in `$NBEXEC_PILOT_SANDBOX`, and that goes with the pilot."""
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

    # Following and ending it

    def wait(self, state: str | Iterable[str] | None = None, timeout: float | None = None) -> JobState:
        """Return the state once it is, or has been, one of those asked for, or is final, or time is up."""
        super().wait(state, timeout)
        self._warm_up()
        return self.state

    def cancel(self) -> bool:
        """Give the allocation back, and cancel the jobs that are left. Return False if it ended otherwise."""
        cancelled = self._job.cancel()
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


def _is_held(job: JobHandle) -> bool:
    chain = [job]
    for link in chain:
        if link.state is JobState.HELD:
            return True
        chain += [upstream for upstream in list(link.upstream) if upstream not in chain]
    return False


open_pilot = functools.partial(carriers.open_as, Pilot)
_reopen = carriers.reopen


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
