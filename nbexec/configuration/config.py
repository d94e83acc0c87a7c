"""Reads defaults and profiles from config files, the environment and `configure`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbexec.configuration import gres, options
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, suggest
from nbexec.system.units import format_size, parse_duration, parse_size

BUILT_IN_BACKENDS = {
    "local": "nbexec.supervisor.backend:LocalBackend",
    "slurm": "nbexec.backends.slurm.backend:SlurmBackend",
    "sge": "nbexec.backends.sge.backend:GridEngineBackend",
    "htcondor": "nbexec.backends.htcondor.backend:HTCondorBackend",
    "psij": "nbexec.backends.psij.backend:PsijBackend",
    "dask": "nbexec.backends.dask.backend:DaskBackend",
}
MAX_FILE_BYTES = 1 << 20

Layer = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """What holds for the whole process, not for one job. Times are in seconds, and sizes in bytes."""

    poll_interval: float = 30.0  # between queries to a scheduler
    grace: float = 60.0  # for a job's files to appear once it has left the queue
    keep_for: float = 7 * 86400.0  # delivered jobs' inputs and results
    keep_size: int = 10 << 30


_SETTINGS = {
    "poll_interval": parse_duration,
    "grace": parse_duration,
    "keep_for": parse_duration,
    "keep_size": parse_size,
}
_PER_JOB = ("name", "after", "hold", "on")
_PROFILE = {key: parser for key, parser in options.PARSERS.items() if key not in _PER_JOB}
_DEFAULTS = {**_PROFILE, "wait": options.switch, **_SETTINGS}
# Defaults that were set together with a backend or a host mean nothing to another one.
_OF_A_BACKEND = ("queue", "account", "native", "host")
_OF_A_HOST = ("setup", "python", "container", "workdir", "sync")


class _File(NamedTuple):
    defaults: Layer
    profiles: dict[str, Layer]


#: Under `nbexec run`, copies of the submitter's config files. Those of this machine outrank them.
carried_files: list[str] = []
_configured: Layer = {}
_files: dict[str, tuple[tuple[int, ...], _File]] = {}
_first_project_file: str | None = None


def configure(**defaults: Any) -> None:
    """Set defaults for `nbexec.submit`, executors and `%%submit`. None takes a default back."""
    for key, value in options.parse(defaults, _DEFAULTS, "configure(): ").items():
        if value is None:
            _configured.pop(key, None)
        else:
            _configured[key] = value


def paths() -> list[str]:
    """List the config files in rising order of rank. The project's stays in force after a `chdir`."""
    global _first_project_file
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    try:
        here = f"{os.getcwd()}/nbexec.toml"
    except FileNotFoundError:
        here = "nbexec.toml"
    _first_project_file = _first_project_file or here
    return [f"{home}/nbexec/config.toml", here if os.path.exists(here) else _first_project_file]


def _load(path: str) -> _File:
    try:
        info = os.stat(path)
    except OSError:
        return _File({}, {})
    stamp = (info.st_mtime_ns, info.st_size, info.st_ino)
    if path not in _files or _files[path][0] != stamp:
        _files[path] = (stamp, _parse_file(path, _read_toml(path)))
    return _files[path][1]


def _read_toml(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise OptionError(f"{path} is over the limit of {format_size(MAX_FILE_BYTES)} for a config file.")
        utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")  # what PowerShell's > writes
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeError:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise OptionError(f"{path} nests too deeply. No option takes more than a list or a table.") from None
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        advice = 'Text needs quotes, as in mem = "4G".'
        raise OptionError(f"{path} is not valid TOML: {error}. {advice}") from None


def _parse_file(path: str, data: dict[str, Any]) -> _File:
    profiles: dict[str, Any] = {}
    for tables in [data.pop(key) for key in list(data) if key.lower() == "profiles"]:
        if not isinstance(tables, dict) or not all(isinstance(p, dict) for p in tables.values()):
            raise OptionError(f"{path}: 'profiles' must hold tables. Start each with a line [profiles.NAME].")
        profiles |= tables
    for name, value in data.items():
        is_stray_table = isinstance(value, dict) and name.lower() not in _DEFAULTS
        if is_stray_table and not suggest(name, ["profiles"], cutoff=0.7):
            raise OptionError(f"{path}: there is no table [{name}]. For a profile, write [profiles.{name}].")
    for name in profiles:
        if name.partition(":")[0] in BUILT_IN_BACKENDS and name != "sge":  # the first release allowed that
            raise OptionError(f"{path}: the profile {name!r} has the name of a backend. Rename it.")
    return _File(
        options.parse(data, {**_DEFAULTS, "profiles": dict}, f"{path}: "),
        {n: options.parse(p, _PROFILE, f"{path}, [profiles.{n}]: ") for n, p in profiles.items()},
    )


def _sources() -> tuple[list[Layer], dict[str, Layer]]:
    found = [*map(_load, [*carried_files, *paths()])]
    layers = [each.defaults for each in found]
    if backend := os.environ.get("NBEXEC_BACKEND", "").strip():
        layers.append({"backend": backend})
    return [*layers, dict(_configured)], {name: it for each in found for name, it in each.profiles.items()}


def profiles() -> dict[str, Layer]:
    return _sources()[1]


def _latest(keys: Iterable[str]) -> Layer:
    return {key: layer[key] for layer in _sources()[0] for key in keys if key in layer}


def wait_default() -> bool | None:
    return _latest(["wait"]).get("wait")


def settings() -> Settings:
    """Read the settings. A variable such as NBEXEC_POLL_INTERVAL wins over the files and `configure`."""
    variables = {key: os.environ[v] for key in _SETTINGS if (v := f"NBEXEC_{key.upper()}") in os.environ}
    return Settings(**{**_latest(_SETTINGS), **options.parse(variables, _SETTINGS, "In the environment: ")})


def resolve(overrides: Mapping[str, Any]) -> Options:
    return combine([options.parse(overrides)])


def combine(given: Iterable[Layer], defaults: list[Layer] | None = None) -> Options:
    """Lay parsed options over the defaults. `env` and `native` merge by key; the rest replace."""
    configured, known = _sources()
    defaults = configured if defaults is None else defaults
    layers = [*defaults, *given]
    chosen = next((layer["backend"] for layer in reversed(layers) if layer.get("backend")), "local")
    backend, profile = _expand(chosen, known)
    merged: Layer = {}
    asked: set[str] = set()
    for position, layer in enumerate(layers):
        named = layer.get("backend")
        if position >= len(defaults):
            asked.update(layer, profile if named == chosen else ())
        if named == chosen:
            _overlay(merged, profile)
        elif named and position < len(defaults) and _expand(named, known)[0] != backend:
            skip = _OF_A_BACKEND + (_OF_A_HOST if layer.get("host") else ())
            layer = {key: value for key, value in layer.items() if key not in skip}
        _overlay(merged, layer)
    merged["backend"] = backend
    if "slurm" in backend and merged.get("native") and not merged.get("gpus"):
        merged["gpus"] = gres.on_each_node(merged["native"], merged.get("nodes")) or merged.get("gpus")
    known_values = {k: v for k, v in merged.items() if k in options.PARSERS and v is not None}
    return Options(**options.split_steps(known_values), given=frozenset(asked & known_values.keys()))


def _expand(name: str, known: Mapping[str, Layer]) -> tuple[str, Layer]:
    """Return the backend behind a name, and the options of the profiles on the way there."""
    chain: list[str] = []
    while name in known:
        if name in chain:
            raise OptionError(f"Profiles name each other in a circle: {' -> '.join([*chain, name])}.")
        chain.append(name)
        name = known[name].get("backend", "local")
        if name == chain[-1] == "sge":
            break
    merged: Layer = {}
    for link in reversed(chain):
        _overlay(merged, known[link])
    return name, merged


def _overlay(merged: Layer, layer: Layer) -> None:
    for key, value in layer.items():
        mergeable = key in ("env", "native") and value is not None
        merged[key] = {**(merged.get(key) or {}), **value} if mergeable else value
