"""Each rank of an attempt has a folder of its own inside the job's, which works as a job's folder does."""

from __future__ import annotations

import dataclasses
import os

from nbexec.store import files, layout
from nbexec.store.attempt_files import LEFT, OUTCOME, OVER, STOPPING
from nbexec.store.folder import INPUT, JobFolder
from nbexec.store.records import JobRecord

SHARDS = "shards"  # a rank's parts of the tensors that span the ranks, until the job has its result
_OF_THE_JOB = (INPUT, "work", "launch.log")
_OF_THE_CARD = ("stdout", "stderr", "events", "progress.json")  # rank 0 writes the job's own
_ENFORCED_ON_THE_JOB = ("time", "mem", "steps", "retries")


class RankFolder(JobFolder):
    rank: int

    def __init__(self, job: JobFolder, attempt: int, rank: int) -> None:
        options = {key: value for key, value in job.record.options.items() if key not in _ENFORCED_ON_THE_JOB}
        super().__init__(job.store, job.id, dataclasses.replace(job.record, options=options))
        self.job, self.attempt, self.rank = job, attempt, rank
        self.path = f"{job.file('ranks', attempt)}/{rank}"
        self._retried = attempt - 1

    def file(self, name: str, attempt: int | None = None) -> str:
        is_shared = name in _OF_THE_JOB or (self.rank == 0 and name in _OF_THE_CARD)
        return self.job.file(name, attempt) if is_shared else super().file(name, attempt)

    def waived(self) -> set[str]:
        return self.job.waived()

    def create(self) -> None:
        for path in (os.path.dirname(self.path), self.path):
            os.makedirs(path, 0o700, exist_ok=True)

    def mark_left(self, time: float) -> None:
        """Say that the rank's code has ended, and that it is now saving what it has."""
        files.publish_note(self.file(LEFT, self.attempt), {"time": time})

    def left_at(self) -> float | None:
        return (files.read_note(self.file(LEFT, self.attempt)) or {}).get("time")

    def written(self) -> set[str]:
        """Return the names of this attempt's files, from one listing."""
        return _of_attempt(files.names_in(self.path), self.attempt)

    def signs_of_the_end(self) -> set[str]:
        """Return those of the job's files which say that this attempt is over. All do if the job is gone."""
        signs, names = {OVER, STOPPING, OUTCOME}, files.names_in(self.job.path)
        return signs & _of_attempt(names, self.attempt) if names else signs


def _of_attempt(names: list[str], attempt: int) -> set[str]:
    return {name.removeprefix(f"{attempt}.") for name in names if name.startswith(f"{attempt}.")}


def count(record: JobRecord) -> int:
    """Count a job's ranks. One that is a plain process has none."""
    return found.ranks if (found := layout.of(record.options)) else 0


def leads_ranks(folder: JobFolder) -> bool:
    return folder.rank is None and count(folder.record) > 0


def folders(job: JobFolder, attempt: int) -> list[RankFolder]:
    return [RankFolder(job, attempt, rank) for rank in range(count(job.record))]


def blobs(job: JobFolder, attempt: int) -> set[str]:
    """Return those of the ranks that have ended, while the job has not."""
    return {blob for each in folders(job, attempt) if (end := each.outcome_of(attempt)) for blob in end.blobs}
