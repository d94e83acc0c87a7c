"""A job's `print` waits for room on a full disk, and keeps its log within bounds."""

from __future__ import annotations

import faulthandler
import functools
import sys
from typing import Any

from nbexec.store import files, logs
from nbexec.worker.attempt import Attempt

_CHECK_EVERY = 256 << 10
_unchecked = 0


def prepare() -> None:
    """Have output reach the logs as it is printed, and a crash say where it was. Call it once."""
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        raw = getattr(stream.buffer, "raw", stream.buffer)
        raw.write = functools.partial(_write, raw.fileno())
    faulthandler.enable(all_threads=False)


def _write(fd: int, data: Any) -> int:
    """Write, and trim the log. The monitor trims it too, but a small disk fills between its looks."""
    global _unchecked
    view = memoryview(data).cast("B")
    for start in range(0, len(view), _CHECK_EVERY):
        files.write_all(fd, piece := view[start : start + _CHECK_EVERY])
        _unchecked += len(piece)
        if _unchecked >= _CHECK_EVERY and (attempt := Attempt.current):
            _unchecked = 0
            for each in ("stdout", "stderr"):
                logs.trim(attempt.folder.log_path(each, attempt.number))
    return len(view)
