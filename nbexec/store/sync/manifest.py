"""What a job is told of the notebook's folder: the files that were sent with it, and all the others."""

from __future__ import annotations

import collections
import itertools
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from nbexec.store import files
from nbexec.store.blobs import Blobs
from nbexec.store.folder import JobFolder
from nbexec.store.sections import SentFiles
from nbexec.system.file_versions import Version, is_incidental

MOST_ENTRIES = 10_000
_SUPPLIED = "supplied"


class Shipped(NamedTuple):
    original: str
    relative: str  # its place under the folder that the job runs in
    blob: str
    executable: bool

    @property
    def version(self) -> Version:
        return Version(Blobs.size(self.blob), digest=self.blob)


@dataclass
class Manifest:
    """Each path is relative to the folder. Only a job with a folder of its own has more than `files`."""

    files: list[Shipped] = field(default_factory=list)
    entries: dict[str, tuple[Version, int]] = field(default_factory=dict)  # every file, with its mode
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # those that stay within the folder
    sealed: list[str] = field(default_factory=list)  # the folders whose entries did not fit
    left_by: dict[str, str] = field(default_factory=dict)  # the job that has a file's latest version there
    named: list[str] = field(default_factory=list)  # what the code may read
    outputs: list[str] = field(default_factory=list)  # the files that were sent only since it may write them

    @classmethod
    def of(cls, folder: JobFolder) -> Manifest:
        return cls.read(folder.store.blobs, folder.record.meta.files)

    @classmethod
    def read(cls, blobs: Blobs, sent: SentFiles) -> Manifest:
        data = json.loads(blobs.read(sent.list)) if sent.list else {}
        found = cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})
        found.files = [Shipped(*each) for each in found.files]
        found.entries = {name: (Version(*version), mode) for name, (version, mode) in found.entries.items()}
        return found

    def survey(self, root: str, store: str) -> None:
        """List a folder, level by level. What is hidden, and any Python environment, comes last."""
        waiting, last = collections.deque([""]), collections.deque[str]()
        room, visited = MOST_ENTRIES, {root}
        while waiting or last:
            is_late = not waiting
            folder = (waiting or last).popleft()
            try:
                with os.scandir(os.path.join(root, folder)) as found:
                    wanted = (each for each in found if not is_incidental(each.name) and each.path != store)
                    entries = list(itertools.islice(wanted, room + 1))
            except OSError:
                entries = None
            if entries is None or len(entries) > room:
                self.sealed.append(folder)
                continue
            room -= len(entries)
            for name in self._add(sorted(entries, key=lambda each: each.name), folder, root, visited):
                (last if is_late or is_background(root, name) else waiting).append(name)

    def differences(self, root: str, store: str) -> tuple[list[str], list[str]]:
        """Return the files that have been written since the survey, and those that have come or gone."""
        (now := Manifest()).survey(root, store)
        both = self.entries.keys() & now.entries.keys()
        changed = [name for name in both if not self.entries[name][0].has_stamp_of(now.entries[name][0])]
        return changed, [*self.entries.keys() ^ now.entries.keys()]

    def _add(
        self, entries: list[os.DirEntry[str]], folder: str, root: str, visited: set[str]
    ) -> Iterator[str]:
        """Add a folder's entries, and yield the folders among them."""
        for entry in entries:
            name = os.path.join(folder, entry.name)
            real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            if real != entry.path and f"{real}/".startswith(f"{root}/"):
                self.links[name] = os.path.relpath(real, os.path.join(root, folder))
                continue
            try:
                info = entry.stat()
            except OSError:  # it has just gone, or it is a link to nothing
                continue
            if stat.S_ISREG(info.st_mode):
                self.entries[name] = Version.of(info), stat.S_IMODE(info.st_mode)
            elif stat.S_ISDIR(info.st_mode):
                self.folders.append(name)
                if real in visited:  # a second link to one folder, which may lead in a circle
                    self.sealed.append(name)
                else:
                    visited.add(real)
                    yield name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def is_background(root: str, name: str) -> bool:
    """Tell whether a folder is, or is in, one that code seldom wants: a hidden one, or an environment."""
    top = os.path.join(root, name.partition("/")[0])
    return is_hidden(name) or any(os.path.exists(f"{top}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def note_supplied(folder: JobFolder, names: list[str]) -> None:
    files.append(folder.file(_SUPPLIED), files.encode(names) + b"\n")


def supplied(folder: JobFolder) -> list[str]:
    """Return the files that were sent to the job while it ran."""
    lines = files.read_text(folder.file(_SUPPLIED)).split("\n")[:-1]
    return list(dict.fromkeys(name for line in lines for name in json.loads(line)))
