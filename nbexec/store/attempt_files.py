"""The markers and logs in a job's folder. They are read and written with no need of its record or store."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Collection
from typing import Any

from nbexec.states import Cause, JobState
from nbexec.store import files
from nbexec.store.records import Outcome

# In a folder, each of these names comes after the attempt's number.
START = "start.json"
STOPPING = "stopping"
LEFT = "left.json"  # a rank's code has ended
OVER = "over"  # the ranks that still run are to end now
NOTICE = "notice.json"
CHECKPOINT = "checkpoint"
TRACE = "trace.json"
OUTCOME = "outcome.json"

HOLD = "hold"
STOP = "stop"
CANCEL = "cancel"
INTERRUPTED = "interrupted"
RETURNED = "returned-"
WAIVED = "waived"
REPLACED = "replaced"
DELIVERED = "delivered"
DROPPED = "dropped"
PINNED = "pinned"

STOPPED = "stopped by the user"
RELEASED = "released by the user"  # said of a resident
_LISTING_S = 1.0


class JobFiles:
    def __init__(self, job_id: str, path: str) -> None:
        self.id, self.path = job_id, path
        self._next_listing = time.monotonic() + _LISTING_S

    def file(self, name: str, attempt: int | None = None) -> str:
        return f"{self.path}/{name}" if attempt is None else f"{self.path}/{attempt}.{name}"

    # Markers

    def set_held(self, held: bool) -> None:
        (files.append if held else files.remove)(self.file(HOLD))

    def request_cancel(self, reason: str = "") -> None:
        """Ask for the job's end. Look for a start only afterwards: a worker starts, and then looks here."""
        files.publish_once(self.file(CANCEL), reason.encode(errors="replace"))

    def withdraw_cancel(self) -> None:
        """Take back the request. Only a resident may turn one down."""
        files.remove(self.file(CANCEL))

    def cancellation(self) -> Outcome:
        reason = files.read_text(self.file(CANCEL)) or self._plain_cancel()
        stopped_job = self.id if reason == STOPPED else None
        return Outcome(JobState.CANCELLED, Cause.CANCELLED, reason, stopped_job=stopped_job)

    def _plain_cancel(self) -> str:
        """Word a request that gives no reason. Only an empty one can be made on a full disk."""
        return "cancelled by the user"

    @property
    def cancelling(self) -> bool:
        path = self.file(CANCEL)
        if time.monotonic() > self._next_listing:  # a monitor asks often, and its host may cache the answer
            self._next_listing = time.monotonic() + _LISTING_S
            return files.reveal(path)
        return os.path.exists(path)

    def waive(self, job_ids: Collection[str]) -> None:
        """Let the job start without these upstream jobs, however they end."""
        if job_ids:
            files.append(self.file(WAIVED), "".join(f"{job_id}\n" for job_id in job_ids).encode())

    def set_interrupted(self, interrupted: bool) -> None:
        (files.append if interrupted else files.remove)(self.file(INTERRUPTED))

    def mark_returned(self, token: str) -> None:
        """Say that this launch leaves the job for another, as when it found the job held or waiting."""
        files.append(self.file(RETURNED + token))

    def mark_stopping(self, attempt: int) -> None:
        """Say that the attempt is being ended. What it returns from now on is no result."""
        files.append(self.file(STOPPING, attempt))

    def stopping(self, attempt: int) -> bool:
        return os.path.exists(self.file(STOPPING, attempt))

    def mark_delivered(self) -> None:
        """Say that the result has reached the user, so clean-up may drop it in time."""
        with contextlib.suppress(OSError):  # a read-only or full store only keeps the result longer
            files.append(self.file(DELIVERED))

    def mark_replaced(self, job_id: str) -> None:
        """Say that another job has taken this one's place in its sweep."""
        with contextlib.suppress(OSError):
            files.publish(self.file(REPLACED), [job_id.encode()])

    def set_pinned(self, pinned: bool) -> None:
        (files.append if pinned else files.remove)(self.file(PINNED))

    @property
    def pinned(self) -> bool:
        return os.path.exists(self.file(PINNED))

    @property
    def delivered(self) -> bool:
        return os.path.exists(self.file(DELIVERED))

    @property
    def dropped(self) -> bool:
        return os.path.exists(self.file(DROPPED))

    # What it says while it runs

    def log_path(self, stream: str, attempt: int) -> str:
        return self.file(stream, attempt)

    def shown_error(self, attempt: int) -> str | None:
        """Return the last traceback that an attempt has shown, with its colours."""
        for line in reversed(files.read_text(self.events_path(attempt), 400_000).splitlines()):
            if line.startswith('{"type": "error"'):
                with contextlib.suppress(ValueError):  # it is still being written
                    return str(json.loads(line)["traceback"])
        return None

    def events_path(self, attempt: int) -> str:
        return self.file("events", attempt)

    @property
    def launch_log(self) -> str:
        """Name the file for what `setup`, the interpreter and the scheduler print outside the job's code."""
        return self.file("launch.log")

    def read_log(self, stream: str, attempt: int, tail: int | None = None) -> str:
        return files.read_text(self.log_path(stream, attempt), tail)

    def read_launch_log(self, tail: int | None = None) -> str:
        return files.read_text(self.launch_log, tail)

    def remark(self, text: str) -> None:
        """Tell the user something that came up outside the job's code. It is in `stderr` too."""
        if text not in self.remarks():
            files.append(self.file("remarks"), files.encode(text) + b"\n")
            files.append(self.launch_log, os.fsencode(f"nbexec: {text}\n"))

    def remarks(self) -> list[str]:
        return [json.loads(line) for line in files.read_text(self.file("remarks")).split("\n")[:-1]]

    def write_progress(self, attempt: int, progress: dict[str, Any]) -> None:
        files.publish_note(self.file("progress.json", attempt), progress)

    def write_usage(self, attempt: int, usage: dict[str, Any]) -> None:
        files.publish_note(self.file("usage.json", attempt), usage)

    def checkpoint_path(self, attempt: int) -> str:
        return self.file(CHECKPOINT, attempt)

    def inherit_checkpoint(self, path: str) -> None:
        files.copy(path, self.checkpoint_path(0))
