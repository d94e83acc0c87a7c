"""A job's own code can call these functions. Outside a job, none of them does anything."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from typing import Any

from nbexec.errors import StoreError
from nbexec.worker.attempt import Attempt

_EVERY_S = 0.2
_LONGEST_TEXT = 500
_REPEATED = (
    "nbexec: the global generator of {} is not where it was at this checkpoint, so its numbers may repeat. "
    "Keep a generator object, or that one's state, in the checkpoint."
)
_OWN_CHECKPOINT = (
    "nbexec: restore() gave the checkpoint that this very run saved; outside a job it gives its default. "
    "A job has one checkpoint, so call restore() once, and keep every loop's position in it."
)
_OF_RANK_0 = "nbexec: this rank saved no checkpoint, so restore() gave that of rank 0."

#: The position of the running call in a `map` batch. One item must not get another's checkpoint.
item: int | None = None


class _Progress:
    """Writes progress at most a few times a second, and never leaves the latest value unwritten."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unwritten: dict[str, Any] | None = None
        self.written_at = -math.inf
        self.timer: threading.Timer | None = None

    def report(self, note: dict[str, Any]) -> None:
        with self.lock:
            self.unwritten = note
            if (wait := self.written_at + _EVERY_S - time.monotonic()) <= 0:
                self.flush()
            elif self.timer is None:
                self.timer = threading.Timer(wait, self.flush)
                self.timer.daemon = True
                self.timer.start()

    def flush(self) -> None:
        with self.lock:
            note, self.unwritten, self.timer = self.unwritten, None, None
            if note is not None and (attempt := Attempt.current):
                self.written_at = time.monotonic()
                attempt.folder.write_progress(attempt.number, {**note, "time": time.time()})


_progress = _Progress()
os.register_at_fork(after_in_child=_progress.__init__)  # type: ignore[misc]
flush_progress = _progress.flush


def report(note: dict[str, Any]) -> None:
    """Write a note of progress. It must be ready for JSON, and may have more keys than `progress` gives."""
    if Attempt.current:
        _progress.report(note)


def progress(done: float, total: float | None = None, text: str = "") -> None:
    """Say how far this job has got. It is cheap enough to call in an inner loop."""
    if Attempt.current:
        report({"done": as_number(done) or 0, "total": as_number(total), "text": str(text)[:_LONGEST_TEXT]})


def as_number(value: Any) -> float | None:
    """JSON has no infinity and no NaN, so these become None."""
    number = math.nan if value is None else float(value)
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def checkpoint(state: Any) -> None:
    """Save `state`, for `restore` to give back if this job runs again."""
    if attempt := Attempt.current:
        from nbexec.store import rank_checkpoints
        from nbexec.worker import checkpoints, watch

        folder = attempt.folder
        watch.save()  # whoever goes on from here must know what the state was made of
        if folder.rank is None:
            checkpoints.save(folder.checkpoint_path(attempt.number), item, state)
        else:
            checkpoints.save(rank_checkpoints.next_path(folder.path), item, state)


def restore(default: Any = None) -> Any:
    """Return the state of this job's last `checkpoint`, or `default` if there is none."""
    if (attempt := Attempt.current) is None:
        return default
    from nbexec.job_context import randomness
    from nbexec.store import rank_checkpoints
    from nbexec.worker import checkpoints

    folder = attempt.folder
    own = (
        folder.checkpoint_path(attempt.number)
        if folder.rank is None
        else rank_checkpoints.latest(folder.path)
    )
    if found := checkpoints.load(own, item):
        print(_OWN_CHECKPOINT, file=sys.stderr)
        return found.state
    job = getattr(folder, "job", folder)
    damage = None
    for number in range(attempt.number - 1, -1, -1):
        try:
            found = checkpoints.load(job.checkpoint_path(number), item, folder.rank or 0)
        except checkpoints.Damaged as error:
            damage = error
            if folder.rank is not None:  # the others may have theirs, and all must go on from one step
                break
            continue
        if found:
            if damage:
                print(f"nbexec: {damage} restore() gave the one before it.", file=sys.stderr)
            if not found.is_own:
                print(_OF_RANK_0, file=sys.stderr)
            elif moved := [n for n, at in randomness.positions().items() if found.positions.get(n, at) != at]:
                print(_REPEATED.format(" and ".join(moved)), file=sys.stderr)
            return found.state
    if damage:
        raise StoreError(f"{damage} Remove that file to start afresh.")
    return default
