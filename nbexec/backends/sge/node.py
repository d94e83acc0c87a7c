from __future__ import annotations

import os
import re
import signal
import time
from collections import Counter

from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, files
from nbexec.system.units import format_duration, parse_duration
from nbexec.worker.hooks import RequeueingHooks
from nbexec.worker.time_limit import Allocation

_RUN_AGAIN = 99  # Grid Engine takes this exit code for that request


class NodeHooks(RequeueingHooks):
    limits_memory = False

    def __init__(self, folder: JobFolder) -> None:
        super().__init__(folder)
        task = os.environ.get("SGE_TASK_ID", "")
        self.native_id = os.environ.get("JOB_ID", "") + (f".{task}" if task.isdecimal() else "")

    def allocation(self) -> Allocation | None:
        """Read the job's limit, since the queue may have one of its own."""
        path = f"{os.environ.get('SGE_JOB_SPOOL_DIR')}/config"
        if not os.access(path, os.R_OK):
            return super().allocation()
        if not (limit := re.search(r"^h_rt=([\d:]+)", files.read_text(path), re.MULTILINE)):
            return None
        whole = float(limit[1]) if limit[1].isdecimal() else parse_duration(limit[1])
        reason = f"it reached its time limit of {format_duration(whole)} in Grid Engine. Ask for more `time`."
        left = whole - (time.time() - os.stat(path).st_mtime)
        return Allocation(left, whole, "" if "time" in self.folder.record.options else reason)

    def explain_death(self, outcome: Outcome) -> Outcome:
        if outcome.cause is Cause.SIGNAL and outcome.exit_code == -signal.SIGUSR2:
            return Outcome.stopped(Cause.CANCELLED, "it was deleted outside nbexec (Grid Engine: qdel)")
        return outcome

    def conclude(self, attempt: int, outcome: Outcome) -> None:
        if self.conclude_and_requeue(attempt, outcome):
            os._exit(_RUN_AGAIN)

    def requeue(self) -> bool:
        return True

    def slots(self) -> dict[str, int]:
        slots: Counter[str] = Counter()
        for line in files.read_text(os.environ["PE_HOSTFILE"]).splitlines():
            slots[line.split()[0]] += int(line.split()[1])
        return slots

    def remote_shell(self, host: str) -> list[str]:
        return ["qrsh", "-inherit", "-nostdin", "-noshell", host]
