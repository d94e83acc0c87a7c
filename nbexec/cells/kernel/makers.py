"""Remembers which job gave each of the notebook's variables its present value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_ELSEWHERE = object()


class Makers:
    """It keeps each value's id, not the value, so that it holds no memory."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._made: dict[str, tuple[str, int]] = {}

    def note(self, names: Iterable[str], job: str) -> None:
        """Record that a job or a sweep has set or changed these, as they are now."""
        self._made |= {name: (job, self._identity(name)) for name in names}

    def note_arrival(self, names: Iterable[str]) -> None:
        """Record that these values, which were elsewhere, are here now."""
        self._made |= {n: (self._made[n][0], self._identity(n)) for n in names if n in self._made}

    def forget_rebound(self) -> None:
        """Forget the names that have other values now. Call it after each cell, since ids are reused."""
        get = self._namespace.get
        self._made = {name: made for name, made in self._made.items() if made[1] == id(get(name, _ELSEWHERE))}

    def of(self, name: str) -> str:
        """Return the id of the job or the sweep, or nothing if the value is no job's."""
        job, identity = self._made.get(name, ("", 0))
        return job if identity == self._identity(name) else ""

    def _identity(self, name: str) -> int:
        return id(self._namespace.get(name, _ELSEWHERE))
