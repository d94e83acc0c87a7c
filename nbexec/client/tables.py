"""Lays out jobs as a pandas frame, with a row for each. A sweep and the store's history share this."""

from __future__ import annotations

import importlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

from nbexec.errors import NbexecError
from nbexec.objects.descriptions import SCALARS
from nbexec.store import Outcome

Rows = Sequence[Mapping[str, Any]]


def pandas(advice: str = "") -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError:
        raise NbexecError(advice) from None


def run_time(outcome: Outcome | None) -> float:
    return outcome.ended - outcome.started if outcome and outcome.started else float("nan")


def columns(parameters: Rows, results: Rows, taken: Container[str]) -> dict[str, list[Any]]:
    """Return a column for each name in the rows. One whose name is taken gets a suffix."""
    found: dict[str, list[Any]] = {}
    for rows, suffix in ((parameters, "_parameter"), (results, "_result")):
        own: dict[str, list[Any]] = {}
        for position, row in enumerate(rows):
            for key, value in row.items():
                if key not in own:
                    own[key] = [None] * len(rows)
                own[key][position] = value
        for name, values in own.items():
            while name in found or name in taken:
                name += suffix
            found[name] = values
    return found


def frame(by_name: Mapping[str, list[Any]]) -> Any:
    return pandas().DataFrame({name: _column(values) for name, values in by_name.items()})


def _column(values: list[Any]) -> Any:
    """pandas would spread arrays over rows, and round large integers that stand beside a gap."""
    classes = set(map(type, values))
    is_plain = all(issubclass(cls, SCALARS) for cls in classes)
    has_gap = int in classes and type(None) in classes
    if is_plain and not (has_gap and any(type(v) is int and abs(v) > 2**53 for v in values)):
        return pandas().Series(values, dtype=None if values else object)
    column = pandas().Series([None] * len(values), dtype=object)
    for position, value in enumerate(values):
        column.array[position] = value
    return column
