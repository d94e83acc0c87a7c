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
from collections.abc import Callable

from nbexec.observing.ledger import Ledger, normalized

_MANY, _FULL = 100, 2000
_CLOCK_LAG_NS = 20_000_000  # of the clock that gives files their times


class Crowds:
    """Paths and folders are as the code spells them. With no ledger, another process observes them."""

    def __init__(self, ledger: Ledger | None, on_full: Callable[[], object] | None = None) -> None:
        self._on_full = on_full or self.hand_over
        self.folders: set[str] = set()
        self.read = collections.deque[str]()
        self.looked_for = collections.deque[str]()
        self._ledger, self._lock, self._pid = ledger, threading.Lock(), os.getpid()
        self._names: dict[str, set[str]] = collections.defaultdict(set)
        self._began = self._since = time.monotonic_ns()

    def queues_read(self, path: str) -> bool:
        """Queue a read if its folder is crowded, and else count it."""
        folder, _, name = path.rpartition("/")
        if folder in self.folders:
            if len(self.read) >= _FULL:
                self._on_full()
            self.read.append(path)
            return True
        self._names[folder].add(name)
        if len(self._names[folder]) >= _MANY:
            self.folders.add(folder)
        return False

    def queues_look(self, path: str) -> bool:
        if is_crowded := path.rpartition("/")[0] in self.folders:
            self.looked_for.append(path)
        return is_crowded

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
