"""A cell that ran out of time or memory, and is run again with more, starts from its job's checkpoint."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from nbexec.cells.kernel.rejoining import follows_on
from nbexec.cells.messages import CellInput
from nbexec.client import search
from nbexec.errors import NbexecError
from nbexec.options import Options
from nbexec.store import JobFolder, Store

LIMITS = ("time", "mem")


class Resumption(NamedTuple):
    checkpoints: Sequence[str | None] = ()  # one for each item
    note: str = ""


def find(store: Store, key: str, sent: CellInput, options: Options) -> Resumption:
    """`key` is of the cell's code and of all its options but the limits."""
    with contextlib.suppress(NbexecError):  # it has been cleaned up
        for first in map(store.folder, store.index.find(key)[:1]):
            if not _has_more(options, first):
                break
            sweep = first.record.group
            folders = [job.folder for job in search.find(sweep["id"]).jobs] if sweep else [first]
            if not any(checkpoints := [*map(_checkpoint, folders)]):
                break
            which = "the items of its last sweep that were cut short" if sweep else f"job {first.id}"
            if follows_on(first, sent):
                return Resumption(checkpoints, f"Resumes from the checkpoint of {which}.")
            return Resumption(
                (), f"Starts afresh, not from the checkpoint of {which}: its inputs have changed."
            )
    return Resumption()


def _has_more(options: Options, old: JobFolder) -> bool:
    """With no limit given, a job had the scheduler's default, which may be any."""
    pairs = [(old.record.options.get(key), getattr(options, key)) for key in LIMITS]
    changed = [(before, now) for before, now in pairs if before != now]
    return bool(changed) and all((now or math.inf) > (before or 0) for before, now in changed)


def _checkpoint(folder: JobFolder) -> str | None:
    outcome = folder.outcome()
    was_cut_short = outcome and outcome.cause and outcome.cause.retryable
    return folder.last_checkpoint(outcome.attempt) if outcome and was_cut_short else None
