"""On the machine that `host` names: how a job's own folder began, and what the job has changed there."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.store import files
from nbexec.store import trace as traces
from nbexec.store.folder import JobFolder
from nbexec.store.sync.manifest import Manifest
from nbexec.store.trace import Trace
from nbexec.system import file_versions
from nbexec.system.file_versions import NO_FILE, UNKNOWN, Version

LARGE = 16 << 20  # a larger file or value stays there until it is needed
CHANGES = "changes.json"
ONLY_COPIES = "only-copies"  # the job's folder has files that are nowhere else
FILLED = "filled"  # a line for each file that came, or could not come, while the job ran
_LAYOUT = "layout.json"
#: Database engines keep part of a file's content beside it, under its name with one of these added.
JOURNALS = ("-wal", "-journal", ".wal")
_MOST_BYTES, _MOST_FILES = 256 << 20, 2000  # that come home unasked
_MOST_LISTED = 20_000
_LONGEST_LINEAGE = 20
_WORTH_FREEING = 1 << 20

FOLDER = Version(NO_FILE)


class Start(NamedTuple):
    """How a path in the job's folder began, and which of the user's files that stands for."""

    there: Version | None = None
    home: Version | None = None
    jobs: tuple[str, ...] = ()  # the latest that have changed it since it was `home`
    lacking: int | None = None  # while its content has yet to come: the mode that it is to have
    source: str = ""  # where that content is, if it is on this machine

    @classmethod
    def from_json(cls, data: list[Any]) -> Start:
        return cls(Version.from_json(data[0]), Version.from_json(data[1]), tuple(data[2]), *data[3:])

    def after(self, job_id: str, there: Version | None) -> Start:
        return Start(there, self.home, (*self.jobs, job_id)[-_LONGEST_LINEAGE:])


class Written(NamedTuple):
    """A file as a job has left it, with all that decides whether it may replace the user's."""

    size: int
    mode: int
    home: Version | None = None  # with `jobs`, as in `Start`
    jobs: tuple[str, ...] = ()
    added_from: int | None = None  # where the job's part begins, if it has only added to the file
    is_same_file: bool = False  # the job wrote into it, and did not put another in its place
    was_used: bool = False  # the job read it first, or looked at it
    kin: tuple[tuple[str, Version | None], ...] = ()  # `home` for its database, or for its journals
    source: str = ""  # its path there, unless the job had a folder of its own

    @classmethod
    def from_json(cls, data: list[Any]) -> Written:
        found = cls(*data)
        kin = tuple((name, Version.from_json(home)) for name, home in data[7])
        return found._replace(home=Version.from_json(data[2]), jobs=tuple(found.jobs), kin=kin)


@dataclass
class Changes:
    written: dict[str, Written] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # for the user to hear of


def runs_in(folder: JobFolder) -> JobFolder:
    carrier = folder.record.options.get("resident")
    return folder.store.folder(carrier) if carrier else folder


def root_of(folder: JobFolder) -> str:
    return runs_in(folder).workdir


def source_of(folder: JobFolder, name: str) -> str:
    """Return where a file of the job's is. A resident keeps a copy, since its next job may change it."""
    own = os.path.join(folder.workdir, name)
    return own if os.path.exists(own) else os.path.join(root_of(folder), name)


def inherited(folder: JobFolder) -> list[JobFolder]:
    """Return the jobs that ended before this one began, and after its files were taken, oldest first."""
    record, store = folder.record, folder.store
    remote = record.meta.remote
    earlier = [store.folder(each) for each in remote.inherits]
    if (since := remote.turns_from) is not None:  # it is one of jobs that run one at a time
        others = (store.folder(each) for each in store.index.find(f"turns:{record.limit_key}"))
        earlier += (each for each in others if each.exists() and each.record.meta.files.time >= since)
    ends = {each.id: outcome.ended for each in earlier if each.exists() and (outcome := each.outcome())}
    own_end = own.ended if (own := folder.outcome()) else math.inf
    return [store.folder(job_id) for job_id in sorted(ends, key=ends.__getitem__) if ends[job_id] < own_end]


# How it began


def write_layout(folder: JobFolder, starts: dict[str, Start], sealed: list[str]) -> None:
    files.publish(folder.file(_LAYOUT), [files.encode({"starts": starts, "sealed": sealed})])


class Layout:
    """How the job's folder began, with the files that have come since. In a `workdir`, none `exists`."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._read = folder, 0
        self.refused: dict[str, str] = {}  # why each could not come
        note = files.read_note(folder.file(_LAYOUT))
        self.sealed: list[str] = note["sealed"] if note else []
        self.exists = note is not None or os.path.exists(folder.file("given.json"))
        self.starts = {name: Start.from_json(each) for name, each in note["starts"].items()} if note else {}
        if self.exists and not note:
            self._migrate()
        self.refresh()

    def _migrate(self) -> None:
        """Read the layout of an earlier release, which noted only each file's size, time and mode."""
        sent = {each.relative: each.version for each in Manifest.of(self._folder).files}
        for name, stamp in (files.read_note(self._folder.file("given.json")) or {}).items():
            there = Version(*stamp[:2]) if stamp else FOLDER
            self.starts[name.rstrip("/")] = Start(there, sent.get(name))

    def refresh(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._folder.file(FILLED), "rb") as file:
            file.seek(self._read)
            for line in itertools.takewhile(lambda each: each.endswith(b"\n"), file):
                self._read += len(line)
                name, news = json.loads(line)
                if isinstance(news, str):
                    self.refused[name] = news
                else:
                    self.starts[name] = Start.from_json(news)

    def note(self, name: str, news: Start | str) -> None:
        """Say that a file has come, or why it could not."""
        files.append(self._folder.file(FILLED), files.encode([name, news]) + b"\n")
        self.refresh()

    def unseal(self, root: str) -> None:
        for name in self.sealed:
            with contextlib.suppress(OSError):
                os.chmod(os.path.join(root, name), 0o700)


def is_as_it_began(path: str, start: Start, now: Version | None) -> bool:
    """Tell whether the job has left a path alone."""
    # A file with no content yet is so while it has its time, since nothing can write it without a trace.
    there = start.there
    if now is None or there is None or not (now.is_file and there.is_file):
        is_unopenable = start.lacking is not None and now is not None and not os.path.isdir(path)
        return now == there or is_unopenable
    if start.lacking is not None:
        return now.mtime == there.mtime and now.size in (0, there.size)
    if not there.inode:
        return now[:2] == there[:2]
    return now.has_stamp_of(there) or (now.inode == there.inode and file_versions.holds(path, there))


# What it changed


def _walk(root: str, below: str = "") -> Iterator[tuple[str, Version | None]]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(os.path.join(root, below))):
            name = os.path.join(below, entry.name)
            if not file_versions.is_incidental(entry.name):
                yield name, file_versions.look(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    yield from _walk(root, name)


def changes(folder: JobFolder) -> Changes:
    """Return what a job that has ended did in its own folder. In a `workdir`, nothing counts."""
    if (noted := files.read_note(folder.file(CHANGES))) is not None:
        written = {name: Written.from_json(each) for name, each in noted.pop("written").items()}
        return Changes(written, **noted)
    if not (layout := Layout(folder)).exists:
        return Changes()
    found = find_changes(folder, layout, traces.of(folder) or Trace())
    note_changes(folder, found)
    return found


def note_changes(folder: JobFolder, found: Changes) -> None:
    files.publish_note(folder.file(CHANGES), vars(found))


def find_changes(folder: JobFolder, layout: Layout, trace: Trace, appending: Collection[str] = ()) -> Changes:
    """Compare the folder with how it began. The files in `appending` are open in that mode."""
    root, starts = root_of(folder), layout.starts
    layout.unseal(root)
    found, present = Changes(problems=list(dict.fromkeys(layout.refused.values()))), dict(_walk(root))
    for name, now in present.items():
        path, start = os.path.join(root, name), starts.get(name, Start())
        is_our_link = start.there is not None and not start.there.is_file and os.path.islink(path)
        if now is None or is_our_link or is_as_it_began(path, start, now):
            continue
        if now.is_file:
            found.written[name] = _written(path, name, now, layout, trace, name in appending)
        elif os.path.islink(path):
            found.problems.append(f"The job made the link {name} on its machine. It was not made here.")
        elif os.path.isdir(path):
            found.folders.append(name)
    found.removed = sorted(name for name, start in starts.items() if start.there and name not in present)
    for name, change in found.written.items():
        found.written[name] = change._replace(kin=tuple(_kin(name, starts, present)))
    return found


def _written(
    path: str, name: str, now: Version, layout: Layout, trace: Trace, is_open_to_append: bool
) -> Written:
    start = layout.starts.get(name, Start())
    there, home = start.there or Version(0), start.home
    # Code that failed to read a file may have gone on as if there were none.
    if name in layout.refused or (start.lacking is not None and not trace.is_whole):
        home = UNKNOWN
    only_added = name in trace.appended or (is_open_to_append and name not in trace.written)
    if only_added and there.size:
        is_whole = file_versions.starts_with(path, there) if there.digest else now.size >= there.size
        only_added = is_whole and start.lacking is None
    was_used = name in trace.read or name in trace.looked_for or (not trace.is_whole and not only_added)
    added_from = there.size if only_added else None
    mode = stat.S_IMODE(os.stat(path).st_mode)
    return Written(now.size, mode, home, start.jobs, added_from, now.inode == there.inode, was_used)


def _kin(
    name: str, starts: dict[str, Start], present: Collection[str]
) -> Iterator[tuple[str, Version | None]]:
    """Yield a database's journals, or the reverse. Neither may come home beside the other's wrong version."""
    for suffix in JOURNALS:
        if name.endswith(suffix) and (main := name.removesuffix(suffix)) in present:
            yield main, starts.get(main, Start()).home
        elif (journal := name + suffix) in present:
            yield journal, starts.get(journal, Start()).home
        else:
            yield journal, None


def describe(folder: JobFolder, name: str, path: str) -> Written:
    """Describe one of the job's files, at any time."""
    if folder.outcome() and (known := changes(folder).written.get(name)) and path == source_of(folder, name):
        return known
    layout, info = Layout(folder), os.stat(path)
    if layout.exists and path == os.path.join(root_of(folder), name):
        trace = traces.of(folder) or Trace()
        return _written(path, name, Version.of(info), layout, trace, is_open_to_append=False)
    sent = next((each.version for each in Manifest.of(folder).files if each.relative == name), None)
    return Written(info.st_size, stat.S_IMODE(info.st_mode), sent, source=path)


def drop_given(folder: JobFolder) -> None:
    """Free the room of what an ended job was given and has not changed. The client has the originals."""
    if "resident" not in folder.record.options and (layout := Layout(folder)).exists:
        written = changes(folder).written
        for name, start in layout.starts.items():
            is_worth_it = start.lacking is not None or (start.there or FOLDER).size > _WORTH_FREEING
            if is_worth_it and name not in written:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder.workdir, name))


def divide(found: Changes, *, may_leave: bool) -> tuple[list[str], list[str], dict[str, int], int]:
    """Return the files that go home now, those that the client must come for, and those that stay.

    Last comes the number of those that stay and are not even listed.
    """
    now, due, left, total = list[str](), [], {}, 0
    sizes = {name: change.size - (change.added_from or 0) for name, change in found.written.items()}
    for name in sorted(sizes, key=sizes.__getitem__):
        total += sizes[name]
        change = found.written[name]
        if not may_leave or (sizes[name] <= LARGE and total <= _MOST_BYTES and len(now) < _MOST_FILES):
            now.append(name)
        elif change.home and (change.was_used or change.added_from):  # it goes on from the user's own
            due.append(name)
        else:
            left[name] = change.size
    listed = dict(itertools.islice(reversed(left.items()), _MOST_LISTED))
    return now, due, listed, len(left) - len(listed)
