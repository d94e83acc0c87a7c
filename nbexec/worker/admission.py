"""Decides whether a process that was started for a job may run it, so each attempt runs at most once."""

from __future__ import annotations

import os
import time

from nbexec.states import Cause
from nbexec.store import JobFolder, Outcome, files, open_store
from nbexec.store.attempt_files import STOPPED
from nbexec.store.dependencies import readiness
from nbexec.system import processes

_DISK_PATIENCE_S = 20.0


def open_folder(path: str) -> JobFolder:
    jobs, job_id = os.path.split(os.path.abspath(path))  # STORE/jobs/ID
    store = open_store(os.path.dirname(jobs))
    store.clients.pinning = False
    store.check()
    return store.folder(job_id)


def admit(folder: JobFolder, token: str = "", patience: float = 0.0) -> int | None:
    """Start the job's next attempt and return its number, or None if this process must not run it.

    `token` names the launch. `patience` is how long to wait for the outcome of an upstream job, which
    a scheduler may know of before a shared disk shows it.
    """
    began = time.monotonic()
    # To give up costs as much as the job has run, so it waits that long.
    files.patience_s = lambda: max(_DISK_PATIENCE_S, time.monotonic() - began)
    while True:
        scan = folder.scan()
        if scan.outcome:
            return None
        if not scan.started:
            break
        earlier = folder.start_of(scan.attempt) or {}
        if not token or earlier.get("token") != token or processes.alive(earlier):
            return None  # another launch has it
        # The scheduler started this very launch again. That is a retry, which must have been asked for.
        reason = "the scheduler stopped it and started it again, as after a preemption or a node failure"
        folder.conclude(scan.attempt, Outcome.stopped(Cause.PREEMPTED, reason))
        if folder.scan().attempt > scan.attempt:
            carry_submission(folder, scan.attempt)
    waived = folder.waived()
    ready = not scan.held and _upstream_done(folder, scan.attempt, patience, waived)
    if ready and folder.mark_started(scan.attempt, token, waived):
        # Start first, look second; `cancel`, `hold` and `waive` write first and look second.
        now = folder.scan()
        if now.stop_asked:
            folder.request_cancel(STOPPED)
            now = now._replace(cancelling=True)
        is_replaced = now.waived and token in now.returned
        if not (now.outcome or now.cancelling or now.held or is_replaced or now.attempt != scan.attempt):
            return scan.attempt
        folder.withdraw_start(scan.attempt)
        if now.cancelling:
            folder.conclude(scan.attempt, folder.cancellation())
    if token:
        folder.mark_returned(token)
    return None


def carry_submission(folder: JobFolder, attempt: int) -> None:
    """Say that the attempt after this one has the same place in the backend."""
    submission = folder.submission(attempt) or {}
    if submission.get("native_id"):
        folder.note_submitted(attempt + 1, submission["native_id"], token=submission.get("token"))


def _upstream_done(folder: JobFolder, attempt: int, patience: float, waived: set[str]) -> bool:
    # A scheduler's dependency is not enough: Slurm counts a job that it has forgotten as a success.
    deadline = time.monotonic() + patience
    for upstream in (folder.store.folder(each) for each in folder.record.after if each not in waived):
        while (ready := readiness(upstream)) is False:
            if time.monotonic() >= deadline or folder.cancelling:
                return False
            time.sleep(0.2)
        if ready is not True:
            folder.conclude(attempt, ready)
            return False
    return True
