"""LSF. PSI/J's request fits only IBM's CSM mode, and its query fails at any job that has a reason."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from nbexec.backends import commands
from nbexec.backends.base import JobSpec, Status, warn_of_tasks
from nbexec.configuration.options import Options
from nbexec.errors import OptionError
from nbexec.states import Cause, JobState
from nbexec.store import layout
from nbexec.worker.hooks import Hooks

FULL = re.compile(r"Pending job threshold reached")
DOWN = re.compile(r"LSF is down|daemon.* not responding|Cannot connect to LSF", re.IGNORECASE)
_STATES = {
    **dict.fromkeys(("PEND", "PROV", "WAIT"), JobState.QUEUED),
    **dict.fromkeys(("USUSP", "SSUSP", "UNKWN"), JobState.SUSPENDED),
    **dict.fromkeys(("EXIT", "ZOMBI"), JobState.FAILED),
    **{"PSUSP": JobState.HELD, "RUN": JobState.RUNNING, "DONE": JobState.DONE},
}
_CAUSES = {
    "RUNLIMIT|run time limit": Cause.TIMEOUT,
    "MEMLIMIT|memory usage limit": Cause.MEMORY,
    "PREEMPT|preemption": Cause.PREEMPTED,
    "TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)": Cause.CANCELLED,
}


def check(options: Options, native: Mapping[str, Any]) -> None:
    for key in native.keys() & {"n", "nnodes"}:
        if sized := [each for each in ("cpus", *layout.OPTIONS) if getattr(options, each)]:
            raise OptionError(f"LSF's {key!r} and `{sized[0]}` are both set. Give only one of them.")
        warn_of_tasks(options, "" if str(native[key]) == "1" else f"{key}={native[key]}")


def flags(spec: JobSpec, name: str, native: Mapping[str, Any], **_: object) -> list[str]:
    spread, cpus = spec.layout or layout.Layout(1, 1), spec.cpus or 1
    argv = ["-J", name, "-rn", *(["-P", spec.account] if spec.account else [])]
    if not native.keys() & {"n", "nnodes"}:
        span = "hosts=1" if spread.nodes == 1 else f"ptile={spread.per_node * cpus}"
        argv += ["-n", str(spread.ranks * cpus), "-R", f"span[{span}]"]
    if spec.mem:
        size = f"{math.ceil(spec.mem / 2**20)}MB"
        argv += ["-M", size, "-R", f"rusage[mem={size}/host]"]
    return [*argv, *(["-gpu", f"num={spec.gpus}"] if spec.gpus else [])]  # that counts for each host


def poll(native_ids: Collection[str]) -> dict[str, Status]:
    fields = "jobid stat exit_code exit_reason pend_reason"
    done = commands.run(["bjobs", "-a", "-json", "-o", fields, *native_ids], check=False)
    try:
        records = json.loads(done.stdout[done.stdout.index("{") :], strict=False)["RECORDS"]
    except (ValueError, KeyError):
        raise commands.CommandFailed("bjobs", (done.stderr or done.stdout).strip()) from None
    return {record["JOBID"]: _status(record) for record in records if "ERROR" not in record}


def _status(record: Mapping[str, str]) -> Status:
    state = _STATES.get(record["STAT"])
    said = record.get("PEND_REASON" if state in (JobState.QUEUED, JobState.HELD) else "EXIT_REASON", "")
    why = said and f"LSF: {said}"
    if state is not JobState.FAILED:
        return Status(
            state, why or ("" if state in (JobState.RUNNING, JobState.QUEUED) else f"LSF: {record['STAT']}")
        )
    cause = next((cause for words, cause in _CAUSES.items() if re.search(words, said)), None)
    code = record.get("EXIT_CODE", "")
    state = JobState.CANCELLED if cause is Cause.CANCELLED else state
    return Status(state, why, cause, int(code) if code.isdecimal() else None)


class NodeHooks(Hooks):
    def slots(self) -> dict[str, int]:
        words = os.environ["LSB_MCPU_HOSTS"].split()
        slots: Counter[str] = Counter()
        for host, count in zip(words[::2], words[1::2], strict=True):
            slots[host] += int(count)
        return slots

    def remote_shell(self, host: str) -> list[str]:
        return ["blaunch", host]
