"""A progress bar for long waits on a terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from nbexec.client.handle import JobHandle
from nbexec.units import format_duration

while_waiting: list[Callable[[], object]] = []  # called at each tick, terminal or not

_QUIET_S = 1.0
_REDRAW_S = 0.15
_WIDTH = 20


class Bar:
    def __init__(self, jobs: Sequence[JobHandle]) -> None:
        self._jobs = jobs
        self._began = time.monotonic()
        self._next = self._began + _QUIET_S
        self._shown = False
        try:
            self._silent = not (jobs and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb"
        except (AttributeError, ValueError):  # there is no stderr, or it is closed
            self._silent = True

    def tick(self) -> None:
        for listener in while_waiting:
            listener()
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
        return f"{job.record.name}: {job.state}{progress}, {waited}" + (
            f" ({job.reason})" if job.reason else ""
        )

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()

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


@contextlib.contextmanager
def waiting_bar(jobs: Sequence[JobHandle]) -> Iterator[Bar]:
    """Call `tick` often. The bar appears after a second, and leaves no trace."""
    bar = Bar(jobs)
    try:
        yield bar
    finally:
        bar.erase()
