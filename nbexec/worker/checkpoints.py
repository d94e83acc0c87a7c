"""A checkpoint is one file that the next replaces. As blobs, a long job's checkpoints would pile up."""

from __future__ import annotations

import os
import pickle
from typing import IO, Any, NamedTuple

import xxhash

from nbexec.errors import NbexecError, StoreError
from nbexec.job_context import randomness
from nbexec.serialization import find_unpicklable
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.dumping import Dump
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace
from nbexec.store import files, rank_checkpoints

_SEAL = b"nbexec-xxh3:"  # the hash of all before it follows


class Damaged(StoreError):
    """A checkpoint is not as it was saved, as after a power cut."""


class Saved(NamedTuple):
    state: Any
    positions: dict[str, str]  # of the global generators
    is_own: bool  # else it is rank 0's


def save(path: str, item: int | None, state: Any) -> None:
    blobs = MemoryBlobs([])
    try:
        stored = Dump(blobs, main_namespace(), with_globals=False).write(state).finish()
    except Exception as error:
        why = find_unpicklable.find("state", state, main_namespace()) or error
        raise NbexecError(f"Cannot save this checkpoint: {why}. The last one is kept.") from None
    with files.publishing(path) as file:
        hashed = _Hashing(file)
        for part in (item, (stored, blobs.pieces), randomness.positions()):
            pickle.dump(part, hashed, 5)
        file.write(_SEAL + hashed.hash.digest())


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.hash, self._file = xxhash.xxh3_128(), file

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self._file.write(view)


def load(path: str, item: int | None, rank: int = 0) -> Saved | None:
    """Return None unless the file exists and is this item's."""
    if not files.reveal(path):
        return None
    try:
        with rank_checkpoints.reading(path, rank) as (file, is_own):
            if file is None:
                return None
            end = _check(file)
            if pickle.load(file) != item:
                return None
            stored, pieces = pickle.load(file)
            positions = pickle.load(file) if file.tell() < end else {}
            if file.tell() != end:
                raise ValueError("its end is lost")
    except (NbexecError, OSError, MemoryError):
        raise
    except Exception as error:  # what bytes that are no pickle or archive raise is not defined
        raise Damaged(f"The checkpoint {path} is damaged ({error}).") from None
    return Saved(Loader(MemoryBlobs(pieces), main_namespace(), adopt=True).load(stored), positions, is_own)


def _check(file: IO[bytes]) -> int:
    """Return where its pickles end. Those of format 1 have no hash after them."""
    size = file.seek(0, os.SEEK_END)
    end = file.seek(max(0, size - len(_SEAL) - 16))
    seal, found = file.read(), xxhash.xxh3_128()
    file.seek(0)
    if not seal.startswith(_SEAL):
        return size
    while piece := file.read(min(1 << 20, end - file.tell())):
        found.update(piece)
    if seal != _SEAL + found.digest():
        raise ValueError("its hash is wrong")
    file.seek(0)
    return end
