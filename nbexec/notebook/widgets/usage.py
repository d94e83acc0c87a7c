"""Says when a scheduler's job used far less than it asked for. A smaller request starts sooner."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbexec.client.handle import JobHandle
from nbexec.states import JobState
from nbexec.store import job_kinds
from nbexec.system.units import format_duration, format_size

_MARGIN = 1.5  # the next run may need a little more
_LEAST_MEMORY = 256 << 20
_LEAST_TIME_S = 300


def advice(jobs: Sequence[JobHandle]) -> str:
    """The jobs asked for the same. The advice fits the largest, and is given if it halves a request."""
    outcomes = [
        job.outcome for job in jobs if job.outcome and job.outcome.started and not job.outcome.notes.disturbed
    ]
    if not outcomes or len(outcomes) < len(jobs) or any(each.state is not JobState.DONE for each in outcomes):
        return ""
    record = jobs[0].record
    asked = record.options
    # A job that went on from a checkpoint did only a part of the work.
    is_part = any(each.attempt > 1 for each in outcomes) or jobs[0].folder.last_checkpoint(0)
    if (
        record.backend in ("local", "dask")
        or asked.keys() & {"pilot", "resident", "ranks", "nodes"}
        or job_kinds.of(record).is_service
        or is_part
    ):
        return ""
    seconds = [max(each.ended - (each.started or 0), 0.001) for each in outcomes]
    work = [each.cpu_seconds or 0 for each in outcomes]
    used, fitting = [], []
    busy = max(cpu / wall for cpu, wall in zip(work, seconds, strict=True))
    if busy and (cpus := math.ceil(busy * 0.95)) * 2 <= asked.get("cpus", 0):
        used.append(f"{busy:.1f} of {asked['cpus']} CPUs")
        fitting.append(f"--cpus {cpus}")
    peak = max(each.peak_memory or 0 for each in outcomes)
    step = _LEAST_MEMORY if peak * _MARGIN < 1 << 30 else 1 << 30
    if peak and (memory := math.ceil(peak * _MARGIN / step) * step) * 2 <= asked.get("mem", 0):
        used.append(f"{format_size(peak)} of {format_size(asked['mem'])}")
        fitting.append(f"--mem {memory >> 30}G" if memory >= 1 << 30 else f"--mem {memory >> 20}M")
    if (limit := math.ceil(max(seconds) * _MARGIN / _LEAST_TIME_S) * _LEAST_TIME_S) * 2 <= asked.get(
        "time", 0
    ):
        used.append(f"{format_duration(max(seconds))} of {format_duration(asked['time'])}")
        fitting.append(f"--time {format_duration(limit)}")
    who = "No item used more than" if jobs[1:] else "It used"
    return f"{who} {', '.join(used)}. `{' '.join(fitting)}` would fit." if used else ""
