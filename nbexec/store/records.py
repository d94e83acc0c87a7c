"""What the JSON files of a job hold. Readers ignore keys that they do not know."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.states import Cause, JobState

FORMAT = 1


class Payload(NamedTuple):
    """A job's input or result: bytes, and every blob that they refer to."""

    data: bytes
    blobs: tuple[str, ...] = ()


class Environment(NamedTuple):
    """The part of a job that may hold secrets. It lives in a blob, never in the record."""

    kernel: dict[str, str]
    setup: list[str]
    env: dict[str, str]


@dataclass
class JobRecord:
    """`job.json`: written once, when the job is submitted."""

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
    python: str = ""  # the submitter's interpreter
    python_version: str = ""
    environment: str = ""  # the blob of its Environment
    custom_environment: bool = False  # it has `env` or `setup`
    blobs: list[str] = field(default_factory=list)  # of its input
    after: list[str] = field(default_factory=list)  # ids of the jobs that must succeed first
    needs: list[str] = field(default_factory=list)  # those among them whose results it reads
    limit_key: str | None = None  # jobs with one key share options["limit"]
    group: dict[str, Any] | None = None  # id, name, index and size of its sweep
    meta: dict[str, Any] = field(default_factory=dict)  # belongs to the kind
    cache_key: str | None = None
    stream: str | None = None
    cached_from: str | None = None
    resubmits: str | None = None  # the first job with these very inputs
    parent: str | None = None  # the job that submitted it
    origin: int = 0  # tells the store that it was submitted to from a copy of that store
    format: int = FORMAT

    @property
    def retries(self) -> int:
        return int(self.options.get("retries") or 0)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> JobRecord:
        return cls(**_known(cls, data))


@dataclass
class Outcome:
    """`N.outcome.json`: how attempt N ended. Unless `retry` is set, that is how the job ended."""

    state: JobState
    cause: Cause | None = None
    reason: str = ""
    exit_code: int | None = None  # negative for a signal
    error: dict[str, str] | None = None  # type, message and traceback, as text
    notes: dict[str, Any] = field(default_factory=dict)  # belongs to the kind
    attempt: int = 1
    retry: bool = False
    started: float | None = None
    ended: float = field(default_factory=time.time)
    host: str | None = None
    peak_memory: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    result: str | None = None  # the digest of `N.result`
    blobs: list[str] = field(default_factory=list)  # of the result

    @classmethod
    def stopped(cls, cause: Cause, reason: str, exit_code: int | None = None) -> Outcome:
        cancelled = cause in (Cause.CANCELLED, Cause.UPSTREAM)
        return cls(JobState.CANCELLED if cancelled else JobState.FAILED, cause, reason, exit_code)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Outcome:
        outcome = cls(**_known(cls, data))
        outcome.state = JobState(outcome.state)
        outcome.cause = Cause(outcome.cause) if outcome.cause else None
        if not outcome.state.final:
            raise ValueError(f"{outcome.state} is not a final state")
        return outcome


def _known(cls: Any, data: dict[str, Any]) -> dict[str, Any]:
    fields = cls.__dataclass_fields__
    return data if data.keys() <= fields.keys() else {k: v for k, v in data.items() if k in fields}
