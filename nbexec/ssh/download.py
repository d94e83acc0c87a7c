"""Brings the values and files that a job left on the other machine. A copy that was cut goes on later."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

from nbexec.client.downloads import OnPiece
from nbexec.errors import StoreError
from nbexec.ssh.link import AgentLink
from nbexec.store import Blobs, JobFolder, files
from nbexec.store.sync import fetch, placing
from nbexec.store.sync.left import LeftFile
from nbexec.store.sync.outputs import Written
from nbexec.system.file_versions import digest_of_start

_TRIES = 3
_PIECE = 8 << 20


def value(link: AgentLink, blobs: Blobs, name: str, on_piece: OnPiece) -> None:
    read = functools.partial(link.read, f"{link.root}/blobs/{name}")
    for is_first in (True, False):  # the pieces from an earlier try may be damaged
        with _partial_file(blobs.path(name)) as partial:
            if blobs.keep(name):
                files.remove(partial)
                return
            _fill(partial, Blobs.size(name), read, on_piece if is_first else lambda size: None)
            if blobs.adopt(partial, name):
                return
    raise StoreError(f"The stored value {name} in {link.place} is damaged. Run the job again.")


def file(link: AgentLink, wanted: LeftFile, on_piece: OnPiece, *, is_final: bool = True) -> str:
    """Return its path here. The file may be growing: what comes is all that it held at one moment."""
    folder, name, source, _ = wanted
    staged, read = fetch.staging_path(folder, name), functools.partial(link.read, source)
    for attempt in range(_TRIES):
        with _partial_file(staged) as partial:
            change = Written.from_json(link.ask("describe", path=source, job_id=folder.id, name=name))
            size = change.size
            _fill(partial, size, read, (lambda size: None) if attempt else on_piece)
            if digest_of_start(partial, size) == link.ask("digest", path=source, size=size):
                os.replace(partial, staged)
                return placing.place(folder, name, change, is_final=is_final)
            files.remove(partial)
    raise StoreError(f"{source} on {link.host} keeps changing while it is copied. Try again later.")


def matching(link: AgentLink, folder: JobFolder, patterns: Sequence[str]) -> list[LeftFile]:
    found = link.ask("find", job_id=folder.id, patterns=list(patterns))
    return [LeftFile(folder, name, source, size) for name, (source, size) in found.items()]


@contextlib.contextmanager
def _partial_file(path: str) -> Iterator[str]:
    """Yield the path that collects the pieces. Of several threads or kernels, one at a time has it."""
    partial = f"{path}.part{files.TEMPORARY_SUFFIX}"
    while True:
        with open(files.open_append(partial), "ab") as lock:
            files.lock(lock)
            if os.path.exists(partial) and os.path.samestat(os.stat(partial), os.fstat(lock.fileno())):
                yield partial
                return


def _fill(
    partial: str, size: int, read: Callable[[int, int], bytes], on_piece: Callable[[int], None]
) -> None:
    """Add what is lacking, through `read(position, length)`. It ends up short if the original has shrunk."""
    if os.path.getsize(partial) > size:
        os.truncate(partial, 0)
    on_piece(position := os.path.getsize(partial))
    while position < size and (piece := read(position, min(_PIECE, size - position))):
        files.append(partial, piece)
        position += len(piece)
        on_piece(len(piece))
