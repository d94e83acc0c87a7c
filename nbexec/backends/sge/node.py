from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nbexec import boot
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, files
from nbexec.system.units import format_duration, parse_duration
from nbexec.worker.hooks import RequeueingHooks
from nbexec.worker.time_limit import Allocation

_RUN_AGAIN = 99  # Grid Engine takes this exit code for that request
_SUBMIT_S = 120.0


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

    def requeue(self, raised: Mapping[str, Any]) -> bool:
        """Refuse a step: the tasks of an array share their requests, and a running job's are fixed."""
        return not raised

    def after_launch(self) -> None:
        """Submit the job anew, for its next step, or since a job that it waits for has taken one."""
        folder, scan = self.folder, self.folder.scan()
        takes_step = scan.attempt > 1 and not scan.submitted
        is_early = not (scan.started or scan.held) and not all(map(JobFolder.outcome, folder.awaited()))
        if (takes_step or is_early) and not folder.record.limit_key:  # only a client counts the others
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(boot.command("nbexec.client.from_node", folder.path), timeout=_SUBMIT_S)

    def slots(self) -> dict[str, int]:
        slots: Counter[str] = Counter()
        for line in files.read_text(os.environ["PE_HOSTFILE"]).splitlines():
            slots[line.split()[0]] += int(line.split()[1])
        return slots

    def remote_shell(self, host: str) -> list[str]:
        return ["qrsh", "-inherit", "-nostdin", "-noshell", host]
