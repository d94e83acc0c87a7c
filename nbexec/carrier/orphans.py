"""Ends the jobs that a carrier has left unfinished.

A pilot or a resident does so as it ends. If it is killed first, the next client that looks does. Only the
supervisor's jobs outlive their carrier: the next supervisor finds them in the inbox, and goes on with them.
"""

from __future__ import annotations

import dataclasses
import signal

from nbexec.states import JobState
from nbexec.store import JobFolder, Outcome
from nbexec.system import processes
from nbexec.worker.process_tree import ProcessTree


def kill(job: JobFolder) -> None:
    """End the processes that a job still has on this host."""
    scan = job.scan()
    if scan.started and not scan.outcome and processes.alive(who := job.start_of(scan.attempt) or {}):
        tree = ProcessTree(who["pid"])
        tree.send(signal.SIGKILL)
        tree.await_end()


def give_up(job: JobFolder, outcome: Outcome) -> None:
    """End a job for good: its carrier cannot give it the retries or the steps that it asked for."""
    if not job.exists():
        return
    scan = job.scan()
    if not scan.outcome:
        if scan.cancelling and outcome.state is not JobState.CANCELLED:
            outcome = job.cancellation()
        limits = job.allowance(scan.attempt).options
        record = dataclasses.replace(job.record, options={**limits, "retries": 0, "steps": {}})
        JobFolder(job.store, job.id, record).conclude(scan.attempt, dataclasses.replace(outcome))
    if "resident" in job.record.options and (final := job.outcome()) and final.result is None:
        job.mark_delivered()  # it cannot be resubmitted, so clean-up may drop its inputs
