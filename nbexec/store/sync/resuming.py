"""Copies one file from another machine piece by piece, so that a copy which was cut goes on where it was."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator

from nbexec.store import files

PIECE = 8 << 20


@contextlib.contextmanager
def partial_file(path: str) -> Iterator[str]:
    """Yield the path that collects the pieces. Of several threads or kernels, one at a time has it."""
    partial = f"{path}.part{files.TEMPORARY_SUFFIX}"
    while True:
        with open(files.open_append(partial), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.exists(partial) and os.path.samestat(os.stat(partial), os.fstat(lock.fileno())):
                yield partial
                return


def fill(partial: str, size: int, read: Callable[[int, int], bytes], on_piece: Callable[[int], None]) -> None:
    """`read` takes a position and a length. The file may end up short, if the other one has shrunk."""
    if os.path.getsize(partial) > size:
        os.truncate(partial, 0)
    on_piece(position := os.path.getsize(partial))
    while position < size and (piece := read(position, min(PIECE, size - position))):
        files.append(partial, piece)
        position += len(piece)
        on_piece(len(piece))
