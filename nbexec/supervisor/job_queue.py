"""Decides which job runs next, by dependencies, holds, limits and CPUs. It reads folders and starts nothing.

A job stays among the unsettled until a step on it has gone through. So when a full disk cuts a step short,
`recheck` takes it again, and no job depends on being told once.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nbexec.store import JobFolder
from nbexec.store.dependencies import readiness

ALWAYS_RUN = 2
_RECHECKS = 200


@dataclass(order=True)
class QueuedJob:
    turn: int
    folder: JobFolder = field(compare=False)
    waits_for: set[str] = field(default_factory=set, compare=False)
    placed: bool = field(default=False, compare=False)  # in line, or running
    gpus: list[str] = field(default_factory=list, compare=False)

    @property
    def cpus(self) -> int:
        return self.folder.record.options.get("cpus") or 1


class JobQueue:
    def __init__(self, cpus: int, on_final: Callable[[str], None]) -> None:
        self.cpus = cpus
        self.entries: dict[str, QueuedJob] = {}
        self.running: dict[str, QueuedJob] = {}
        self.gpus: Callable[[JobFolder], list[str]] = lambda folder: []
        self._on_final = on_final
        self._turns = itertools.count()
        self._line: list[QueuedJob] = []
        self._over_limit: dict[str, list[QueuedJob]] = defaultdict(list)
        self._dependents: dict[str, set[str]] = defaultdict(set)
        self._unsettled: dict[str, JobFolder] = {}  # also held jobs, and upstream jobs that run elsewhere
        self._children: Counter[str | None] = Counter()

    @property
    def has_line(self) -> bool:
        return bool(self._line)

    @property
    def busy(self) -> bool:
        """False when nothing can happen here before a client releases a job."""
        return bool(self.running or self._line or self._unsettled.keys() - self.entries.keys())

    def add(self, folder: JobFolder) -> QueuedJob:
        """Call `review` next."""
        upstream = [each for each in map(folder.store.folder, folder.record.after) if self._awaited(each)]
        entry = self.entries[folder.id] = QueuedJob(next(self._turns), folder, {each.id for each in upstream})
        self._children[folder.record.parent] += 1
        self._unsettled |= {each.id: each for each in upstream if each.id not in self.entries}
        self._unsettled[folder.id] = folder
        for each in upstream:
            self._dependents[each.id].add(folder.id)
        return entry

    def _awaited(self, upstream: JobFolder) -> bool:
        return upstream.id in self.entries or readiness(upstream) is not True

    def review(self, job_id: str) -> None:
        """Act on what the job's folder says now."""
        if (entry := self.entries.get(job_id)) is None:
            return
        folder = self._unsettled[job_id] = entry.folder
        if job_id in self.running:
            del self._unsettled[job_id]
            return
        scan = folder.scan()
        if scan.cancelling and not scan.outcome:
            folder.conclude(scan.attempt, folder.cancellation())
        if scan.outcome or scan.cancelling or not folder.exists():
            self._finish(folder)
        elif not scan.held:
            del self._unsettled[job_id]
            self._enqueue(entry)

    def recheck(self) -> None:
        """Look at some of the unsettled jobs, in turn."""
        for job_id in list(itertools.islice(self._unsettled, _RECHECKS)):
            if job_id not in self._unsettled:
                continue
            folder = self._unsettled[job_id] = self._unsettled.pop(job_id)
            if job_id in self.entries:
                self.review(job_id)
            elif readiness(folder) is not False:
                self._finish(folder)
            elif not self._dependents[job_id] & self.entries.keys():
                del self._unsettled[job_id]

    def next(self) -> QueuedJob | None:
        """Return the job to start now, if any. It counts as running until `stopped`."""
        while self._line:
            entry = self._line[0]
            record = entry.folder.record
            if self.entries.get(record.id) is not entry:
                heapq.heappop(self._line)
                self._unpark(record.limit_key)
            elif record.limit_key and self._active(record.limit_key) >= record.options["limit"]:
                heapq.heappush(self._over_limit[record.limit_key], heapq.heappop(self._line))
            elif not self._fits(entry):
                return None
            else:
                scan = entry.folder.scan()
                heapq.heappop(self._line)
                if not (scan.held or scan.cancelling or scan.outcome) and entry.folder.exists():
                    self.running[record.id] = entry
                    return entry
                self.stopped(entry)
        return None

    def stopped(self, entry: QueuedJob) -> None:
        self.running.pop(entry.folder.id, None)
        entry.placed, entry.gpus = False, []
        self._unpark(entry.folder.record.limit_key)
        self.review(entry.folder.id)

    def _active(self, limit_key: str) -> int:
        return sum(entry.folder.record.limit_key == limit_key for entry in self.running.values())

    def _fits(self, entry: QueuedJob) -> bool:
        # A job that has submitted jobs of its own is probably waiting for them, and must leave them room.
        working = [other for job_id, other in self.running.items() if not self._children[job_id]]
        if len(working) >= ALWAYS_RUN and sum(other.cpus for other in working) + entry.cpus > self.cpus:
            return False
        if wanted := entry.folder.record.options.get("gpus"):
            taken = {gpu for other in self.running.values() for gpu in other.gpus}
            entry.gpus = [gpu for gpu in self.gpus(entry.folder) if gpu not in taken][:wanted]
            return len(entry.gpus) == wanted or not taken
        return True

    def _enqueue(self, entry: QueuedJob) -> None:
        if not entry.placed and not entry.waits_for and entry.folder.id not in self._unsettled:
            entry.placed = True
            heapq.heappush(self._line, entry)

    def _unpark(self, limit_key: str | None) -> None:
        if limit_key and (parked := self._over_limit.get(limit_key)):
            heapq.heappush(self._line, heapq.heappop(parked))
            if not parked:
                del self._over_limit[limit_key]

    def _finish(self, first: JobFolder) -> None:
        ended = deque([first])  # a list of work, since a chain may be thousands long
        while ended:
            folder = ended.popleft()
            if self.entries.pop(folder.id, None):
                self._children[folder.record.parent] -= 1
            self._on_final(folder.id)
            if (ready := readiness(folder) if self._dependents.get(folder.id) else True) is False:
                continue  # its outcome does not show yet
            for job_id in self._dependents.get(folder.id, ()):
                if (entry := self.entries.get(job_id)) is None or job_id in self.running:
                    continue
                if ready is True:
                    entry.waits_for.discard(folder.id)
                    self._enqueue(entry)
                else:
                    self._unsettled[job_id] = entry.folder
                    entry.folder.conclude(entry.folder.scan().attempt, dataclasses.replace(ready))
                    ended.append(entry.folder)
            self._dependents.pop(folder.id, None)
            self._unsettled.pop(folder.id, None)
