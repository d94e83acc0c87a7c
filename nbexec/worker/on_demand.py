"""On another machine, brings a file that was not sent ahead at the moment when the job opens it."""

from __future__ import annotations

import collections
import errno
import os
import stat
from collections.abc import Collection, Iterable, Sequence

from nbexec.errors import NbexecError
from nbexec.observing import python_events
from nbexec.observing.uses import NEED_CONTENT, REPLACING, Use
from nbexec.store import JobFolder, files
from nbexec.store.sync import needs, outputs
from nbexec.store.sync.manifest import MOST_ENTRIES, is_hidden
from nbexec.store.sync.outputs import Layout, Start
from nbexec.store.trace import Trace
from nbexec.system import file_versions
from nbexec.system.file_versions import UNKNOWN, Version, look

_PIECE = 1 << 20
_AHEAD_FROM, _MOST_AHEAD, _BYTES_AHEAD = 4, 1000, 32 << 20


class NotListed(NbexecError):
    """Nobody here can tell whether the file exists. It is no OSError, which `exists` would take for a no."""


def make_placeholder(path: str, version: Version) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0)
    except (FileNotFoundError, FileExistsError):  # the second is left from an attempt that was cut short
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.remove(path)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0)
    try:
        os.ftruncate(fd, version.size)
        os.utime(fd, ns=(version.mtime, version.mtime))
    finally:
        os.close(fd)


def make_unopenable(path: str) -> None:
    os.unlink(path)
    os.mknod(path, stat.S_IFSOCK)


def copy(source: str, path: str, size: int, *, added_from: int | None = None) -> None:
    """Write the first `size` bytes of one file into another, or add those from `added_from` on to it."""
    flags = os.O_WRONLY | os.O_CREAT | (0 if added_from is None else os.O_APPEND)
    with file_versions.opened(source) as theirs, file_versions.opened(path, flags) as ours:
        position = added_from or 0
        while piece := os.pread(theirs, min(_PIECE, size - position), position):
            files.write_all(ours, piece)
            position += len(piece)
        if added_from is None:
            os.ftruncate(ours, position)


def fill(path: str, start: Start, source: str, version: Version) -> Start:
    """Give a placeholder its content. It stays the same file, since a program may have looked at it."""
    if stat.S_ISSOCK(os.lstat(path).st_mode):
        make_placeholder(path, version)
    elif os.stat(path).st_mode & stat.S_IRUSR and not outputs.is_as_it_began(path, start, look(path)):
        raise OSError(errno.EBUSY, "a thread there is writing to it")
    os.chmod(path, 0o200)
    try:
        copy(source, path, version.size)
    finally:
        os.utime(path, ns=(version.mtime, version.mtime))
    os.chmod(path, (start.lacking or 0) | 0o400)
    there = look(path) or UNKNOWN
    return Start(there._replace(digest=version.digest), start.home, start.jobs)


def sealed_folder(name: str, sealed: Collection[str]) -> str | None:
    """Return the folder past the limit that this path lies in, if there is one. The top one is `.`."""
    return next((each or "." for each in sealed if name.startswith(os.path.join(each, ""))), None)


class LackingFiles:
    """Each process of the job may have one. They learn of each other's doings from the job's layout."""

    def __init__(self, folder: JobFolder, root: str) -> None:
        self._folder, self._root, self._layout = folder, os.path.join(root, ""), Layout(folder)
        self._asked: collections.Counter[tuple[str, str]] = collections.Counter()
        self._offers: dict[str, Version] = {}  # the files whose content is in the store here
        self._requests = needs.Asker(folder)

    # For `system_calls.Guard`

    def lacks(self, use: Use, path: str) -> bool:
        return bool(self._lacking(use, path) or self._why_sealed(use, path))

    def bring(self, use: Use, path: str) -> None:
        problems = []
        if why := self._why_sealed(use, path):
            problems.append(self._refuse(f"{path.removeprefix(self._root)}/", why))
        elif use is Use.REWRITE:
            self._empty(self._lacking(use, path))
        else:
            problems = self.bring_all(self._lacking(use, path))
        if problems:
            raise PermissionError(errno.EACCES, problems[0].rstrip("."), path.removeprefix(self._root))

    def listener(self, *, is_observed: bool) -> python_events.Listener:
        """Return what gives Python code its files, and a clear error. An observer does the first itself."""

        def listen(use: Use, path: str, patterns: Collection[str]) -> None:
            if use is Use.LOOK or use is Use.LIST:
                if patterns and (why := self._why_sealed(use, path)):
                    self._refuse(f"{path.removeprefix(self._root)}/", why)
                    # A library that probes, as for a git commit, gets the system's refusal and a warning.
                    if python_events.caller()[1]:
                        raise NotListed(why)
            elif not is_observed or self._why_sealed(use, path):
                self.bring(use, path)
            elif use in NEED_CONTENT and (names := self._lacking(use, path)):
                os.access(self._root + names[0], os.R_OK)
                self._layout.refresh()
                if self._lacking(Use.READ, self._root + names[0]):
                    why = self._layout.refused.get(names[0], "It cannot be brought.")
                    raise PermissionError(errno.EACCES, why.rstrip("."), names[0])

        return listen

    def bring_named(self, words: Iterable[str]) -> None:
        """Bring the files that a command names, since nothing will tell when it opens them."""
        for path in python_events.paths_in(words):
            self.bring_all(self._lacking(Use.READ, path))

    def use_versions_at_home(self, trace: Trace) -> None:
        """Have a trace give the version of the user's own file for each that the job found unchanged."""
        self._layout.refresh()
        for kind in ("read", "looked_for"):
            versions = dict(getattr(trace, kind))
            for name in versions.keys() & self._layout.starts.keys():
                found, start = versions[name], self._layout.starts[name]
                if found and found.is_file and start.there and found[:2] == start.there[:2]:
                    if not start.jobs and start.home:
                        versions[name] = start.home._replace(digest=start.home.digest or found.digest)
                    elif start.jobs:
                        versions[name] = found._replace(job=start.jobs[-1])
            setattr(trace, kind, versions)

    def add_digests(self, trace: Trace, root: str) -> None:
        """Have the trace of a job that shares this folder hold in the next one, where each file is a copy."""
        self._layout.refresh()
        trace.read = dict(trace.read)
        for name, found in trace.read.items():
            start = self._layout.starts.get(os.path.join(root, name).removeprefix(self._root), Start())
            if found and not found.digest and start.there and found.has_stamp_of(start.there):
                trace.read[name] = start.there

    # What it lacks

    def _lacking(self, use: Use, path: str) -> list[str]:
        if use not in NEED_CONTENT and use is not Use.REWRITE:
            return []
        try:
            mode = os.stat(path).st_mode
        except (OSError, ValueError):
            return []
        is_moved_folder = stat.S_ISDIR(mode) and use is Use.MOVE
        if mode & stat.S_IRUSR and not is_moved_folder:
            return []
        name, starts = os.path.realpath(path).removeprefix(self._root), self._layout.starts
        names = [each for each in starts if each.startswith(f"{name}/")] if is_moved_folder else [name]
        return [each for each in names if each in starts and self._is_placeholder(each)]

    def _is_placeholder(self, name: str) -> bool:
        if self._layout.starts[name].lacking is None:
            return False
        try:
            return not os.stat(self._root + name).st_mode & stat.S_IRUSR
        except OSError:
            return False

    def _why_sealed(self, use: Use, path: str) -> str:
        """Say why a folder past the limit refuses this."""
        # A job may write there, and read what it wrote or got.
        sealed = self._layout.sealed
        if not (sealed and f"{path}/".startswith(self._root)) or use in REPLACING:
            return ""
        name = f"{path}/".removeprefix(self._root).rstrip("/")
        if use is Use.LIST:
            folder = sealed_folder(f"{name}/", sealed)
        else:
            folder = None if os.path.lexists(path) else sealed_folder(name, sealed)
        if folder is None or (folder == "." and name.endswith((".py", ".pyc", "__pycache__"))):
            return ""
        return (
            f"The job cannot read the folder {folder}: it was not listed, since that would take the "
            f"notebook's folder over the limit of {MOST_ENTRIES:,} entries. "
            f"Send it with --ship {folder}, or use --workdir."
        )

    def _refuse(self, name: str, why: str) -> str:
        if why not in self._layout.refused.values() or (name[-1] != "/" and name not in self._layout.refused):
            self._layout.note(name, why)
        return why

    # Bringing it

    def _empty(self, names: Sequence[str]) -> None:
        """Let the job write over a file that never came. With its old time, it does not count as written."""
        for name in names:
            start = self._layout.starts[name]
            fill(self._root + name, start, os.devnull, Version(0, (start.there or UNKNOWN).mtime))

    def bring_all(self, names: Sequence[str]) -> list[str]:
        """Return why any of them could not come."""
        starts, problems = self._layout.starts, {}
        if wanted := [name for name in names if not starts[name].source and not self._is_offered(name)]:
            for name, answer in self._requests.ask([*wanted, *self._ahead_of(wanted[-1])]).items():
                if isinstance(answer, str):
                    problems[name] = answer
                else:
                    self._offers[name] = answer
        for name in names:
            try:
                if name not in problems:
                    self._fill(name)
            except OSError as error:
                problems[name] = error.strerror or str(error)
        advice = (
            "{0} was not sent with the job, and cannot be fetched now: {1}. Send it ahead with --ship {0}."
        )
        return [self._refuse(name, advice.format(name, problems[name])) for name in names if name in problems]

    def _is_offered(self, name: str) -> bool:
        return name in self._offers and self._folder.store.blobs.keep(self._offers[name].digest)

    def _ahead_of(self, name: str) -> list[str]:
        """Guess what comes next: a job that opened several files of one kind in a folder will want more."""
        kind = os.path.dirname(name), os.path.splitext(name)[1]
        self._asked[kind] += 1
        if self._asked[kind] < _AHEAD_FROM:
            return []
        found, room = list[str](), _BYTES_AHEAD
        most = min(4 ** (self._asked[kind] - _AHEAD_FROM + 1), _MOST_AHEAD)
        for other, start in self._layout.starts.items():
            is_wanted = start.lacking is not None and not start.source and other not in self._offers
            if is_wanted and (os.path.dirname(other), os.path.splitext(other)[1]) == kind and other != name:
                if (room := room - (start.there or UNKNOWN).size) < 0 or len(found) == most:
                    break
                found += [] if is_hidden(other) else [other]
        return found

    def _fill(self, name: str) -> None:
        with open(files.open_append(self._folder.file(outputs.FILLED)), "ab") as lock:
            files.lock(lock)
            self._layout.refresh()
            if (start := self._layout.starts[name]).lacking is None:  # another process was quicker
                return
            if start.source:
                source, version = start.source, start.there or UNKNOWN
            else:
                version = self._offers[name]
                source = self._folder.store.blobs.path(version.digest)
                if not version.has_stamp_of(start.home):
                    self._layout.note(
                        f"{name}/",
                        f"{name} was changed here after job {self._folder.id} was submitted, and the job "
                        "read the new version. To give a job a file as it is at the submit, "
                        f"add --ship {name}.",
                    )
                start = start._replace(home=version)
            self._layout.note(name, fill(self._root + name, start, source, version))
