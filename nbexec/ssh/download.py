"""Brings the values and the files that a job has left on the other machine."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from nbexec.client.downloads import OnPiece
from nbexec.errors import StoreError
from nbexec.ssh.link import AgentLink
from nbexec.store import Blobs, JobFolder, files
from nbexec.store.sync import fetch, placing, resuming
from nbexec.store.sync.left import LeftFile
from nbexec.store.sync.outputs import Written
from nbexec.system.file_versions import digest_of_start

_TRIES = 3


def value(link: AgentLink, blobs: Blobs, name: str, on_piece: OnPiece) -> None:
    read = functools.partial(link.read, f"{link.root}/blobs/{name}")
    for is_first in (True, False):  # the pieces from an earlier try may be damaged
        with resuming.partial_file(blobs.path(name)) as partial:
            if blobs.keep(name):
                files.remove(partial)
                return
            resuming.fill(partial, Blobs.size(name), read, on_piece if is_first else lambda size: None)
            if blobs.adopt(partial, name):
                return
    raise StoreError(f"The stored value {name} in {link.place} is damaged. Run the job again.")


def file(link: AgentLink, wanted: LeftFile, on_piece: OnPiece, *, is_final: bool = True) -> str:
    """Return its path here. The file may be growing: what comes is all that it held at one moment."""
    folder, name, source, _ = wanted
    staged, read = fetch.staging_path(folder, name), functools.partial(link.read, source)
    for attempt in range(_TRIES):
        with resuming.partial_file(staged) as partial:
            change = Written.from_json(link.ask("describe", path=source, job_id=folder.id, name=name))
            size = change.size
            resuming.fill(partial, size, read, (lambda size: None) if attempt else on_piece)
            if digest_of_start(partial, size) == link.ask("digest", path=source, size=size):
                os.replace(partial, staged)
                return placing.place(folder, name, change, is_final=is_final)
            files.remove(partial)
    raise StoreError(f"{source} on {link.host} keeps changing while it is copied. Try again later.")


def matching(link: AgentLink, folder: JobFolder, patterns: Sequence[str]) -> list[LeftFile]:
    found = link.ask("find", job_id=folder.id, patterns=list(patterns))
    return [LeftFile(folder, name, source, size) for name, (source, size) in found.items()]
