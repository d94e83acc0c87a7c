"""Explains the SIGTERM that a job gets when its Dask worker is gone."""

from __future__ import annotations

from nbexec.states import Cause
from nbexec.store import Outcome
from nbexec.worker.limits_monitor import LimitsMonitor
from nbexec.worker.shepherd import Hooks


class NodeHooks(Hooks):
    def explain_stop(self, monitor: LimitsMonitor) -> Outcome:
        return Outcome.stopped(Cause.NODE, "its Dask worker died or was shut down")
