"""Each kernel or script that uses the store says here that it is alive, and which blobs it has mapped."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections import Counter

from nbexec.store import files
from nbexec.system import processes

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
        """Keep it from clean-up for as long as this process lives."""
        if self.own_id and blob not in self._pinned and self._note(self.own_id, blob):
            self._pinned.add(blob)

    def pin_while(self, blob: str, user: object) -> None:
        """Keep a blob while this object lives. On NFS, removing a mapped one kills its reader."""
        if self._note(self.own_id, blob):
            weakref.finalize(user, self._note, self.own_id, f"-{blob}").atexit = False

    def _note(self, client_id: str, line: str) -> bool:
        if self.pinning and client_id == self.own_id:  # else this is a fork of that client
            with contextlib.suppress(OSError):
                self.announce()
                files.append(f"{self.folder}/{client_id}.pins", f"{line}\n".encode())
                return True
        return False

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
                lines = Counter(files.read_text(f"{self.folder}/{name}").split())
                pinned.update(blob for blob, count in lines.items() if count > lines[f"-{blob}"])
        return pinned
