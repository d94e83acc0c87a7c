"""A scheduler's part on the node. `--hooks MODULE` names a module with a subclass `NodeHooks`."""

from __future__ import annotations

import math
import re
import resource
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbexec.migrations import renames
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, steps
from nbexec.worker.time_limit import Allocation

if TYPE_CHECKING:
    from nbexec.store.layout import Layout
    from nbexec.worker.limits_monitor import LimitsMonitor

_NO_MEMORY = re.compile(r"(?!.*OutOf).*MemoryError")  # a GPU's error is an OutOfMemoryError


class Hooks:
    #: Whether the scheduler ends a job that is over its `mem`. If not, the shepherd does.
    limits_memory = True

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self._began = time.monotonic()

    def allocation(self) -> Allocation | None:
        """Say when the scheduler will kill the job. Most count whole minutes, and leave no room beyond."""
        if not (limit := self.folder.allowance().options.get("time")):
            return None
        whole = math.ceil(limit / 60) * 60
        return Allocation(whole - (time.monotonic() - self._began), whole)

    def memory_limit(self) -> int | None:
        """Say how much the scheduler lets the job use on this node, also if the job named no `mem`."""
        return None

    def was_denied_memory(self, outcome: Outcome) -> bool:
        """Tell whether the job's code has failed at its memory limit, though its process lives.

        Some sites limit the address space. An allocation over that raises, and kills nothing.
        """
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        return is_limited and bool(outcome.error and _NO_MEMORY.fullmatch(outcome.error["type"]))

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

    def after_launch(self) -> None:
        """Act on a job that has not ended, as its launch is about to. It may never have been admitted."""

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

    def requeue(self, raised: Mapping[str, Any]) -> bool:
        """Have the job run again, with the `mem` or `time` in `raised`. Return False if it cannot be."""
        raise NotImplementedError

    def conclude_and_requeue(self, attempt: int, outcome: Outcome) -> bool:
        folder = self.folder
        # The next attempt gets its place first, or a live client would submit it too.
        token = (folder.start_of(attempt) or {}).get("token")
        native_id = (folder.submission(attempt) or {}).get("native_id") or self.native_id
        placed = folder.may_retry(attempt, outcome.cause) and folder.intend(attempt + 1, token or "")
        if placed:
            folder.note_submitted(attempt + 1, native_id, token=token)
        now = folder.allowance(attempt)
        then = now.next(outcome.cause).options
        raised = {key: then[key] for key in steps.LIMITS.values() if then.get(key) != now.options.get(key)}
        requeued = folder.conclude(attempt, outcome) and outcome.retry and placed and self.requeue(raised)
        if placed and not requeued:
            folder.withdraw(attempt + 1)
        return requeued


def hooks_of(module: str, folder: JobFolder) -> Hooks:
    """Return the hooks of the scheduler whose module a launch names, if it names any."""
    return (renames.find(module, "NodeHooks") if module else Hooks)(folder)


def leaves_end_to_monitor(folder: JobFolder, attempt: int, outcome: Outcome, module: str) -> bool:
    """Tell whether the job's process must leave with no outcome: only its monitor can have it requeued."""
    if outcome.cause is Cause.TIMEOUT:
        return folder.may_retry(attempt, outcome.cause)
    may_step = folder.allowance(attempt).has_step(Cause.MEMORY) and folder.may_retry(attempt, Cause.MEMORY)
    if outcome.state is JobState.FAILED and may_step and hooks_of(module, folder).was_denied_memory(outcome):
        folder.leave_verdict(
            attempt, Outcome.stopped(Cause.MEMORY, f"it ran out of memory: {outcome.reason}")
        )
        return True
    return False
