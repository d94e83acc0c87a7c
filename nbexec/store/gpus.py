"""What a job's usage says of each of its GPUs. A figure that is not known is None, and never zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

#: Sites cancel a job that leaves a GPU idle for long.
LONG_IDLE_S = 300.0


class Gpu(NamedTuple):
    name: str
    uuid: str = ""  # empty while the job has not been seen on it
    use: float | None = None  # the share of the time in which it was at work
    mean_use: float | None = None
    memory: int | None = None  # in bytes, of the job's own processes where those can be told
    peak_memory: int | None = None
    idle: float = 0.0  # the seconds since it was last at work, as far as is known


def of_usage(usage: Mapping[str, Any] | None) -> list[Gpu]:
    try:
        return [Gpu(*each) for each in (usage or {}).get("gpus", ())]
    except TypeError:  # the note is damaged
        return []


def for_outcome(usage: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    kept = ("name", "mean_use", "peak_memory")
    return [{key: getattr(gpu, key) for key in kept} for gpu in of_usage(usage)]


def joined(gpus: Iterable[Gpu], asked: int, of_memory: Callable[[list[int]], int]) -> list[Gpu]:
    """Make one entry of those for one GPU. Those that the job has not been seen on fill up to `asked`."""
    groups: dict[str, list[Gpu]] = {}
    for gpu in gpus:
        groups.setdefault(gpu.uuid, []).append(gpu)
    unseen = groups.pop("", [])
    seen = [
        Gpu(
            group[0].name,
            uuid,
            _of_known(max, [each.use for each in group]),
            _of_known(max, [each.mean_use for each in group]),
            _of_known(of_memory, [each.memory for each in group]),
            _of_known(of_memory, [each.peak_memory for each in group]),
            min(each.idle for each in group),
        )
        for uuid, group in groups.items()
    ]
    return seen + unseen[: max(asked - len(seen), 0)]


def _of_known(combine: Callable[[list[Any]], Any], figures: list[Any]) -> Any:
    known = [each for each in figures if each is not None]
    return combine(known) if known else None
