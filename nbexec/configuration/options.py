"""Each option of a job is defined, parsed and checked once, for flags, calls and config files."""

from __future__ import annotations

import itertools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbexec.errors import OptionError, suggest
from nbexec.system.units import parse_duration, parse_size

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SCHEME = r"[A-Za-z0-9][A-Za-z0-9+.-]*://"
_BETWEEN_ADDRESSES = re.compile(rf"[,\s]+(?={_SCHEME})")
_ALIASES = {"partition": "queue"}
_OTHER_TOOLS = {
    "memory": "mem",
    "mem_gb": "mem",
    "cores": "cpus",
    "walltime": "time",
    "timeout": "time",
    "timeout_min": "time",
    "max_workers": "limit",
    "cwd": "workdir",
    "image": "container",
    "container_image": "container",
    "ntasks": "ranks",
    "tasks_per_node": "ranks",
    "world_size": "ranks",
}


@dataclass(frozen=True)
class Options:
    """A job's checked options. None means that nothing was asked for."""

    name: str | None = None
    backend: str = "local"
    cpus: int | None = None
    mem: int | None = None  # bytes
    gpus: int | None = None
    time: float | None = None  # seconds
    #: For `mem` and `time`: the amounts that follow the first, one for each time that the job runs out.
    steps: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    queue: str | None = None
    account: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    setup: tuple[str, ...] = field(default=(), repr=False)
    native: Mapping[str, Any] = field(default_factory=dict)
    python: str | None = None
    container: str | None = None
    workdir: str | None = None
    host: str | None = None
    ship: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()
    after: tuple[Any, ...] = ()  # jobs, groups, or names of either
    hold: bool = False
    retries: int = 0
    cache: bool = False
    refresh: bool = False
    limit: int | None = None
    keep_going: bool = False
    pilot: str | None = None  # the id of the pilot that `backend` names; filled in at submit
    on: str | None = None  # a resident's name
    idle: float | None = None  # seconds, or infinity
    resident: str | None = None  # the id of the one that `on` names; filled in at submit
    ranks: int | None = None
    nodes: int | None = None
    mpi: str | None = None
    sync: bool = False
    notify: tuple[str, ...] = field(default=(), repr=False)  # Apprise addresses, which are secrets
    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # not from a default

    @property
    def carrier(self) -> str | None:
        """Name the job that runs this one, as in pilot:ID, if another does."""
        return f"pilot:{self.pilot}" if self.pilot else self.resident and f"resident:{self.resident}"

    def without_steps(self, what: str) -> Options:
        """Return them for what cannot start again. Of steps from a default, that gets the last."""
        for key in self.given.intersection(self.steps):
            raise OptionError(
                f"{what} cannot start again with more, so its `{key}` cannot have steps. Give one amount."
            )
        highest = {key: later[-1] for key, later in self.steps.items()}
        return replace(self, **highest, steps={}) if highest else self

    def for_record(self) -> dict[str, Any]:
        """Return all that was asked for, but nothing that may be a secret."""
        elsewhere = ("name", "backend", "env", "setup", "notify", "after", "hold", "idle", "given")
        return {key: value for key, value in vars(self).items() if value and key not in elsewhere}

    @classmethod
    def from_record(cls, backend: str, kept: Mapping[str, Any], **more: Any) -> Options:
        known = {key: value for key, value in kept.items() if key in cls.__dataclass_fields__}
        known |= {key: tuple(value) for key, value in known.items() if isinstance(value, list)}
        return cls(backend=backend, **known, **more)


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError(f"expected text, got {value!r}.")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in text:
        raise ValueError(f"{text!r} holds a null character. Remove it.")
    return text


def _line(value: Any) -> str:
    text = _text(value)
    if not text.strip():
        raise ValueError("it is empty. Give a value, or leave the option out.")
    if "\n" in text or "\r" in text:
        raise ValueError(f"{text!r} holds a newline. Keep it to one line.")
    return text


def _host(value: Any) -> str:
    text = _line(value).strip()
    if text.startswith("-") or len(text.split()) > 1:
        raise ValueError(f"{text!r} is not a host. Give an alias from your ssh config, or user@host.")
    return text


def _count(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        try:
            whole = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
            number = int(value) if whole else operator.index(value)
        except (TypeError, ValueError):
            number = least - 1
        if number < least or isinstance(value, bool):
            raise ValueError(f"expected a whole number from {least} up, got {value!r}.")
        return number

    return parse


def positive(parse: Callable[[Any], float]) -> Callable[[Any], float]:
    def checked(value: Any) -> float:
        if (amount := parse(value)) <= 0:
            raise ValueError(f"{value!r} is not above zero. Leave the option out to set no limit.")
        return amount

    return checked


def _steps(parse: Callable[[Any], float]) -> Callable[[Any], float | tuple[float, ...]]:
    """Read one amount, or several that rise."""

    def checked(value: Any) -> float | tuple[float, ...]:
        if isinstance(value, str):  # a list that a flag has expanded comes with its brackets and quotes
            value = [each.strip(" '\"") for each in value.strip().strip("[]()").rstrip(", ").split(",")]
        given = list(value) if isinstance(value, list | tuple) else [value]
        if not (amounts := tuple(map(positive(parse), given))):
            raise ValueError("the list is empty. Give an amount, or leave the option out.")
        for at, (amount, following) in enumerate(itertools.pairwise(amounts)):
            if following <= amount:
                raise ValueError(
                    f"each step must be above the last, but {given[at + 1]} follows {given[at]}. "
                    "Commas divide the steps, so write one amount without any."
                )
        return amounts if amounts[1:] else amounts[0]

    return checked


def split_steps(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Turn parsed options into the fields of `Options`, where a limit is its first step."""
    several = {key: layer[key] for key in ("mem", "time") if isinstance(layer.get(key), tuple)}
    first = {key: amounts[0] for key, amounts in several.items()}
    return {**layer, **first, "steps": {key: list(amounts[1:]) for key, amounts in several.items()}}


def join_steps(kept: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a record's options back into parsed ones."""
    return {**kept, **{key: (kept[key], *later) for key, later in kept.get("steps", {}).items()}}


def _name_of(value: Any) -> str:
    """Read a name, for which a pilot or a resident may stand."""
    return _line(value if isinstance(value, str) else getattr(value, "name", value)).strip()


def _idle(value: Any) -> float:
    if str(value).strip().lower() in ("never", "inf"):
        return math.inf
    if (seconds := parse_duration(value)) <= 0:
        raise ValueError(f"{value!r} is not above zero. Write never to set no limit.")
    return seconds


def _mpi(value: Any) -> str:
    if (
        isinstance(value, bool)
        or not re.fullmatch(r"\w+", text := _line(value).strip().lower())
        or text == "none"
    ):
        raise ValueError(f"expected a kind of MPI, such as pmix or pmi2, got {value!r}.")
    return text


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"expected true or false, got {value!r}.")
    return word in ("true", "yes", "on", "1")


def _several(parse: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def _pairs(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(_line(key), item) for key, item in value.items()]
    pairs = (text.partition("=") for text in _several(_text)(value))
    return [(_line(key), item if equals else True) for key, equals, item in pairs]


def _env(value: Any) -> dict[str, str]:
    env = {}
    for key, item in _pairs(value):
        if not VARIABLE_NAME.fullmatch(key):
            raise ValueError(f"{key!r} is not a variable name. Use letters, digits and underscores.")
        if item is None or (item is True and not isinstance(value, Mapping)):
            raise ValueError(f"{key} has no value. Write {key}=VALUE.")
        env[key] = _text(str(item) if isinstance(item, float | bool) else item)
    return env


def _native(value: Any) -> dict[str, Any]:
    return {
        key: item if isinstance(item, bool | int | float) or item == "" else _line(item)
        for key, item in _pairs(value)
    }


def _addresses(value: Any) -> tuple[str, ...]:
    """Check only their form, and quote none. Apprise checks the rest, when a job is to use them."""
    given = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(each, str) for each in given):
        raise ValueError("expected an address as text, or a list of them.")
    addresses = tuple(
        dict.fromkeys(each for text in given for each in _BETWEEN_ADDRESSES.split(text.strip()))
    )
    if not all(each.isprintable() and re.match(rf"{_SCHEME}.", each) for each in addresses):
        raise ValueError("expected an Apprise address on one line, such as ntfy://my-topic.")
    return addresses


def without_addresses(text: str) -> str:
    """Hide all but the scheme of each address in a message."""
    return re.sub(rf"({_SCHEME})\S*[^\s'\":.]", r"\1...", text)


def _after(value: Any) -> tuple[Any, ...]:
    # The client looks names up and checks the rest.
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


PARSERS: dict[str, Callable[[Any], Any]] = {
    "name": _line,
    "backend": _name_of,
    "cpus": _count(1),
    "mem": _steps(parse_size),
    "gpus": _count(0),
    "time": _steps(parse_duration),
    "queue": _line,
    "account": _line,
    "env": _env,
    "setup": _several(_text),
    "native": _native,
    "python": _line,
    "container": _line,
    "workdir": _line,
    "host": _host,
    "sync": switch,
    "ship": _several(_line),
    "fetch": _several(_line),
    "after": _after,
    "hold": switch,
    "retries": _count(0),
    "cache": switch,
    "refresh": switch,
    "limit": _count(1),
    "keep_going": switch,
    "on": _name_of,
    "idle": _idle,
    "ranks": _count(1),
    "nodes": _count(1),
    "mpi": _mpi,
    "notify": _addresses,
}


def parse(
    given: Mapping[str, Any], parsers: Mapping[str, Callable[[Any], Any]] = PARSERS, where: str = ""
) -> dict[str, Any]:
    """Check and convert options. None stays None: it takes back an earlier setting."""
    parsed = {}
    for spelling, value in given.items():
        key = spelling.lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if key not in parsers:
            if key in PARSERS:
                raise OptionError(f"{where}{key!r} cannot be a default. Give it with each job.")
            hint = suggest(_OTHER_TOOLS.get(key, key), parsers) or f" Choose from: {', '.join(parsers)}."
            raise OptionError(f"{where}Unknown option {spelling!r}.{hint}")
        try:
            parsed[key] = None if value is None else parsers[key](value)
        except ValueError as error:
            raise OptionError(f"{where}Bad value for {key!r}: {error}") from None
    return parsed
