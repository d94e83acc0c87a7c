"""On the machine that `host` names: the files that a job has written in its folder, and those it missed."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from nbexec import user_files
from nbexec.store import files
from nbexec.store.folder import JobFolder
from nbexec.store.sync.resuming import digest_of_start

#: The size, time and mode of each file, by its relative path. A folder's path ends in a slash.
Stamps = dict[str, list[int]]

LARGE = 16 << 20  # a larger file or value stays there until it is needed
GIVEN = "given.json"  # the stamps before the job's code began
WRITTEN = "written.json"  # a resident notes this, since its next job writes in the same folder
LOOKED_FOR = "looked-for"
APPENDED = "appended"
BROUGHT = "brought"  # in a node's own store: the files that ended jobs left on the machine that sent it
ONLY_COPIES = "only-copies"  # the job's folder has files that are nowhere else
_MOST_BYTES, _MOST_FILES = 256 << 20, 2000  # that come home unasked
_MOST_LISTED, _MOST_MATCHES = 20_000, 5000
_WORTH_FREEING = 1 << 20


def runs_in(folder: JobFolder) -> JobFolder:
    carrier = folder.record.options.get("resident")
    return folder.store.folder(carrier) if carrier else folder


def root_of(folder: JobFolder) -> str:
    return runs_in(folder).workdir


def inherited(folder: JobFolder) -> list[JobFolder]:
    """Return the jobs that had not ended when this one's files were taken, oldest first."""
    earlier = map(folder.store.folder, folder.record.meta.get("remote", {}).get("inherits", ()))
    return sorted((each for each in earlier if each.exists()), key=lambda each: each.record.created)


def expect_from_node(folder: JobFolder) -> None:
    """The job runs on a node with a store of its own. So all that comes into its folder here, it wrote."""
    os.makedirs(folder.workdir, 0o700, exist_ok=True)
    files.publish(folder.file(GIVEN), [files.encode({})])


def stamps(root: str) -> Stamps:
    found: Stamps = {}
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found |= {os.path.relpath(os.path.join(parent, name), root) + "/": [] for name in folders}
        for path in (os.path.join(parent, name) for name in names):
            if described := user_files.describe(path):
                found[os.path.relpath(path, root)] = described
    return found


def changes(folder: JobFolder) -> tuple[Stamps, list[str]]:
    """Return what it wrote and what it removed. In a `workdir` others write too, so nothing there counts."""
    if noted := files.read_note(folder.file(WRITTEN)):
        return noted["written"], noted["removed"]
    if (given := files.read_note(folder.file(GIVEN))) is None:
        return {}, []
    from_node = outcome.notes if (outcome := folder.outcome()) else {}  # see `expect_from_node`
    now: Stamps = {name: [] for name in from_node.get("folders", ())}
    now |= stamps(root_of(folder))
    removed = sorted(
        {*(name for name in given.keys() - now.keys() if given[name]), *from_node.get("removed", ())}
    )
    return {name: each for name, each in now.items() if given.get(name) != each}, removed


def note_changes(folder: JobFolder) -> None:
    written, removed = changes(folder)
    files.publish_note(folder.file(WRITTEN), {"written": written, "removed": removed})


def note_append(folder: JobFolder, name: str, size: int | None) -> None:
    """The job adds to this file, which has `size` bytes now. None says that it does more to it after all."""
    start = size and digest_of_start(os.path.join(root_of(folder), name), size)
    line = [name, None if size is None else [size, start]]
    files.append(folder.file(APPENDED), files.encode(line) + b"\n")


def append_starts(folder: JobFolder) -> dict[str, Any]:
    starts: dict[str, Any] = {}
    for name, start in map(json.loads, files.read_text(folder.file(APPENDED)).split("\n")[:-1]):
        starts[name] = start and starts.get(name, start)  # each of its processes may have noted it
    return starts


def added_from(path: str, start: Any) -> int | None:
    """Return where the job's part of the file begins, if it has only added to it."""
    return start[0] if start and (not start[0] or digest_of_start(path, start[0]) == start[1]) else None


def drop_given(folder: JobFolder) -> None:
    """Free the room of the copies that an ended job was given. The client has the originals."""
    if "resident" not in folder.record.options and (given := files.read_note(folder.file(GIVEN))):
        note_changes(folder)
        for name, stamp in given.items():
            path = os.path.join(folder.workdir, name)
            if stamp and stamp[0] > _WORTH_FREEING and user_files.describe(path) == stamp:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def divide(folder: JobFolder, *, may_leave: bool) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the paths of the files that go home now, and what the outcome's notes say of the rest."""
    root, total, left = root_of(folder), 0, {}
    small: dict[str, str] = {}
    written, removed = changes(folder)
    for name, stamp in sorted(((name, each) for name, each in written.items() if each), key=lambda e: e[1]):
        total += stamp[0]
        if not may_leave or (stamp[0] <= LARGE and total <= _MOST_BYTES and len(small) < _MOST_FILES):
            small[name] = os.path.join(root, name)
        else:
            left[name] = stamp[0]
    notes = {
        "root": left and root,
        "left": dict(itertools.islice(reversed(left.items()), _MOST_LISTED)),
        "unlisted": max(len(left) - _MOST_LISTED, 0),
        "folders": [name for name, stamp in written.items() if not stamp][:_MOST_FILES],
        "removed": removed[:_MOST_FILES],
        "looked_for": dict(_looked_for(folder, root)),
    }
    return small, {key: value for key, value in notes.items() if value}


def _looked_for(folder: JobFolder, root: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each pattern with what it finds here. A plain path was not found when the job looked."""
    for line in files.read_text(folder.file(LOOKED_FOR)).split("\n")[:-1]:
        text, is_pattern = json.loads(line)
        if not is_pattern:
            yield glob.escape(text), []
            continue
        found = list(itertools.islice(glob.iglob(text, root_dir=root, recursive=True), _MOST_MATCHES))
        if len(found) < _MOST_MATCHES:
            yield text, found
