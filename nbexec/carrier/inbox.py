"""Lists a carrier's jobs on disk, so that none depends on a socket, or on its client staying alive."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any

from nbexec.store import JobFolder, files
from nbexec.store.records import JOB_ID


class Inbox:
    """A folder with an empty file for each job, whose name gives the order.

    Each entry is a file of its own, since appending from several hosts is not safe on NFS.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: dict[str, str] = {}  # their names by job id, as last listed

    @classmethod
    def of(cls, carrier: JobFolder) -> Inbox:
        return cls(carrier.file("queue"))

    def add(self, jobs: Iterable[JobFolder]) -> None:
        """Enter jobs, which it may have already. If the carrier is gone from the store, do nothing."""
        for job in jobs:
            entry = f"{self._path}/{job.record.created:020.6f}-{job.id}"
            try:
                files.append(entry)
            except FileNotFoundError:
                if self._make_folder():
                    files.append(entry)

    def job_ids(self) -> list[str]:
        """List its jobs, oldest first."""
        pairs = ((name.partition("-")[2], name) for name in sorted(files.names_in(self._path)))
        self._entries = {job_id: name for job_id, name in pairs if JOB_ID.fullmatch(job_id)}
        return list(self._entries)

    def remove(self, job_ids: Iterable[str]) -> None:
        if not (unwanted := set(job_ids)) <= self._entries.keys():
            self.job_ids()
        for job_id in unwanted & self._entries.keys():
            files.remove(f"{self._path}/{self._entries.pop(job_id)}")

    def post(self, message: dict[str, Any]) -> None:
        """Leave a message that is no job."""
        if self._make_folder():
            name = f"{time.time_ns():020d}-{os.urandom(4).hex()}.json"
            files.publish(f"{self._path}/{name}", [files.encode(message)])

    def collect(self) -> list[dict[str, Any]]:
        """Return the messages that were posted, oldest first, and remove them."""
        names = sorted(name for name in files.names_in(self._path) if name.endswith(".json"))
        paths = [f"{self._path}/{name}" for name in names]
        messages = [message for path in paths if (message := files.read_note(path))]
        for path in paths:
            with contextlib.suppress(OSError):  # to hear a message twice does no harm
                files.remove(path)
        return messages

    def _make_folder(self) -> bool:
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            os.mkdir(self._path, 0o700)
        return os.path.isdir(self._path)
