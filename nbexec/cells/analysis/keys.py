"""The former way to `CellFacts.entries`."""

from typing import Any


def used_by(tree: Any, facts: Any, values: Any, unsettled: set[str]) -> dict[str, list[Any]]:
    return facts.entries(values, unsettled)
