"""Has `Resident`, the object that users get, and finds the store's residents."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import Any

from nbexec.client import carriers, control, lookup, resident_names, search
from nbexec.states import JobState
from nbexec.store import current_store
from nbexec.store.resident_files import ResidentFiles
from nbexec.worker.time_limit import time_to_save


class Resident(carriers.Carrier):
    """Shows a process that stays, and runs the cells and functions whose `on` is its name."""

    @functools.cached_property
    def _files(self) -> ResidentFiles:
        return ResidentFiles(self._folder)

    @property
    def variables(self) -> dict[str, dict[str, Any]]:
        """Give the `type` and `size` of each value that only it has, or that it saved when it ended."""
        source = self._files.last_state()
        if outcome := source.outcome():
            return dict(outcome.notes.saved)
        return dict((self._files.holdings() or {}).get("variables", {}))

    def as_dict(self) -> dict[str, Any]:
        """Return a job's facts, with its variables, and its idle time and time left in seconds."""
        record, is_running = self._folder.record, self.state is JobState.RUNNING
        start, since = self._folder.start_of(1), self._files.activity().get("idle_since")
        limit = record.options.get("time")
        ends = start["time"] + limit - time_to_save(limit) if limit and start else None
        return {
            **super().as_dict(),
            "idle_timeout": record.meta.idle,
            "idle": max(time.time() - since, 0) if since and is_running else None,
            "time_left": max(ends - time.time(), 0) if ends and is_running else None,
            "variables": self.variables,
        }

    def cancel(self, *, force: bool = False) -> bool:
        """End it, once it has saved its variables. Return False if it had ended otherwise.

        If it cannot save, as on a full disk, it stays and this raises. With `force`, it ends all the same.
        """
        control.cancel([self._handle], force=force)
        return self._job.cancelled()


open_resident = functools.partial(carriers.open_as, Resident)


def residents(state: str | Iterable[str] | None = None) -> list[Resident]:
    """List the store's residents, oldest first, including those of earlier kernels."""
    return lookup.services(lambda kind: kind.keeps_variables, state)


def get_resident(name: str) -> Resident:
    """Find a resident by id, name (this notebook's, or else the newest), native id, or start of an id."""
    if (store := current_store()).check() and (folder := resident_names.meant(store, str(name).strip())):
        return open_resident(folder)
    return search.among_services(name, residents(), "resident")
