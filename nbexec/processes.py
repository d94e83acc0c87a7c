"""Naming a process so that a reused id is not mistaken for it, and ending process trees."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import time
from typing import Any

import psutil

HOST = socket.gethostname()


def _birth(pid: int) -> float | None:
    """When a live process started, in a unit that setting the clock does not disturb on Linux."""
    try:
        if psutil.LINUX:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                fields = stat.read(2048).rpartition(b")")[2].split()
            return None if fields[0] in (b"Z", b"X") else int(fields[19])
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except (OSError, IndexError, psutil.Error):
        return None


def identity(pid: int | None = None) -> dict[str, Any]:
    """Host, id and start time of a process (by default this one), ready for JSON."""
    pid = pid or os.getpid()
    return {"host": HOST, "pid": pid, "birth": _birth(pid)}


def alive(who: dict[str, Any]) -> bool | None:
    """Whether the process that `identity` described still runs; None if it is on another host."""
    if who.get("host") != HOST:
        return None
    birth = _birth(who["pid"])
    return birth is not None and birth == who.get("birth")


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


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _prctl() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "prctl", None) if psutil.LINUX else None


def prepare() -> None:
    """Do once, before forking, what each fork would have to do."""
    _prctl()


def adopt_orphans() -> None:
    """Keep daemons that descend from this process in its tree, where a cancel finds them (Linux)."""
    if prctl := _prctl():
        prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def die_with_parent() -> None:
    if prctl := _prctl():
        prctl(1, int(signal.SIGKILL), 0, 0, 0)  # PR_SET_PDEATHSIG
