"""Watches a resident from outside. It interrupts the job there, and ends the process only if that fails."""

from __future__ import annotations

import contextlib
import signal
from typing import Any

from nbexec.errors import NbexecError
from nbexec.serialization.kinds import quoted
from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, job_kinds, requests
from nbexec.store.requests import Interrupt, Phase
from nbexec.store.resident_files import ResidentFiles
from nbexec.worker.interrupter import Interrupter
from nbexec.worker.limits_monitor import LONGEST_SAVE_S, LimitsMonitor
from nbexec.worker.time_limit import time_to_save

_WARN_S = 3.0  # after a job's interrupt, as are the next two
_CANCEL_PATIENCE_S = 12.0  # a client waits 15 s for a cancel to hold
_ENDING_PATIENCE_S = 60.0
_LINGER_S = 5.0  # for its exit handlers
_TIME_IS_UP = "its resident reached its time limit. Ask for more `time` when you start the next one."


def monitor_for(folder: JobFolder, attempt: int, pid: int, **more: Any) -> LimitsMonitor:
    cls = ResidentMonitor if job_kinds.of(folder.record).keeps_variables else LimitsMonitor
    return cls(folder, attempt, pid, **more)


class _RunningJob:
    def __init__(self, folder: JobFolder, monitor: LimitsMonitor) -> None:
        self.folder, self.interrupter = folder, Interrupter(folder, 1, monitor.tree)
        self.interrupted: float | None = None  # for its cancel, or for the resident's end
        self.was_warned = False


class ResidentMonitor(LimitsMonitor):
    """Asks a resident to end, and interrupts its running job.

    Between two jobs, a resident reads its interrupt file, which ends it, and looks for a cancel. It
    withdraws a cancel if it cannot save its variables.
    """

    _job: _RunningJob | None = None
    _asked: float | None = None
    _ended: float | None = None
    _is_out_of_time = _is_terminated = _must_end = False

    def on_termination(self) -> None:
        self._is_terminated = True

    def _follow_requests(self, now: float) -> bool:
        with contextlib.suppress(OSError, NbexecError):  # the next tick tries again
            if not self._must_end:
                self._ask_to_end(now)
            self._follow_job(now)
        if self._ended is None and self.folder.outcome():
            self._ended = now
        if self._ended is not None and now > self._ended + _LINGER_S:  # an exit handler hangs
            self.stop(None, signal.SIGKILL)
        elif self._asked is not None and now > self._asked + _ENDING_PATIENCE_S + LONGEST_SAVE_S:
            self.stop(
                Outcome.stopped(Cause.TIMEOUT, "it took too long to save its variables"), signal.SIGKILL
            )
        return True

    def _ask_to_end(self, now: float) -> None:
        early = time_to_save(self.folder.record.options.get("time", 0))
        self._is_out_of_time = bool(self._limit.is_up(self.elapsed + early))
        is_released = self.folder.cancelling
        if not (self._is_out_of_time or self._is_terminated or is_released):
            self._asked = None
            return
        if self._asked is None:
            ResidentFiles(self.folder).free_room()
        if self._is_out_of_time or self._is_terminated:
            reason = "it was about to reach its time limit" if self._is_out_of_time else ""
            requests.write_notice(self.folder, self.attempt, Phase.ENDING, "ending")
            requests.write_interrupt(self.folder, self.attempt, Interrupt(timeout=reason))
            self._must_end = True
        self._asked = self._asked or now

    def _follow_job(self, now: float) -> None:
        job_id = ResidentFiles(self.folder).activity().get("job")
        if job_id != (self._job and self._job.folder.id):
            self._job = _RunningJob(self.folder.store.folder(job_id), self) if job_id else None
        if (job := self._job) is None or job.folder.outcome():
            return
        self._trim_logs(job.folder, 1)
        is_cancelled = job.folder.cancelling
        if job.interrupted is None:
            job.interrupter.tick()
            is_spared = job_kinds.of(job.folder.record).is_errand  # it has no code to interrupt
            if (is_cancelled or self._asked is not None) and not is_spared:
                job.interrupter.interrupt(_TIME_IS_UP if self._is_out_of_time else "")
                job.interrupted = now
        elif not job.interrupter.is_saving:
            self._insist(
                job, now - job.interrupted, _CANCEL_PATIENCE_S if is_cancelled else _ENDING_PATIENCE_S
            )

    def _insist(self, job: _RunningJob, waited: float, patience: float) -> None:
        if waited > patience:
            title = f"job {job.folder.record.name!r} ({job.folder.id})"
            reason = f"its process had to be ended, since {title} did not yield to an interrupt"
            self.stop(Outcome.stopped(Cause.CANCELLED, reason), signal.SIGKILL)
        elif waited > _WARN_S and not job.was_warned:
            job.was_warned = True
            job.interrupter.interrupt()
            kept = (ResidentFiles(self.folder).holdings() or {}).get("variables")
            text = (
                f"cancelling: it has not yielded to the interrupt. In {patience - _WARN_S:.0f} s "
                f"the resident's process is ended{f', and with it {quoted(kept)}' if kept else ''}"
            )
            requests.write_notice(job.folder, 1, Phase.DOOMED, text)
