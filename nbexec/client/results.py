"""From a finished job's folder to its value or its exception."""

from __future__ import annotations

from types import TracebackType
from typing import Any

from nbexec import boot, job_kinds
from nbexec.errors import JobFailed, JobLost, JobTimeout
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome


def load(folder: JobFolder, outcome: Outcome) -> Any:
    kind = job_kinds.of(folder.record)
    if outcome.state is JobState.DONE or outcome.result or (outcome.error and kind.result_is_output):
        return kind.load_result(folder)
    raise failure(folder, outcome)


def failure(folder: JobFolder, outcome: Outcome) -> JobFailed:
    """The error for a job that has no exception of its own to give."""
    tries = f" after {outcome.attempt} attempts" if outcome.attempt > 1 else ""
    lines = [f"Job {folder.record.name!r} ({folder.id}) failed{tries}: {outcome.reason.rstrip('.')}."]
    if outcome.error and outcome.error["traceback"]:
        lines.append(outcome.error["traceback"])
    elif tail := folder.read_log("stderr", outcome.attempt, tail=1500).strip():
        lines += ["Its stderr ends:", tail]
    if outcome.cause is Cause.LOST:
        lines.append("`job.resubmit()` runs it again, or picks up its result if that has arrived since.")
    error = {Cause.TIMEOUT: JobTimeout, Cause.LOST: JobLost}.get(outcome.cause or Cause.EXIT, JobFailed)
    return error("\n".join(lines))


def remote_frames(error: BaseException) -> TracebackType | None:
    """The traceback without the frames that only loaded it."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(boot.FOLDER):
        trace = trace.tb_next
    return trace
