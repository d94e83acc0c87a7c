"""Lays out jobs as text for a terminal."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.client.lookup import as_seen
from nbexec.store import Store, files, job_kinds
from nbexec.store.folder import RECORD
from nbexec.system.units import format_duration, format_size, shorten

_HEADINGS = ("ID", "NAME", "STATE", "BACKEND", "SUBMITTED", "RAN", "REASON")
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")
_WIDEST_NAME, _LONGEST_REASON = 40, 500
_WORTH_KEEPING = 200


class Row(NamedTuple):
    id: str
    name: str
    state: str
    backend: str
    created: float
    ran: str
    reason: str


def plain(text: object) -> str:
    """Return one line, with nothing in it that a terminal would obey."""
    return str(text).translate(_CONTROLS)


def table(jobs: Sequence[Row]) -> str:
    minute = functools.cache(lambda number: time.strftime("%b %d %H:%M", time.localtime(60 * number)))
    rows = [_HEADINGS, *((*job[:4], minute(job.created // 60), *job[5:]) for job in jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    room = max(30, shutil.get_terminal_size().columns - sum(widths) - 12) if sys.stdout.isatty() else 200
    lines = ("  ".join([*map(str.ljust, row, widths), row[6] and shorten(row[6], room)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def details(facts: dict[str, Any]) -> str:
    shown = {key: _value(key, value) for key, value in facts.items() if value not in (None, "", [], {})}
    width = max(map(len, shown))
    return "\n".join(f"{key.replace('_', ' '):{width}}  {plain(text)}" for key, text in shown.items() if text)


def _value(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{k} {_value(k, v)}" for k, v in value.items() if v is not None)
    if key == "progress":
        return " of ".join(str(number) for number in value if number is not None)
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if key in ("mem", "peak_memory"):
        return format_size(value)
    if key in ("time", "elapsed") and not isinstance(value, str):
        return format_duration(value)
    if key in ("submitted", "started", "ended"):
        return datetime.fromisoformat(value).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    return str(value)


def row_of(job: Job) -> Row:
    handle = handle_of(job)
    record, scan = handle.record, handle.scan
    started, _ = handle.folder.when_and_where(scan)
    ended = scan.outcome.ended if scan.outcome else time.time()
    reason = as_seen(job).reason or ("from the cache" if record.cached_from else _holdings(job))
    return Row(
        record.id,
        shorten(plain(record.name), _WIDEST_NAME) + f" ({record.kind})" * job_kinds.of(record).is_service,
        as_seen(job).state.value,
        plain(record.backend) + (f"@{plain(record.replica.host)}" if record.replica.host else ""),
        record.created,
        format_duration(ended - started) if started else "",
        shorten(plain(reason), _LONGEST_REASON),
    )


def _holdings(job: Job) -> str:
    variables = as_seen(job).variables if job_kinds.of(handle_of(job).record).keeps_variables else {}
    sizes = ", ".join(f"{name} ({format_size(each['size'])})" for name, each in variables.items())
    return sizes and f"holds {sizes}"


def rows(store: Store, problems: list[str], catch_up: Callable[[Sequence[Job]], None]) -> list[Row]:
    """Return the rows, oldest first. That of an ended job is kept for as long as its record is untouched."""
    if not store.check():
        return []
    path, times = f"{store.run_path}/listing1-{store.origin}.json", _times_of_records(store)
    kept = {key: each for key, each in (files.read_note(path) or {}).items() if times.get(key) == each[0]}
    folders = store.folders(problems, [job_id for job_id in store.ids() if job_id not in kept])
    jobs = [open_job(folder) for folder in folders if not job_kinds.of(folder.record).is_errand]
    catch_up(jobs)
    found = [Row(*each[1]) for each in kept.values()]
    for job in jobs:
        found.append(row_of(job))
        if job.done() and not job_kinds.of(handle_of(job).record).is_service and job.id in times:
            kept[job.id] = times[job.id], found[-1]
    if len(jobs) >= _WORTH_KEEPING:
        files.publish_note(path, kept)
    return sorted(found, key=lambda row: row.created)


def _times_of_records(store: Store) -> dict[str, int]:
    times = {}
    for job_id in store.ids():
        with contextlib.suppress(OSError):
            times[job_id] = os.stat(f"{store.jobs_path}/{job_id}/{RECORD}").st_ctime_ns
    return times
