"""A cell that ran out of time or memory, and is run again with more, starts from its job's checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nbexec.cells.kernel.rejoining import follows_on
from nbexec.cells.messages import CellInput
from nbexec.client import proofs, search
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError
from nbexec.store import JobFolder, Store, steps
from nbexec.worker.reuse import Purpose

_LIMITS = ("time", "mem")
_MAY_DIFFER = (*_LIMITS, "steps", "name", "after", "hold", "given", "refresh", "idle", "notify", "keep_going")


class Resumption(NamedTuple):
    checkpoints: Sequence[str | None] = ()  # one for each item
    note: str = ""


def find(store: Store, work: str, items: str, sent: CellInput, options: Options) -> Resumption:
    """Look at the cell's last job. `work` is as in a `Basis`, and `items` is the digest of a sweep's."""
    with contextlib.suppress(NbexecError):  # it has been cleaned up
        for first in map(store.folder, () if options.refresh else store.index.find(work)[:1]):
            if first.record.meta.items != items or not _has_more(options, first):
                break
            sweep = first.record.group
            folders = [job.folder for job in search.find(sweep["id"]).jobs] if sweep else [first]
            if not any(checkpoints := [*map(_checkpoint, folders)]):
                break
            which = "the items of its last sweep that were cut short" if sweep else f"job {first.id}"
            proof = proofs.for_submit(store, options)
            objections = (
                proof.objection(each, Purpose.RESUME) for each in itertools.compress(folders, checkpoints)
            )
            why = next(filter(None, objections), "") if follows_on(first, sent) else "its inputs have changed"
            if why:
                return Resumption((), f"Starts afresh, not from the checkpoint of {which}: {why}.")
            return Resumption(checkpoints, f"Resumes from the checkpoint of {which}.")
    return Resumption()


def _has_more(options: Options, old: JobFolder) -> bool:
    """Tell whether only its limits differ, and are higher. With none given, a job had the default."""
    given = old.read_environment()
    then = Options.from_record(
        old.record.backend, old.record.options, env=given.env, setup=tuple(given.setup)
    )
    if any(
        (value or None) != (getattr(options, key) or None)
        for key, value in vars(then).items()
        if key not in _MAY_DIFFER
    ):
        return False
    had, has = steps.at_last_step(old.record.options), steps.at_last_step(vars(options))
    if (scan := old.scan()).outcome and 0 < scan.attempts < scan.attempt:  # it never got its next step
        had = dict(old.allowance(scan.attempts).options)
    pairs = [(had.get(key), has[key]) for key in _LIMITS]
    changed = [(before, now) for before, now in pairs if before != now]
    return bool(changed) and all((now or math.inf) > (before or 0) for before, now in changed)


def _checkpoint(folder: JobFolder) -> str | None:
    """Return that of an ended job whose last run was cut short, also if no further attempt could start."""
    scan = folder.scan()
    outcome = scan.outcome and folder.outcome_of(scan.attempts or 1)
    was_cut_short = outcome and outcome.cause and outcome.cause.retryable
    return folder.last_checkpoint(outcome.attempt) if outcome and was_cut_short else None
