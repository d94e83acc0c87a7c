from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, warn
from nbexec.states import Cause, JobState
from nbexec.store import Store, layout
from nbexec.store.layout import Layout


class Capability(Enum):
    """A backend does these things by itself. The core supplies the rest, while a client is alive."""

    CANCEL = "cancel"
    HOLD = "hold"
    DEPENDENCIES = "dependencies"
    ARRAYS = "arrays"
    RETRIES = "retries"  # runs a job again under the same native id


class QueueFull(SubmitError):
    """The backend takes no more jobs for now. The core offers this one again later."""


class Unreachable(SubmitError):
    """The backend does not answer. A user who is submitting hears so; other jobs are offered again."""


@dataclass(frozen=True)
class JobSpec:
    """Describes a command line to start, and what it needs. The command picks its own working folder."""

    id: str  # unique; use it as a tag if you implement `find`
    name: str
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)  # the submitter's; `argv` also restores it by itself
    folder: Path  # the job's folder, a safe place to start in and for the backend's files
    log: Path  # exists; append the command's stdout and stderr to it
    cpus: int | None = None
    mem: int | None = None  # bytes
    gpus: int | None = None
    time: float | None = None  # seconds
    queue: str | None = None
    account: str | None = None
    native: Mapping[str, Any] = field(default_factory=dict)
    hold: bool = False  # only with HOLD
    after: Sequence[str] = ()  # native ids that must succeed first; only with DEPENDENCIES
    retries: int = 0  # how many more attempts it may have, its steps included
    layout: Layout | None = (
        None  # only if `options` has "ranks". `cpus` is for each rank, `mem` and `gpus` for each node
    )
    may_fail: Collection[str] = ()  # those in `after` that need only end, as items with `keep_going`


@dataclass(frozen=True)
class Status:
    """A backend's word on a job is a hint: only the job's folder can say that it succeeded."""

    state: JobState | None  # None for a word that the backend does not know
    reason: str = ""
    cause: Cause | None = None  # of a failure. UPSTREAM: dropped for a dependency, so submit it again
    exit_code: int | None = None  # negative for a signal
    stuck: bool = False  # it will never start as it is
    owner: str | None = None  # the JobSpec.id that has this native id now, where ids may be reused

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", None if self.state is None else JobState(self.state))


@dataclass(frozen=True)
class Site:
    name: str  # as the user wrote it, such as "psij:slurm"
    store: Store
    host: str | None
    changed: Callable[[Collection[str]], None]  # call with job ids to have their folders read now

    @property
    def variant(self) -> str:
        return self.name.partition(":")[2]


class BaseBackend:
    """Schedulers' backends and supervised ones share this base. The core makes one, with no arguments."""

    #: Those of gpus, queue, account, native and ranks that it honours. The others are refused.
    options: frozenset[str] = frozenset()
    #: Seconds between polls; None for the user's `poll_interval`.
    poll_interval: float | None = None
    #: About how many jobs run at once; `map` sizes its batches by it.
    parallelism: int = 8

    site: Site  # set before any call

    def close(self) -> None:
        """Let go of connections and threads. Jobs go on. It is not called when Python exits."""

    def check(self, options: Options) -> None:
        """Refuse, before anything is stored, what this backend cannot honour."""
        lacking = [key for key in ("gpus", "queue", "account", "native") if key not in self.options]
        refuse(self.site.name, options, lacking if "ranks" in self.options else [*lacking, *layout.OPTIONS])


class Backend(BaseBackend):
    """Starts, polls and stops command lines.

    `submit` and `submit_array` never overlap, but other calls may come from other threads meanwhile.
    Any call may block, and should have a timeout.
    """

    capabilities: frozenset[Capability] = frozenset()
    #: The module whose `NodeHooks` the shepherd uses, if the scheduler needs any. Queued jobs name it, so see
    #: `migrations.renames` before you move it.
    node_hooks: str = ""
    #: Whether a job may outlast its `time` by a minute. If not, it is interrupted early to save its work.
    leaves_room: bool = False

    def submit(self, spec: JobSpec) -> str:
        """Queue the job and return its native id, or raise `SubmitError`."""
        raise NotImplementedError

    def poll(self, native_ids: Collection[str]) -> Mapping[str, Status]:
        """Leave out the jobs that the backend no longer knows. Raise if the query failed."""
        raise NotImplementedError

    def cancel(self, native_id: str) -> None:
        raise NotImplementedError

    def hold(self, native_id: str) -> None:
        raise NotImplementedError

    def release(self, native_id: str) -> None:
        raise NotImplementedError

    def submit_array(self, specs: Sequence[JobSpec], limit: int | None) -> Sequence[str]:
        """With ARRAYS: queue jobs that differ only in id, name, argv, folder and log, to run `limit`
        at a time. Return the ids of as many as fit, from the first; the rest are offered again.
        """
        raise NotImplementedError

    def cancel_many(self, native_ids: Sequence[str]) -> None:
        """Cancel each. Where one call can serve a whole sweep, write this and `release_many` instead."""
        _for_each(self.cancel, native_ids)

    def release_many(self, native_ids: Sequence[str]) -> None:
        _for_each(self.release, native_ids)

    def find(self, job_id: str) -> str | None:
        """Return the native id of a job whose submitter died before it could note that id."""
        return None


def _for_each(call: Callable[[str], None], native_ids: Sequence[str]) -> None:
    errors = []
    for native_id in native_ids:
        try:
            call(native_id)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def warn_of_tasks(options: Options, asking: str) -> None:
    """Warn if there is a native option that is `asking` for several tasks, and the job has no ranks."""
    if asking and not layout.of(vars(options)) and "native" in options.given:
        warn(
            f"The native option {asking} asks for several tasks, but the job's code runs in only one. "
            "To run it in all, use --ranks and --nodes instead."
        )


def refuse_more_gpus(asked: int, most: int, queue: str | None) -> None:
    if asked > most:
        where = f" of {queue!r}" if queue else ""
        raise OptionError(
            f"The job asks for {asked} GPU(s) on a node, and no node{where} has more than {most}. "
            "Nothing was submitted. `gpus` counts for each node: ask for fewer, on more `nodes`."
        )


def refuse(backend: str, options: Options, lacking: Sequence[str]) -> None:
    for key in lacking:
        if getattr(options, key):
            raise OptionError(
                f"The backend {backend!r} cannot honour {key!r}. Nothing was submitted. "
                "Leave that option out, or choose another backend."
            )
