"""Hears from Linux of each file under a folder that is opened or written, by compiled code too.

It never holds the code up, and so it hears only afterwards, and only of what happens on this machine.
fanotify tells this process's doings from others'. Where that is refused, inotify tells them all alike.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Iterator

from nbexec.observing.ledger import Notice, is_library
from nbexec.system import user_files
from nbexec.system.file_versions import INCIDENTAL

# Both interfaces number their events alike.
_ACCESS, _OPEN, _OVERFLOW, _FOLDER = 0x1, 0x20, 0x4000, 1 << 30
_READ = _ACCESS | 0x10 | 0x40  # it was read from, closed by a reader, or moved away
_NEW = 0x80 | 0x100  # it was moved here, or created
_WRITE = 0x2 | 0x40 | 0x200 | _NEW  # or it was written to, moved away or removed
_WANTED = _OPEN | _READ | _WRITE
_FAN_INIT = 0x1 | 0x2 | 0x400 | 0x800  # close on exec, do not block, report the folder and the name
_FAN_ADD, _FAN_CHILDREN, _AT_CWD, _HANDLE_BYTES = 0x1, 0x08000000, -100, 128
_FAN_HEAD, _IN_HEAD = struct.Struct("=I4xQ4xi12xI"), struct.Struct("=iI4xI")
_MOST_FOLDERS = 300  # that a job has time to watch as it starts
_LONG_FOLDER = 200
_NOT_WATCHED = INCIDENTAL | {".git"}

_libc = ctypes.CDLL(None, use_errno=True)


class Notices:
    """Watches a tree. `unwatched` has the folders of which it cannot tell, with all that is below them."""

    def __init__(self, root: str, store: str) -> None:
        self.unwatched: set[str] = set()
        self._root, self._store = root, store
        self._folders: dict[object, str] = {}
        self._fd, self._tells_who = -1, True
        if sys.platform == "linux":
            self._fd = _libc.fanotify_init(_FAN_INIT, os.O_RDONLY)
            if self._fd < 0 or not self._watch(root):
                self.close()
                self._fd, self._tells_who = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), False
        self._watch_tree(root)
        self.drain()  # of its own listings

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1

    def _watch_tree(self, top: str) -> None:
        waiting = collections.deque([top])
        for _ in range(_MOST_FOLDERS):
            if not waiting:
                return
            folder = waiting.popleft()
            try:
                if not self._watch(folder):
                    raise PermissionError(folder)
                waiting += (
                    each for each in _subfolders(folder, self._root) if not is_skipped(each, self._store)
                )
            except FileNotFoundError:
                continue
            except OSError:
                self.unwatched.add(folder)
        self.unwatched.update(waiting)

    def _watch_new(self, folder: str) -> Iterator[str]:
        """Watch a folder that has just been made, and yield the files that got there first."""
        if os.path.isdir(folder):
            self._watch_tree(folder)
            yield from user_files.under(folder)

    def _watch(self, folder: str) -> bool:
        path = os.fsencode(folder)
        if self._fd < 0:
            return False
        if not self._tells_who:
            key = _libc.inotify_add_watch(self._fd, path, _WANTED)
            self._folders.setdefault(key, folder)
            return key >= 0
        handle = ctypes.create_string_buffer(struct.pack("I", _HANDLE_BYTES), 8 + _HANDLE_BYTES)
        if _libc.name_to_handle_at(_AT_CWD, path, handle, ctypes.byref(ctypes.c_int()), 0x400):
            return False
        self._folders.setdefault(handle.raw[8 : 8 + struct.unpack_from("I", handle)[0]], folder)
        mask = ctypes.c_uint64(_WANTED | _FOLDER | _FAN_CHILDREN)
        return not _libc.fanotify_mark(self._fd, _FAN_ADD, mask, _AT_CWD, path)

    def drain(self) -> list[Notice]:
        """Return what has happened since the last call, in order."""
        notices = []
        with contextlib.suppress(OSError):  # there is no more
            while data := os.read(self._fd, 1 << 18):
                for key, name, mask, is_ours in self._parse(data):
                    if mask & _OVERFLOW:
                        self.unwatched.add(self._root)
                    if key not in self._folders:
                        continue
                    path = f"{self._folders[key]}/{os.fsdecode(name)}"
                    if not mask & _FOLDER:
                        notices.append(Notice(path, mask & _READ, mask & _WRITE, mask & _NEW, is_ours))
                    elif mask & _NEW and not is_skipped(path, self._store):
                        notices += (Notice(each, 0, 1, 1, None) for each in self._watch_new(path))
                    elif mask & _ACCESS:
                        notices.append(Notice(os.path.normpath(path), 0, 0, 0, is_ours, is_listing=True))
        return notices

    def _parse(self, data: bytes) -> Iterator[tuple[object, bytes, int, bool | None]]:
        at, pid = 0, os.getpid()
        while at < len(data):
            if not self._tells_who:
                key, mask, length = _IN_HEAD.unpack_from(data, at)
                at += _IN_HEAD.size + length
                yield key, data[at - length : at].rstrip(b"\0"), mask, None
            elif (length := int.from_bytes(data[at : at + 4], sys.byteorder)) < _FAN_HEAD.size:
                at += length
                yield None, b"", _OVERFLOW, None
            else:
                _, mask, who, size = _FAN_HEAD.unpack_from(data, at)
                start, at = at + _FAN_HEAD.size + 4, at + length
                yield (
                    data[start : start + size],
                    data[start + size : at].partition(b"\0")[0],
                    mask,
                    who == pid,
                )


def _subfolders(folder: str, root: str) -> Iterator[str]:
    """Yield a folder's subfolders. Most file systems count them among its links, which saves a long read."""
    with os.scandir(folder) as found:
        for number, entry in enumerate(found):
            if number == _LONG_FOLDER and os.stat(folder).st_nlink == 2:
                return
            if entry.is_dir() and not (entry.is_symlink() and os.path.realpath(entry).startswith(f"{root}/")):
                yield entry.path


def is_skipped(folder: str, store: str) -> bool:
    return folder == store or os.path.basename(folder) in _NOT_WATCHED or is_library(folder)
