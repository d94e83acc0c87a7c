"""Reads which commit a folder has checked out. It reads git's files, since git would slow a submit."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess

_COMMIT = re.compile(r"[0-9a-f]{40}([0-9a-f]{24})?")


def commit_of(folder: str) -> str:
    """Return nothing outside a repository, or in one with no commit."""
    while not os.access(own := f"{folder}/.git", os.F_OK):
        if folder == (folder := os.path.dirname(folder)):
            return ""
    shared = own
    if not (head := _read(f"{own}/HEAD")):  # in a worktree or a submodule, `.git` names the real folder
        own = os.path.join(folder, _read(own).removeprefix("gitdir: "))
        shared, head = os.path.join(own, _read(f"{own}/commondir")), _read(f"{own}/HEAD")
    if head.startswith("ref: "):
        head = _read(f"{shared}/{head.removeprefix('ref: ')}") or _ask_git(folder, head, _stamps(own, shared))
    return head if _COMMIT.fullmatch(head) else ""


def _read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fsdecode(os.read(fd, 4096)).strip()
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return ""


def _stamps(own: str, shared: str) -> tuple[tuple[int, int], ...]:
    """Return what changes with a branch that has no file of its own."""
    found = []
    for path in (f"{shared}/packed-refs", f"{shared}/reftable/tables.list", f"{own}/reftable/tables.list"):
        with contextlib.suppress(OSError):
            found.append(((info := os.stat(path)).st_ino, info.st_ctime_ns))
    return tuple(found)


@functools.lru_cache(8)
def _ask_git(folder: str, head: str, stamps: tuple[tuple[int, int], ...]) -> str:
    """Ask for a branch that git keeps in one of its tables. This happens once for each state of those."""
    if not stamps:
        return ""
    try:
        command = ["git", "-C", folder, "rev-parse", "--verify", "--quiet", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=False).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
