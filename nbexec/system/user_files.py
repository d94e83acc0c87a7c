"""Finds and replaces files in the user's own folders. Those of the store are the work of `store/files.py`."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator


def describe(path: str) -> list[int] | None:
    """Return the size, the time and the mode, if it is a plain file."""
    try:
        info = os.stat(path)
    except (OSError, ValueError):
        return None
    return [info.st_size, info.st_mtime_ns, info.st_mode] if stat.S_ISREG(info.st_mode) else None


def under(
    root: str,
    skips: Callable[[str], bool] = lambda name: False,
    *,
    follow_links: bool = False,
    outside: Iterable[str] = (),
) -> Iterator[str]:
    """Yield `root` if it is a file, and else the files below it, in order.

    It enters no folder twice, none whose name it `skips`, and none of `outside`.
    """
    if os.path.isfile(root):
        yield root
    visited = set(map(os.path.realpath, outside))
    for folder, folders, names in os.walk(root, followlinks=follow_links):
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not skips(name))
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield a name to write to. That file takes the place of `path` if the block ends without an error."""
    partial = os.path.join(os.path.dirname(path), f".nbexec-{os.urandom(6).hex()}.tmp")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
