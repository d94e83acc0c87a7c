"""A checkpoint is one file that the next replaces. As blobs, a long job's checkpoints would pile up."""

from __future__ import annotations

import mmap
import os
import pickle
from typing import Any, cast

from nbexec.errors import NbexecError
from nbexec.job_context import randomness
from nbexec.serialization import find_unpicklable
from nbexec.serialization.loading import Loader
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.store import Blobs, files


class _Pieces:
    """Takes the place of the store's blobs."""

    def __init__(self, pieces: list[Any]) -> None:
        self.pieces = pieces

    def put(self, buffer: Any) -> str:
        # The pickle stream is lent only for this call; an array's memory stays.
        lent = type(getattr(buffer, "obj", None)).__module__ == "_io"
        self.pieces.append(bytes(buffer) if lent else pickle.PickleBuffer(buffer))
        return str(len(self.pieces) - 1)

    def keep(self, name: str) -> bool:
        return False

    def size(self, name: str) -> int:
        return len(self.read(name))

    def read(self, name: str) -> bytes:
        return self.pieces[int(name)]

    def map(self, name: str) -> mmap.mmap:
        memory = mmap.mmap(-1, self.size(name), access=mmap.ACCESS_COPY)
        memory.write(self.read(name))
        return memory


def save(path: str, item: int | None, state: Any) -> None:
    held = _Pieces([])
    try:
        stored = Dump(cast(Blobs, held), main_namespace(), with_globals=False).write(state).finish()
    except Exception as error:
        why = find_unpicklable.find("state", state, main_namespace()) or error
        raise NbexecError(f"Cannot save this checkpoint: {why}. The last one is kept.") from None
    with files.publishing(path) as file:
        pickle.dump(item, file)
        pickle.dump((stored, held.pieces), file, 5)
        pickle.dump(randomness.positions(), file)


def load(path: str, item: int | None) -> tuple[Any, dict[str, str]] | None:
    """The state and where the global generators were, if there is that file and it is this item's."""
    if not os.path.exists(path):
        return None
    with open(files.open_private(path), "rb") as file:
        if pickle.load(file) != item:
            return None
        stored, pieces = pickle.load(file)
        positions = pickle.load(file) if file.peek(1) else {}
    return Loader(cast(Blobs, _Pieces(pieces)), main_namespace(), adopt=True).load(stored), positions
