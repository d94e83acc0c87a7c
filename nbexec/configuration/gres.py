"""Reads the GPUs that Slurm's own options ask for. Only those can name a type, as `gres=gpu:a100:4` does."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_GPU = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)([^:]+))?(?::(\d+))?")


class Gpus(NamedTuple):
    kind: str  # empty for any
    number: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}" if self.kind else str(self.number)


def split(key: str, value: Any) -> tuple[list[Gpus], list[str]]:
    """Return the GPUs in the value of `gres`, `gpus` or `gpus-per-node`, and the other entries."""
    gpus, others = [], []
    for entry in filter(None, map(str.strip, str(value).split(","))):
        if found := _GPU.fullmatch(entry if key == "gres" else f"gpu:{entry}"):
            gpus.append(Gpus(found[1] or "", int(found[2] or 1)))
        else:
            others.append(entry)
    return gpus, others


def on_each_node(native: Mapping[str, Any], nodes: int | None) -> int:
    """Count the GPUs that each node gets by these options. It is 0 if they leave that open."""
    given = {key.strip().lstrip("-").replace("_", "-"): value for key, value in native.items()}
    for key in ("gres", "gpus-per-node", "gpus", "G"):
        if not isinstance(given.get(key, False), bool):
            count = sum(each.number for each in split(key, given[key])[0])
            if key in ("gpus", "G"):  # of the whole job
                among = str(nodes or given.get("nodes") or given.get("N") or 1)
                count = count // int(among) if nodes or among == "1" else 0
            if count:
                return count
    return 0
