"""Names the files through which clients find the supervisor, and a new one finds the last one's jobs."""

from __future__ import annotations

import os
import time

from nbexec.carrier.inbox import Inbox
from nbexec.store import JobFolder, Store, code_copies, files
from nbexec.store.clients import SILENT_S
from nbexec.system import processes


class Address:
    """Each host has a supervisor for each version of nbexec's code. They share one inbox."""

    def __init__(self, store: Store, host: str = processes.HOST, code: str | None = None) -> None:
        code = code_copies.own_name() if code is None else code or "1"  # for the jobs that name none
        # With the origin in the name, the queue in a copied or cloned store is never picked up.
        place = f"{host.replace('/', '_')}-{store.origin}"
        stem = f"{store.run_path}/local{code}-{place}"
        self.file, self.lock, self.log = f"{stem}.json", f"{stem}.lock", f"{stem}.log"
        self.inbox = Inbox(f"{store.run_path}/local-{place}.inbox")

    def socket_path(self) -> str | None:
        who = files.read_note(self.file)
        return who["socket"] if who and processes.alive(who) else None


def is_ours(job: JobFolder) -> bool:
    """Tell whether a job was submitted on this host, and with this process's code."""
    return job.record.host == processes.HOST and job.record.code == code_copies.own_name()


def runs_elsewhere(job: JobFolder) -> bool:
    """Tell whether the supervisor of another host, or of other code, still has the job."""
    if is_ours(job):
        return False
    address = Address(job.store, job.record.host, job.record.code)
    if job.record.host == processes.HOST:
        return address.socket_path() is not None
    try:
        return time.time() - os.stat(address.file).st_mtime < SILENT_S  # it touches the file as it runs
    except OSError:
        return False
