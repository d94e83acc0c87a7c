"""Says when a job is interrupted for its time limit, and how long it then has to save its work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from nbexec.system.units import format_duration

ROOM_S = 60.0  # the most that a scheduler is asked for, and the most that a job is interrupted early
_LEAST_ROOM_S = 10.0
_LONGEST_TO_SAVE_S = 300.0
_FIRST_ASKED_S = 3.0  # a shorter job costs the scheduler no query


def time_to_save(limit: float) -> float:
    """Return how long before its time limit a resident begins to end."""
    return min(limit / 10, _LONGEST_TO_SAVE_S)


class Allocation(NamedTuple):
    """What a job runs in, and is killed with."""

    left: float  # seconds
    whole: float
    reason: str = ""  # for a job that it cuts short


class TimeLimit:
    def __init__(self, limit: float | None, allocation: Callable[[], Allocation | None]) -> None:
        self._limit, self._allocation = limit, allocation
        self._ask_at = _FIRST_ASKED_S
        self.room = min(max((limit or math.inf) / 10, _LEAST_ROOM_S), ROOM_S)

    def reason(self) -> str:
        limit = f" of {format_duration(self._limit)}" if self._limit else ""
        return f"it reached its time limit{limit}. Ask for more `time`."

    def is_up(self, elapsed: float) -> str:
        """Return the reason, once it is time to interrupt the job."""
        if self._limit and elapsed >= self._limit:
            return self.reason()
        if elapsed < self._ask_at:
            return ""
        # It is asked again at the end, since an administrator may have granted more time.
        if (allocation := self._allocation()) is None:
            self._ask_at = math.inf
            return ""
        early = min(allocation.whole / 10, ROOM_S)
        if allocation.left > early + 1:
            self._ask_at = elapsed + allocation.left - early
            return ""
        self.room = min(self.room, max(allocation.left, 0) * 2 / 3)
        return allocation.reason or self.reason()
