"""Jobs among a call's arguments: the call waits for them, and gets their results."""

from __future__ import annotations

import collections
import copy
from typing import Any

from nbexec.client.group import JobGroup
from nbexec.client.job import Job
from nbexec.functions.packing import ResultOf

_CONTAINERS = (list, tuple, dict)
# With jobs in them, these arrive as lists.
_LISTED: tuple[type, ...] = (set, frozenset, collections.deque, type({}.values()))


class Substitution:
    """Replaces jobs inside lists, tuples and dicts. The user's own containers are never changed."""

    def __init__(self) -> None:
        self.found: list[Job] = []
        self._seen: dict[int, tuple[Any, list[Job]]] = {}

    def shallow(self, value: Any) -> Any:
        if isinstance(value, Job):
            self.found.append(value)
            return ResultOf(value.id)
        return [self.shallow(job) for job in value] if isinstance(value, JobGroup) else value

    def deep(self, value: Any) -> Any:
        if type(value) in _LISTED and any(isinstance(item, Job | JobGroup) for item in value):
            return [self.deep(item) for item in value]
        if not isinstance(value, _CONTAINERS):
            return self.shallow(value)
        if id(value) in self._seen:
            replaced, jobs = self._seen[id(value)]
            self.found += jobs
            return replaced
        self._seen[id(value)] = (value, [])  # it may hold itself
        before = len(self.found)
        items = [self.deep(item) for item in (value.values() if isinstance(value, dict) else value)]
        if len(self.found) > before:
            self._seen[id(value)] = (_rebuilt(value, items), self.found[before:])
        return self._seen[id(value)][0]


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items)
    fresh = copy.copy(container)
    for key, item in zip(container if isinstance(container, dict) else range(len(items)), items, strict=True):
        fresh[key] = item
    return fresh
