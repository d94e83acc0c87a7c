"""One thread runs users' callbacks and updates widgets, in the order they were asked for."""

from __future__ import annotations

import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from nbexec.system.threads import start_thread

log = logging.getLogger("nbexec")


class _Caller:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.due: list[tuple[float, int, Callable[..., Any], tuple[Any, ...]]] = []
        self.turns = itertools.count()
        self.thread: threading.Thread | None = None

    def call_later(self, seconds: float, fn: Callable[..., Any], *args: Any) -> None:
        with self.changed:
            heapq.heappush(self.due, (time.monotonic() + seconds, next(self.turns), fn, args))
            self.thread = self.thread or start_thread("nbexec-callbacks", self.serve)
            self.changed.notify()

    def serve(self) -> None:
        while True:
            self.call_next()  # in a frame of its own, so that nothing it held stays alive

    def call_next(self) -> None:
        with self.changed:
            while not self.due or self.due[0][0] > time.monotonic():
                self.changed.wait(self.due[0][0] - time.monotonic() if self.due else None)
            _, _, fn, args = heapq.heappop(self.due)
        try:
            fn(*args)
        except BaseException:
            log.exception("The callback %r raised; jobs are not affected", fn)


_caller = _Caller()
os.register_at_fork(after_in_child=_caller.__init__)  # type: ignore[misc]
call_later = _caller.call_later


def call_soon(fn: Callable[..., Any], *args: Any) -> None:
    call_later(0.0, fn, *args)


def drain(timeout: float | None = None) -> None:
    if _caller.thread and _caller.thread is not threading.current_thread():
        reached = threading.Event()
        call_soon(reached.set)
        reached.wait(timeout)
