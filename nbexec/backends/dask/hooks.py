"""On the node: a job gets SIGTERM from outside when its Dask worker is gone."""

from __future__ import annotations

from nbexec.states import Cause
from nbexec.store import Outcome
from nbexec.worker.shepherd import Hooks
from nbexec.worker.watch import Watch


class NodeHooks(Hooks):
    def explain_stop(self, watch: Watch) -> Outcome:
        return Outcome.stopped(Cause.NODE, "its Dask worker died or was shut down")
