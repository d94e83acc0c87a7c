"""Puts the output of a job's ranks together, with equal lines once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from nbexec.store import JobFolder, ranks
from nbexec.store.layout import format_ranks

_TAIL = 100_000  # bytes of each log


def merge(texts: Mapping[int, str]) -> list[tuple[list[int], str]]:
    """Return each line with the ranks that printed it. One that a rank printed twice is there twice."""
    who: dict[tuple[str, int], list[int]] = {}
    place: dict[tuple[str, int], int] = {}
    for rank, text in texts.items():
        seen: Counter[str] = Counter()
        for number, line in enumerate(text.replace("\r\n", "\n").split("\n")):
            if line := line.rstrip("\r").rpartition("\r")[2]:  # a bar's last state
                seen[line] += 1
                who.setdefault(key := (line, seen[line]), []).append(rank)
                place[key] = max(number, place.get(key, 0))
    return [(who[key], key[0]) for key in sorted(who, key=place.__getitem__)]


def labelled(lines: Iterable[tuple[list[int], str]]) -> str:
    return "\n".join(f"[{format_ranks(who)}] {line}" for who, line in lines)


def read(job: JobFolder, attempt: int) -> list[tuple[list[int], str]]:
    folders = ranks.folders(job, attempt)
    each = (
        {one.rank: one.read_log(stream, attempt, _TAIL) for one in folders} for stream in ("stdout", "stderr")
    )
    return [line for texts in each for line in merge(texts)]


def of_others(job: JobFolder, attempt: int | None = None) -> str:
    """Leave out what rank 0 printed too, since that is the job's own output."""
    return labelled(line for line in read(job, attempt or job.scan().attempts or 1) if line[0][0])
