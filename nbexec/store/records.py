"""These records are the JSON files of a job. Readers ignore keys that they do not know."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from nbexec.states import Cause, JobState
from nbexec.store.sections import Meta, Notes
from nbexec.store.steps import LIMITS, Allowance

FORMAT = 1
JOB_ID = re.compile(r"[0-9a-f]{12}")


class Payload(NamedTuple):
    data: bytes
    blobs: tuple[str, ...] = ()  # every blob that the data refers to


class Environment(NamedTuple):
    """This part of a job may hold secrets, so it lives in a blob, never in the record."""

    kernel: dict[str, str]
    setup: list[str]
    env: dict[str, str]
    notify: Sequence[str] = ()  # the addresses that hear of its end


class Replica(NamedTuple):
    """How a job stands to its copy in a second store, on a machine that does not see the first.

    Both `host` and HTCondor's file transfer make such a copy, and mirror its folder back (`store.sync`).
    """

    host: str | None  # in the client's store: the machine that has the copy
    home: str  # in both stores of a job behind `host`: the notebook's folder
    has_own_folder: bool  # it runs in a likeness of `home`, not in a `workdir`
    has_link: bool  # a client can reach it while it runs, and come for its files later


@dataclass
class JobRecord:
    """This is `job.json`, which is written once, when the job is submitted."""

    id: str
    kind: str  # call, cell, command or pilot
    name: str
    backend: str
    created: float
    label: str = ""
    client: str = ""  # the process that submitted it
    options: dict[str, Any] = field(default_factory=dict)  # mem in bytes, time in seconds; no env or setup
    cwd: str = ""  # where it runs; empty for its own folder
    host: str = ""  # where it was submitted
    confinement: str = ""  # the submitter's cgroups and mounts; see `supervisor.address`
    python: str = ""  # the submitter's interpreter
    python_version: str = ""
    environment: str = ""  # the blob of its Environment
    custom_environment: bool = False  # it has `env` or `setup`
    blobs: list[str] = field(default_factory=list)  # of its input
    after: list[str] = field(default_factory=list)  # ids of the jobs that must succeed first
    needs: list[str] = field(default_factory=list)  # it reads their results; most are in `after` too
    limit_key: str | None = None  # jobs with one key share options["limit"]
    group: dict[str, Any] | None = None  # id, name, index and size of its sweep
    meta: Meta = field(default_factory=Meta)
    cache_key: str | None = None
    stream: str | None = None
    cached_from: str | None = None
    resubmits: str | None = None  # the first job with these very inputs
    parent: str | None = None  # the job that submitted it
    origin: int = 0  # tells the store that it was submitted to from a copy of that store
    code: str = ""  # the copy of nbexec that runs it; see `code_copies`
    input: str | None = None  # the digest of `input`
    format: int = FORMAT

    @property
    def retries(self) -> int:
        """Count the attempts that may follow the first: its `retries`, and its steps."""
        return Allowance(self.options).attempts_left

    @property
    def keeps_going(self) -> bool:
        """Tell whether it is an item of a sweep that may do without it."""
        return bool(self.group and self.options.get("keep_going"))

    @property
    def replica(self) -> Replica:
        home = self.meta.remote.folder
        return Replica(self.options.get("host"), home, bool(home and not self.cwd), not self.meta.transferred)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> JobRecord:
        record = cls(**_known(cls, data))
        record.meta = Meta.from_json(data.get("meta", {}))
        _check(record.options, _OPTIONS)
        for key, later in record.options.get("steps", {}).items():
            if key not in LIMITS.values() or not all(type(each) in _NUMBER for each in later):
                raise ValueError(f"its steps cannot be {later!r:.40}")
        if record.group is not None:
            _check({**dict.fromkeys(_GROUP), **record.group}, _GROUP)
        return record


@dataclass
class Outcome:
    """`N.outcome.json` says how attempt N ended. Unless `retry` is set, that is how the job ended."""

    state: JobState
    cause: Cause | None = None
    reason: str = ""
    exit_code: int | None = None  # negative for a signal
    error: dict[str, str] | None = None  # type, message and traceback, as text
    notes: Notes = field(default_factory=Notes)
    attempt: int = 1
    retry: bool = False
    started: float | None = None
    ended: float = field(default_factory=time.time)
    host: str | None = None
    peak_memory: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    result: str | None = None  # the digest of `N.result`
    blobs: list[str] = field(default_factory=list)  # of the result
    cpu_seconds: float | None = None
    stopped_job: str | None = None  # a stop ended it: the id of this job, or of one that it waited for

    @property
    def is_void(self) -> bool:
        """Tell whether the job was cancelled, and left nothing to collect."""
        return self.state is JobState.CANCELLED and self.result is None

    @classmethod
    def stopped(cls, cause: Cause, reason: str, exit_code: int | None = None) -> Outcome:
        cancelled = cause in (Cause.CANCELLED, Cause.UPSTREAM)
        return cls(JobState.CANCELLED if cancelled else JobState.FAILED, cause, reason, exit_code)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outcome:
        outcome = cls(**_known(cls, data))
        outcome.notes = Notes(**data.get("notes", {}))
        outcome.state = JobState(outcome.state)
        outcome.cause = Cause(outcome.cause) if outcome.cause else None
        if outcome.error is not None:
            _check({**dict.fromkeys(_ERROR), **outcome.error}, _ERROR)
        if not outcome.state.final:
            raise ValueError(f"{outcome.state} is not a final state")
        return outcome


_NUMBER = (int, float)
_TEXT_OR_NONE = (str, type(None))
_TYPES: dict[str, tuple[type, ...]] = {
    **{cls.__name__: (cls,) for cls in (str, int, bool, list, dict)},
    "float": _NUMBER,
    "None": (type(None),),
    "JobState": (str,),
    "Cause": (str,),
    "Meta": (dict,),
    "Notes": (dict,),
}
_LATEST = 2.0**37  # within what `datetime` can show
_LISTS_OF_TEXT = frozenset({"blobs", "after", "needs"})
_TIMES = frozenset({"created", "started", "ended", "time"})
_OPTIONS = {**dict.fromkeys(("cpus", "mem", "gpus", "retries", "limit"), _NUMBER), "host": (str,)}
_OPTIONS |= dict.fromkeys(("ranks", "nodes"), (int,))
_ERROR = dict.fromkeys(("type", "message", "traceback"), (str,))
_GROUP = {"id": (str,), "name": (str,), "index": (int,), "size": (int,)}
_NOTES = {
    **dict.fromkeys(("time", "done", "cpu", "cpu_seconds", "memory", "peak_memory", "memory_limit"), _NUMBER),
    **dict.fromkeys(("total", "rate", "birth"), (*_NUMBER, type(None))),
    **dict.fromkeys(("token", "native_id", "state"), _TEXT_OR_NONE),
    **dict.fromkeys(("host", "text", "reason", "unit"), (str,)),
    "pid": (int,),
    **dict.fromkeys(("inner", "gpus"), (list,)),
}


def _check(data: dict[str, Any], types: Mapping[str, tuple[type, ...]]) -> None:
    for key, value in data.items():
        if key not in types:
            continue
        wrong = type(value) not in types[key]
        if not wrong and value:
            if key in _TIMES:
                wrong = not 0 < value < _LATEST
            elif key in _LISTS_OF_TEXT:
                wrong = set(map(type, value)) != {str}
        if wrong:
            raise ValueError(f"{key!r} cannot be {value!r:.40}")


def sound(note: dict[str, Any] | None) -> dict[str, Any] | None:
    try:
        _check(note or {}, _NOTES)
    except ValueError:
        return None
    return note


@functools.cache
def _types_of(cls: Any) -> dict[str, tuple[type, ...]]:
    words = {f.name: re.sub(r"\[.*\]", "", str(f.type)).split(" | ") for f in fields(cls)}
    return {name: sum((_TYPES[word] for word in each), ()) for name, each in words.items()}


def _known(cls: Any, data: dict[str, Any]) -> dict[str, Any]:
    _check(data, types := _types_of(cls))
    return data if data.keys() <= types.keys() else {k: v for k, v in data.items() if k in types}
