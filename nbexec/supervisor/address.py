"""Names the files through which clients find the supervisor, and a new one finds the last one's jobs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time

from nbexec.carrier.inbox import Inbox
from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.errors import StoreError
from nbexec.store import JobFolder, Store, code_copies, digest, files, job_kinds
from nbexec.store.clients import SILENT_S
from nbexec.system import processes

#: A new supervisor is told the confinement to go by, since a site may move it to another cgroup.
CONFINEMENT_VARIABLE = "NBEXEC_CONFINEMENT"


def _confinement() -> str:
    """Name this process's cgroups and mount namespace, which a supervisor and its jobs would inherit.

    They decide the CPUs, GPUs and memory of an allocation, what dies with it, and which /tmp holds a socket.
    systemd gives each login and terminal a cgroup too, but those share one machine, and so one queue.
    """
    try:
        with open("/proc/self/cgroup", "rb") as file:
            groups = re.sub(rb"(/user\.slice/user-\d+\.slice).*", rb"\1", file.read())
        return digest(groups + os.readlink(b"/proc/self/ns/mnt"))[:8]
    except OSError:  # it is not Linux
        return ""


CONFINEMENT = os.environ.pop(CONFINEMENT_VARIABLE) if CONFINEMENT_VARIABLE in os.environ else _confinement()


class Address:
    """A host has a supervisor for each confinement and each version of nbexec's code. They share one inbox.

    A notebook that a scheduler runs has its own of both, since the end of its allocation ends its jobs.
    """

    def __init__(self, store: Store, job: JobFolder | None = None) -> None:
        """Name this process's supervisor, or else the one that a job was given to."""
        if job:
            host, code, confinement = job.record.host, job.record.code or "1", job.record.confinement
        else:
            host, code, confinement = processes.HOST, code_copies.own_name(), CONFINEMENT
        allocation = allocation_of(job) if job else own_allocation(store)
        # With the origin in the name, the queue in a copied or cloned store is never picked up.
        place = f"{host.replace('/', '_')}-{store.origin}{allocation and f'-{allocation}'}"
        stem = f"{store.run_path}/local{code}-{place}{confinement and f'-{confinement}'}"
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
    """Tell whether a job was submitted to this process's supervisor."""
    record, own = job.record, (processes.HOST, code_copies.own_name(), CONFINEMENT)
    is_alike = (record.host, record.code, record.confinement) == own
    return is_alike and allocation_of(job) == own_allocation(job.store)


def runs_elsewhere(job: JobFolder) -> bool:
    """Tell whether the job is for the supervisor of another host, of other code or of another allocation."""
    if is_ours(job):
        return False
    return bool(allocation_of(job) or own_allocation(job.store)) or has_supervisor(job)


def has_supervisor(job: JobFolder) -> bool:
    """Tell whether the supervisor that a job was given to is alive."""
    address = Address(job.store, job)
    if job.record.host == processes.HOST:
        return address.socket_path() is not None
    try:
        return time.time() - os.stat(address.file).st_mtime < SILENT_S  # it touches the file as it runs
    except OSError:
        return False
