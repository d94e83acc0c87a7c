"""Hands jobs to one resident, and ends those that it left."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.resident.doorbell import Bell
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome
from nbexec.store.resident_files import ResidentFiles
from nbexec.supervisor.base import SupervisedBackend


class ResidentBackend(SupervisedBackend):
    poll_interval = 0.1
    parallelism = 1

    def __init__(self) -> None:
        self._unfinished: Callable[[], Sequence[JobFolder]] = list
        self._explained: dict[str, str] = {}

    @functools.cached_property
    def _files(self) -> ResidentFiles:
        return ResidentFiles(self.site.store.folder(self.site.variant))

    @functools.cached_property
    def _bell(self) -> Bell:
        return Bell(self._files, self.site.changed, self._bell_closed)

    @functools.cached_property
    def _carrier(self) -> JobHandle:
        """Only a client that follows the carrier learns of its sudden end."""
        return watcher.follow(self._files.carrier)

    def hand_over(self, folders: Sequence[JobFolder]) -> None:
        with contextlib.suppress(FileNotFoundError):  # the resident is gone from the store
            for folder in folders:
                self._files.enqueue(folder)
        self._bell.ring()

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        self._bell.ring()

    def announces(self, folder: JobFolder) -> bool:
        return self._bell.is_connected

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        self._unfinished = folders
        if not self._end_with_resident():
            self._bell.connect()
            self._explain_wait(folders())

    def _explain_wait(self, folders: Sequence[JobFolder]) -> None:
        carrier, reason = self._carrier, ""
        if not carrier.scan.started:
            reason = f"waits for its resident to start{carrier.reason and f': {carrier.reason}'}"
        elif len(folders) > 1 or not self._bell.is_connected:
            reason = "waits for its turn on the resident" * ("job" in self._files.activity())
        for folder in folders[:20]:
            if self._explained.get(folder.id, "") != reason and not folder.scan().started:
                folder.note_status(1, {"state": JobState.QUEUED, "reason": reason, "stuck": carrier.stuck})
        self._explained = dict.fromkeys((folder.id for folder in folders[:20]), reason)

    def _bell_closed(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # `tend` tries again
            self._end_with_resident()

    def _end_with_resident(self) -> bool:
        carrier = self._files.carrier
        scan = carrier.scan()
        if scan.outcome:
            how = "ended" if scan.outcome.started else "did not start"
            reason = f"its resident {carrier.record.name!r} {how}: {scan.outcome.reason.rstrip('.')}"
        elif scan.empty and os.path.isdir(self.site.store.jobs_path):
            reason = f"its resident ({carrier.id}) is gone from the store"
        else:
            return False
        for folder in (left := self._unfinished()):
            was_cancelled = folder.cancelling or (scan.cancelling and not folder.scan().started)
            with contextlib.suppress(FileNotFoundError):
                if folder.conclude(
                    1, Outcome.stopped(Cause.CANCELLED if was_cancelled else Cause.NODE, reason)
                ):
                    folder.mark_delivered()
        self.site.changed([folder.id for folder in left])
        return True
