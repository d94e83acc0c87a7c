"""Watches a running attempt from outside its process, for limits, cancels, usage and sudden death."""

from __future__ import annotations

import contextlib
import signal
import time

import psutil

from nbexec import processes
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome
from nbexec.units import format_duration, format_size
from nbexec.worker.process_tree import ProcessTree

KILL_AFTER_S = 2.0
_SAMPLE_S = 1.0


class LimitsMonitor:
    """Call `tick` a few times a second while the process lives, then `finish`."""

    def __init__(
        self, folder: JobFolder, attempt: int, pid: int, *, age: float = 0.0, inherited: int = 0
    ) -> None:
        """`inherited` is the memory that the process got from its fork server, which is not its doing."""
        self.folder = folder
        self.attempt = attempt
        self.tree = ProcessTree(pid)
        self.verdict: Outcome | None = None
        self.time_limit = folder.record.options.get("time")
        self.memory_limit = folder.record.options.get("mem")
        self._inherited = inherited
        self._began = time.monotonic() - age
        self._kill_at: float | None = None
        self._sampled = self._began
        self._next_sample = time.monotonic() + _SAMPLE_S / 2
        self._cpu_seconds = 0.0
        self._children_memory = 0
        self._peak = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def exclude_from_time_limit(self, seconds: float) -> None:
        self._began += seconds

    def tick(self) -> None:
        now = time.monotonic()
        if self._kill_at is not None:
            if now >= self._kill_at:
                self.tree.send(signal.SIGKILL)
        elif self.folder.cancelling:
            self.stop(self.folder.cancellation())
        elif self.time_limit and self.elapsed >= self.time_limit:
            self.stop(self.out_of_time())
        elif now >= self._next_sample:
            self._sample(now)
        elif self.memory_limit:
            self._check_memory()

    def out_of_time(self) -> Outcome:
        limit = f" of {format_duration(self.time_limit)}" if self.time_limit else ""
        return Outcome.stopped(Cause.TIMEOUT, f"it reached its time limit{limit}. Ask for more `time`.")

    def stop(self, verdict: Outcome | None, signum: int = signal.SIGTERM) -> None:
        if self._kill_at is None:
            self.verdict, self._kill_at = verdict, time.monotonic() + KILL_AFTER_S
            with contextlib.suppress(OSError):
                self.folder.mark_stopping(self.attempt)
            self.tree.send(signum)

    def kill_leftovers(self) -> None:
        self.tree.send(signal.SIGKILL, search=False)
        if self._kill_at is not None:
            self.tree.await_end()

    def finish(self, exit_code: int | None) -> Outcome:
        """The process is gone: end what it left, and say what happened, in case it did not."""
        self.kill_leftovers()
        outcome = self.verdict or (
            self.folder.cancellation() if self.folder.cancelling else _death(exit_code)
        )
        outcome.exit_code, outcome.peak_memory = exit_code, self._peak or None
        return outcome

    def _check_memory(self) -> int:
        used = self._children_memory + max(0, anonymous_memory(self.tree.pid) - self._inherited)
        self._peak = max(self._peak, used)
        if self.memory_limit and used > self.memory_limit:
            amounts = f"{format_size(used)} of memory, over its limit of {format_size(self.memory_limit)}"
            verdict = Outcome.stopped(Cause.MEMORY, f"it used {amounts}. Ask for more `mem`.")
            self.stop(verdict, signal.SIGKILL)
        return used

    def _sample(self, now: float) -> None:
        cpu_seconds, self._children_memory = 0.0, 0
        for process in self.tree.members():
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
                if process.pid != self.tree.pid:  # forks share pages: count each one's own
                    unshared = process.memory_full_info().uss
                    self._children_memory += min(unshared, anonymous_memory(process.pid))
        cpu = max(0.0, cpu_seconds - self._cpu_seconds) / (now - self._sampled)
        self._cpu_seconds, self._sampled = cpu_seconds, now
        self._next_sample = now + max(_SAMPLE_S, 20 * (time.monotonic() - now))
        memory = self._check_memory()
        usage = {"cpu": round(cpu, 2), "memory": memory, "peak_memory": self._peak, "time": time.time()}
        self.folder.write_usage(self.attempt, usage)


def anonymous_memory(pid: int) -> int:
    """Count the resident bytes that no file backs. Mapped inputs cost nothing until they are written to."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(info.rss - getattr(info, "shared", 0))


def _death(exit_code: int | None) -> Outcome:
    if exit_code is None:
        reason = "its process is gone and left no result, as after a reboot or a kill"
        return Outcome.stopped(Cause.LOST, reason)
    if exit_code >= 0:
        reason = f"its process exited with code {exit_code} before it had a result, as os._exit does"
        return Outcome.stopped(Cause.EXIT, reason)
    hint = {
        signal.SIGKILL: ". The system does that when memory runs out",
        signal.SIGSEGV: " (segmentation fault), a crash in compiled code",
    }.get(-exit_code, "")  # type: ignore[call-overload]
    return Outcome.stopped(Cause.SIGNAL, f"it was killed by {processes.signal_name(-exit_code)}{hint}")
