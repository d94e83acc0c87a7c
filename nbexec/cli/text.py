"""Lays out jobs as text for a terminal."""

from __future__ import annotations

import functools
import shutil
import sys
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from nbexec.system.units import format_duration, format_size, shorten

_HEADINGS = ("ID", "NAME", "STATE", "BACKEND", "SUBMITTED", "RAN", "REASON")
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")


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
