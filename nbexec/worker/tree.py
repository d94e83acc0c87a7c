"""Ending process trees."""

from __future__ import annotations

import contextlib
import os
import time

import psutil


class Tree:
    """A session leader and every process seen below it, even after they lose their parent."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: set[psutil.Process] = set()

    def members(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.pid)
            self._members.update([root, *root.children(recursive=True)])
        self._members = {p for p in self._members if _running(p)}
        return list(self._members)

    def send(self, signum: int, *, search: bool = True) -> None:
        """Signal them all. Pass search=False once the leader is gone: its id may be in use again."""
        members = self.members() if search else self._members
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signum)
        for process in members:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self.pid:
                    process.send_signal(signum)

    def await_end(self, timeout: float = 1.0) -> None:
        deadline = time.monotonic() + timeout
        while any(map(_running, self._members)) and time.monotonic() < deadline:
            time.sleep(0.002)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
