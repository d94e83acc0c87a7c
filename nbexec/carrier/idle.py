"""Tells a carrier when it has had nothing to do for long enough to end."""

from __future__ import annotations

import math
import time

from nbexec.states import JobState
from nbexec.store import Outcome
from nbexec.system.units import format_duration


class IdleTimer:
    def __init__(self, limit_s: float | None) -> None:
        """Start a timer. One with no limit is never up."""
        self._limit_s = limit_s or math.inf
        self.restart()

    def restart(self, extra_s: float = 0.0) -> None:
        self._deadline = time.monotonic() + self._limit_s + extra_s

    @property
    def is_up(self) -> bool:
        return time.monotonic() >= self._deadline

    def outcome(self, more: str = "") -> Outcome:
        return Outcome(JobState.DONE, reason=f"it was idle for {format_duration(self._limit_s)}{more}")
