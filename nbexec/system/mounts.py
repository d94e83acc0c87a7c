"""Tells, in a container, where a path lies for the processes outside it (Linux)."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class _Mount(NamedTuple):
    device: str
    root: str  # the folder of that device which it shows
    point: str
    kind: str


class Outside:
    """Compares this process's mounts with those of a process outside its container."""

    def __init__(self, pid: int) -> None:
        self._here, self._there = _mounts_of("self"), _mounts_of(str(pid))

    def path_of(self, path: str) -> str | None:
        """Return what an absolute path is called outside, or None if it lies in the image."""
        mount = _holding(self._here, path)
        if mount and _is_the_image(mount):  # but a link there may lead out of it
            mount = _holding(self._here, path := os.path.realpath(path))
        if mount is None:
            return path
        if _is_the_image(mount):
            return None
        on_device = _moved(path, mount.point, mount.root)
        showing = (m for m in self._there if m.device == mount.device and is_under(on_device, m.root))
        names = [_moved(on_device, each.root, each.point) for each in showing]
        return path if path in names or not names else names[0]


def is_in_the_image(path: str) -> bool:
    return Outside(0).path_of(path) is None


def is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _is_the_image(mount: _Mount) -> bool:
    return mount.point == "/" or "squash" in mount.kind


def _moved(path: str, old: str, new: str) -> str:
    return (new.rstrip("/") + path[len(old.rstrip("/")) :]) or "/"


def _holding(mounts: list[_Mount], path: str) -> _Mount | None:
    """Of two mounts on one folder, the later hides the earlier."""
    above = (each for each in reversed(mounts) if is_under(path, each.point))
    return max(above, key=lambda each: len(each.point), default=None)


def _mounts_of(process: str) -> list[_Mount]:
    try:
        with open(f"/proc/{process}/mountinfo", "rb") as table:
            rows = [[_unescaped(word) for word in line.split(b" ")] for line in table]
    except OSError:
        return []
    return [_Mount(row[2], row[3], row[4], row[row.index("-", 6) + 1]) for row in rows]


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), word))
