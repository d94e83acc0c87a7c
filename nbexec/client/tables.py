"""Lays out a sweep as a table, with a row for each item."""

from __future__ import annotations

import dataclasses
import datetime
import importlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from nbexec.client.handle import JobHandle
from nbexec.errors import NbexecError
from nbexec.states import JobState
from nbexec.store import job_kinds

_SCALARS = (numbers.Number, str, type(None), datetime.date, datetime.timedelta)
_OWN = ("state", "run_time")


def frame_of(jobs: Sequence[JobHandle]) -> Any:
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise NbexecError("to_frame() needs pandas. Install it, or use results().") from None
    parameters = job_kinds.of(jobs[0].record).load_items([job.folder for job in jobs]) if jobs else []
    outcomes = [job.outcome for job in jobs]
    results = [_results(job) if job.state is JobState.DONE else {} for job in jobs]
    columns: dict[str, list[Any]] = {}
    for rows, suffix in ((parameters, "_parameter"), (results, "_result")):
        for key in dict.fromkeys(key for row in rows for key in row):
            name = key
            while name in columns or name in _OWN:
                name += suffix
            columns[name] = [row.get(key) for row in rows]
    columns["state"] = [job.state.value for job in jobs]
    columns["run_time"] = [o.ended - o.started if o and o.started else float("nan") for o in outcomes]
    return pandas.DataFrame({name: _column(pandas, values) for name, values in columns.items()}).rename_axis(
        "item"
    )


def _column(pandas: Any, values: list[Any]) -> Any:
    """pandas would spread arrays over rows, and round large integers that stand beside a gap."""
    is_plain = all(isinstance(value, _SCALARS) for value in values)
    if is_plain and not (None in values and any(type(v) is int and abs(v) > 2**53 for v in values)):
        return pandas.Series(values, dtype=None if values else object)
    column = pandas.Series([None] * len(values), dtype=object)
    for position, value in enumerate(values):
        column.array[position] = value
    return column


def _results(job: JobHandle) -> dict[str, Any]:
    value = job_kinds.of(job.record).load_result(job.folder, {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [f"result_{i}" for i in range(len(value))]
        value = dict(zip(names, value, strict=True))
    elif not isinstance(value, Mapping) and not (getattr(value, "ndim", 0) == 1 and hasattr(value, "items")):
        value = {"result": value}
    return _scalars(value)


def _scalars(values: Any, prefix: str = "", depth: int = 3) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        if getattr(value, "shape", None) == () and hasattr(value, "item"):  # of NumPy, PyTorch or JAX
            value = value.item()
        if isinstance(value, _SCALARS):
            found[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping) and depth and len(value) <= 50:
            found |= _scalars(value, f"{prefix}{key}.", depth - 1)
    return found
