"""Has `Pilot`, the object that users get, with the checks of its options and the copying to its sandbox."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from nbexec.client import carriers, control, lookup, registry, search, submission, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.job import job_for
from nbexec.client.supervisor_driver import SupervisorDriver
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration import options as job_options
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError, suggest
from nbexec.pilot.files import PilotFiles, pilots_named
from nbexec.states import JobState
from nbexec.store import Meta, Payload, Store, current_store, job_kinds, layout
from nbexec.system import user_files
from nbexec.system.units import parse_duration

Name = str | os.PathLike[str]
Paths = Name | Iterable[Name]

_ENGINES = {"dask": ("distributed", "cryptography"), "radical": ("radical.pilot",)}
_OF_JOBS_ONLY = ("ship", "fetch", "hold", "retries", "cache", "refresh", "limit", "keep_going")
_PARSERS = {
    **job_options.PARSERS,
    "engine": job_options.PARSERS["name"],
    "idle_timeout": job_options.positive(parse_duration),
    "interface": job_options.PARSERS["name"],
    "trust_network": job_options.switch,
}
_IDLE_TIMEOUT_S = 1800.0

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
            asked, meta = _parse_options({"name": name, **options})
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

    def stage_in(self, source: Paths, target: Name | None = None) -> Any:
        """Copy a file or folder into the sandbox, and return its path there; for a list, a list."""
        sandbox = self.sandbox
        place = sandbox if target is None else _inside(sandbox, target)
        return _stage(source, _outside, place, _names_folder(target), skip=sandbox.parents[2])

    def stage_out(self, source: Paths, target: Name | None = None) -> Any:
        """Copy from the sandbox to `target`, by default the working folder, also after the pilot's end."""
        locate, place = functools.partial(_inside, self.sandbox), _outside("." if target is None else target)
        return _stage(source, locate, place, _names_folder(target), skip=None)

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


# A new pilot's options


def _parse_options(options: Mapping[str, Any]) -> tuple[Options, Meta]:
    """Divide them between the job that holds the allocation and the pilot itself."""
    given = job_options.parse(options, _PARSERS)
    meta = Meta(
        nodes=given.pop("nodes", None) or 1,
        engine=str(given.pop("engine", None) or "dask").lower(),
        interface=given.pop("interface", None),
        trust_network=bool(given.pop("trust_network", None)),
        idle_timeout=given.pop("idle_timeout", _IDLE_TIMEOUT_S),
    )
    return _carrier_options(given, meta), meta


def _carrier_options(given: Mapping[str, Any], meta: Meta) -> Options:
    for key in _OF_JOBS_ONLY:
        if given.get(key):
            raise OptionError(f"A pilot cannot have {key!r}. Give it to the jobs that run in the pilot.")
    if given.get("on") or given.get("idle"):
        raise OptionError("`on` and `idle` are a resident's options. A pilot has `name` and `idle_timeout`.")
    if given.get("ranks") or given.get("mpi"):
        raise OptionError(
            "A pilot cannot have ranks. Give `ranks` to a job, with the scheduler as its backend."
        )
    defaults = {key: getattr(Options(), key) for key in (*_OF_JOBS_ONLY, *layout.OPTIONS)}
    asked = dataclasses.replace(config.combine([dict(given)]).without_steps("A pilot"), **defaults)
    store = current_store()
    store.prepare()
    if not registry.is_backend(asked.backend) and pilots_named(store, asked.backend):
        raise OptionError(
            f"The backend {asked.backend!r} is a pilot, and a pilot cannot run inside another. "
            'Name where this one should run, as in backend="slurm".'
        )
    _check_engine(asked, meta)
    native = dict(asked.native)
    if "nodes" in native:
        raise OptionError("Give a pilot's number of nodes as `nodes`, not in `native`.")
    if meta.nodes > 1:
        if asked.backend != "slurm":
            raise OptionError(
                f"A pilot on {asked.backend!r} has one node; only 'slurm' can give it {meta.nodes}. "
                "Leave `nodes` out and ask for more `cpus`, or start several pilots."
            )
        native.update({"nodes": meta.nodes, "ntasks-per-node": 1})
    return dataclasses.replace(
        asked, name=_free_name(store, asked.name), native=native, given=asked.given - {"native"}
    )


def _check_engine(asked: Options, meta: Meta) -> None:
    engine = meta.engine
    if engine not in _ENGINES:
        raise OptionError(
            f"There is no engine {engine!r}.{suggest(engine, _ENGINES)} Choose from: {', '.join(_ENGINES)}."
        )
    if engine == "radical" and not meta.trust_network:
        raise OptionError(
            "RADICAL-Pilot opens ports with no authentication on every network interface, so anyone who "
            "reaches its nodes can run code as you. It also pings a public address. Nothing was submitted. "
            'Pass trust_network=True if you accept that, or use engine="dask".'
        )
    if asked.python or (asked.host and not asked.sync):
        return  # another environment than this one runs the engine
    for package in _ENGINES[engine]:
        try:
            importlib.metadata.distribution(package)  # an import is slow, and RADICAL's alters the process
        except importlib.metadata.PackageNotFoundError:
            raise SubmitError(
                f"The engine {engine!r} needs the package {package}. Install nbexec with the extra "
                f"[{engine}], from its folder or git URL, or give the pilot a `python` that has it."
            ) from None


def _user_of(store: Store, name: str) -> str:
    if registry.is_backend(name):
        return "a backend. Choose another"
    if name in config.profiles():
        return "a profile. Choose another"
    for older in map(watcher.follow, pilots_named(store, name)[:1]):
        if not older.state.final and older.driven:
            watcher.settle(10.0)  # its scheduler may know that it has ended
            if not older.state.final:
                return (
                    f"a pilot that is {older.state}. Use that one, through nbexec.get_pilot({name!r}), "
                    "or cancel it, or choose another name"
                )
    return ""


def _free_name(store: Store, name: str | None) -> str:
    if name is None:
        numbered = (f"pilot-{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain(["pilot"], numbered) if not _user_of(store, each))
    if user := _user_of(store, name := name.strip()):
        raise OptionError(f"The name {name!r} is in use by {user}.")
    return name


# Copying into and out of the sandbox. Each file appears whole or not at all.


def _outside(name: Name) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))


def _inside(sandbox: Path, name: Name) -> Path:
    path = Path(os.path.normpath(sandbox / name))
    if not path.is_relative_to(sandbox):
        raise ValueError(f"{os.fspath(name)!r} is outside the sandbox {sandbox}. Give a path within it.")
    return path


def _names_folder(target: Name | None) -> bool:
    return target is None or os.fspath(target).endswith(os.sep)


def _stage(
    sources: Paths, locate: Callable[[Name], Path], place: Path, is_folder: bool, skip: Path | None
) -> Path | list[Path]:
    """Copy as `cp -r` does, but merge a folder given a name of its own into a folder of that name."""
    single = isinstance(sources, str | os.PathLike)
    paths = [locate(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    for path in paths:
        if not path.exists():
            near = os.listdir(path.parent) if path.parent.is_dir() else []
            raise FileNotFoundError(f"There is no {path}. Nothing was copied.{suggest(path.name, near)}")
    copies = [
        place / path.name if is_folder or not single or (place.is_dir() and not path.is_dir()) else place
        for path in paths
    ]
    if len(set(copies)) < len(copies):
        raise ValueError(f"Two of these have one name, and would replace each other in {place}.")
    for path, copy in zip(paths, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            _copy_folder(path, copy, {copy.resolve(), skip})
        else:
            _copy_file(path, copy)
    return copies[0] if single else copies


def _copy_folder(source: Path, target: Path, left_out: set[Path | None]) -> None:
    def ignore(folder: str, names: list[str]) -> list[str]:  # or a folder that holds its copy never ends
        return [name for name in names if Path(folder, name).resolve() in left_out]

    shutil.copytree(source, target, ignore=ignore, copy_function=_copy_file, dirs_exist_ok=True)


def _copy_file(source: Name, target: Name) -> None:
    with user_files.replacing(target) as partial:
        shutil.copy2(source, partial)
