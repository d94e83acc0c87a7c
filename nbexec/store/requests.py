"""The files through which a client reaches a running job, and what the job says of itself meanwhile.

A stop is a byte added to `stop`, which the job's monitor turns into a signal. A question is a file that the
job itself answers with another. Whoever asked removes both.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

from nbexec.store import files
from nbexec.store.attempt_files import NOTICE, STOP
from nbexec.store.folder import JobFolder

QUESTION = re.compile(r"question-([0-9a-f]{16})")
ANSWER = re.compile(r"answer-[0-9a-f]{16}")
_INTERRUPT = "interrupt.json"


#: For a peek. Each name is a module and an attribute or "", or a table of paired objects and a key in it.
Aliases = dict[str, tuple[str, str | int]]


class Phase(str, Enum):
    STOPPING = "stopping"  # the signal is on its way
    UNYIELDING = "unyielding"  # and has been for long
    INTERRUPTED = "interrupted"  # the code has got it
    SAVING = "saving"  # the code has ended, after an interrupt
    PAUSED = "paused"  # at a breakpoint
    DOOMED = "doomed"  # it does not yield, so its resident is about to be ended
    STAYING = "staying"  # a resident that was idle or released could not save its variables
    ENDING = "ending"  # a resident takes no more jobs


class Notice(NamedTuple):
    phase: str = ""
    text: str = ""


class Interrupt(NamedTuple):
    """The monitor writes this before it signals the job."""

    stops: int = 0  # how many requests it has acted on
    timeout: str = ""  # the outcome's reason, once the time is up


def look_interval(folder: JobFolder) -> float:
    """Return the seconds between two looks for requests. A cluster's disk serves thousands of jobs."""
    return 0.1 if folder.record.backend == "local" or "resident" in folder.record.options else 1.0


def is_reachable(folder: JobFolder, attempt: int) -> bool | None:
    """Tell whether an attempt sees this folder. It is None before the start."""
    return (folder.start_of(attempt) or {}).get("reachable")


def request_stop(folder: JobFolder, times: int = 1) -> None:
    files.append(folder.file(STOP), b"." * times)


def stops(folder: JobFolder) -> int:
    return len(files.read_text(folder.file(STOP)))


def write_interrupt(folder: JobFolder, attempt: int, interrupt: Interrupt) -> None:
    files.publish(folder.file(_INTERRUPT, attempt), [files.encode(interrupt._asdict())])


def read_interrupt(folder: JobFolder, attempt: int) -> Interrupt | None:
    note = files.read_note(folder.file(_INTERRUPT, attempt))
    return Interrupt(note.get("stops", 0), note.get("timeout", "")) if note else None


def write_notice(folder: JobFolder, attempt: int, phase: Phase, text: str, **facts: Any) -> None:
    files.publish_note(folder.file(NOTICE, attempt), {"phase": phase.value, "text": text, **facts})


def read_notice(folder: JobFolder, attempt: int) -> Notice:
    note = files.read_note(folder.file(NOTICE, attempt)) or {}
    return Notice(str(note.get("phase", "")), str(note.get("text", "")))


def clear_notice(folder: JobFolder, attempt: int) -> None:
    files.remove(folder.file(NOTICE, attempt))


def stack_path(folder: JobFolder, attempt: int) -> str:
    """Return where `faulthandler` writes, for a job that cannot answer."""
    return folder.file("stack", attempt)


def ask(folder: JobFolder, question: dict[str, Any], token: str = "") -> str:
    token = token or os.urandom(8).hex()
    files.publish(folder.file(f"question-{token}"), [files.encode(question)])
    return token


def questions(folder: JobFolder, names: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
    """Return the open questions by their tokens. `names` is a listing of the folder, if one is at hand."""
    found = {}
    for match in filter(None, map(QUESTION.fullmatch, names or files.names_in(folder.path))):
        with contextlib.suppress(FileNotFoundError, ValueError):
            found[match[1]] = json.loads(files.read_private(folder.file(match[0])))
    return found


def answer(folder: JobFolder, token: str, data: bytes) -> None:
    if os.path.exists(folder.file(f"question-{token}")):  # else the asker has given up
        files.publish(folder.file(f"answer-{token}"), [data])
        files.remove(folder.file(f"question-{token}"))


def refuse_peek(folder: JobFolder, token: str, why: str) -> None:
    error = {"type": "RuntimeError", "message": why, "traceback": ""}
    answer(folder, token, pickle.dumps((None, (None, error)), 5))


def read_answer(folder: JobFolder, token: str) -> bytes | None:
    name = f"answer-{token}"
    return files.read_private(folder.file(name)) if name in files.names_in(folder.path) else None


def withdraw(folder: JobFolder, token: str) -> None:
    files.remove(folder.file(f"question-{token}"))
    files.remove(folder.file(f"answer-{token}"))
