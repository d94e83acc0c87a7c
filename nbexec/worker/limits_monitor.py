"""Watches a running attempt from outside its process, for limits, cancels, usage and sudden death."""

from __future__ import annotations

import contextlib
import re
import signal
import sys
import time
from collections.abc import Callable

import psutil

from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, job_kinds, logs
from nbexec.store.ranks import leads_ranks
from nbexec.system import processes
from nbexec.system.units import format_size
from nbexec.worker.gpu_use import GpuUse
from nbexec.worker.interrupter import Interrupter
from nbexec.worker.process_tree import ProcessTree
from nbexec.worker.time_limit import Allocation, TimeLimit

KILL_AFTER_S = 2.0
_SAMPLE_S = 1.0
_LAST_CHANCE_S = 3.0  # after a second interrupt, for code that went on after the first
LONGEST_SAVE_S = 600.0


class LimitsMonitor:
    """Watches a job's limits from outside its process.

    Call `tick` a few times a second while the process lives, then `finish`.
    """

    def __init__(
        self,
        folder: JobFolder,
        attempt: int,
        pid: int,
        *,
        age: float = 0.0,
        inherited: int = 0,
        allocation: Callable[[], Allocation | None] = lambda: None,
    ) -> None:
        """Watch a process."""
        # `inherited` is the memory that it got from its fork server, and is not its doing.
        self.folder = folder
        self.attempt = attempt
        self.tree = ProcessTree(pid)
        self.verdict: Outcome | None = None
        # A program or a pilot has no variables to keep, so it gets SIGTERM at its limit.
        kind = job_kinds.of(folder.record)
        self._keeps_work = kind.holds_code and not kind.is_service
        limits = folder.allowance(attempt).options
        saves = self._keeps_work or kind.keeps_variables
        self._limit = TimeLimit(limits.get("time"), allocation if saves else lambda: None)
        self._interrupter = Interrupter(folder, attempt, self.tree)
        self._room_ends: float | None = None
        self._had_last_chance = False
        self._is_leader = leads_ranks(folder)
        self.memory_limit = limits.get("mem")
        if self.memory_limit and self._is_leader and folder.record.backend == "local":
            self.memory_limit *= folder.record.options.get("nodes", 1)
        self.schedulers_memory_limit: int | None = None  # which the scheduler enforces
        self._inherited = inherited
        self._began = time.monotonic() - age
        self._kill_at: float | None = None
        self._sampled = self._began
        self._next_sample = time.monotonic() + _SAMPLE_S / 2
        self._cpu_seconds = 0.0
        self._children_memory = 0
        self._peak = 0
        self._gpus = GpuUse(folder.record.options.get("gpus", 0))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def exclude_from_time_limit(self, seconds: float) -> None:
        self._began += seconds

    def tick(self) -> None:
        now = time.monotonic()
        self._trim_logs(self.folder, self.attempt)
        if self._kill_at is not None:
            if now >= self._kill_at:
                self.tree.send(signal.SIGKILL)
        elif self._follow_requests(now):
            if now >= self._next_sample:
                self._sample(now)
            elif self.memory_limit:
                self._check_memory()

    def _trim_logs(self, folder: JobFolder, attempt: int) -> None:
        """Keep the logs in bounds. A program's output is its result, so only the disk's room limits that."""
        most = None if job_kinds.of(folder.record).result_is_output else logs.MOST
        for stream in ("stdout", "stderr"):
            logs.trim(folder.log_path(stream, attempt), most)

    def _follow_requests(self, now: float) -> bool:
        """Act on a cancel, a stop or the time limit. Return whether the process may go on for now."""
        if self.folder.cancelling:
            self.stop(self.folder.cancellation())
            return False
        self._interrupter.tick()
        self._check_time(now)
        return True

    def on_termination(self) -> None:
        """Stop the job, since a scheduler has sent SIGTERM."""
        self.stop(self.verdict)

    def _check_time(self, now: float) -> None:
        if self._room_ends is None:
            if reason := self._limit.is_up(self.elapsed):
                self.verdict = Outcome.stopped(Cause.TIMEOUT, reason)
                self._interrupt(self._limit.room)
        elif now < self._room_ends:
            return
        elif not self._had_last_chance:
            self._had_last_chance = True
            self._interrupt(_LAST_CHANCE_S)
        elif now > self._room_ends + LONGEST_SAVE_S or not self._interrupter.is_saving:
            self.stop(self.verdict)

    def _interrupt(self, room: float) -> None:
        assert self.verdict
        self._room_ends = time.monotonic() + room
        with contextlib.suppress(OSError):  # on a full disk, the limit must hold all the same
            if self._keeps_work and self._interrupter.can_interrupt:
                self._interrupter.interrupt(self.verdict.reason)
                return
        self.stop(self.verdict)

    def stop(self, verdict: Outcome | None, signum: int = signal.SIGTERM) -> None:
        if self._kill_at is None:
            self.verdict, self._kill_at = verdict, time.monotonic() + KILL_AFTER_S
            with contextlib.suppress(OSError):
                self.folder.mark_stopping(self.attempt)
            self.tree.send(signum)

    def daemons(self) -> list[int]:
        """Return the sessions that live on, since the job's code has started them and come to its end."""
        with contextlib.suppress(OSError):
            if self._kill_at is None and (outcome := self.folder.outcome_of(self.attempt)):
                return list(outcome.notes.daemons)
        return []

    def kill_leftovers(self) -> None:
        self.tree.send(signal.SIGKILL, search=False, spared=self.daemons() if self.tree.is_searched else ())
        if self._kill_at is not None:
            self.tree.await_end()

    def finish(self, exit_code: int | None) -> Outcome:
        """End what the process left when it went, and say what happened, in case it did not."""
        self.kill_leftovers()
        outcome = self.verdict or (self.folder.cancellation() if self.folder.cancelling else None)
        if outcome is None and (said := self.folder.verdict(self.attempt)):
            return said
        outcome = outcome or _death(exit_code)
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
        cpu_seconds, members = 0.0, self.tree.members()
        for process in members:
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
        shares = sum(map(_share_of_memory, members)) if members[1:] else 0
        self._children_memory = max(0, shares - anonymous_memory(self.tree.pid))
        cpu = max(0.0, cpu_seconds - self._cpu_seconds) / (now - self._sampled)
        self._cpu_seconds, self._sampled = cpu_seconds, now
        self._next_sample = now + max(
            _SAMPLE_S / (4 if self.memory_limit else 1), 20 * (time.monotonic() - now)
        )
        memory = self._check_memory()
        usage = {"cpu": round(cpu, 2), "memory": memory, "peak_memory": self._peak, "time": time.time()}
        usage["cpu_seconds"] = round(cpu_seconds, 2)
        if self.schedulers_memory_limit:
            usage["memory_limit"] = self.schedulers_memory_limit
        if not self._is_leader:  # which sums up its ranks' own
            gpus = self._gpus.sample({each.pid for each in members})
            self.folder.write_usage(self.attempt, {**usage, "gpus": gpus} if gpus else usage)


def anonymous_memory(pid: int) -> int:
    """Count the resident bytes that no file backs. Mapped inputs cost nothing until they are written to."""
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(info.rss - getattr(info, "shared", 0))


def _share_of_memory(process: psutil.Process) -> int:
    """Forks share pages. Linux says how much falls to each, so that the shares add up to the whole."""
    with contextlib.suppress(psutil.Error, OSError):
        if sys.platform == "linux":
            with open(f"/proc/{process.pid}/smaps_rollup") as file:
                if found := re.search(r"^Pss_Anon: +(\d+)", file.read(), re.MULTILINE):
                    return int(found[1]) << 10
        return min(process.memory_full_info().uss, anonymous_memory(process.pid))
    return anonymous_memory(process.pid)  # on macOS, only root may learn more of another process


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
