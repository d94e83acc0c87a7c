"""Each kernel or script that uses the store says here that it is alive, and which blobs it has mapped."""

from __future__ import annotations

import contextlib
import os
import time

from nbexec import processes
from nbexec.store import files

HEARTBEAT_S = 30.0
SILENT_S = 4 * HEARTBEAT_S  # a client on another host is gone after this


class Clients:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.pinning = True  # off in jobs, whose records list their blobs
        self._pid = 0
        self._id = ""
        self._pinned: set[str] = set()

    @property
    def own_id(self) -> str:
        if self._pid != os.getpid():
            self._pid, self._id, self._pinned = os.getpid(), os.urandom(6).hex(), set()
        return self._id

    def announce(self) -> None:
        """Say that this process is alive. Repeat within `HEARTBEAT_S`, for other hosts."""
        path = f"{self.folder}/{self.own_id}.json"
        try:
            os.utime(path)
        except FileNotFoundError:
            files.publish(path, [files.encode(processes.identity())])

    def alive(self, client_id: str) -> bool:
        if client_id == self.own_id:
            return True
        path = f"{self.folder}/{client_id}.json"
        who = files.read_note(path)
        if who is None:
            return False
        if (here := processes.alive(who)) is not None:
            return here
        try:
            return time.time() - os.stat(path).st_mtime < SILENT_S
        except OSError:
            return False

    def others_alive(self) -> bool:
        ids = {name.removesuffix(".json") for name in files.names_in(self.folder) if name.endswith(".json")}
        return any(map(self.alive, ids - {self.own_id}))

    def pin(self, blob: str) -> None:
        # On NFS, removing a file that another host has mapped kills the process there.
        path = f"{self.folder}/{self.own_id}.pins"
        if self.pinning and blob not in self._pinned:
            self._pinned.add(blob)
            with contextlib.suppress(OSError):
                self.announce()
                files.append(path, f"{blob}\n".encode())

    def sweep(self) -> set[str]:
        """Forget the clients that are gone, and return the blobs that the others have mapped."""
        pinned: set[str] = set()
        for name in files.names_in(self.folder):
            client_id, _, suffix = name.partition(".")
            if suffix not in ("json", "pins"):
                continue
            if not self.alive(client_id):
                files.remove(f"{self.folder}/{name}")
            elif suffix == "pins":
                pinned.update(files.read_text(f"{self.folder}/{name}").split())
        return pinned
