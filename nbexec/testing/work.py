"""The suite's jobs run these functions."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import nbexec
from nbexec.testing.gate import Gate

_STUBBORN = "import signal, sys, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(600)"


def chatter(gate: Gate) -> str:
    print("out")
    print("err", file=sys.stderr)
    os.system("echo shell")
    nbexec.progress(1, 4)
    gate.block()
    nbexec.progress(4, 4)
    return "said"


def invert(number: int) -> float:
    return 1 / number


def crash(how: str) -> None:
    print("before")
    if how == "segfault":
        ctypes.string_at(0)
    os._exit(0)


def resist(gate: Gate) -> None:
    """Ignore SIGTERM, with a child in a session of its own that does too."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    argv = [sys.executable, "-c", _STUBBORN]
    child = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)
    assert child.stdout and child.stdout.readline()
    (gate.folder / f"entered-{child.pid}-child").touch()
    gate.block()


def surroundings(*names: str) -> tuple[Any, ...]:
    return os.getcwd(), *(os.environ.get(name) for name in names)


def die_until(last: int) -> int:
    step = nbexec.restore(0) + 1
    nbexec.checkpoint(step)
    print("step", step)
    if step < last:
        os.kill(os.getpid(), signal.SIGKILL)
    return step


def outstay_once() -> str:
    if nbexec.restore() is None:
        nbexec.checkpoint("resumed")
        time.sleep(600)
    return str(nbexec.restore())


def alone(folder: Path) -> bool:
    """Tell whether no other job was in here meanwhile."""
    try:
        (folder / "occupied").mkdir()
    except FileExistsError:
        return False
    time.sleep(0.3)  # work that another could overlap
    (folder / "occupied").rmdir()
    return True


def fail_without(variable: str, item: int) -> int:
    if item == 1 and variable not in os.environ:
        raise KeyError(variable)
    return item * 10


def count_and_clean_up(gate: Gate) -> None:
    steps = [0, 1, 2]
    try:
        gate.block()
    finally:
        steps.clear()
        print("cleaned up")
