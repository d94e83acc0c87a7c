"""Blocking the user's thread until jobs get somewhere, with word of what holds them up."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nbexec.client import describe
from nbexec.client.watcher import watcher
from nbexec.errors import warn

if TYPE_CHECKING:
    from nbexec.client.job import Job

_SLICE_S = 0.2


def block(jobs: Sequence[Job], reached: Callable[[Job], bool], timeout: float | None) -> bool:
    """Whether all of them reached it in time."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    next_tick = time.monotonic() + _SLICE_S
    bar, warned = None, False
    with contextlib.ExitStack() as stack:
        for job in jobs:
            if not job._tracked.driven:
                watcher.drive(job._tracked)
            while True:
                with job._condition:
                    if reached(job):
                        break
                    if (left := deadline - time.monotonic()) <= 0:
                        return False
                    job._condition.wait(min(left, _SLICE_S))
                if time.monotonic() < next_tick:
                    continue
                next_tick = time.monotonic() + _SLICE_S
                if bar is None:
                    from nbexec.client.terminal_bar import waiting_bar

                    bar = stack.enter_context(waiting_bar(jobs))
                bar.tick()
                if not warned and (status := job._tracked.status) and status.stuck:
                    warned = True
                    warn(f"{describe.title(job._folder)} is queued, but {job.reason}")
    return True
