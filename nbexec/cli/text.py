"""Lays out jobs as text for a terminal."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from nbexec import job_kinds
from nbexec.client.handle import handle_of
from nbexec.client.job import Job
from nbexec.client.lookup import as_seen
from nbexec.units import format_duration, format_size, shorten

_HEADINGS = ("ID", "NAME", "STATE", "BACKEND", "SUBMITTED", "RAN", "REASON")
_WIDEST_NAME = 40
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")


def plain(text: object) -> str:
    """Return one line, with nothing in it that a terminal would obey."""
    return str(text).translate(_CONTROLS)


def table(jobs: Sequence[Job]) -> str:
    now = time.time()
    rows = [_HEADINGS, *(_row(job, now) for job in jobs)]
    widths = [max(len(row[column]) for row in rows) for column in range(6)]
    room = max(30, shutil.get_terminal_size().columns - sum(widths) - 12) if sys.stdout.isatty() else 200
    lines = ("  ".join([*map(str.ljust, row, widths), shorten(row[6], room)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def _row(job: Job, now: float) -> tuple[str, ...]:
    handle = handle_of(job)
    record, scan = handle.record, handle.scan
    if scan.outcome:
        started, ended = scan.outcome.started, scan.outcome.ended
    else:
        started, ended = (handle.folder.start_of(scan.attempt) or {}).get("time"), now
    return (
        record.id,
        shorten(plain(record.name), _WIDEST_NAME)
        + (f" ({record.kind})" if job_kinds.of(record).is_service else ""),
        as_seen(job).state.value,
        plain(record.backend) + (f"@{plain(record.options['host'])}" if "host" in record.options else ""),
        time.strftime("%b %d %H:%M", time.localtime(record.created)),
        format_duration(ended - started) if started else "",
        plain(as_seen(job).reason or ("from the cache" if record.cached_from else _holdings(job))),
    )


def _holdings(job: Job) -> str:
    variables = as_seen(job).variables if job_kinds.of(handle_of(job).record).keeps_variables else {}
    return (
        "holds " + ", ".join(f"{name} ({format_size(each['size'])})" for name, each in variables.items())
        if variables
        else ""
    )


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
