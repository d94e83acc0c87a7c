"""A scheduler's part on the node. `--hooks MODULE` names a module with a subclass `NodeHooks`."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from nbexec.store import JobFolder, Outcome
from nbexec.worker.time_limit import Allocation

if TYPE_CHECKING:
    from nbexec.store.layout import Layout
    from nbexec.worker.limits_monitor import LimitsMonitor


class Hooks:
    #: Whether the scheduler ends a job that is over its `mem`. If not, the shepherd does.
    limits_memory = True

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self._began = time.monotonic()

    def allocation(self) -> Allocation | None:
        """Say when the scheduler will kill the job. Most count whole minutes, and leave no room beyond."""
        if not (limit := self.folder.record.options.get("time")):
            return None
        whole = math.ceil(limit / 60) * 60
        return Allocation(whole - (time.monotonic() - self._began), whole)

    def explain_stop(self, monitor: LimitsMonitor) -> Outcome | None:
        """Say why the job got SIGTERM from outside. With None, a client will ask the backend."""
        return None

    def was_cancelled(self) -> bool:
        """Tell whether a SIGTERM from outside is known to be a cancel, made with the scheduler's command."""
        return False

    def explain_death(self, outcome: Outcome) -> Outcome:
        """Add what the scheduler knows to the outcome of a process that left none."""
        return outcome

    def conclude(self, attempt: int, outcome: Outcome) -> None:
        """End an attempt whose process could not. Override it to have the scheduler retry."""
        self.folder.conclude(attempt, outcome)

    # With none of the following, a job's ranks all run on this node.

    def launcher(self, layout: Layout, script: list[str]) -> list[str] | None:
        """Return one command that runs `script` on every rank, adding the variable that holds its number."""
        return None

    def slots(self) -> dict[str, int]:
        """Return the CPUs that the job has on each host, this one first, where there is no `launcher`."""
        return {}

    def remote_shell(self, host: str) -> list[str]:
        """Return the words that run a command on another host of the job, where there is no `launcher`."""
        raise NotImplementedError


class RequeueingHooks(Hooks):
    """These are for a scheduler that can run a job again under the same id, with no client alive."""

    native_id = ""

    def requeue(self) -> bool:
        raise NotImplementedError

    def conclude_and_requeue(self, attempt: int, outcome: Outcome) -> bool:
        folder = self.folder
        # The next attempt gets its place first, or a live client would submit it too.
        token = (folder.start_of(attempt) or {}).get("token")
        native_id = (folder.submission(attempt) or {}).get("native_id") or self.native_id
        is_wanted = bool(outcome.cause and outcome.cause.retryable) and folder.may_retry(attempt)
        placed = is_wanted and folder.intend(attempt + 1, token or "")
        if placed:
            folder.note_submitted(attempt + 1, native_id, token=token)
        requeued = folder.conclude(attempt, outcome) and outcome.retry and placed and self.requeue()
        if placed and not requeued:
            folder.withdraw(attempt + 1)
        return requeued
