"""Makes a job's outcome and result of those of its ranks, and finds the rank that is to blame."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from nbexec.states import Cause, JobState
from nbexec.store import Notes, Outcome, Payload, files, job_kinds, requests
from nbexec.store.attempt_files import STOPPED
from nbexec.store.folder import RESULT
from nbexec.store.layout import format_ranks
from nbexec.store.ranks import SHARDS, RankFolder
from nbexec.system.processes import alive
from nbexec.worker import interrupts
from nbexec.worker.attempt import Attempt, Finish

# What gloo, NCCL, PyTorch's store and JAX say when another rank has gone.
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|remote process exited|ncclRemoteError"
    r"|communicator was aborted|DistNetworkError|gloo/transport|Gloo .*failed|coordination service",
    re.IGNORECASE,
)
_MPI_ADVICE = ". MPI could not start: add --mpi pmix, or the kind that this cluster's MPI needs"


def _is_interrupted(end: Outcome) -> bool:
    return end.state is JobState.CANCELLED or bool(end.error and end.error.get("interrupted"))


def is_own_fault(end: Outcome) -> bool:
    is_echo = _is_interrupted(end) or (end.error and _BROKEN_CONNECTION.search(end.reason))
    return end.state is JobState.FAILED and not is_echo


def vanished(running: Sequence[RankFolder], ends: Mapping[int, Outcome]) -> dict[int, Outcome]:
    """Blame one of the ranks that left no outcome when the launcher ended, or lost a rank."""
    if any(map(is_own_fault, ends.values())):
        return {}
    job, attempt = running[0].job, running[0].attempt
    if unstarted := [each for each in running if not each.start_of(attempt)]:
        return {unstarted[0].rank: job.failed_launch(None, "its launcher ended first")}
    suspects = [
        each for each in running if not each.stopping(attempt) and not alive(each.start_of(attempt) or {})
    ]
    numbers = [each.rank for each in suspects or running]
    others = f", as did {format_ranks(numbers[1:])}" if numbers[1:] else ""
    said = " ".join(job.read_launch_log(600).split())
    reason = f"it ended with no result{others}" + (f". Its launcher said: {said}" if said else "")
    return {numbers[0]: Outcome.stopped(Cause.LOST, reason)}


def join(
    attempt: Attempt,
    folders: Sequence[RankFolder],
    ends: Mapping[int, Outcome],
    stop: requests.Interrupt | None,
) -> Finish:
    for folder in folders:
        files.remove(folder.file(SHARDS, attempt.number))
    failed = [rank for rank, end in ends.items() if end.state is not JobState.DONE]
    blamed = _first_to_fail(folders, ends, failed, is_stopped=stop is not None) if failed else None
    outcome = dataclasses.replace(ends[blamed or 0], notes=_notes(ends, blamed), started=None, host=None)
    outcome.result, outcome.blobs, outcome.stopped_job = None, [], None
    is_stop = stop is not None and not any(map(is_own_fault, ends.values()))
    if blamed is not None:
        outcome.state = JobState.FAILED
        outcome.cause = Cause.EXCEPTION if outcome.cause is Cause.CANCELLED else outcome.cause
        if is_stop and outcome.error:
            outcome.error = {**outcome.error, "interrupted": "yes"}
        elif not is_stop:
            _name_the_rank(outcome, folders[blamed], ends[blamed].host)
        _show_error(attempt, folders[blamed], outcome, is_named=not is_stop)
    if stop and (len(ends) < len(folders) or any(end.notes.disturbed for end in ends.values())):
        outcome = interrupts.ended_by(stop, outcome, attempt.folder.id)
    if blamed is None and len(ends) < len(folders) and outcome.state is JobState.DONE:  # some never yielded
        outcome.state, outcome.cause = JobState.CANCELLED, Cause.CANCELLED
        outcome.reason, outcome.stopped_job = STOPPED, attempt.folder.id
    if attempt.folder.cancelling:
        return Finish(outcome=attempt.folder.cancellation())
    outcome.peak_memory = sum(end.peak_memory or 0 for end in ends.values()) or None
    outcome.cpu_seconds = sum(end.cpu_seconds or 0 for end in ends.values()) or None
    return Finish(_result(attempt, folders, ends, blamed, outcome), outcome=outcome)


def _first_to_fail(
    folders: Sequence[RankFolder], ends: Mapping[int, Outcome], failed: Sequence[int], *, is_stopped: bool
) -> int:
    def order(rank: int) -> tuple[bool, bool, float]:
        end = ends[rank]
        # After a stop, the interrupt is the cause, and rank 0's shows where the user's code stood.
        when = rank if is_stopped else folders[rank].left_at() or end.ended
        return not is_own_fault(end), _is_interrupted(end) != is_stopped, when

    return min(failed, key=order)


def _notes(ends: Mapping[int, Outcome], blamed: int | None) -> Notes:
    notes = Notes(drew=sorted({name for end in ends.values() for name in end.notes.drew}))
    if blamed is not None:
        notes = Notes(frames="") | ends[blamed].notes | notes | Notes(rank=blamed)
    return ends[0].notes | notes if 0 in ends else notes


def _name_the_rank(outcome: Outcome, folder: RankFolder, host: str | None) -> None:
    rank = f"rank {folder.rank}"
    if outcome.error:
        heading = f"On {rank} ({host}), which failed first:\n"
        outcome.error = {**outcome.error, "traceback": heading + outcome.error["traceback"]}
        outcome.reason = f"{rank}: {outcome.reason}"
        return
    tail = folder.read_log("stderr", folder.attempt, 1500).strip()
    outcome.reason = f"{rank}{' was lost' if outcome.cause is Cause.NODE else ''}: {outcome.reason}"
    if "MPI_Init" in tail:
        outcome.reason += _MPI_ADVICE
    if tail and folder.rank:  # rank 0's is the job's own, which is shown anyway
        outcome.error = {"type": "", "message": "", "traceback": f"The stderr of {rank} ends:\n{tail}"}


def _show_error(attempt: Attempt, folder: RankFolder, outcome: Outcome, *, is_named: bool) -> None:
    """Put the error on the card, in the place of whatever rank 0 raised when the others had gone."""
    shown = folder.shown_error(attempt.number)
    text = outcome.error["traceback"] if outcome.error else ""
    if shown and outcome.error and outcome.error["type"]:  # it has the colours of a notebook
        heading = text.partition("\n")[0] + "\n" if is_named else ""
        text = heading + shown
    lead = "" if outcome.error and outcome.error["type"] else f"{outcome.reason}\n"
    attempt.emit({"type": "error", "traceback": lead + text, "replaces": True})


def _result(
    attempt: Attempt,
    folders: Sequence[RankFolder],
    ends: Mapping[int, Outcome],
    blamed: int | None,
    outcome: Outcome,
) -> Payload | None:
    parts = [folder.read_result(ends[folder.rank]) if folder.rank in ends else None for folder in folders]
    if blamed is not None and parts[blamed] is None:
        return None
    datas = [part.data if part else None for part in parts]
    if (data := job_kinds.of(attempt.record).join_results(datas, blamed, outcome.error)) is None:
        return None
    for folder in folders:
        files.remove(folder.file(RESULT, attempt.number))
    return Payload(data, tuple(dict.fromkeys(blob for part in parts if part for blob in part.blobs)))
