"""Reads the results, and the links to them, that had one remainder in place of a manifest of parts."""

from __future__ import annotations

from typing import Any

_KEY = "rest"  # of the part that a remainder is


def link(data: dict[str, Any]) -> dict[str, Any]:
    return data | {"part": _KEY} if data.get("only_rest") else data


def result(data: dict[str, Any]) -> dict[str, Any]:
    if not (rest := data.get("rest")):
        return data
    *paired, (_, own) = rest["paired"]
    addresses = ((table, key) for table, keys in paired for key in keys)
    places = {address: place for place, address in enumerate(addresses)}
    part = rest | {
        "key": _KEY,
        "paired": [*paired, (".", own)],
        "targets": [places[address] for address in rest["targets"] if address in places],
        "needs": [f"{job_id}/{_KEY}" for job_id in rest["needs"]],
    }
    return data | {"parts": [part], "needs": []}
