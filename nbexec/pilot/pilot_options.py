"""Checks a pilot's options, and divides them between the pilot and the job that holds its allocation."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import itertools
from collections.abc import Mapping
from typing import Any

from nbexec.client import registry
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.configuration import options as job_options
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, suggest
from nbexec.pilot.files import pilots_named
from nbexec.store import Meta, Store, current_store, layout

_ENGINES = {"dask": ("distributed", "cryptography"), "radical": ("radical.pilot",)}
_OF_JOBS_ONLY = ("ship", "fetch", "hold", "retries", "cache", "refresh", "limit")
_PARSERS = {
    **job_options.PARSERS,
    "engine": job_options.PARSERS["name"],
    "idle_timeout": job_options.PARSERS["time"],
    "interface": job_options.PARSERS["name"],
    "trust_network": job_options.switch,
}
_IDLE_TIMEOUT_S = 1800.0


def parse(options: Mapping[str, Any]) -> tuple[Options, Meta]:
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
    asked = dataclasses.replace(config.combine([dict(given)]), **defaults)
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
