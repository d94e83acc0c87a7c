"""Clients find a store's supervisor through these files, and a new supervisor finds the old one's jobs."""

from __future__ import annotations

import os
import time

from nbexec.store import Store, files
from nbexec.store.clients import SILENT_S
from nbexec.store.records import JOB_ID
from nbexec.system import processes

_PROTOCOL = 1


class Address:
    def __init__(self, store: Store, host: str = processes.HOST) -> None:
        # With the origin in the name, the queue in a copied or cloned store is never picked up.
        stem = f"{store.run_path}/local{_PROTOCOL}-{host.replace('/', '_')}-{store.origin}"
        self.file = f"{stem}.json"
        self.lock = f"{stem}.lock"
        self.journal = f"{stem}.queue"
        self.log = f"{stem}.log"

    def publish(self, socket_path: str) -> None:
        files.publish(self.file, [files.encode({**processes.identity(), "socket": socket_path})])

    def socket_path(self) -> str | None:
        who = files.read_note(self.file)
        return who["socket"] if who and processes.alive(who) else None

    def recently_alive(self) -> bool:
        """This works for a supervisor on another host too, which touches the file as it runs."""
        try:
            return time.time() - os.stat(self.file).st_mtime < SILENT_S
        except OSError:
            return False

    def remember(self, job_ids: list[str]) -> None:
        files.append(self.journal, "".join(f"{job_id}\n" for job_id in job_ids).encode())

    def remembered(self) -> list[str]:
        return [word for word in files.read_text(self.journal).split() if JOB_ID.fullmatch(word)]
