"""Blocks the user's thread until jobs get somewhere, with a progress bar on a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence

from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import warn
from nbexec.system.units import format_duration

_SLICE_S = 0.2
_QUIET_S = 1.0
_REDRAW_S = 0.15
_WIDTH = 20

on_tick: list[Callable[[], object]] = []  # called during every wait, on a terminal or not


def tick() -> None:
    for listener in on_tick:
        listener()


def block(
    jobs: Sequence[JobHandle], timeout: float | None, reached: Callable[[JobHandle], bool] = lambda job: False
) -> bool:
    """Return whether each of them ended in time, or `reached` something else."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    next_tick, warned = time.monotonic() + _SLICE_S, False
    with TerminalBar(jobs) as bar:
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
                    if (job.stuck or (job.paused and timeout is None)) and not warned:
                        warned = True
                        warn(f"{job.title} is {job.state}, but {job.reason}")
    return True


class TerminalBar:
    """Shows a wait on a terminal.

    It appears after a second. Call `tick` often, in a notebook too: that lets a Cancel click through.
    """

    def __init__(self, jobs: Sequence[JobHandle]) -> None:
        self._jobs = jobs
        self._began = time.monotonic()
        self._next = self._began + _QUIET_S
        self._shown = False
        try:
            self._silent = not (jobs and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb"
        except (AttributeError, ValueError):  # there is no stderr, or it is closed
            self._silent = True

    def __enter__(self) -> TerminalBar:
        return self

    def __exit__(self, *_: object) -> None:
        self.erase()

    def tick(self) -> None:
        tick()
        if self._silent or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + _REDRAW_S
        line = "".join(c if c.isprintable() else " " for c in self._line())
        self._shown = True
        self._write(f"\r{line[: _columns() - 1]}\x1b[K")

    def _line(self) -> str:
        waited = format_duration(int(time.monotonic() - self._began))
        if len(self._jobs) > 1:
            states = Counter(job.state for job in self._jobs)
            ended = sum(count for state, count in states.items() if state.final)
            counts = ", ".join(f"{count} {state}" for state, count in states.items())
            return f"{_bar(ended, len(self._jobs))} jobs, {waited}: {counts}"
        job = self._jobs[0]
        done, total = job.progress or (None, None)
        progress = "" if done is None else f" {_bar(done, total)}" if total else f" {done:g}"
        reason = f" ({job.reason})" if job.reason else ""
        return f"{job.record.name}: {job.state}{progress}, {waited}{reason}"

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(text, end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._shown:
            self._shown = False
            self._write("\r\x1b[K")


def _bar(done: float, total: float) -> str:
    full = max(min(int(_WIDTH * done / total), _WIDTH), 0)
    return f"[{'#' * full}{'-' * (_WIDTH - full)}] {done:.10g}/{total:.10g}"


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80
