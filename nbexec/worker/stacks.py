"""A job's Python stacks as text: from inside its process, or from what `faulthandler` wrote."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from nbexec import boot
from nbexec.serialization import cell_sources

SIGNAL = signal.SIGURG  # it is ignored by a process that has no handler
SHELL = tuple(os.path.join("IPython", "core", name) for name in ("interactiveshell.py", "async_helpers.py"))
_WORKER = os.path.join(boot.FOLDER, "worker", "")
_ENTRY = os.path.join(_WORKER, "interrupts.py")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LOCKED = (
    "Compiled code holds the interpreter's lock, so nothing else runs in the job, and `peek` must wait.\n"
)

awaiting: Any = None  # the coroutine of a cell that has `await` at its top level


def first_of_the_code(files: Sequence[str]) -> int:
    """Given a stack's file names, outermost first, return where the job's own code begins."""
    start = files.index(_ENTRY) if _ENTRY in files else 0
    own = (
        at
        for at in range(start, len(files))
        if not files[at].startswith(_WORKER) and not files[at].endswith(SHELL)
    )
    return next(own, len(files))


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """Return the frames down to this one, outermost first."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []


def _text(
    threads: Iterable[tuple[str, list[traceback.FrameSummary]]], cells: Mapping[str, int] | None = None
) -> str:
    parts = []
    for name, stack in threads:
        if shown := stack[first_of_the_code([frame.filename for frame in stack]) :]:
            parts.append(f"{name} (most recent call last):\n" + "".join(traceback.format_list(shown)))
    return cell_sources.name_cells_in("\n".join(parts), cells)


def of_this_process(own_threads: Iterable[int]) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames, main = sys._current_frames(), threading.main_thread().ident  # noqa: SLF001
    others = sorted(frames.keys() - set(own_threads), key=lambda ident: ident != main)
    threads = [(names.get(i, f"Thread {i:#x}"), list(traceback.extract_stack(frames[i]))) for i in others]
    return _text([("The cell awaits", list(traceback.StackSummary.extract(_awaited()))), *threads])


def _awaited() -> Iterator[tuple[FrameType, int]]:
    """Yield the frames of a coroutine that waits, which is in no thread's stack."""
    step = awaiting
    while (frame := getattr(step, "cr_frame", None)) and not step.cr_running:
        yield frame, frame.f_lineno
        step = step.cr_await


def header() -> bytes:
    """Return the line that starts a job's stack file, since the reader of that knows no cell."""
    return json.dumps(cell_sources.numbers).encode() + b"\n"


def of_dump(headers: str, dump: str) -> str:
    cells = json.loads(next((line for line in headers.splitlines() if line.startswith("{")), "{}"))
    threads = []
    for number, part in enumerate(reversed(dump.split("\n\n"))):  # the main thread is the last
        found = _DUMPED_FRAME.findall(part)[::-1]
        stack = [traceback.FrameSummary(file, int(line), name) for file, line, name in found]
        threads.append((f"Thread {number}" if number else "MainThread", stack))
    return _LOCKED + _text(threads, cells)
