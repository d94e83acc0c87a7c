"""Tells within seconds that another node of the job has died. A scheduler takes minutes to.

A node counts as dead only if its files have stopped changing and it does not answer on the network either,
since a shared disk that stalls must not end a job.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable

_SILENT_S = 4.0
_ANSWER_S = 2.0
_MISSES = 3


def answers(host: str, port: int) -> bool:
    """Tell whether a host answers. Nothing listens on the port, and a refusal is an answer."""
    try:
        socket.create_connection((host, port), _ANSWER_S).close()
    except (ConnectionRefusedError, socket.gaierror):  # the second says nothing of the node
        return True
    except OSError:
        return False
    return True


def await_death(host: str, port: int, heartbeat: Callable[[], object]) -> None:
    """Wait until a node that `answers` now has died. One behind a firewall is left to the scheduler."""
    last, heard, misses = heartbeat(), time.monotonic(), 0
    while misses < _MISSES:
        time.sleep(1.0)
        if time.monotonic() > heard + _SILENT_S:
            misses = 0 if answers(host, port) else misses + 1
        if (now := heartbeat()) != last:
            last, heard, misses = now, time.monotonic(), 0
