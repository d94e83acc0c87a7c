"""Which job runs next: dependencies, holds, limits and CPUs. It reads folders and starts nothing."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nbexec.states import JobState
from nbexec.store import JobFolder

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
        self._unsettled: dict[str, JobFolder] = {}  # held jobs, and upstream jobs that run elsewhere
        self._children: Counter[str | None] = Counter()

    @property
    def has_line(self) -> bool:
        return bool(self._line)

    @property
    def busy(self) -> bool:
        """False when nothing can happen here before a client releases a job."""
        return bool(self.running or self._line or self._unsettled.keys() - self.entries.keys())

    def add(self, folder: JobFolder) -> QueuedJob:
        entry = self.entries[folder.id] = QueuedJob(next(self._turns), folder)
        self._unsettled.pop(folder.id, None)
        self._children[folder.record.parent] += 1
        for upstream in map(folder.store.folder, folder.record.after):
            if upstream.id in self.entries or not _succeeded(upstream):
                entry.waits_for.add(upstream.id)
                self._dependents[upstream.id].add(folder.id)
                if upstream.id not in self.entries:
                    self._unsettled[upstream.id] = upstream
        return entry

    def review(self, job_id: str) -> None:
        """Act on what the job's folder says now."""
        entry = self.entries.get(job_id)
        if entry is None or job_id in self.running:
            return
        folder, scan = entry.folder, entry.folder.scan()
        if scan.cancelling and not scan.outcome:
            folder.conclude(scan.attempt, folder.cancellation())
        if scan.outcome or scan.cancelling or not folder.exists():
            self._finish(folder)
        elif scan.held:
            self._unsettled[job_id] = folder
        else:
            self._unsettled.pop(job_id, None)
            self._enqueue(entry)

    def reconsider(self, job_id: str, has_process: bool) -> None:
        """Mend an entry after a step was cut short by an error."""
        if (entry := self.entries.get(job_id)) is None or has_process:
            return
        if job_id in self.running:
            self.stopped(entry)
        for upstream in entry.waits_for - self.entries.keys():
            self._dependents[upstream].add(job_id)
            self._unsettled[upstream] = entry.folder.store.folder(upstream)
        self.review(job_id)

    def recheck(self) -> None:
        """Look at some of the folders whose changes nobody may tell us of."""
        for job_id in list(itertools.islice(self._unsettled, _RECHECKS)):
            if (folder := self._unsettled.pop(job_id, None)) is None:
                continue
            if job_id in self.entries:
                self.review(job_id)
            elif folder.outcome() or not folder.exists():
                self._finish(folder)
            elif self._dependents[job_id] & self.entries.keys():
                self._unsettled[job_id] = folder

    def next(self) -> QueuedJob | None:
        """The job to start now, if any. It counts as running until `stopped`."""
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
                heapq.heappop(self._line)
                scan = entry.folder.scan()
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
            self._unsettled.pop(folder.id, None)
            self._on_final(folder.id)
            for job_id in self._dependents.pop(folder.id, ()):
                if (entry := self.entries.get(job_id)) is None or job_id in self.running:
                    continue
                if _succeeded(folder):
                    entry.waits_for.discard(folder.id)
                    self._enqueue(entry)
                else:
                    entry.folder.conclude(entry.folder.scan().attempt, folder.broken_dependency())
                    ended.append(entry.folder)


def _succeeded(folder: JobFolder) -> bool:
    outcome = folder.outcome()
    return outcome is not None and outcome.state is JobState.DONE
