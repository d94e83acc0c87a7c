"""Finds the resident that a job is for, checks the options against it, and starts one if none is alive."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbexec.client import carriers, downloads, remote_inputs, resident_names, submission, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError, warn
from nbexec.job_context import everywhere, settings
from nbexec.job_context.state.known import KnownState
from nbexec.store import Environment, JobFolder, Meta, Payload, code_copies, current_store, job_kinds
from nbexec.store.resident_files import ResidentFiles
from nbexec.system.units import format_duration, format_size

IDLE_S = 1800.0
_OF_THE_RESIDENT = ("backend", "cpus", "mem", "gpus", "time", "queue", "account", "env", "setup", "native")
_OF_THE_RESIDENT += ("python", "container", "workdir", "idle", "host", "sync")  # type: ignore[assignment]
_REFUSED = {
    "cache": "a cell there depends on the resident's variables, which no key covers",
    "retries": "a second try would not start from the same variables",
    **dict.fromkeys(("ranks", "nodes", "mpi"), "a resident is one process"),
}
_LOOK_S = 0.05
_ASK_BACKEND_S = 10.0

_lock = threading.RLock()


@dataclasses.dataclass
class _Contact:
    """Holds what this process knows of a living resident that it uses."""

    handle: JobHandle
    options: Options
    known: KnownState


_contacts: dict[tuple[str, str], _Contact] = {}  # by store and name


class Visit:
    """Pack a job with `options` and `known`, and submit it with what `start` returns."""

    known: KnownState | None = None
    meta = Meta()  # for the job's record
    #: It is called when nothing slow is left before a resident can take the job.
    on_ready: Callable[[], object] | None = None

    def __init__(self, options: Options) -> None:
        self.options = options

    def start(self) -> Options:
        return self.options


class ResidentVisit(Visit):
    def __init__(self, asked: Options) -> None:
        check(asked)
        self._asked, self._store = asked, current_store()
        self.name = name = str(asked.on)
        self._key = self._store.root, name
        contact = _contacts.get(self._key)
        newest = contact.handle.folder if contact else resident_names.own(self._store, name)
        if contact and not _is_open(contact.handle):
            del _contacts[self._key]
            contact, newest = None, resident_names.own(self._store, name)
        if not contact and newest and not newest.outcome() and _is_open(handle := _follow(newest)):
            contact = _contacts[self._key] = _take_over(handle)
        elif not contact and newest and resident_names.is_in_use(newest):  # it has just ended
            newest = None
        elif not contact and newest:
            with contextlib.suppress(OSError):  # its save can be read from a full disk too
                resident_names.make_mine(newest)
        self._contact = contact
        #: The living resident, or else this notebook's last one of its name.
        self.newest = newest
        if contact:
            _compare(asked, contact)
        self._has_started = False
        self.meta = Meta(kernel=self._store.client_id) | remote_inputs.queued_on(newest if contact else None)

    @functools.cached_property
    def _own(self) -> Options:
        return self._contact.options if self._contact else self._options_to_start_with()

    @functools.cached_property
    def options(self) -> Options:  # type: ignore[override]
        return dataclasses.replace(self._own, ship=self._asked.ship)

    @functools.cached_property
    def known(self) -> KnownState:  # type: ignore[override]
        known = self._contact.known if self._contact else _known_at_start(self._own)
        known.begin([each.cell.name for each in everywhere.ran])
        return known

    def close(self) -> None:
        if self._has_started and "known" in vars(self):
            self.known.commit()

    @property
    def is_alive(self) -> bool:
        return self._contact is not None

    @property
    def goes_on(self) -> bool:
        """Tell whether the job will find the variables of `newest`: alive, or in its save."""
        return self.is_alive or bool(self.newest and save_of(self.newest))

    def _options_to_start_with(self) -> Options:
        asked, own = self._asked, {key: getattr(self._asked, key) for key in _OF_THE_RESIDENT}
        if self.newest and "backend" not in asked.given:
            earlier = _options_of(self.newest)
            if (
                self.newest.dropped
                and self.newest.record.custom_environment
                and not asked.given & {"env", "setup"}
            ):
                warn(
                    f"Clean-up has dropped the --env and --setup of the last resident {self.name!r}, "
                    "so it starts without them."
                )
            own = {key: value if key in asked.given else getattr(earlier, key) for key, value in own.items()}
        options = submission.prepare(Options(name=self.name, given=asked.given & {"sync"}, **own))
        if options.pilot or options.backend == "dask":
            raise OptionError(
                f"A resident cannot run in {options.backend!r}. Nothing was submitted. Choose from: local, "
                "slurm, sge, htcondor, psij:EXECUTOR."
            )
        return options

    def start(self) -> Options:
        if self._contact is None:
            idle = self._own.idle or IDLE_S
            meta = Meta(idle=None if idle == math.inf else idle)
            meta.line = resident_names.line_of(self.newest) if self.newest else self._store.new_id()
            if source := self.newest and save_of(self.newest):
                meta.restores = source.id
            task = submission.Task(job_kinds.RESIDENT, Payload(b""), "resident", meta)
            (handle,) = submission.submit([task], self._own)
            resident_names.make_mine(handle.folder)
            carriers.index_name(handle.folder)
            self._contact = _contacts[self._key] = _Contact(handle, _options_of(handle.folder), self.known)
            self.newest = handle.folder
        if self.on_ready and not self._own.host:  # else the upload is still to come
            self.on_ready()
        asked, self._has_started = self._asked, True
        return Options(
            name=asked.name,
            backend=f"resident:{self.name}",
            after=asked.after,
            hold=asked.hold,
            notify=asked.notify,
            keep_going=asked.keep_going,
            workdir=self._own.workdir,
            host=self._own.host,
            on=self.name,
            resident=self._contact.handle.id,
        )


@contextlib.contextmanager
def visit(options: Options) -> Iterator[Visit]:
    """Reach a job's resident, if any, for the block that packs and submits it.

    One thread at a time does, since each job builds on the last.
    """
    if not options.on:
        yield Visit(options)
        return
    with _lock:
        found = ResidentVisit(options)
        yield found
        found.close()


def check(options: Options) -> None:
    for key, why in _REFUSED.items():
        if key in options.given and getattr(options, key):
            raise OptionError(f"--on and --{key} do not go together: {why}. Nothing was submitted.")


def save_of(carrier: JobFolder) -> JobFolder | None:
    """Return the folder with the variables of a resident that has ended, if they were saved."""
    source = ResidentFiles(carrier).last_state()
    return source if (outcome := source.outcome()) and outcome.result and not source.dropped else None


def _follow(carrier: JobFolder) -> JobHandle:
    """Follow a resident, and find out whether it has died while no client was there to see that."""
    handle = watcher.follow(carrier)
    watcher.settle(_ASK_BACKEND_S)
    if handle.worker_is_dead():
        waiting.block([handle], _ASK_BACKEND_S)
    return handle


def _is_open(carrier: JobHandle) -> bool:
    """Tell whether it will take a job. If it is ending, wait until it has ended or stays."""
    files = ResidentFiles(carrier.folder)
    with contextlib.suppress(FileNotFoundError):
        files.knock()
    far = downloads.link_to(carrier.folder) if carrier.record.replica.host else None
    while not carrier.state.final and ((far and far.knock(carrier.folder)) or files.is_ending):
        watcher.refresh([carrier])
        waiting.block([carrier], _LOOK_S)
    return not carrier.state.final


def adopt(carrier: JobFolder) -> None:
    """Make a living resident this notebook's, whichever one started it."""
    name = carrier.record.name
    if resident_names.is_in_use(carrier):
        raise SubmitError(
            f"The resident {name!r} is in use by another kernel or script, which is still "
            "alive. Nothing was submitted. Shut that one down, or choose another name."
        )
    if carrier.record.code != code_copies.own_name():  # it would run the jobs in its own process
        raise SubmitError(
            f"The resident {name!r} runs another version of nbexec. Nothing was submitted. Release it with "
            f"`%jobs cancel {name}`: it saves its variables, and the next `--on {name}` starts a new one "
            "from them."
        )
    if (own := resident_names.own(carrier.store, name)) and own.id != carrier.id:
        raise SubmitError(
            f"This notebook has its own resident {name!r}, so it cannot take over {carrier.id} too. "
            f"End that one with `%jobs cancel {carrier.id}`, and then attach it to get what it saved."
        )
    resident_names.make_mine(carrier)


def _take_over(carrier: JobHandle) -> _Contact:
    adopt(carrier.folder)
    options = _options_of(carrier.folder)
    return _Contact(carrier, options, _known_at_start(options, carrier.folder))


def _known_at_start(options: Options, carrier: JobFolder | None = None) -> KnownState:
    """Return what a resident has before any job. With no `carrier`, it starts from this process's state."""
    surroundings = {name: settings.read(name) or {} for name in ("environment", "working folder")}
    if carrier:
        unsent = environment.at_import() if options.host else {}
        surroundings = {"environment": environment.of_the_user(unsent | carrier.read_environment().kernel)}
        surroundings["working folder"] = {}
    if options.workdir or options.host:
        del surroundings["working folder"]
    threads = environment.THREAD_VARIABLES if options.cpus else ()
    return KnownState(surroundings, {"environment": [*options.env, *threads, *environment.OF_THE_NODE]})


def _options_of(carrier: JobFolder) -> Options:
    record = carrier.record
    kept = Environment({}, [], {}) if carrier.dropped else carrier.read_login()
    idle = record.meta.idle or math.inf
    return Options.from_record(
        record.backend, record.options, env=kept.env, setup=tuple(kept.setup), idle=idle
    )


def _compare(asked: Options, contact: _Contact) -> None:
    pairs = ((key, getattr(asked, key), getattr(contact.options, key)) for key in _OF_THE_RESIDENT)
    differing = [
        _difference(key, new, old)
        for key, new, old in pairs
        if key in asked.given and (new or None) != (old or None)
    ]
    if differing:
        name = contact.handle.record.name
        raise OptionError(
            f"The resident {name!r} is alive, and its options differ: {'; '.join(differing)}. Nothing was "
            f"submitted. Leave those out, or choose another name, or end it with `%jobs cancel {name}`: the "
            "next one takes its variables."
        )


def _difference(key: str, new: Any, old: Any) -> str:
    def shown(value: Any) -> str:
        if not value or value == math.inf:
            return "never" if value else "none"
        if key in ("time", "idle"):
            return format_duration(value)
        return format_size(value) if key == "mem" else str(value)

    # Those two may hold secrets.
    return f"--{key}" if key in ("env", "setup") else f"--{key} is {shown(old)} there, not {shown(new)}"
