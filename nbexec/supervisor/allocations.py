"""Ends the local jobs of a notebook that a scheduler runs. Those live and die with its allocation."""

from __future__ import annotations

from collections.abc import Iterable

from nbexec.carrier import orphans
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, Store
from nbexec.supervisor import address

_LOST = "it ran within the allocation of its notebook's run, which has ended"


def end_orphans(jobs: Iterable[JobFolder]) -> None:
    """End those among these jobs whose allocation's supervisor is gone. No other may start them."""
    for job in jobs:
        if address.allocation_of(job) and not job.outcome() and not address.has_supervisor(job):
            _end(job)


def end_own(store: Store) -> None:
    """End the jobs in the allocation of this process, as it begins or ends."""
    if own := address.own_allocation(store):
        unfinished = (
            job for job in store.folders() if address.allocation_of(job) == own and not job.outcome()
        )
        for job in sorted(unfinished, key=lambda each: -each.record.created):  # so that none starts meanwhile
            _end(job)


def _end(job: JobFolder) -> None:
    orphans.kill(job)
    orphans.give_up(job, Outcome.stopped(Cause.LOST, _LOST))
