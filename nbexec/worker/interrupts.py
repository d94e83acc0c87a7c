"""Lets SIGINT reach a job's own code and nothing else, so that a stop never spoils loading or saving."""

from __future__ import annotations

import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from nbexec import boot
from nbexec.states import Cause, JobState
from nbexec.store import Notes, Outcome, requests
from nbexec.store.attempt_files import STOPPED
from nbexec.store.requests import Interrupt, Phase
from nbexec.worker.attempt import Attempt

T = TypeVar("T")
_AGAIN_S = 0.05

_running: tuple[Attempt, int] | None = None  # with the id of its process
_came: Interrupt | None = None  # while the code ran
_is_owed = False  # Python has dropped an interrupt, and it is yet to come again
has_begun = False
was_disturbed = False  # by an interrupt or a debugger, so its result is none for the cache
on_start: list[Callable[[], object]] = []  # called just before the code begins
on_end: list[Callable[[Any], object]] = []  # called once the code has ended, with its value or exception


def defer() -> None:
    """Take over SIGINT, before the attempt starts. An interrupt that comes early is found in the folder."""
    signal.signal(signal.SIGINT, _on_signal)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _on_unraisable


def _on_unraisable(event: Any) -> None:
    """Python drops an interrupt in a `__del__` or a fork handler, as a DataLoader has. So it comes again."""
    global _is_owed
    if event.exc_type is KeyboardInterrupt and _running and _running[1] == os.getpid():
        _is_owed = True
        threading.Timer(_AGAIN_S, _interrupt_again, [_running]).start()
    else:
        sys.__unraisablehook__(event)


def _interrupt_again(running: object) -> None:
    if _running is running:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _on_signal(signum: int, frame: FrameType | None) -> None:
    global _is_owed
    if _running and not (frame and frame.f_code is run.__code__):
        _is_owed = False
        if _running[1] == os.getpid():
            acknowledge()
        raise KeyboardInterrupt


def reset() -> None:
    """Forget the last job, as a resident does before each."""
    global _came, _is_owed, has_begun, was_disturbed
    _came, _is_owed, has_begun, was_disturbed = None, False, False, False


def is_running() -> bool:
    return _running is not None


def has_own_handler() -> bool:
    return signal.getsignal(signal.SIGINT) is not _on_signal


def acknowledge() -> None:
    if running := _running:
        folder, number = running[0].folder, running[0].number
        if requests.read_notice(folder, number).phase in (Phase.STOPPING, Phase.UNYIELDING):
            requests.write_notice(folder, number, Phase.INTERRUPTED, "interrupted, and still running")


def run(attempt: Attempt, code: Callable[[], T]) -> T:
    global _running, _came, was_disturbed
    ending: Any = None
    try:
        ending = value = _enter(attempt, code)
        return value
    except BaseException as error:
        ending = error
        raise
    finally:
        _running = None
        defer()
        while on_end:
            on_end.pop()(ending)
        del ending  # or this frame would be in a cycle with the exception
        if attempt.record.options.get("gpus") and "resident" not in attempt.record.options:
            boot.load("nbexec.worker.gpu_use").note_last_look(attempt.folder, attempt.number)
        _came = requests.read_interrupt(attempt.folder, attempt.number)
        if _came:
            was_disturbed = True
            requests.write_notice(
                attempt.folder, attempt.number, Phase.SAVING, "interrupted: saving its work"
            )


def _enter(attempt: Attempt, code: Callable[[], T]) -> T:
    from nbexec.serialization.adapters import tell_libraries  # only now: a shepherd needs no pickling

    global _running, has_begun
    _running, has_begun = (attempt, os.getpid()), True
    if requests.read_interrupt(attempt.folder, attempt.number):
        raise KeyboardInterrupt
    while on_start:
        on_start.pop()()
    tell_libraries("before_code", attempt.record.options)
    return code()


def has_come(attempt: Attempt) -> bool:
    return requests.read_interrupt(attempt.folder, attempt.number) is not None


def amend(attempt: Attempt, outcome: Outcome) -> Outcome:
    """Return the outcome as it stands after a stop or a time limit, if one came while the code ran."""
    if was_disturbed:
        outcome = dataclasses.replace(outcome, notes=outcome.notes | Notes(disturbed=True))
    if _is_owed and outcome.error:  # its children got the interrupt, and their end came first
        outcome = dataclasses.replace(outcome, error={**outcome.error, "interrupted": "yes"})
    return outcome if _came is None else ended_by(_came, outcome, attempt.folder.id)


def ended_by(interrupt: Interrupt, outcome: Outcome, job_id: str) -> Outcome:
    if interrupt.timeout:
        return dataclasses.replace(
            outcome, state=JobState.FAILED, cause=Cause.TIMEOUT, reason=interrupt.timeout
        )
    if outcome.error and outcome.error.get("interrupted"):
        state, cause = JobState.CANCELLED, Cause.CANCELLED
        return dataclasses.replace(outcome, state=state, cause=cause, reason=STOPPED, stopped_job=job_id)
    return outcome
