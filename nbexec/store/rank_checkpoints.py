"""Ranks must all go on from the same step, though some may be ahead of the others when one dies.

So each numbers its checkpoints, and the leader removes those that can no longer be needed. Once the attempt
is over, the last ones that belong together become the job's one checkpoint: a tar file with a member for each
rank that saves.
"""

from __future__ import annotations

import contextlib
import re
import tarfile
from collections.abc import Iterator
from typing import IO

from nbexec.store import files

_NUMBERED = re.compile(r"(\d+)\.checkpoint")
_MOST_AHEAD = 8  # how many checkpoints a rank keeps that the others have not caught up with


def next_path(rank_folder: str) -> str:
    """Return where a rank is to save its next checkpoint."""
    return f"{rank_folder}/{max(_numbers(rank_folder), default=0) + 1}.checkpoint"


def latest(rank_folder: str) -> str:
    return f"{rank_folder}/{max(_numbers(rank_folder), default=0)}.checkpoint"


def prune(rank_folder: str, keep: int = 2) -> None:
    for number in sorted(_numbers(rank_folder), reverse=True)[keep:]:
        files.remove(f"{rank_folder}/{number}.checkpoint")


def _numbers(rank_folder: str) -> set[int]:
    return {int(match[1]) for match in map(_NUMBERED.fullmatch, files.names_in(rank_folder)) if match}


def _saved(ranks_folder: str) -> dict[str, set[int]]:
    """Return the numbers of the checkpoints, for each rank that has any."""
    ranks = files.names_in(ranks_folder)
    return {rank: found for rank in ranks if (found := _numbers(f"{ranks_folder}/{rank}"))}


def _last_common(saved: dict[str, set[int]]) -> int:
    """Return the last number that all these ranks have, or 0."""
    if not saved:
        return 0
    return max(set.intersection(*saved.values()), default=0)


def trim(ranks_folder: str) -> None:
    """Remove all but each rank's last two, the last one that all have, and a few that may become that."""
    saved = _saved(ranks_folder)
    common = _last_common(saved)
    for rank, numbers in saved.items():
        ahead = sorted(number for number in numbers if number > common)
        for number in numbers - {common, *sorted(numbers)[-2:], *ahead[-_MOST_AHEAD:]}:
            files.remove(f"{ranks_folder}/{rank}/{number}.checkpoint")


def bundle(ranks_folder: str, path: str, earlier: str | None) -> bool:
    """Write the last step that all ranks have saved, and return whether there is one.

    If rank 0 alone saves, here and in the `earlier` checkpoint, its step counts for all.
    """
    saved, needed = _saved(ranks_folder), set(files.names_in(ranks_folder))
    if saved.keys() == {"0"} and not (earlier and needed.intersection(_members(earlier)) - {"0"}):
        needed = {"0"}
    if saved.keys() != needed or not (common := _last_common(saved)):
        return False
    with files.publishing(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for rank in saved:
            with open(files.open_private(f"{ranks_folder}/{rank}/{common}.checkpoint"), "rb") as one:
                archive.addfile(archive.gettarinfo(arcname=rank, fileobj=one), one)
    for rank in saved:
        prune(f"{ranks_folder}/{rank}", keep=0)
    return True


def _members(path: str) -> list[str]:
    with open(files.open_private(path), "rb") as file:
        if _is_plain(file):
            return ["0"]
        with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as archive:
            return archive.getnames()
    return []  # it is damaged


def _is_plain(file: IO[bytes]) -> bool:
    first = file.read(1)
    file.seek(0)
    return first == b"\x80"  # as every pickle begins


@contextlib.contextmanager
def reading(path: str, rank: int) -> Iterator[tuple[IO[bytes] | None, bool]]:
    """Yield this rank's checkpoint in a job's, or else rank 0's, and whether it is the rank's own."""
    with open(files.open_private(path), "rb") as file:
        if _is_plain(file):
            yield file, rank == 0
            return
        with tarfile.open(fileobj=file, mode="r:") as archive:
            if not archive.getnames():  # zeros read as an empty archive
                raise ValueError("it is empty")
            name = next((each for each in (str(rank), "0") if each in archive.getnames()), None)
            yield (archive.extractfile(name) if name else None), name == str(rank)
