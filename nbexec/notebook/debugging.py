"""Opens IPython's debugger on a failed job's frames, and joins the pdb of a job that is paused."""

from __future__ import annotations

import contextlib
import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbexec.client import questions, search, waiting
from nbexec.client.group import JobGroup, jobs_of
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError, StoreError
from nbexec.notebook.session import Session, title_of
from nbexec.serialization import cell_sources
from nbexec.serialization.exceptions import blamed
from nbexec.serialization.frames import Frames
from nbexec.store import JobFolder, current_store

_NEXT_PAUSE_S = 1.5  # after `continue`, a breakpoint that comes this soon gives the prompt back
_SAVING_S = 30  # code may also show a traceback and go on, so the wait for its frames has an end
_LAST = ("last_type", "last_value", "last_traceback", "last_exc")


def debugger(session: Session, usual: Callable[..., None], force: bool = False) -> None:
    """Open the latest error, in place of the shell's method that `%debug` and `%pdb` call."""
    if (force or session.shell.call_pdb) and (folder := _latest_failure(session)):
        post_mortem(session.shell, folder)
    else:
        usual(force)


def _latest_failure(session: Session) -> JobFolder | None:
    error, (seen, when) = getattr(sys, "last_value", None), session.last_error
    store, newer = current_store(), []
    waiting.block([job for job in list(watcher.tracked.values()) if _is_failing(job)], _SAVING_S)
    if error is None or id(error) == seen:  # else the running cell has only just raised it
        for folder in search.oldest_first(store):
            outcome = folder.outcome() if folder.record.client == store.client_id else None
            if outcome and outcome.error and (error is None or folder.ended_here_at() > when):
                newer.append(folder)
    return max(newer, key=JobFolder.ended_here_at) if newer else blamed(error) if error else None


def _is_failing(job: JobHandle) -> bool:
    """Tell whether a job has shown a traceback, and has yet to store the frames."""
    attempt = 0 if job.ended else job.folder.scan().attempts
    return bool(attempt) and job.folder.shown_error(attempt) is not None


def debug(shell: Any, target: Job | JobGroup) -> None:
    """Debug a job. Of a sweep, take the first item that is paused, or else the first that failed."""
    jobs = jobs_of(target)
    waiting.block([job for job in map(handle_of, jobs) if _is_failing(job)], _SAVING_S)
    if paused := next((job for job in jobs if handle_of(job).paused), None):
        join(paused)
    elif failed := next((j for j in jobs if j.done() and j.state != "done" and j.attempts), None):
        post_mortem(shell, handle_of(failed).folder)
    else:
        raise NbexecError(
            f"Nothing to debug: {title_of(target)} has not failed, and is not paused at a breakpoint(). "
            "`%jobs stack` and `%jobs peek` look into a job that is running."
        )


def post_mortem(shell: Any, folder: JobFolder) -> None:
    outcome, blobs, title = folder.outcome(), folder.store.blobs, f"job {folder.record.name!r} ({folder.id})"
    if not outcome or not outcome.error or not outcome.notes.frames:
        why = outcome.reason.partition("\n")[0].rstrip(".") if outcome else "it has not ended"
        raise NbexecError(f"There are no frames to debug in {title}: {why}.")
    try:
        frames = Frames.loads(blobs.read(outcome.notes.frames))
        sources, trace = frames.sources(blobs), frames.rebuild(blobs)
    except StoreError:
        raise NbexecError(f"The frames of {title} were dropped by clean-up. Run its code again.") from None
    print(f"The frames of {title}, with copies of their variables. {outcome.reason:.300}", flush=True)
    with _as_last_error(Exception(outcome.error["message"]).with_traceback(trace)), _showing(sources):
        shell.InteractiveTB.tb = None
        shell.InteractiveTB.debugger(force=True)


@contextlib.contextmanager
def _as_last_error(error: BaseException) -> Iterator[None]:
    before = {name: vars(sys)[name] for name in _LAST if name in vars(sys)}
    vars(sys).update(zip(_LAST, (type(error), error, error.__traceback__, error), strict=True))
    try:
        yield
    finally:
        for name in _LAST:
            del vars(sys)[name]
        vars(sys).update(before)


@contextlib.contextmanager
def _showing(sources: dict[str, str]) -> Iterator[None]:
    """Show the files as the job had them, though they may have been edited since."""
    cell_sources.install(sources)
    try:
        yield
    finally:
        for name in sources:
            linecache.cache.pop(name, None)


def join(job: Job) -> bool:
    """Talk to a paused job's debugger. Return whether the job went on."""
    handle = handle_of(job)
    try:
        while handle.paused:
            reply = questions.debug(handle, None)
            while reply.paused:
                said, _, prompt = reply.text.rpartition("\n")
                print(said, end="\n" if said else "", flush=True)
                reply = questions.debug(handle, input(prompt))
            print(reply.text, end="", flush=True)
            waiting.block([handle], _NEXT_PAUSE_S)
    except questions.JobEnded:
        pass
    except (KeyboardInterrupt, EOFError):
        print(f"Left the debugger. The {title_of(job)} is {job.reason or job.state}.")
        return False
    print(f"The {title_of(job)} {f'has ended: {job.state}' if job.done() else 'goes on'}.")
    return True
