"""Hands jobs to one resident, and ends those that it left."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbexec.client.carriers import FRONT, CarrierBackend
from nbexec.client.handle import JobHandle
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome
from nbexec.store.resident_files import ResidentFiles


class ResidentBackend(CarrierBackend):
    poll_interval = 0.1
    parallelism = 1

    def __init__(self) -> None:
        super().__init__()
        self._explained: dict[str, str] = {}

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        self._ring()  # each job stays in the inbox until the resident is done with it

    def announces(self, folder: JobFolder) -> bool:
        return self._bell.is_connected

    def _explain_wait(self, carrier: JobHandle, folders: Callable[[], Sequence[JobFolder]]) -> None:
        front, reason = folders()[:FRONT], ""
        if not carrier.scan.started:
            reason = f"waits for its resident to start{carrier.reason and f': {carrier.reason}'}"
        elif (front[1:] or not self._bell.is_connected) and "job" in ResidentFiles(self._carrier).activity():
            reason = "waits for its turn on the resident"
        for folder in front:
            if self._explained.get(folder.id, "") != reason and not folder.scan().started:
                folder.note_status(1, {"state": JobState.QUEUED, "reason": reason, "stuck": carrier.stuck})
        self._explained = dict.fromkeys((folder.id for folder in front), reason)

    def _outcome_for(self, job: JobFolder, ended: Outcome) -> Outcome:
        how = "ended" if ended.started else "did not start"
        reason = f"its resident {self._carrier.record.name!r} {how}: {ended.reason.rstrip('.')}"
        was_cancelled = job.cancelling or (self._carrier.scan().cancelling and not job.scan().started)
        return Outcome.stopped(Cause.CANCELLED if was_cancelled else Cause.NODE, reason)
