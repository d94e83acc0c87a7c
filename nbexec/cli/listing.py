"""Lays out jobs as a table for a terminal."""

from __future__ import annotations

import collections
import functools
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nbexec.client import history
from nbexec.client.job import Job, open_job
from nbexec.client.lookup import as_seen
from nbexec.store import Blobs, JobFolder, Store, cleanup, job_kinds
from nbexec.system.units import format_duration, format_size, shorten

_HEADINGS = ("ID", "NAME", "STATE", "BACKEND", "SUBMITTED", "RAN", "SIZE", "REASON")
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")
_WIDEST_NAME, _LONGEST_REASON = 40, 500
_TELLING_FIRST = ("running", "queued", "waiting", "held", "failed", "cancelled", "done")  # of a sweep's items


class Row(NamedTuple):
    created: float
    id: str
    name: str
    service: str  # its kind, if it is a pilot or a resident
    state: str
    backend: str
    started: float | None
    ended: float
    own_size: int  # of its folder
    blobs: Sequence[str]
    mark: str  # pinned, or dropped
    reason: str
    sweep: tuple[str, str, int, int] | None = None  # its id and name, this item's index, and its size

    @property
    def sweep_name(self) -> str | None:
        return self.sweep[1] if self.sweep else None


def plain(text: object) -> str:
    """Return one line, with nothing in it that a terminal would obey."""
    return str(text).translate(_CONTROLS).encode(errors="backslashreplace").decode()


def table(jobs: Sequence[Row]) -> str:
    minute = functools.cache(lambda number: time.strftime("%b %d %H:%M", time.localtime(60 * number)))
    size_of = functools.cache(Blobs.size)
    rows = [_HEADINGS]
    rows += (
        (
            job.id,
            shorten(plain(job.name), _WIDEST_NAME) + (job.service and f" ({job.service})"),
            job.state,
            job.backend,
            minute(job.created // 60),
            format_duration(job.ended - job.started) if job.started else "",
            format_size(job.own_size + sum(map(size_of, job.blobs))),
            "; ".join(filter(None, (job.mark, job.reason))),
        )
        for job in jobs
    )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    room = max(30, shutil.get_terminal_size().columns - sum(widths) - 14) if sys.stdout.isatty() else 200
    lines = ("  ".join([*map(str.ljust, row, widths), shorten(row[-1], room)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def row_of(folder: JobFolder) -> Row:
    record, scan, kind = folder.record, folder.scan(), job_kinds.of(folder.record)
    outcome, group, is_dropped = scan.outcome, record.group, folder.dropped
    seen = outcome if outcome and not kind.is_service else as_seen(open_job(folder))
    reason = seen.reason or ("from the cache" if record.cached_from else "")
    if kind.keeps_variables and not reason:
        variables = as_seen(open_job(folder)).variables
        sizes = ", ".join(f"{name} ({format_size(each['size'])})" for name, each in variables.items())
        reason = sizes and f"holds {sizes}"
    return Row(
        record.created,
        record.id,
        record.name,
        record.kind if kind.is_service else "",
        seen.state.value,
        plain(record.backend) + (f"@{plain(record.replica.host)}" if record.replica.host else ""),
        folder.when_and_where(scan)[0],
        outcome.ended if outcome else time.time(),
        cleanup.size_of_folder(folder.path),
        [] if is_dropped else list({*record.blobs, *(outcome.blobs if outcome else ())}),
        "; ".join(["pinned"] * folder.pinned + ["values dropped"] * is_dropped),
        shorten(plain(reason), _LONGEST_REASON),
        (group["id"], group["name"], group["index"], group["size"]) if group else None,
    )


def rows(store: Store, problems: list[str], catch_up: Callable[[Sequence[Job]], None]) -> list[Row]:
    """Return a row for each job, oldest first."""
    found = map(Row._make, history.rows(store, "2", row_of, problems, catch_up))
    return sorted(found, key=lambda row: row.created)


def without_replaced(rows: Sequence[Row]) -> list[Row]:
    """Leave out the items of sweeps whose places retries have taken."""
    latest = {(row.sweep[0], row.sweep[2]): row for row in rows if row.sweep}
    return [row for row in rows if not row.sweep or latest[row.sweep[0], row.sweep[2]] is row]


def folded(rows: Sequence[Row]) -> list[Row]:
    """Make one row of each sweep's items, unless only one is among these."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.sweep[0] if row.sweep else row.id].append(row)
    return [*map(_joined, groups.values())]


def _joined(items: Sequence[Row]) -> Row:
    first = items[0]
    if not first.sweep or len(items) == 1:
        return first
    sweep_id, name, _, size = first.sweep
    counts = collections.Counter(row.state for row in items)
    states = [state for state in _TELLING_FIRST if counts[state]]
    told = f"{len(items)} of " * (len(items) < size) + f"{size} items: "
    told += ", ".join(f"{counts[state]} {state}" for state in reversed(states))
    failure = next((row.reason for row in items if row.state == "failed"), "")
    marks = collections.Counter(row.mark for row in items if row.mark)
    return first._replace(
        id=sweep_id,
        name=name,
        state=states[0],
        started=min((row.started for row in items if row.started), default=None),
        ended=max(row.ended for row in items),
        own_size=sum(row.own_size for row in items),
        blobs=list({blob for row in items for blob in row.blobs}),
        mark="; ".join(mark if count == len(items) else f"{mark} ({count})" for mark, count in marks.items()),
        reason=told + (failure and f". {failure}"),
    )
