"""Says which jobs fit in a pilot, and what becomes of them when it ends."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, JobRecord, Outcome, steps
from nbexec.system.units import format_duration, format_size

#: Amounts of cpus, gpus and mem (bytes). A node that names no `mem` does not count it.
Amounts = Mapping[str, int]


def native_id(job_id: str) -> str:
    return f"pilot-{job_id}"


def demand(job: JobFolder) -> dict[str, int]:
    """Return what the job's next attempt takes."""
    return _amounts(job.allowance().options)


def _amounts(options: Mapping[str, Any]) -> dict[str, int]:
    return {"cpus": 1, **{key: options[key] for key in ("cpus", "gpus", "mem") if options.get(key)}}


def fits(wanted: Amounts, free: Amounts) -> bool:
    return all(amount <= free[key] for key, amount in wanted.items() if key in free)


def too_large(options: Mapping[str, Any], carrier: JobRecord, nodes: Collection[Amounts] = ()) -> str:
    """Say why such a job can never run there, if so. Without `nodes`, go by what the pilot asked for."""
    options = steps.at_last_step(options)
    asked, wanted = carrier.options, _amounts(options)
    nodes = nodes or [{"gpus": 0, **{key: asked[key] for key in ("cpus", "gpus", "mem") if key in asked}}]
    for key, unit in (("cpus", "CPU(s)"), ("gpus", "GPU(s)"), ("mem", "of memory")):
        if key in wanted and not any(fits({key: wanted[key]}, node) for node in nodes):
            show = format_size if key == "mem" else str
            amount, most = show(wanted[key]), show(max(node[key] for node in nodes))
            return f"it asks for {amount} {unit}, and a node of the pilot {carrier.name!r} has {most}"
    if options.get("time", 0) > asked.get("time", float("inf")):
        return (
            f"it asks for a time of {format_duration(options['time'])}, and the pilot {carrier.name!r} "
            f"lasts {format_duration(asked['time'])}"
        )
    return ""


def outcome_for_jobs(carrier: JobRecord, ended: Outcome) -> Outcome:
    pilot = f"its pilot {carrier.name!r} ({carrier.id})"
    if ended.state is JobState.CANCELLED:
        return Outcome.stopped(Cause.CANCELLED, f"{pilot} was cancelled: {ended.reason}")
    if ended.cause is Cause.TIMEOUT:
        limit = f" of {format_duration(carrier.options['time'])}" if "time" in carrier.options else ""
        return Outcome.stopped(Cause.TIMEOUT, f"{pilot} reached its time limit{limit}. Give it more `time`.")
    verb = "ended" if ended.state is JobState.DONE else "failed"
    return Outcome.stopped(Cause.LOST, f"{pilot} {verb}: {ended.reason}")
