"""Keeps what some code has done to each path, and what the path held before."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import sys
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nbexec import boot
from nbexec.errors import NbexecError
from nbexec.observing.uses import REPLACING, Use
from nbexec.store import Blobs
from nbexec.store import trace as traces
from nbexec.store.trace import Trace, Versions
from nbexec.system import file_versions, user_files
from nbexec.system.file_versions import UNKNOWN, Version, look

#: A job on another node has its own of these, so nothing here can tell whether they have changed.
OF_THE_MACHINE = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/", "/var/lib/", "/var/cache/", "/System/")
_NO_DATA = ("/proc/", "/sys/", "/etc/", "/run/", "/var/run/", "/dev/", "/private/etc/")
_LIBRARY_NAMES = ("/site-packages", "/dist-packages", "/__pycache__")
_SAME_CALL_S = 1.0
_HASHED_A_SECOND = 500 << 20  # a slow disk's pace, for telling which files there is time to hash

_FEW, _SMALL = 16, 256 << 10


@functools.cache
def is_library(folder: str) -> bool:
    """Tell whether a folder holds installed code. What counts of that is its version."""
    folder = os.path.join(folder, "")
    ours = (os.path.join(os.path.dirname(os.__file__), ""), boot.FOLDER)
    return folder.startswith(ours) or any(f"{name}/" in folder for name in _LIBRARY_NAMES)


#: The paths in a store that code has reached through `..`, as from a job's own folder, and how it spelt them.
climbed_to: dict[str, str] = {}


def normalized(path: str) -> str:
    """Return an absolute path in one spelling. `..` after a link leads where the system would take it."""
    if "/." not in path and "//" not in path and path[-1] != "/":
        return path
    above, dots, rest = path.rpartition("/../")
    if dots:
        path = f"{os.path.realpath(above + dots)}/{rest}"
    path = "/" + os.path.normpath(path).lstrip("/")
    if dots and "/jobs/" in above:
        climbed_to[path] = above + dots + rest
    return path


class Notice(NamedTuple):
    """What has been done to a file, as `notices` hears of it afterwards."""

    path: str
    is_read: int
    is_write: int  # if neither, it was opened
    is_new: int
    is_ours: bool | None  # None if that is not told
    is_listing: bool = False


_MOST_BYTES, _MOST_BYTES_FOR_HOST, _MOST_FILES = 8 << 20, 256 << 20, 100
_DESTROYING = (Use.UPDATE, Use.REWRITE, Use.DISCARD)

#: The blob with what a path held when it had some stamp. A job behind `host` may yet ask for that version.
earlier_versions: dict[tuple[str, Version], str] = {}


class Copies:
    """Keeps copies of the small files that a cell overwrites or removes, and of those that it leaves.

    It may turn out to have used a file out of order with a job. Then the kernel gives the user these copies.
    What it leaves is at risk only if it `runs_beside` an earlier job.
    """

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


class Ledger:
    """Takes in the uses of absolute paths, and makes a Trace of them.

    `root` is the folder that the code starts in, at the disk's time `began`. Say the code reads `a.csv`,
    overwrites it, and writes `b.csv` and reads that back. The trace has `a.csv` as read, in the version
    before, and both as written. The read of `b.csv` does not count, since the code found only its own work
    there. If a subprocess then opens `c.csv`, only a notice tells, and not who it was. So that read is
    doubtful, and its version is unknown unless the file is older than `began`.
    """

    def __init__(self, root: str, store: str, began: int = 0, copies: Copies | None = None) -> None:
        self.root, self.store, self.began, self._copies = root, store, began, copies
        self.read: Versions = {}
        self._looked_for: Versions = {}
        self._listed: dict[str, tuple[list[str], str]] = {}
        self._replaced: Versions = {}  # the paths that it wrote, with what they held before
        self._appended: Versions = {}  # the same, of those that it only added to
        self._updated: set[str] = set()  # among the read files, those that it may have written too
        self._only_opened: set[str] = set()  # among them, those that a notice says no more of
        self._excused: dict[str, float] = {}
        self._doubtful: set[str] = set()
        self._only_heard: set[str] = set()  # among the doubtful, those that the code has not opened since
        self._maybe_written: set[str] = set()
        self._heard_listed: set[str] = set()
        self._heard_kinds: dict[str, set[str]] = {}  # by folder: patterns for the files that notices told of
        self._made: set[str] = set()  # the folders that began empty
        self._named: set[str] = set()  # by a command that it ran
        self._unseen: set[str] = set()
        self._has_news = True
        self._counts: dict[str, bool] = {}
        self._to_hash: list[str] = []
        self._hashed = 0

    def counts(self, path: str) -> bool:
        """Tell whether a path is data, and not the system's, a library's or the store's."""
        folder = path.rpartition("/")[0]
        if (known := self._counts.get(folder)) is None:
            known = self._counts[folder] = self._holds_data(f"{folder}/")
        is_named = path == self.root or path in climbed_to
        return is_named or (known and path != self.store and not path.endswith(_LIBRARY_NAMES))

    def _holds_data(self, folder: str) -> bool:
        is_inside = folder.startswith(os.path.join(self.root, ""))
        if is_library(folder) or folder.startswith(f"{self.store}/"):
            return is_inside and self.root.startswith(self.store) and "/__pycache__/" not in folder
        return is_inside or folder.startswith("/dev/shm/") or not folder.startswith(_NO_DATA)

    # Before a use, which may yet fail

    def note(self, use: Use, path: str, patterns: Collection[str] = ("*",)) -> None:
        """Note a use. A listing gives only the names that match one of `patterns`."""
        if not self.counts(path):
            return
        self._has_news = True
        if path in self._only_heard and use is not Use.LOOK:
            self._only_heard.discard(path)
            if use is Use.APPEND:
                self._forget_others(path)
        if use is Use.READ or use is Use.UPDATE or use is Use.MOVE:
            self._note_read(path)
        if self._copies and use in self._copies.before:
            self._keep_copy(path)
        if use is Use.UPDATE:
            self._updated.add(path)
        elif use is Use.LOOK:
            self._note_look(path)
        elif use is Use.LIST:
            self._note_listing(path, patterns)
        elif use is Use.APPEND:
            if path not in self._replaced:
                self._appended.setdefault(path, look(path))
        elif use is not Use.READ:
            if (
                path in self._excused
                and use in REPLACING
                and time.monotonic() - self._excused.pop(path) < _SAME_CALL_S
            ):
                self.forget_look(path)
            (self._made.add if use is Use.MAKE else self._made.discard)(path)
            if use is Use.CREATE and path.startswith(self.root):  # elsewhere, the name is one made up
                self._note_look(path)
            self._note_write(path, look(path))

    def _forget_others(self, path: str) -> None:
        """Forget what other processes did to a file that the code now adds to, since they may share a log.

        Notices that come after this use are ignored too, so it makes no difference when they are heard.
        """
        is_alone = self.root.startswith(self.store)  # in its own folder, any other process is the job's
        if not is_alone and path not in self._named:
            for each in (self._doubtful, self._maybe_written, self._only_opened):
                each.discard(path)
            self.read.pop(path, None)
            self._appended[path] = self._replaced.pop(path, look(path))

    def note_command(self, paths: Collection[str]) -> None:
        """Note the paths that a command names. Nothing tells beforehand what it will do to them."""
        self._named.update(paths)
        for path in filter(self.counts, paths):
            self._keep_copy(path)
            self.note(Use.LIST if os.path.isdir(path) and path != self.root else Use.LOOK, path)

    def _keep_copy(self, path: str) -> None:
        """Copy a file in the code's folder before the code may destroy what it holds."""
        is_new = self._copies and path not in self._copies.kept and not self._is_own(path)
        if self._copies and is_new and path.startswith(self.root):
            self._copies.keep(path, look(path))

    def _is_own(self, path: str) -> bool:
        return path in self._replaced and look(path) != self._replaced[path]

    def _note_read(self, path: str) -> None:
        if path not in self.read and not self._is_own(path):
            self.read[path] = self._appended[path] if path in self._appended else look(path)
            self._to_hash.append(path)

    def _note_look(self, path: str) -> None:
        if path in self.read or self._is_own(path) or path.startswith((*OF_THE_MACHINE, f"{sys.prefix}/")):
            return
        now = self._appended[path] if path in self._appended else look(path)
        if self._looked_for.setdefault(path, now) != now:  # it has had two answers
            self._looked_for[path] = UNKNOWN

    def forget_look(self, path: str) -> None:
        if not (self._is_own(path) or path in self._appended):
            self._looked_for.pop(path, None)

    def excuse_look(self, path: str) -> None:
        """Have a look at this path forgotten if the code replaces what is there right away."""
        self._excused[path] = time.monotonic()

    def blame_look(self, path: str) -> None:
        self._excused.pop(path, None)

    def _note_listing(self, path: str, patterns: Collection[str], but: Collection[str] = ()) -> None:
        known, digest = self._listed.get(path, ([], ""))
        if "*" in known or set(known).issuperset(patterns) or is_library(path):
            return
        if known and file_versions.listing(path, known, self.store) != digest:
            self.read[path] = UNKNOWN  # what else it held at first cannot be told any more
        wider = ["*"] if "*" in patterns else sorted({*known, *patterns})
        self._listed[path] = wider, file_versions.listing(path, wider, self.store, but)

    def _note_write(self, path: str, before: Version | None) -> None:
        if path not in self._replaced:
            self._replaced[path] = self._appended.pop(path, self.read.get(path, before))

    # After a use

    def hear(self, notices: Iterable[Notice], *, has_subprocess: bool) -> None:
        """Take in what compiled code has done. What a subprocess does cannot be told from others' doings."""
        for path, is_read, is_write, is_new, is_ours, is_listing in notices:
            if not is_write and path in self.read and path not in self._only_opened:
                continue  # as for most, which Python has told of
            is_known = path in self.read or path in self._replaced or path in self._appended
            if not self.counts(path) or (is_ours is False and not has_subprocess):
                continue
            if is_listing:
                self._heard_listed.add(path)
                continue
            self._has_news = True
            if not is_known:
                self._hear_first(path, is_new, is_ours)
            if is_read:
                self._only_opened.discard(path)
            if is_write and path in self._only_opened:
                self._only_opened.discard(path)
                self._note_write(path, self.read.pop(path, UNKNOWN))
            elif is_write and is_ours:
                self.note_own_write(path)
            elif is_write and has_subprocess and path in self._doubtful and path not in self._replaced:
                self._maybe_written.add(path)
                self.note_own_write(path)
        for folder in self._heard_listed & self._heard_kinds.keys():
            self._note_past_listing(folder, self._heard_kinds.pop(folder))

    def _note_past_listing(self, folder: str, patterns: set[str]) -> None:
        """Note a listing as one for files like those opened there, since no notice tells what it was for."""
        known = self._listed.get(folder, ([], ""))[0]
        if "*" in known or patterns.issubset(known):
            return
        if not known:
            self._doubtful.add(folder)
        found = (path for each in patterns for path in glob.glob(f"{glob.escape(folder)}/{each}"))
        unknown = (path for path in found if path not in self.read and path not in self._replaced)
        late = {path for path in unknown if (look(path) or UNKNOWN).ctime >= self.began}
        self._note_listing(folder, patterns, but=late)

    def _hear_first(self, path: str, is_new: int, is_ours: bool | None) -> None:
        if not is_ours:
            self._doubtful.add(path)
            self._only_heard.add(path)
        if is_new:
            if self._excused.pop(path, None):
                self._looked_for.pop(path, None)
            self._note_write(path, None)
        else:
            self.note_past_read(path)
            self._only_opened.add(path)
            folder, name = os.path.split(path)
            self._heard_kinds.setdefault(folder, set()).add(f"*{glob.escape(os.path.splitext(name)[1])}")

    def note_past_read(self, path: str) -> None:
        if path not in self.read and self.counts(path):
            now = look(path)
            self.read[path] = now if now and now.ctime < self.began else UNKNOWN
            self._to_hash.append(path)

    def note_in_bulk(self, paths: Iterable[str], since: int, *, is_read: bool) -> None:
        """Note reads, or looks, that came after the disk's time `since`, with no write by the code."""
        self._has_news = True
        for path in paths:
            if path in self.read or not self.counts(path):
                continue
            if path in self._replaced or path in self._appended:
                self.note(Use.READ if is_read else Use.LOOK, path)
                continue
            now = look(path)
            if (now.ctime if now else file_versions.changed_at(os.path.dirname(path))) >= since:
                now = UNKNOWN
            if is_read:
                self.read[path] = now
                self._to_hash.append(path)
            elif self._looked_for.setdefault(path, now) != now:
                self._looked_for[path] = UNKNOWN

    def note_own_write(self, path: str) -> None:
        """Note that a file which the code may have written was written by it."""
        if path in self.read and path not in self._appended:
            self._note_write(path, UNKNOWN)
            self._has_news = True

    def own_all_changes(self) -> None:
        """Take each file that the code may have written, and that has changed, as written by it."""
        for path in self._updated:
            self.note_own_write(path)

    def note_unseen(self, *folders: str) -> None:
        self._has_news |= not self._unseen.issuperset(folders)
        self._unseen.update(folders)

    # What it comes to

    def report(self, seconds: float, *, is_final: bool) -> Trace | None:
        """Spend up to `seconds` on noting the files' contents. Return None if nothing is new.

        Another thread may go on noting meanwhile.
        """
        deadline = time.perf_counter() + seconds
        if seconds:
            self._hash_reads(deadline, is_final)
        if not (self._has_news or is_final):
            return None
        self._has_news = False
        written, read = self.written(), self.read.copy()
        if is_final:
            self._hash_writes(written, max(deadline, time.perf_counter() + seconds / 2))
        copies = self._copies_of(written) if is_final else {}
        before = self._appended | self._replaced
        listed = {path: each for path, each in self._listed.copy().items() if not self._was_temporary(path)}
        return Trace(
            read=self._relative(read),
            looked_for=self._relative({p: v for p, v in self._looked_for.copy().items() if p not in read}),
            written=self._relative(written),
            appended=self._names(written.keys() & self._appended.copy().keys()),
            new_or_gone=self._names(p for p, now in written.items() if not (now and before.get(p))),
            listed={traces.relative(path, self.root): each for path, each in listed.items()},
            copies=copies,
            doubtful=self._names(self._doubtful - self._named),
            maybe_written=self._names(written.keys() & self._maybe_written.copy()),
            unseen=self._names(self._unseen.copy()),
            began=self.began,
        )

    def written(self) -> Versions:
        """Return the paths that it has changed, with what they hold now."""
        found: Versions = {}
        for path, before in (self._appended | self._replaced).items():
            if (now := look(path)) != before:
                found[path] = now
                if now and not now.is_file and path not in self._made:  # it was renamed into place
                    found |= {each: look(each) for each in user_files.under(path) if self.counts(each)}
        return found

    def _copies_of(self, written: Versions) -> dict[str, list[str]]:
        if not self._copies:
            return {}
        for path, version in written.items():
            if self._copies.runs_beside and path.startswith(self.root):
                self._copies.keep(path, version)
        return {traces.relative(path, self.root): blobs for path, blobs in self._copies.kept.items()}

    def _was_temporary(self, path: str) -> bool:
        return self._replaced.get(path, UNKNOWN) is None and look(path) is None

    def _hash_reads(self, deadline: float, is_final: bool) -> None:
        """Hash the read files. One that is open for writing may soon be locked, so it waits: see `opened`."""
        later, in_use = [], file_versions.open_here() if self._to_hash and not is_final else {}
        while self._to_hash and (room := self._room_for_hashing(deadline)) > 0:
            path = self._to_hash.pop()
            if version := self.read.get(path):
                may_be_locked = in_use.get(version.inode, 0) & os.O_ACCMODE
                if version.size > room or may_be_locked:
                    later.append(path)
                else:
                    self.read[path] = file_versions.hashed(path, version)
                    self._has_news = True
                    self._hashed += 1
        self._to_hash[:0] = later

    def _room_for_hashing(self, deadline: float) -> float:
        """Return how many bytes there is time for. A few small files are hashed even on a busy machine."""
        room = (deadline - time.perf_counter()) * _HASHED_A_SECOND
        return max(room, _SMALL) if self._hashed < _FEW else room

    def _hash_writes(self, written: Versions, deadline: float) -> None:
        for version, path in sorted((each, path) for path, each in written.items() if each and each.is_file):
            if version.size > (deadline - time.perf_counter()) * _HASHED_A_SECOND:
                return
            written[path] = file_versions.hashed(path, version, may_grow=path in self._appended)

    def _names(self, paths: Iterable[str]) -> list[str]:
        return sorted(traces.relative(path, self.root) for path in paths)

    def _relative(self, versions: Versions) -> Versions:
        start = os.path.join(self.root, "")
        found = {path.removeprefix(start): each for path, each in versions.items()}
        if found.pop(self.root, None) == UNKNOWN:
            found["."] = UNKNOWN
        return found
