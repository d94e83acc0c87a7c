from __future__ import annotations

from nbexec.errors import StoreError
from nbexec.states import Cause
from nbexec.store.folder import JobFolder
from nbexec.store.records import Outcome
from nbexec.store.sync import left


def readiness(upstream: JobFolder) -> bool | Outcome:
    """Tell a job that waits for this one to go (True), to wait (False), or to end with an outcome.

    A worker asks before it starts. Clients and supervisors ask too, but only to end such a job sooner.
    """
    outcome = upstream.outcome()
    try:
        if not (outcome and upstream.lets_others_go):
            return upstream.broken_dependency() if outcome or not upstream.exists() else False
    except StoreError as error:  # its record is damaged
        return Outcome.stopped(Cause.UPSTREAM, str(error))
    if not left.keeps_waiting(upstream, outcome):
        return True
    if why := left.why_unbrought(upstream):
        return Outcome.stopped(Cause.UPSTREAM, f"it cannot get what job {upstream.id} made: {why}")
    return False
