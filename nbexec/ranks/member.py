"""A launcher runs this once for each rank. It is that rank's shepherd."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from nbexec.job_context import randomness
from nbexec.job_context.tracking.tracker import when_imported
from nbexec.ranks import launching, liveness
from nbexec.serialization.adapters import LIBRARIES, library_file, tell_libraries
from nbexec.states import Cause, JobState
from nbexec.store import Outcome, requests
from nbexec.store.attempt_files import OUTCOME
from nbexec.store.ranks import RankFolder
from nbexec.system import processes
from nbexec.system.threads import start_thread
from nbexec.worker import interrupts, run, shepherd, streams
from nbexec.worker.admission import open_folder
from nbexec.worker.hooks import Hooks

LINGER_S = 5.0  # for the exit handlers of a job that has ended
_SERVES_S = 10.0
_LARGEST_CODE = 1 << 20


def main(argv: Sequence[str]) -> int:
    path, number, hooks_module, which = argv
    job, attempt = open_folder(path), int(number)
    rank = int(which if which.isdecimal() else next(filter(None, map(os.environ.get, which.split(",")))))
    folder, plan = RankFolder(job, attempt, rank), launching.read_plan(job, attempt)
    os.environ.update(launching.variables(job, attempt, plan, rank))
    streams.prepare()
    interrupts.defer()
    if not folder.mark_started(attempt):
        print(
            f"nbexec: rank {rank} was started twice. This launcher does not number its tasks.",
            file=sys.stderr,
        )
        return run.NOT_DONE
    watches_leader = (
        os.environ["LOCAL_RANK"] == "0" and job.start_of(attempt) and not _is_beside_leader(folder)
    )

    def hooks() -> Hooks:
        start_thread("nbexec-job", functools.partial(_end_with_the_job, folder))
        if watches_leader:
            start_thread("nbexec-leader", functools.partial(_watch_leader, folder, plan))
        return _RankHooks(folder, shepherd.hooks_of(hooks_module, job))

    shepherd.supervise(folder, attempt, functools.partial(run_rank, folder), hooks)
    while watches_leader and not (_is_over(folder) or folder.stopping(attempt)):
        time.sleep(0.2)  # its rank may have failed because the leader's node is dead
    return 0 if folder.outcome_of(attempt) else run.NOT_DONE


class _RankHooks(Hooks):
    def __init__(self, folder: RankFolder, scheduler: Hooks) -> None:
        super().__init__(folder)
        self._scheduler = scheduler

    def explain_death(self, outcome: Outcome) -> Outcome:
        return self._scheduler.explain_death(outcome)


def run_rank(folder: RankFolder) -> NoReturn:
    """Run the job's code in the rank's own process."""
    attempt = folder.attempt
    randomness.set_rank(folder.rank, folder.record.meta.seeded)
    interrupts.on_start.append(functools.partial(tell_libraries, "before_rank"))
    interrupts.on_end += [
        functools.partial(tell_libraries, "after_rank", folder),
        lambda _: folder.mark_left(time.time()),
    ]
    for library in LIBRARIES:
        when_imported(library, functools.partial(_prepare_library, folder, library))
    code = run.execute(folder, attempt)
    outcome = folder.outcome_of(attempt)
    is_done = bool(outcome and outcome.state is JobState.DONE)
    mpi = sys.modules.get("mpi4py.MPI")
    in_mpi = bool(mpi and mpi.Is_initialized() and not mpi.Is_finalized())
    # Rank 0 serves the others' rendezvous. And MPI would kill them all at one's exit, before they have saved.
    deadline = time.monotonic() + (_SERVES_S if is_done else float("inf"))
    while (folder.rank == 0 if is_done else in_mpi) and time.monotonic() < deadline and not _is_over(folder):
        time.sleep(requests.look_interval(folder) / 4)
    if not is_done:  # an exit handler would wait for the others, who wait for this rank
        os._exit(code)
    if mpi and in_mpi:
        mpi.Finalize()
    run.leave(code)


def _prepare_library(folder: RankFolder, library: str, module: object) -> None:
    if prepare := getattr(library_file(library), "in_rank", None):
        prepare(module, functools.partial(_mentions, folder))


def _mentions(folder: RankFolder, text: str) -> bool:
    """Tell whether the job's source has this text: in its input, a sweep's blob or the user's modules."""
    blobs = folder.store.blobs
    small = (blobs.read(name) for name in folder.record.blobs if blobs.size(name) < _LARGEST_CODE)
    return not interrupts.has_begun and any(
        text.encode() in data for data in (folder.read_input().data, *small)
    )


def _is_beside_leader(folder: RankFolder) -> bool:
    return (folder.job.start_of(folder.attempt) or {}).get("host") == processes.HOST


def _is_over(folder: RankFolder) -> bool:
    with contextlib.suppress(OSError):
        return bool(folder.signs_of_the_end())
    return False


def _end_with_the_job(folder: RankFolder) -> None:
    while not _is_over(folder):
        time.sleep(requests.look_interval(folder))
    if folder.signs_of_the_end() == {OUTCOME} and folder.outcome_of(folder.attempt):
        time.sleep(LINGER_S)
    with contextlib.suppress(OSError):
        folder.request_cancel()


def _watch_leader(folder: RankFolder, plan: dict[str, Any]) -> None:
    job, attempt = folder.job, folder.attempt
    host, port = plan["address"], plan["ports"][2]
    if liveness.answers(host, port):
        liveness.await_death(host, port, functools.partial(job.read_usage, attempt))
        job.conclude(
            attempt, Outcome.stopped(Cause.NODE, f"rank 0 was lost: its node {host} stopped answering")
        )
