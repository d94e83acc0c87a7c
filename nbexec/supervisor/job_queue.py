"""Decides which job runs next, by dependencies, holds, limits and CPUs. It starts no job.

A job stays among the unsettled until a step on it has gone through. So when a full disk cuts a step short,
`recheck` takes it again, and no job depends on being told once.

Say A, B and C are added. B waits for A, and C is held:

    add, review    A is runnable. B is in `jobs` only, and waits for A. C stays unsettled.
    next           returns A, which is running.
    stopped(A)     finds A's outcome. After a success B is runnable; else B is cancelled, as is all after it.
    recheck        looks at C again and again, and makes it runnable once it is released.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import subprocess
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, job_kinds, ranks
from nbexec.store.dependencies import readiness
from nbexec.system import processes

ALWAYS_RUN = 2
_RECHECKS = 200
_EXPLAINED_AT_ONCE = 50


@dataclass(order=True)
class QueuedJob:
    turn: tuple[int, int]  # its rank, and then the order of arrival
    folder: JobFolder = field(compare=False)
    waits_for: set[str] = field(default_factory=set, compare=False)
    placed: bool = field(default=False, compare=False)  # runnable, or running
    gpus: list[str] = field(default_factory=list, compare=False)
    told: str = field(default="", compare=False)  # why it waits, as its folder has it

    @property
    def cpus(self) -> int:
        return self.folder.record.options.get("cpus", 1) * (ranks.count(self.folder.record) or 1)


class JobQueue:
    def __init__(
        self, on_final: Callable[[str], None], has_room: Callable[[JobFolder], bool] | None = None
    ) -> None:
        """Make a queue. Without `has_room`, jobs share this machine's CPUs and GPUs."""
        self.cpus = processes.usable_cpus()
        self.jobs: dict[str, QueuedJob] = {}
        self.running: dict[str, QueuedJob] = {}
        self._on_final = on_final
        self._has_room = has_room
        self._obstacle = ""  # what keeps the first runnable job back, and so all of them
        self._turns = itertools.count()
        self._runnable: list[QueuedJob] = []
        self._over_limit: dict[str, list[QueuedJob]] = defaultdict(list)
        self._dependents: dict[str, set[str]] = defaultdict(set)
        self._unsettled: dict[str, JobFolder] = {}  # also held jobs, and upstream jobs that run elsewhere
        self._children: Counter[str | None] = Counter()

    @property
    def has_backlog(self) -> bool:
        return bool(self._runnable)

    @property
    def busy(self) -> bool:
        """Tell whether anything can happen here without a client releasing a job."""
        return bool(self.running or self._runnable or self._unsettled.keys() - self.jobs.keys())

    def add(self, folder: JobFolder) -> QueuedJob:
        """Enter a job, with those that it waits for. Call `review` next."""
        job = QueuedJob((self._rank(folder.record), next(self._turns)), folder)
        self._link(job)
        self.jobs[folder.id] = job
        self._children[folder.record.parent] += 1
        self._unsettled[folder.id] = folder
        return job

    def _rank(self, record: JobRecord) -> int:
        """Put a lone job before the items of a sweep, and a notebook last, since it brings more jobs."""
        if self._lent_gpus(record):  # what waits for those GPUs must not be in its way
            return 0
        return 3 if job_kinds.of(record).owns_its_jobs else 2 if record.group else 1

    def _lent_gpus(self, record: JobRecord) -> list[str]:
        """Return the GPUs of the job that submitted this one. It has no others to give."""
        parent = self.running.get(record.parent or "")
        return parent.gpus if parent else []

    def _link(self, job: QueuedJob) -> None:
        upstream = [each for each in job.folder.awaited() if self._awaited(each)]
        job.waits_for = {each.id for each in upstream}
        self._unsettled |= {each.id: each for each in upstream if each.id not in self.jobs}
        for each in upstream:
            self._dependents[each.id].add(job.folder.id)

    def _awaited(self, upstream: JobFolder) -> bool:
        return upstream.id in self.jobs or readiness(upstream) is not True

    def review(self, job_id: str) -> None:
        if (job := self.jobs.get(job_id)) is None:
            return
        folder = self._unsettled[job_id] = job.folder
        if job_id in self.running:
            del self._unsettled[job_id]
            return
        scan = folder.scan()
        if scan.waived:
            for waived in folder.waived() & job.waits_for:
                job.waits_for.remove(waived)
                self._dependents[waived].discard(job_id)
        if scan.cancelling and not scan.outcome:
            folder.conclude(scan.attempt, folder.cancellation())
        if scan.outcome or scan.cancelling or not folder.exists():
            self._finish(folder)
        elif not scan.held:
            del self._unsettled[job_id]
            self._enqueue(job)

    def recheck(self) -> None:
        for job_id in list(itertools.islice(self._unsettled, _RECHECKS)):
            if job_id not in self._unsettled:
                continue
            folder = self._unsettled[job_id] = self._unsettled.pop(job_id)
            if job_id in self.jobs:
                self.review(job_id)
            elif readiness(folder) is not False:
                self._finish(folder)
            elif not self._dependents[job_id] & self.jobs.keys():
                del self._unsettled[job_id]

    def next(self) -> QueuedJob | None:
        """Return the job to start now, if any. It counts as running until `stopped`."""
        self._obstacle = ""
        while self._runnable:
            job = self._runnable[0]
            record = job.folder.record
            if self.jobs.get(record.id) is not job:
                heapq.heappop(self._runnable)
                self._readmit_one(record.limit_key)
            elif record.limit_key and self._active(record.limit_key) >= record.options["limit"]:
                heapq.heappush(self._over_limit[record.limit_key], heapq.heappop(self._runnable))
            elif obstacle := self._what_it_lacks(job):
                self._obstacle = obstacle
                return None
            else:
                scan = job.folder.scan()
                heapq.heappop(self._runnable)
                if not (scan.held or scan.cancelling or scan.outcome) and job.folder.exists():
                    self.running[record.id] = job
                    return job
                self.stopped(job)
        return None

    def explain_waits(self) -> list[str]:
        """Note in some jobs' folders why they wait, and return their ids.

        It is for the upkeep, so that a job which starts soon pays nothing. One with a limit has its reason.
        """
        if not self._obstacle:
            return []
        untold = (j for j in self._runnable if j.told != self._obstacle and not j.folder.record.limit_key)
        jobs = list(itertools.islice(untold, _EXPLAINED_AT_ONCE))
        for job in jobs:
            job.told = self._obstacle
            with contextlib.suppress(OSError):  # it has been removed, or the disk is full
                job.folder.note_status(
                    job.folder.scan().attempt, {"state": JobState.QUEUED, "reason": job.told}
                )
        return [job.folder.id for job in jobs]

    def stopped(self, job: QueuedJob) -> None:
        self.running.pop(job.folder.id, None)
        job.placed, job.gpus, job.told = False, [], ""
        self._readmit_one(job.folder.record.limit_key)
        if job.folder.record.after and not job.folder.scan().attempts:  # a download may have become due
            self._link(job)
        self.review(job.folder.id)

    def _active(self, limit_key: str) -> int:
        return sum(job.folder.record.limit_key == limit_key for job in self.running.values())

    def _what_it_lacks(self, job: QueuedJob) -> str:
        """Say why a job cannot start now, or return "" if it can."""
        if self._has_room:
            return (
                ""
                if self._has_room(job.folder)
                else "waits for room in its pilot, which is busy with other jobs"
            )
        # A job that has submitted jobs of its own is probably waiting for them, and must leave them room.
        # A resident is idle for most of its life, and takes no place.
        counted = (each for each in self.running.values() if not _is_resident(each))
        working = [each for each in counted if not self._children[each.folder.id]]
        if job.folder.record.parent:  # a notebook may wait for it, having taken it from an earlier run
            working = [each for each in working if not job_kinds.of(each.folder.record).owns_its_jobs]
        is_full = len(working) >= ALWAYS_RUN and sum(other.cpus for other in working) + job.cpus > self.cpus
        # One small lone job need not wait for an item of a sweep to end.
        slips_in = (
            job.cpus == 1 and not job.folder.record.group and all(e.folder.record.group for e in working)
        )
        if is_full and not _is_resident(job) and not slips_in:
            return f"waits for free CPUs: other jobs are using this machine's {self.cpus}"
        if wanted := job.folder.record.options.get("gpus"):
            others = (each for each in self.running.values() if each.folder.id != job.folder.record.parent)
            taken = {gpu for other in others for gpu in other.gpus}
            visible = visible_gpus(job.folder.read_environment().kernel)
            job.gpus = [gpu for gpu in visible if gpu not in taken][:wanted]
            if len(job.gpus) < wanted and taken:
                return "waits for its turn: other jobs are using this machine's GPUs"
        return ""

    def _enqueue(self, job: QueuedJob) -> None:
        if not job.placed and not job.waits_for and job.folder.id not in self._unsettled:
            job.placed = True
            heapq.heappush(self._runnable, job)

    def _readmit_one(self, limit_key: str | None) -> None:
        if limit_key and (waiting := self._over_limit.get(limit_key)):
            heapq.heappush(self._runnable, heapq.heappop(waiting))
            if not waiting:
                del self._over_limit[limit_key]

    def _finish(self, first: JobFolder) -> None:
        ended = deque([first])  # a list of work, since a chain may be thousands long
        while ended:
            folder = ended.popleft()
            if self.jobs.pop(folder.id, None):
                self._children[folder.record.parent] -= 1
            self._on_final(folder.id)
            if (ready := readiness(folder) if self._dependents.get(folder.id) else True) is False:
                continue  # its outcome does not show yet
            for job_id in self._dependents.get(folder.id, ()):
                if (job := self.jobs.get(job_id)) is None or job_id in self.running:
                    continue
                if ready is True or folder.id in job.folder.waived():
                    job.waits_for.discard(folder.id)
                    self._enqueue(job)
                else:
                    self._unsettled[job_id] = job.folder
                    job.folder.conclude(job.folder.scan().attempt, dataclasses.replace(ready))
                    ended.append(job.folder)
            self._dependents.pop(folder.id, None)
            self._unsettled.pop(folder.id, None)


def _is_resident(job: QueuedJob) -> bool:
    return job_kinds.of(job.folder.record).keeps_variables


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return _installed_gpus()
    names = environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1")]


@functools.cache
def _installed_gpus() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
