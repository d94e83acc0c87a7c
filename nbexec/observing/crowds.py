"""Makes it cheap to observe code that reads thousands of files.

Once it has read many in one folder, its reads and looks there are only queued. The ledger takes them in bulk
a moment later, and before the code writes anything. A file that has changed meanwhile has no known version.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time

from nbexec.observing.ledger import Ledger, normalized

_MANY = 100
_CLOCK_LAG_NS = 20_000_000  # of the clock that gives files their times


class Crowds:
    """Paths and folders are as the code spells them. With no ledger, another process observes them."""

    def __init__(self, ledger: Ledger | None) -> None:
        self.folders: set[str] = set()
        self.read = collections.deque[str]()
        self.looked_for = collections.deque[str]()
        self._ledger, self._lock, self._pid = ledger, threading.Lock(), os.getpid()
        self._names: dict[str, set[str]] = collections.defaultdict(set)
        self._began = self._since = time.monotonic_ns()

    def count(self, path: str) -> None:
        """Count a read that was noted by itself."""
        folder, _, name = path.rpartition("/")
        self._names[folder].add(name)
        if len(self._names[folder]) >= _MANY:
            self.folders.add(folder)

    def hand_over(self) -> None:
        """Give the ledger what is queued. Call it before the working folder changes, too."""
        if os.getpid() != self._pid:  # a fork's ledger is never read, and its lock may be held
            self.read.clear()
            self.looked_for.clear()
            return
        with self._lock, contextlib.suppress(FileNotFoundError):  # the working folder is gone
            since, self._since = self._since, time.monotonic_ns()
            if not (self.read or self.looked_for):
                return
            here = os.getcwd()
            read, looked_for = (
                {each.popleft() for _ in range(len(each))} for each in (self.read, self.looked_for)
            )
            if ledger := self._ledger:
                moment = ledger.began + max(since - self._began - _CLOCK_LAG_NS, 0)
                for paths, is_read in ((read, True), (looked_for - read, False)):
                    whole = (normalized(each if each[:1] == "/" else f"{here}/{each}") for each in paths)
                    ledger.note_in_bulk(whole, moment, is_read=is_read)
