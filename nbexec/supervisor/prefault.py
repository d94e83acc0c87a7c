"""Gets a spare fork ready before its job comes, which halves the time of a trivial call.

Most of a trivial job's time goes to page faults, as it first touches the memory that it shares with
its fork server. Early jobs note which pages they touched, and a spare fork takes those faults while it
waits. That changes no value in its memory. It works on Linux 5.14 and later, and elsewhere does nothing.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import mmap
import re
from collections.abc import Callable, Iterator

from nbexec.job_context.tracking.tracker import tracker

_POPULATE_READ, _POPULATE_WRITE = 22, 23
_THREADS, _COMPARED, _LESSONS, _COUNT, _FIRST = 0, 1, 2, 4, 5  # in the shared words; lessons are by kind
_LESSONS_PER_KIND = 2
_MOST_RUNS = 8000
_LARGEST_MAPPING = 256 << 20
_MOST_COPIED = 24 << 20

# The top byte of a pagemap entry: present (0x80), backed by a file (0x20), this process's alone (0x01).
_TOUCHED = bytes(
    ord("." if not top & 0x80 else "r" if top & 0x20 else "w" if top & 0x01 else ".") for top in range(256)
)
_RUN = re.compile(rb"r+|w+")


class Prefaulter:
    """Keeps hints in memory that a fork server and all its forks share. Races there do no harm."""

    def __init__(self) -> None:
        self._words = memoryview(mmap.mmap(-1, 8 * (_FIRST + 3 * _MOST_RUNS))).cast("Q")
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)

    @property
    def threads(self) -> int:
        """Give the number that the last job wanted. 0 leaves the choice to the libraries."""
        return self._words[_THREADS]

    @threads.setter
    def threads(self, count: int) -> None:
        self._words[_THREADS] = count

    def note_comparison(self, of_modules: bool) -> None:
        """Note whether this job compared any modules, as the next is likely to do the same."""
        self._words[_COMPARED] = of_modules

    def forget_pages(self) -> None:
        for position in range(_LESSONS, _FIRST):
            self._words[position] = 0

    def learn_pages(self, is_cell: bool) -> None:
        lessons = _LESSONS + is_cell
        if self._words[lessons] >= _LESSONS_PER_KIND:
            return
        self._words[lessons] += 1
        with contextlib.suppress(OSError):
            runs = list(_touched())[:_MOST_RUNS]
            if sum(length for _, length, advice in runs if advice == _POPULATE_WRITE) <= _MOST_COPIED:
                words = array.array("Q", [word for run in runs for word in run])
                self._words[_COUNT] = 0
                self._words[_FIRST : _FIRST + len(words)] = memoryview(words)
                self._words[_COUNT] = len(words)

    def touch_pages(self, interrupted: Callable[[], object]) -> None:
        words = self._words[_FIRST : _FIRST + self._words[_COUNT]].tolist()
        for position in range(0, len(words), 3):
            if position % 96 == 0 and interrupted():
                return
            start, length, advice = words[position : position + 3]
            if advice in (_POPULATE_READ, _POPULATE_WRITE):
                self._madvise(start, length, advice)
        if self._words[_COMPARED]:
            tracker.baselines.touch(interrupted)


def _touched() -> Iterator[tuple[int, int, int]]:
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", buffering=0) as pages:
        for span, access, *_ in map(bytes.split, maps.readlines()):
            start, stop = (int(address, 16) for address in span.split(b"-"))
            if access[:1] + access[3:] == b"rp" and stop - start <= _LARGEST_MAPPING:
                pages.seek(start // mmap.PAGESIZE * 8)
                tops = pages.read((stop - start) // mmap.PAGESIZE * 8)[7::8]
                for run in _RUN.finditer(tops.translate(_TOUCHED)):
                    advice = _POPULATE_WRITE if run[0][:1] == b"w" else _POPULATE_READ
                    yield start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, advice
