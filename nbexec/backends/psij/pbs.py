"""PBS and Torque. PSI/J cannot ask them for GPUs, and its query fails unless the server keeps a history."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from nbexec.backends import commands
from nbexec.backends.base import JobSpec, Status, refuse_more_gpus, warn_of_tasks
from nbexec.configuration.options import Options
from nbexec.errors import OptionError, SubmitError
from nbexec.states import Cause, JobState
from nbexec.store import files, layout
from nbexec.worker.hooks import Hooks

FULL = re.compile(r"would exceed .*limit|Maximum number of jobs already in queue")
DOWN = re.compile(r"cannot connect to server|Connection refused", re.IGNORECASE)
_GONE = re.compile(r"Unknown Job Id|Job has finished", re.IGNORECASE)
_CHUNKS = re.compile(r"\b(?:select|nodes)=(\d*)[^,]*")
_STATES = {
    **dict.fromkeys("QWTM", JobState.QUEUED),
    **dict.fromkeys("REB", JobState.RUNNING),
    **dict.fromkeys("SU", JobState.SUSPENDED),
    **dict.fromkeys("FXC", JobState.DONE),
    "H": JobState.HELD,
}
_CAUSES = {
    -29: Cause.TIMEOUT,
    -28: Cause.TIMEOUT,
    -27: Cause.MEMORY,
    -26: Cause.MEMORY,
    -20: Cause.NODE,
    -14: Cause.NODE,
}


def check(options: Options, native: Mapping[str, Any]) -> None:
    if chunks := _CHUNKS.search(str(native.get("l", ""))):
        if sized := [key for key in ("cpus", "mem", "gpus", *layout.OPTIONS) if getattr(options, key)]:
            raise OptionError(
                f"PBS takes one {chunks[0]!r}, and `{sized[0]}` needs it too. Give only one of them."
            )
        warn_of_tasks(options, chunks[0] if int(chunks[1] or 1) > 1 or "mpiprocs" in chunks[0] else "")
    if options.gpus and (most := _most_gpus(os.environ.get("PBS_DEFAULT"))) is not None:
        refuse_more_gpus(options.gpus, most, None)


@functools.cache
def _most_gpus(server: str | None) -> int | None:
    try:
        said = commands.run(["pbsnodes", "-av"]).stdout
    except SubmitError:
        return None
    # A node with several vnodes has a record for each.
    hosts: Counter[str] = Counter()
    for number, record in enumerate(said.split("\n\n")):
        host = re.search(r"resources_available\.host = (\S+)", record)
        if found := re.search(r"(?:resources_available\.n|\s)gpus = (\d+)", record):
            hosts[host[1] if host else str(number)] += int(found[1])
    return max(hosts.values(), default=None)


def flags(spec: JobSpec, name: str, native: Mapping[str, Any], *, is_torque: bool) -> list[str]:
    spread, mem = spec.layout or layout.Layout(1, 1), spec.mem and math.ceil(spec.mem / 2**20)
    cpus, argv = spread.per_node * (spec.cpus or 1), ["-N", name, "-r", "n"]
    if _CHUNKS.search(str(native.get("l", ""))):
        return argv
    if is_torque:
        nodes = f"nodes={spread.nodes}:ppn={cpus}" + (f":gpus={spec.gpus}" if spec.gpus else "")
        return [*argv, "-l", nodes + (f",mem={mem * spread.nodes}mb" if mem else "")]
    chunk = {"ncpus": cpus, "mpiprocs": cpus, "ngpus": spec.gpus, "mem": mem and f"{mem}mb"}
    select = ":".join(
        [f"select={spread.nodes}", *(f"{key}={value}" for key, value in chunk.items() if value)]
    )
    is_placed = spread.nodes == 1 or "place=" in str(native.get("l", ""))
    return [*argv, "-l", select, *([] if is_placed else ["-l", "place=scatter"])]


def poll(native_ids: Collection[str]) -> dict[str, Status]:
    done = commands.run(["qstat", "-f", *native_ids], check=False)
    complaints = done.stderr.splitlines()
    if done.returncode and not (complaints and all(map(_GONE.search, complaints))):
        raise commands.CommandFailed("qstat", done.stderr.strip() or f"exit code {done.returncode}")
    said = done.stdout
    if kept := [line.split()[1] for line in complaints if "Job has finished" in line]:
        said += commands.run(["qstat", "-f", "-x", *kept], check=False).stdout
    # An id may be printed with more of the server's name than qsub gave.
    asked, statuses = {each.partition(".")[0]: each for each in native_ids}, {}
    for record in re.split(r"^Job Id: ", said.replace("\n\t", ""), flags=re.MULTILINE)[1:]:
        if native_id := asked.get(record.split()[0].partition(".")[0]):
            fields = {
                key.lower(): value for key, value in re.findall(r"^ +([\w.]+) = (.*)", record, re.MULTILINE)
            }
            statuses[native_id] = _status(fields)
    return statuses


def _status(fields: Mapping[str, str]) -> Status:
    state, comment = _STATES.get(fields.get("job_state", "")), fields.get("comment", "")
    why = comment and f"PBS: {comment}"
    if state is not JobState.DONE:
        return Status(state, "" if state is JobState.RUNNING else why, stuck="Can Never Run" in comment)
    code = int(fields.get("exit_status", 0))
    if code not in _CAUSES and ("exit_status" not in fields or "terminated" in comment):
        return Status(JobState.CANCELLED, why)
    ending = None if code < 0 else 256 - code if code > 256 else code
    return Status(JobState.FAILED if code else state, why if code else "", _CAUSES.get(code), ending)


class NodeHooks(Hooks):
    def _cpus(self) -> list[str]:
        return files.read_text(os.environ["PBS_NODEFILE"]).split()

    def slots(self) -> dict[str, int]:
        return Counter(self._cpus())

    def remote_shell(self, host: str) -> list[str]:
        return ["pbsdsh", "-n", str(self._cpus().index(host)), "--"]
