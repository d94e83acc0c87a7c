"""Decides which of two writes stands. The later one does, whenever each job ends."""

from __future__ import annotations

from typing import Any


def equal(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except Exception:
        return False


class Clock:
    """Orders the writes to variables, to settings and to modules. A job writes at the time of its submit."""

    def __init__(self) -> None:
        self.now = 0
        self._times: dict[str, int] = {}
        self._values: dict[str, Any] = {}  # of those that `admit` has recorded

    def tick(self) -> int:
        self.now += 1
        return self.now

    def record(self, name: str, time: int) -> None:
        self._times[name] = time

    def allows(self, name: str, time: int) -> bool:
        return self._times.get(name, 0) <= time

    def written_after(self, time: int) -> set[str]:
        return {name for name in self._times.keys() - self._values.keys() if not self.allows(name, time)}

    def last_admitted(self, name: str, default: Any) -> Any:
        return self._values.get(name, default)

    def admit(self, name: str, time: int, before: Any, now: Any, after: Any) -> bool:
        """Record a job's write to a setting or a module, and return whether it stands.

        Nobody reports a plain cell's write to those. So one is taken to have come since the submit if the
        value `now` is neither what the job found `before`, nor what another job has left.
        """
        is_a_jobs = name in self._values and equal(self._values[name], now)
        stands = self.allows(name, time) if is_a_jobs else equal(before, now)
        if stands:
            self._times[name], self._values[name] = time, after
        return stands
