"""Passes Python's events on to a ledger, with what only the code's frames tell of a look at a path.

A library often looks at a path and then writes it in the same call, as pandas does before it writes Parquet.
The user's code never learns the answer, so that look is no reason to run the job again once the file exists.
And where one line asks again and again, as code does that waits for a file, its last answer counts.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Protocol

from nbexec.observing.ledger import is_library
from nbexec.observing.uses import REPLACING, Use

Step = tuple[CodeType, int]  # one call in the user's code
_PASSED_ON_BY = ("nbexec", "genericpath", "posixpath", "pathlib", "glob")


class Book(Protocol):
    """A `Ledger`, or what stands for one that another process keeps."""

    def note(self, use: Use, path: str, patterns: Collection[str]) -> None: ...

    def forget_look(self, path: str) -> None: ...

    def excuse_look(self, path: str) -> None: ...

    def blame_look(self, path: str) -> None: ...


class Recorder:
    def __init__(self, book: Book) -> None:
        self._book = book
        self._steps: dict[str, Step | None] = {}  # the one step that has looked at a path

    def __call__(self, use: Use, path: str, patterns: Collection[str]) -> None:
        if use is Use.LOOK:
            if not is_library(path.rpartition("/")[0]):
                self._look(path)
        elif path in self._steps and use in REPLACING:
            step = self._steps.pop(path)
            if step and step == caller()[0]:
                self._book.excuse_look(path)
        self._book.note(use, path, patterns)

    def _look(self, path: str) -> None:
        step, is_direct = caller()
        if path in self._steps and not _is_same_line(step, self._steps[path]):
            self._steps[path] = None
            self._book.blame_look(path)
            return
        if path in self._steps:
            self._book.forget_look(path)
        self._steps[path] = step
        if step and not is_direct and _drops_its_value(step):  # compiled code may be the one that writes
            self._book.excuse_look(path)


def caller() -> tuple[Step | None, bool]:
    """Return where the user's code stands in this thread, and whether it asks with no library in between."""
    frame: FrameType | None = sys._getframe(1)
    is_direct = True
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith("<frozen") and not is_library(file.rpartition("/")[0]):
            return (frame.f_code, frame.f_lasti), is_direct
        is_direct &= str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSED_ON_BY
        frame = frame.f_back
    return None, False


def _is_same_line(one: Step | None, other: Step | None) -> bool:
    """Tell whether two steps are on one line, as the two copies of a `while`'s test are."""
    return bool(one and other and one[0] is other[0] and _line_of(one) == _line_of(other))


@functools.lru_cache(1024)
def _line_of(step: Step) -> int | None:
    return next((line for start, end, line in step[0].co_lines() if start <= step[1] < end), None)


@functools.lru_cache(1024)
def _drops_its_value(step: Step) -> bool:
    """Tell whether a call is a statement by itself. A cell's last one only shows its value."""
    following = next((each for each in dis.get_instructions(step[0]) if each.offset > step[1]), None)
    return bool(
        following and (following.opname == "POP_TOP" or "PRINT" in following.opname + following.argrepr)
    )
