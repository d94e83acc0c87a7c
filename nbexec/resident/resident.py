from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from nbexec.client import control, lookup, resident_names, search
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.client.views import OfOneJob
from nbexec.client.watcher import watcher
from nbexec.states import JobState
from nbexec.store import JobFolder, current_store, open_store
from nbexec.store.resident_files import ResidentFiles
from nbexec.worker.time_limit import time_to_save

_residents: weakref.WeakValueDictionary[str, Resident] = weakref.WeakValueDictionary()


class Resident(OfOneJob):
    """A resident is a process that stays, and runs the cells and functions whose `on` is its name."""

    def __init__(self, carrier: Job) -> None:
        self._carrier, self._handle = carrier, handle_of(carrier)
        self._folder = self._handle.folder
        self._files = ResidentFiles(self._folder)

    @property
    def state(self) -> JobState:
        return self._carrier.state

    @property
    def reason(self) -> str:
        return self._carrier.reason

    @property
    def variables(self) -> dict[str, dict[str, Any]]:
        """Give the `type` and `size` of each value that only it has, or that it saved when it ended."""
        source = self._files.last_state()
        if outcome := source.outcome():
            return dict(outcome.notes.get("saved", {}))
        return dict((self._files.holdings() or {}).get("variables", {}))

    def as_dict(self) -> dict[str, Any]:
        """Return a job's facts, with its variables, and its idle time and time left in seconds."""
        record, is_running = self._folder.record, self.state is JobState.RUNNING
        start, since = self._folder.start_of(1), self._files.activity().get("idle_since")
        limit = record.options.get("time")
        ends = start["time"] + limit - time_to_save(limit) if limit and start else None
        return {
            **self._carrier.as_dict(),
            "idle_timeout": record.meta.get("idle"),
            "idle": max(time.time() - since, 0) if since and is_running else None,
            "time_left": max(ends - time.time(), 0) if ends and is_running else None,
            "variables": self.variables,
        }

    def wait(self, state: str | Iterable[str] | None = None, timeout: float | None = None) -> JobState:
        """Return the state once it is, or has been, one of those asked for, or is final, or time is up."""
        return self._carrier.wait(state, timeout)

    def cancel(self, *, force: bool = False) -> bool:
        """End it, once it has saved what it holds. Return False if it had ended otherwise.

        If it cannot save, as on a full disk, it stays and this raises. With `force`, it ends all the same.
        """
        control.cancel([self._handle], force=force)
        return self._carrier.cancelled()

    def add_state_callback(self, fn: Callable[[Job, JobState], object]) -> None:
        self._carrier.add_state_callback(fn)

    def remove_state_callback(self, fn: Callable[[Job, JobState], object]) -> None:
        self._carrier.remove_state_callback(fn)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen_resident, (self._folder.store.root, self.id)


def open_resident(folder: JobFolder) -> Resident:
    with watcher.lock:
        if (resident := _residents.get(folder.path)) is None:
            resident = _residents[folder.path] = Resident(open_job(folder))
        return resident


def reopen_resident(root: str, resident_id: str) -> Resident:
    store = open_store(root)
    store.check()
    return open_resident(store.folder(resident_id))


def residents(state: str | Iterable[str] | None = None) -> list[Resident]:
    """List the store's residents, oldest first, including those of earlier kernels."""
    return lookup.services(lambda kind: kind.keeps_variables, state)


def get_resident(name: str) -> Resident:
    """Find a resident by id, name (this notebook's, or else the newest), native id, or start of an id."""
    if (store := current_store()).check() and (folder := resident_names.meant(store, str(name).strip())):
        return open_resident(folder)
    return search.among_services(name, residents(), "resident")
