"""Names the files through which clients find the supervisor, and a new one finds the last one's jobs."""

from __future__ import annotations

import os
import time

from nbexec.carrier.inbox import Inbox
from nbexec.store import Store, files
from nbexec.store.clients import SILENT_S
from nbexec.system import processes

_PROTOCOL = 2


class Address:
    def __init__(self, store: Store, host: str = processes.HOST) -> None:
        # With the origin in the name, the queue in a copied or cloned store is never picked up.
        stem = f"{store.run_path}/local{_PROTOCOL}-{host.replace('/', '_')}-{store.origin}"
        self.file = f"{stem}.json"
        self.lock = f"{stem}.lock"
        self.inbox = Inbox(f"{stem}.inbox")
        self.log = f"{stem}.log"

    def socket_path(self) -> str | None:
        who = files.read_note(self.file)
        return who["address"] if who and processes.alive(who) else None

    def recently_alive(self) -> bool:
        """Tell whether it runs, also on another host: it touches its file as it does."""
        try:
            return time.time() - os.stat(self.file).st_mtime < SILENT_S
        except OSError:
            return False
