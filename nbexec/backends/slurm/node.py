from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Mapping
from typing import Any

from nbexec.errors import SubmitError
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome
from nbexec.store.layout import Layout
from nbexec.system.units import format_duration, parse_duration
from nbexec.worker.hooks import RequeueingHooks
from nbexec.worker.limits_monitor import LimitsMonitor
from nbexec.worker.time_limit import ROOM_S, Allocation

# The signal is the same for all of these. Only the line that Slurm adds to the log differs.
_STOP_LINE = r"\*\*\* JOB \d+ ON \S+ CANCELLED AT [^*\n]*?(?: DUE TO ([A-Z ]+?)(?:,[^*\n]*)?)? \*\*\*"
_STOPS = {
    "": (Cause.CANCELLED, "it was cancelled outside nbexec (Slurm: CANCELLED)"),
    "TIME LIMIT": (Cause.TIMEOUT, "it reached its time limit (Slurm: TIMEOUT). Ask for more `time`."),
    "PREEMPTION": (Cause.PREEMPTED, "it was preempted (Slurm: PREEMPTED)"),
    "JOB REQUEUE": (Cause.PREEMPTED, "it was preempted or requeued (Slurm: REQUEUED)"),
    "NODE FAILURE": (Cause.NODE, "its node failed (Slurm: NODE_FAIL)"),
}
# Slurm delays a requeued job by two minutes, unless it has a start time that outlasts the clean-up.
_RESTART = "now+3"
_ATTEMPT_OVER = "nbexec: end of attempt"  # the log goes on across attempts
_LOG_TAIL = 4000
_OF_MEMORY = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
_OF_A_JOB = re.compile(r"/job_|slurmstepd\.scope/(?!system)")  # Slurm 26.05 names a job's cgroup by its SLUID


class NodeHooks(RequeueingHooks):
    def __init__(self, folder: JobFolder) -> None:
        super().__init__(folder)
        # The last task's own id is also its array's, and would name all the tasks.
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        self.native_id = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")

    def allocation(self) -> Allocation | None:
        """Ask Slurm, since a partition has a default limit, and `setup` has used some of the time.

        Sites ration the calls to squeue. From 23.02, the variables will do until the end is near.
        """
        with contextlib.suppress(KeyError, ValueError):
            start, end = (int(os.environ[f"SLURM_JOB_{each}_TIME"]) for each in ("START", "END"))
            if (told := end - time.time()) > 2 * ROOM_S:
                return Allocation(told - ROOM_S / 2, end - start)  # this node's clock may be behind
        try:
            left, whole = map(_seconds, _run("squeue", "-h", "-j", self.native_id, "-o", "%L %l").split())
        except SubmitError:
            return super().allocation()
        except ValueError:  # UNLIMITED
            return None
        reason = f"it reached its time limit of {format_duration(whole)} in Slurm. Ask for more `time`."
        return Allocation(left, whole, "" if "time" in self.folder.record.options else reason)

    def memory_limit(self) -> int | None:
        said = {key: int(text) for key in _OF_MEMORY if (text := os.environ.get(key, "")).isdecimal()}
        per_node, per_cpu, cpus = (said.get(key, 0) for key in _OF_MEMORY)
        return (per_node or per_cpu * cpus) << 20 or None

    def was_denied_memory(self, outcome: Outcome) -> bool:
        """Count a kill of one of its child processes too, such as a data loader's."""
        return super().was_denied_memory(outcome) or oom_kills() > 0

    def explain_stop(self, monitor: LimitsMonitor) -> Outcome | None:
        return self._logged_stop()

    def was_cancelled(self) -> bool:
        return (stop := self._logged_stop()) is not None and stop.cause is Cause.CANCELLED

    def _logged_stop(self) -> Outcome | None:
        return stop_in(self.folder.read_launch_log(_LOG_TAIL).rpartition(_ATTEMPT_OVER)[2])

    def explain_death(self, outcome: Outcome) -> Outcome:
        is_killed = outcome.cause is Cause.SIGNAL and outcome.exit_code == -signal.SIGKILL
        if is_killed and outcome.notes.rank is None and oom_kills():
            outcome.cause = Cause.MEMORY
            outcome.reason = "it was killed for using too much memory. Ask for more `mem`."
        return outcome

    def launcher(self, layout: Layout, script: list[str]) -> list[str]:
        """Use srun. Each rank sees all of its node's GPUs: NCCL needs that, and `set_device(LOCAL_RANK)`."""
        asked = {"nodes": layout.nodes, "ntasks": layout.ranks, "ntasks-per-node": layout.per_node}
        given = {"cpus-per-task": self.folder.record.options.get("cpus"), "mpi": layout.mpi}
        argv = [f"--{key}={value}" for key, value in (asked | given).items() if value]
        ending = ["--kill-on-bad-exit=1", "--wait=0", "--quiet"]
        return ["srun", *argv, "--distribution=block", "--export=ALL", *ending, *script, "SLURM_PROCID"]

    def conclude(self, attempt: int, outcome: Outcome) -> None:
        if not (outcome.cause and outcome.cause.retryable and self.folder.record.retries):
            self.folder.conclude(attempt, outcome)
            return
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the commands below must outlast the requeue
        requeued = self.conclude_and_requeue(attempt, outcome)
        with contextlib.suppress(OSError):
            print(_ATTEMPT_OVER, attempt, flush=True)
        if not requeued and outcome.cause in (
            Cause.PREEMPTED,
            Cause.NODE,
        ):  # Slurm may have requeued it itself
            with contextlib.suppress(SubmitError):
                _run("scancel", self.native_id)

    def requeue(self, raised: Mapping[str, Any]) -> bool:
        try:
            _run("scontrol", "requeue", self.native_id)
        except SubmitError as error:
            if "pending execution" not in str(error):
                print(f"nbexec: the retry is left to a client, because {error}", flush=True)
                return False
        try:
            if raised:  # a user may raise the limits of a job only while it is pending
                _run("scontrol", "update", f"JobId={self.native_id}", *_as_updates(raised))
        except SubmitError as error:
            print(f"nbexec: the next step is left to a client, because {error}", flush=True)
            with contextlib.suppress(SubmitError):
                _run("scancel", self.native_id)
            return False
        with contextlib.suppress(SubmitError):
            _run("scontrol", "update", f"JobId={self.native_id}", f"StartTime={_RESTART}")
        return True


def _as_updates(raised: Mapping[str, Any]) -> list[str]:
    from nbexec.backends.slurm import flags

    if "mem" in raised:
        return [f"MinMemoryNode={flags.megabytes(raised['mem'])}"]
    asked = flags.minutes(raised["time"])
    # The first step's least time would stay, and let Slurm cut this one down to that.
    return [f"TimeLimit={asked['time']}", f"TimeMin={asked.get('time-min', asked['time'])}"]


def stop_in(log: str) -> Outcome | None:
    causes = re.findall(_STOP_LINE, log)
    return Outcome.stopped(*_STOPS[causes[-1]]) if causes and causes[-1] in _STOPS else None


def oom_kills(root: str = "") -> int:
    """Count this job's processes that the system has killed at its memory limit. This needs cgroups."""
    counts = [0]
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        mount, name = ("/memory", "memory.oom_control") if controllers else ("", "memory.events")
        while _OF_A_JOB.search(group) and (not controllers or "memory" in controllers.split(",")):
            text = _read(f"{root}/sys/fs/cgroup{mount}{group}/{name}")
            counts += map(int, re.findall(r"^oom_kill (\d+)", text, re.MULTILINE))
            group = os.path.dirname(group)
    return max(counts)


def _seconds(text: str) -> float:
    return parse_duration(text if text.count(":") == 2 else f"0:{text}")


def _run(*argv: str) -> str:
    from nbexec.backends import commands
    from nbexec.backends.slurm.queue import clean

    env = clean(os.environ)
    env.pop("SLURM_CLUSTERS", None)  # the job is on this node's cluster
    return commands.run(argv, env=env, cwd="/").stdout


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
