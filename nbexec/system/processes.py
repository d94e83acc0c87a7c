"""Names a process so that a reused id is not mistaken for it, and has other small process tools."""

from __future__ import annotations

import functools
import os
import signal
import socket
import sys
import time
from typing import Any

_LINUX = sys.platform == "linux"
#: A laptop's name may change with its network, so our processes here are told the name to go by.
HOST_VARIABLE = "NBEXEC_HOST_NAME"
HOST = os.environ.pop(HOST_VARIABLE, None) or socket.gethostname()


def _birth(pid: int) -> float | None:
    """Return when a live process started, in a unit that setting the clock does not disturb."""
    if _LINUX:
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                fields = stat.read(2048).rpartition(b")")[2].split()
            return None if fields[0] in (b"Z", b"X") else int(fields[19])
        except (OSError, IndexError):
            return None
    import psutil  # slow to import, and every job starts through here

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        try:  # from 7.1, psutil shifts its public time by how far the clock has moved since its import
            return process._proc.create_time(monotonic=True)  # type: ignore[attr-defined]  # noqa: SLF001
        except (AttributeError, TypeError):
            return process.create_time()
    except psutil.Error:
        return None


def identity(pid: int | None = None) -> dict[str, Any]:
    pid = pid or os.getpid()
    return {"host": HOST, "pid": pid, "birth": _birth(pid)}


def alive(who: dict[str, Any]) -> bool | None:
    """Tell whether the process that `identity` described still runs, or None if it is on another host."""
    if who.get("host") != HOST:
        return None
    birth = _birth(who.get("pid", 0))
    return birth is not None and birth == who.get("birth")


@functools.cache
def boot_time() -> float:
    if sys.platform == "linux":
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    import psutil

    return psutil.boot_time()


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

    return getattr(ctypes.CDLL(None), "prctl", None) if _LINUX else None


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


def set_apart() -> None:
    """Leave the parent's process group, which a stop signals, and yet end with the parent."""
    os.setpgrp()
    die_with_parent()
