"""Tells what a path of the user's holds, and later whether it still holds the same."""

from __future__ import annotations

import contextlib
import fcntl
import fnmatch
import math
import mmap
import os
import stat
import struct
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

#: Jupyter, Python and nbexec make these beside the user's files. No listing counts them.
INCIDENTAL = frozenset({".ipynb_checkpoints", "__pycache__", ".nbexec"})
NO_FILE = -1  # the size of a folder, or of a device or a socket
_PIECE = 1 << 20

# `struct flock` asks about a write lock on the whole file. This command also sees the locks of this process.
if sys.platform == "darwin":
    _GET_LOCK, _LOCK_FORMAT, _LOCK_TYPE, _LOCK = 92, "qqihh", 3, (0, 0, 0, fcntl.F_WRLCK, 0)
else:
    _GET_LOCK, _LOCK_FORMAT, _LOCK_TYPE, _LOCK = 36, "hhqqi4x", 0, (fcntl.F_WRLCK, 0, 0, 0, 0)

_stat = os.stat  # a job replaces `os.stat`, to hear what its code looks for
_parked: list[int] = []


class Version(NamedTuple):
    """What a path held at one moment. None stands for a path that held nothing."""

    size: int
    mtime: int = 0
    ctime: int = 0  # no program can set this one back
    inode: int = 0
    digest: str = ""  # of a file's content, if that was read; of a link to a folder, its target
    job: str = ""  # that made it on another machine, from where it may not have come yet

    @classmethod
    def of(cls, info: os.stat_result) -> Version:
        return cls(info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)

    @classmethod
    def from_json(cls, data: Sequence[Any] | None) -> Version | None:
        return None if data is None else cls(*data)

    @property
    def is_file(self) -> bool:
        return self.size != NO_FILE

    def has_stamp_of(self, other: Version | None) -> bool:
        return other is not None and self[:4] == other[:4]


#: No file ever has this version. It stands for one that nobody saw in time.
UNKNOWN = Version(0, inode=-1)


def look(path: str) -> Version | None:
    """Return the path's version without reading it. A link counts as its target."""
    try:
        info = _stat(path)
        if stat.S_ISREG(info.st_mode):
            return Version(info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)
        is_link = stat.S_ISLNK(_stat(path, follow_symlinks=False).st_mode)
        return Version(NO_FILE, digest=os.readlink(path) if is_link else "")
    except (OSError, ValueError):
        return None


def changed_at(folder: str) -> float:
    """Return when a name last came or went there, by the disk's clock."""
    try:
        return _stat(folder).st_ctime_ns
    except (OSError, ValueError):
        return math.inf


def hashed(path: str, version: Version, *, may_grow: bool = False) -> Version:
    """Add the digest to a version, if the file still has that version, or if others only add to it."""
    if version.is_file and version != UNKNOWN and not version.digest:
        with contextlib.suppress(OSError):
            digest = digest_of_start(path, version.size)
            if may_grow or version.has_stamp_of(look(path)):
                return version._replace(digest=digest)
    return version


def holds(path: str, version: Version | None) -> bool:
    """Tell whether the path holds that version. Content decides where it is known, and else the stamp."""
    now = look(path)
    if now is None or version is None or not (now.is_file and version.is_file):
        return now == version
    if not version.digest:
        return version.has_stamp_of(now)
    return now.size == version.size and starts_with(path, version)


def starts_with(path: str, version: Version) -> bool:
    try:
        return digest_of_start(path, version.size) == version.digest
    except OSError:
        return False


def digest_of_start(path: str, size: int) -> str:
    with opened(path) as fd:
        return digest_of(fd, size)


def digest_of(fd: int, size: int = sys.maxsize) -> str:
    """Return the name that an open file, or its first `size` bytes, would have as a blob."""
    found, position = xxhash.xxh3_128(), 0
    while position < size and (piece := os.pread(fd, min(_PIECE, size - position), position)):
        found.update(piece)
        position += len(piece)
    return f"{found.hexdigest()}-{position}"


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Open a file that this process may have locked, as SQLite does.

    Closing any descriptor of a file drops all of the process's locks on it, and SQLite then loses rows. So
    the descriptor of a locked file stays open, and serves again, until the file has no lock.
    """
    fd = _unpark(path) if _parked and flags == os.O_RDONLY else None
    if fd is None:
        fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        yield fd
    finally:
        if _has_lock(fd):
            _parked.append(fd)
        else:
            os.close(fd)


def content(fd: int) -> Any:
    """Return all of a file as a buffer. A mapping closes a descriptor, so a locked file is never mapped."""
    size = os.fstat(fd).st_size
    if size < 16 * _PIECE or _has_lock(fd):
        return b"".join(os.pread(fd, 16 * _PIECE, at) for at in range(0, size, 16 * _PIECE))
    return mmap.mmap(fd, 0, access=mmap.ACCESS_READ)


def _unpark(path: str) -> int | None:
    """Close the descriptors that are free to go, and return the one for this path, if there is one."""
    found, info = None, _stat(path)
    for fd in list(_parked):
        with contextlib.suppress(ValueError):  # another thread was quicker
            _parked.remove(fd)
            is_readable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if not _has_lock(fd):
                os.close(fd)
            elif found is None and is_readable and os.path.samestat(os.fstat(fd), info):
                found = fd
            else:
                _parked.append(fd)
    return found


def _has_lock(fd: int) -> bool:
    try:
        found = fcntl.fcntl(fd, _GET_LOCK, struct.pack(_LOCK_FORMAT, *_LOCK))
    except OSError:  # this file system has no locks
        return False
    return bool(struct.unpack(_LOCK_FORMAT, found)[_LOCK_TYPE] != fcntl.F_UNLCK)


def is_locked(path: str) -> bool:
    """Tell whether any process has a lock on the file, as a database engine has on one that it is using."""
    try:
        with opened(path) as fd:
            if _has_lock(fd):
                return True
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # HDF5 takes this other kind
            fcntl.flock(fd, fcntl.LOCK_UN)  # on a BSD, `opened` would take it for the user's, and keep it
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def open_here() -> dict[int, int]:
    """Return the flags of each file that this process has open, by its inode."""
    found = {}
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((info := os.fstat(fd)).st_mode) and fd not in _parked:
                found[info.st_ino] = fcntl.fcntl(fd, fcntl.F_GETFL)
    return found


def is_incidental(name: str) -> bool:
    return name in INCIDENTAL or (name.startswith(".~") and name.endswith(".ipynb"))


def listing(folder: str, patterns: Collection[str], store: str, but: Collection[str] = ()) -> str:
    """Return a digest of the names in a folder that match a pattern. `**` matches its folders."""
    try:
        with os.scandir(folder) as found:
            entries = [each for each in found if not is_incidental(each.name) and each.path != store]
    except OSError:
        return ""
    entries = [each for each in entries if each.path not in but] if but else entries
    names = {each.name for each in entries if "**" in patterns and each.is_dir()}
    for pattern in patterns:
        if pattern != "**":
            names.update(fnmatch.filter([each.name for each in entries], pattern))
    return xxhash.xxh3_128_hexdigest(os.fsencode("/".join(sorted(names))))
