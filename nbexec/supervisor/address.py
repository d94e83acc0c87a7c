"""Names the files through which clients find the supervisor, and a new one finds the last one's jobs."""

from __future__ import annotations

import contextlib
import functools
import os
import time

from nbexec.carrier.inbox import Inbox
from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.errors import StoreError
from nbexec.store import JobFolder, Store, code_copies, files, job_kinds
from nbexec.store.clients import SILENT_S
from nbexec.system import processes


class Address:
    """Each host has a supervisor for each version of nbexec's code. They share one inbox.

    A notebook that a scheduler runs has its own, since the end of its allocation kills that.
    """

    def __init__(
        self, store: Store, host: str = processes.HOST, code: str | None = None, allocation: str | None = None
    ) -> None:
        allocation = own_allocation(store) if allocation is None else allocation
        code = code_copies.own_name() if code is None else code or "1"  # for the jobs that name none
        # With the origin in the name, the queue in a copied or cloned store is never picked up.
        place = f"{host.replace('/', '_')}-{store.origin}{allocation and f'-{allocation}'}"
        stem = f"{store.run_path}/local{code}-{place}"
        self.file, self.lock, self.log = f"{stem}.json", f"{stem}.lock", f"{stem}.log"
        self.inbox = Inbox(f"{store.run_path}/local-{place}.inbox")

    def socket_path(self) -> str | None:
        who = files.read_note(self.file)
        return who["socket"] if who and processes.alive(who) else None


@functools.lru_cache(maxsize=1024)
def _allocation_around(store: Store, job_id: str | None) -> str:
    with contextlib.suppress(StoreError):  # it is of another store, or has been removed
        if job_id and (record := store.folder(job_id).record).backend == "local":
            return _allocation_around(store, record.parent)
        if job_id and job_kinds.of(record).owns_its_jobs:
            return job_id
    return ""


def allocation_of(job: JobFolder) -> str:
    """Return the id of the notebook's run in whose allocation this local job belongs, if there is one."""
    record = job.record
    if not record.parent or record.backend != "local" or record.options.keys() & {"host", "resident"}:
        return ""
    return _allocation_around(job.store, record.parent)


def own_allocation(store: Store) -> str:
    return _allocation_around(store, os.environ.get(JOB_VARIABLE))


def is_ours(job: JobFolder) -> bool:
    """Tell whether a job was submitted on this host, with this process's code, and in its allocation."""
    is_alike = job.record.host == processes.HOST and job.record.code == code_copies.own_name()
    return is_alike and allocation_of(job) == own_allocation(job.store)


def runs_elsewhere(job: JobFolder) -> bool:
    """Tell whether the job is for the supervisor of another host, of other code or of another allocation."""
    if is_ours(job):
        return False
    return bool(allocation_of(job) or own_allocation(job.store)) or has_supervisor(job)


def has_supervisor(job: JobFolder) -> bool:
    """Tell whether the supervisor that a job was given to is alive."""
    address = Address(job.store, job.record.host, job.record.code, allocation_of(job))
    if job.record.host == processes.HOST:
        return address.socket_path() is not None
    try:
        return time.time() - os.stat(address.file).st_mtime < SILENT_S  # it touches the file as it runs
    except OSError:
        return False
