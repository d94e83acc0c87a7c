"""Blocking the user's thread until jobs get somewhere, with word of what holds them up."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from nbexec.client.handle import JobHandle
from nbexec.client.terminal_bar import waiting_bar
from nbexec.client.watcher import watcher
from nbexec.errors import warn

_SLICE_S = 0.2


def block(
    jobs: Sequence[JobHandle], timeout: float | None, reached: Callable[[JobHandle], bool] = lambda job: False
) -> bool:
    """Return whether each of them ended in time, or `reached` something else."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    next_tick, warned = time.monotonic() + _SLICE_S, False
    with waiting_bar(jobs) as bar:
        for job in jobs:
            if not job.driven:
                watcher.drive(job)
            while True:
                with job.changed:
                    if job.ended or reached(job):
                        break
                    if (left := deadline - time.monotonic()) <= 0:
                        return False
                    job.changed.wait(min(left, _SLICE_S))
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _SLICE_S
                    bar.tick()
                    if job.stuck and not warned:
                        warned = True
                        warn(f"{job.title} is queued, but {job.reason}")
    return True
