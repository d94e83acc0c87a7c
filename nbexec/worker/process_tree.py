"""Ends a process together with all that it has started."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Container

import psutil

_GRACE_S = 1.0  # whoever ends this process leaves two seconds between SIGTERM and SIGKILL


class ProcessTree:
    """A tree is a session leader and every process seen below it, even after they lose their parent."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: set[psutil.Process] = set()

    @property
    def is_searched(self) -> bool:
        return bool(self._members)

    def members(self, *, leader: bool = True) -> list[psutil.Process]:
        if leader:
            with contextlib.suppress(psutil.Error):
                self._members.add(psutil.Process(self.pid))
        known = {p.pid: p for p in self._members if _running(p)}
        self._members = set(known.values())
        for process in known.values():
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in known:  # the leader, or one that has lost its parent
                    self._members.update(filter(_running, process.children(recursive=True)))
        return list(self._members)

    def send(self, signum: int, *, search: bool = True, spared: Container[int] = ()) -> None:
        """Signal all but those in the `spared` sessions.

        Pass search=False once the leader is gone: its id may be in use again.
        """
        members = self.members(leader=search)
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signum)
        for process in members:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self.pid and os.getsid(process.pid) not in spared:
                    process.send_signal(signum)

    def interrupt(self) -> None:
        """Send SIGINT as Jupyter does: to those that are in the leader's process group.

        The leader gets it first, or it could see a child die of it, and end for that reason.
        """
        with contextlib.suppress(OSError):
            group = os.getpgid(self.pid)
            for process in sorted(self.members(), key=lambda each: (each.pid != self.pid, each.pid)):
                with contextlib.suppress(psutil.Error, OSError):
                    if os.getpgid(process.pid) == group:
                        process.send_signal(signal.SIGINT)

    def await_end(self, timeout: float = 1.0) -> None:
        deadline = time.monotonic() + timeout
        while any(map(_running, self._members)) and time.monotonic() < deadline:
            time.sleep(0.002)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_descendants(first: int = signal.SIGTERM, spared: Container[int] = ()) -> None:
    """End all below this process, which must have adopted its orphans, but for the `spared` sessions."""
    deadline = time.monotonic() + _GRACE_S
    if not _signal_descendants(first, spared):
        return
    while _signal_descendants(0, spared) and time.monotonic() < deadline:
        time.sleep(0.02)
    while _signal_descendants(signal.SIGKILL, spared) and time.monotonic() < deadline + _GRACE_S / 2:
        time.sleep(0.005)


def _signal_descendants(signum: int, spared: Container[int]) -> bool:
    found = False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and os.getsid(process.pid) not in spared:
                process.send_signal(signum)
                found = True
    return found
