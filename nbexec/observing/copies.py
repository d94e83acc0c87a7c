"""Keeps copies of the small files that a cell overwrites or removes, and of those that it leaves.

It may turn out to have used a file out of order with a job. Then the kernel gives the user these copies.
"""

from __future__ import annotations

import contextlib

from nbexec.errors import NbexecError
from nbexec.observing.uses import Use
from nbexec.store import Blobs
from nbexec.system import file_versions
from nbexec.system.file_versions import Version

_MOST_BYTES, _MOST_BYTES_FOR_HOST, _MOST_FILES = 8 << 20, 256 << 20, 100
_DESTROYING = (Use.UPDATE, Use.REWRITE, Use.DISCARD)

#: The blob with what a path held when it had some stamp. A job behind `host` may yet ask for that version.
earlier_versions: dict[tuple[str, Version], str] = {}


class Copies:
    """Keeps the copies of one cell or job. What that leaves is at risk only if it `runs_beside` another."""

    def __init__(self, blobs: Blobs, *, runs_beside: bool, is_for_host: bool = False) -> None:
        self.kept: dict[str, list[str]] = {}  # the blobs of each path
        self.runs_beside, self._blobs, self._is_for_host = runs_beside, blobs, is_for_host
        self.before = (*_DESTROYING, Use.MOVE, Use.APPEND) if is_for_host else _DESTROYING
        self._room = _MOST_BYTES_FOR_HOST if is_for_host else _MOST_BYTES

    def keep(self, path: str, version: Version | None) -> None:
        if version and version.is_file and version.size <= self._room and len(self.kept) < _MOST_FILES:
            self._room -= version.size
            with contextlib.suppress(OSError, NbexecError), file_versions.opened(path) as fd:
                blob = earlier_versions.get((path, version)) or self._blobs.put(file_versions.content(fd))
                self.kept.setdefault(path, []).append(blob)
                if self._is_for_host:
                    earlier_versions[path, version] = blob
