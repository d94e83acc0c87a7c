"""A checkpoint is one file that the next replaces. As blobs, a long job's checkpoints would pile up."""

from __future__ import annotations

import os
import pickle
from typing import Any

from nbexec.errors import NbexecError
from nbexec.job_context import randomness
from nbexec.serialization import find_unpicklable
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.loading import Loader
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.store import files


def save(path: str, item: int | None, state: Any) -> None:
    held = MemoryBlobs([])
    try:
        stored = Dump(held, main_namespace(), with_globals=False).write(state).finish()
    except Exception as error:
        why = find_unpicklable.find("state", state, main_namespace()) or error
        raise NbexecError(f"Cannot save this checkpoint: {why}. The last one is kept.") from None
    with files.publishing(path) as file:
        pickle.dump(item, file)
        pickle.dump((stored, held.pieces), file, 5)
        pickle.dump(randomness.positions(), file)


def load(path: str, item: int | None) -> tuple[Any, dict[str, str]] | None:
    """Return the state and the global generators' positions, if the file exists and is this item's."""
    if not os.path.exists(path):
        return None
    with open(files.open_private(path), "rb") as file:
        if pickle.load(file) != item:
            return None
        stored, pieces = pickle.load(file)
        positions = pickle.load(file) if file.peek(1) else {}
    return Loader(MemoryBlobs(pieces), main_namespace(), adopt=True).load(stored), positions
