"""`N.trace.json` is the one record of what an attempt really used and made."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from nbexec.store import files, ranks
from nbexec.store.attempt_files import TRACE
from nbexec.store.folder import JobFolder
from nbexec.system.file_versions import UNKNOWN, Version

_PATH_LISTS = ("appended", "new_or_gone", "doubtful", "maybe_written", "unseen")
_LISTS = (*_PATH_LISTS, "variables")
_VERSIONED = ("read", "looked_for", "written")
_WANTED = "trace-wanted"

Versions = dict[str, Version | None]


@dataclass
class Trace:
    """A path is relative where it lies under the job's folder."""

    read: Versions = field(default_factory=dict)  # as the job found each
    looked_for: Versions = field(default_factory=dict)  # it asked only whether they exist, or how large
    written: Versions = field(default_factory=dict)  # as the job left each
    appended: list[str] = field(default_factory=list)  # the written files that it only added to
    new_or_gone: list[str] = field(default_factory=list)  # those that it made or removed
    listed: dict[str, tuple[list[str], str]] = field(default_factory=dict)  # see `file_versions.listing`
    copies: dict[str, list[str]] = field(default_factory=dict)  # see `observing.ledger.Copies`
    doubtful: list[str] = field(default_factory=list)  # it may be another process that used these
    maybe_written: list[str] = field(default_factory=list)  # it read these, but another may be the writer
    unseen: list[str] = field(default_factory=list)  # the folders in which it may have used any other file
    is_whole: bool = False  # every file that compiled code or a subprocess opened was seen, anywhere
    began: int = 0  # by the clock of the disk, in nanoseconds
    variables: list[str] = field(default_factory=list)  # of the environment
    all_variables: bool = False  # it may have read any other
    is_one_process: bool = False  # it started no other, so `modules` has all that it imported
    modules: dict[str, tuple[str, str, Version | None]] = field(default_factory=dict)  # version, file
    image: str = ""  # of its container: see `configuration.images.identity`

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Trace:
        trace = cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})
        for name in _VERSIONED:
            setattr(trace, name, {path: Version.from_json(v) for path, v in getattr(trace, name).items()})
        trace.modules = {name: (a, b, Version.from_json(c)) for name, (a, b, c) in trace.modules.items()}
        return trace

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def translate(self, path_of: Callable[[str], str | None]) -> None:
        """Rename the absolute paths, and leave out each that has no other name."""

        def renamed(paths: Iterable[str]) -> dict[str, str]:
            pairs = ((path, path_of(path) if os.path.isabs(path) else path) for path in paths)
            return {old: new for old, new in pairs if new}

        for name in (*_VERSIONED, "listed", "copies"):
            by_path = getattr(self, name)
            setattr(self, name, {new: by_path[old] for old, new in renamed(by_path).items()})
        for name in _PATH_LISTS:
            setattr(self, name, [*renamed(getattr(self, name)).values()])
        kept = renamed(file for _, file, _ in self.modules.values())
        self.modules = {
            name: (version, kept[file], stamp) if file in kept else (version, file, None)
            for name, (version, file, stamp) in self.modules.items()
        }


def joined(traces: Iterable[Trace]) -> Trace:
    """Make one trace of those of a job's ranks or attempts, or of a sweep's items, which come in order."""
    whole, made = Trace(is_whole=True, is_one_process=True), set[str]()
    for each in traces:
        for own, other in ((whole.read, each.read), (whole.looked_for, each.looked_for)):
            own |= {path: version for path, version in other.items() if path not in own and path not in made}
        for path, (patterns, digest) in each.listed.items():
            if list(whole.listed.setdefault(path, (patterns, digest))[0]) != list(patterns):
                whole.read[path] = UNKNOWN
        for path, version in each.written.items():
            if not ((earlier := whole.written.get(path)) and version and earlier.mtime > version.mtime):
                whole.written[path] = version
        for path, blobs in each.copies.items():
            whole.copies.setdefault(path, []).extend(blobs)
        for name in _LISTS:
            getattr(whole, name).extend(getattr(each, name))
        made |= each.written.keys() - set(each.appended)
        whole.is_whole &= each.is_whole
        whole.is_one_process &= each.is_one_process
        whole.all_variables |= each.all_variables
        whole.began = min(whole.began or each.began, each.began)
        whole.image = whole.image or each.image  # if a later one differs, so does the image of today
        whole.modules = each.modules | whole.modules
    for name in _LISTS:
        setattr(whole, name, sorted(set(getattr(whole, name)) - (made if name == "appended" else set())))
    return whole


def path_of(folder: JobFolder, attempt: int) -> str:
    return folder.file(TRACE, attempt)


def ask_for(folder: JobFolder) -> None:
    """Have a running job write its trace at its next look. One with a long trace does that seldom."""
    with contextlib.suppress(OSError):
        files.append(folder.file(_WANTED))


def is_asked_for(folder: JobFolder) -> bool:
    try:
        os.unlink(folder.file(_WANTED))
    except FileNotFoundError:
        return False
    return True


def write(folder: JobFolder, attempt: int, trace: Trace) -> None:
    files.publish(path_of(folder, attempt), [files.encode(trace.to_json())])


def read(folder: JobFolder, attempt: int) -> Trace | None:
    """Return None if that attempt has left no trace that can be read."""
    try:
        data = files.read_note(path_of(folder, attempt))
        return None if data is None else Trace.from_json(data)
    except (TypeError, ValueError, AttributeError):
        return None


def parts(folder: JobFolder, attempt: int) -> list[JobFolder]:
    """Return the folders with the job's traces: its own, or else one for each rank."""
    has_own = os.path.exists(path_of(folder, attempt))
    return [folder] if has_own or not ranks.count(folder.record) else [*ranks.folders(folder, attempt)]


def of(folder: JobFolder, attempt: int = 0) -> Trace | None:
    """Return the job's whole trace so far, or up to that attempt. It is None if any of it is lacking."""
    attempt = attempt or folder.scan().attempt
    found = [read(each, attempt) for each in parts(folder, attempt)]
    if None in found:
        return None
    return joined(filter(None, found)) if found[1:] else found[0]


def relative(path: str, root: str) -> str:
    """Return an absolute path as a trace has it."""
    return "." if path == root else path.removeprefix(os.path.join(root, ""))


def absolute(path: str, root: str) -> str:
    return root if path == "." else os.path.join(root, path)
