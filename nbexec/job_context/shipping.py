"""The files and folders that `ship` names."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbexec.errors import SubmitError
from nbexec.store import Blobs, digest

_SKIPPED = {"__pycache__", ".git", ".hg", ".ipynb_checkpoints", ".nbexec"}


class Shipped(NamedTuple):
    original: str
    relative: str  # its place under the folder that the job runs in
    blob: str
    executable: bool


def gather(paths: Sequence[str], blobs: Blobs) -> list[Shipped]:
    shipped: dict[str, Shipped] = {}
    for given in paths:
        root = os.path.abspath(os.path.expanduser(given))
        if not os.path.exists(root):
            raise SubmitError(
                f"Cannot ship {given!r}: there is no file or folder {root}. Nothing was submitted."
            )
        inside = (root + os.sep).startswith(os.path.join(os.getcwd(), ""))
        base = os.getcwd() if inside else os.path.dirname(root)
        for path in _files_under(root, os.path.dirname(blobs.folder)):
            relative = os.path.relpath(path, base)
            if relative in shipped and shipped[relative].original != path:
                raise SubmitError(
                    f"Cannot ship both {shipped[relative].original} and {path}: each would arrive as "
                    f"{relative}. Ship a folder that holds both. Nothing was submitted."
                )
            shipped[relative] = Shipped(path, relative, _store(path, blobs), os.access(path, os.X_OK))
    return list(shipped.values())


def _files_under(root: str, store: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    visited = {os.path.realpath(store)}
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(set(folders) - _SKIPPED)
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))


def _content(path: str) -> bytes | memoryview:
    import mmap

    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < 1 << 24:
            return file.read()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _store(path: str, blobs: Blobs) -> str:
    try:
        content = _content(path)
    except OSError as error:
        raise SubmitError(f"Cannot ship {path}: {error.strerror}. Nothing was submitted.") from None
    return blobs.put(content)


def unpack(shipped: Sequence[Shipped], blobs: Blobs, *, remote: bool) -> None:
    """On the submitter's own file system, a file that is there is never overwritten."""
    import shutil

    for original, relative, blob, executable in shipped:
        there = os.path.isfile(relative)
        if there and digest(_content(relative)) == blob:
            continue
        if there and not remote:
            if not original.endswith(".py"):  # imports get the frozen source
                note = f"{relative} is not as it was at submit. The shipped copy is {blobs.path(blob)}."
                print(f"nbexec: {note}", file=sys.stderr)
            continue
        os.makedirs(os.path.dirname(relative) or ".", exist_ok=True)
        partial = f"{relative}.{os.getpid()}.part"  # the jobs of a sweep may share the folder
        shutil.copyfile(blobs.path(blob), partial)
        if executable:
            os.chmod(partial, os.stat(partial).st_mode | 0o100)
        os.replace(partial, relative)
