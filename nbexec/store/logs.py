"""A job's log keeps its head and its tail, so that a job which prints for ever fills no disk.

Writers just append. `trim` moves the tail up, and leaves a line after the head that says how many bytes are
gone. Positions here count those too, so a reader's place in the log holds through any number of cuts.
"""

from __future__ import annotations

import contextlib
import os
import re

from nbexec.store import files

MOST = 256 << 20
LEAST = 2 << 20  # the cap on a full disk
_SHARE_OF_THE_DISK = 8
_HEAD, _LONGEST_TAIL = 256 << 10, 16 << 20
_MARK = re.compile(rb"\nnbexec: +([\d,]+) bytes of this log are left out here\.\n")


def mark(gone: int) -> bytes:
    return f"\nnbexec: {gone:>21,} bytes of this log are left out here.\n".encode()


_TAIL_AT = _HEAD + len(mark(0))


def _gone(fd: int) -> int:
    found = _MARK.fullmatch(os.pread(fd, _TAIL_AT - _HEAD, _HEAD))
    return int(found[1].replace(b",", b"")) if found else 0


def _shift(gone: int) -> int:
    """Return how much earlier in the file the tail is than its positions say."""
    return gone and _HEAD + gone - _TAIL_AT


def size(path: str) -> int:
    """Return how much has been written in all. A missing file has size 0."""
    try:
        fd = files.open_now(path)
    except OSError:
        return 0
    try:
        length = os.fstat(fd).st_size
        return length + (_shift(_gone(fd)) if length >= _TAIL_AT else 0)
    finally:
        os.close(fd)


def read(path: str, start: int, end: int) -> tuple[int, bytes]:
    """Return the first run of bytes that is left from `start` on, up to `end`, and where it begins."""
    fd = files.open_now(path)
    try:
        while True:
            gone = _gone(fd)
            if gone and start >= _HEAD:
                first = max(start, _HEAD + gone)
                data = os.pread(fd, max(0, end - first), first - _shift(gone))
            else:
                first, data = start, os.pread(fd, max(0, (min(end, _HEAD) if gone else end) - start), start)
            if _gone(fd) == gone:
                return first, data
    finally:
        os.close(fd)


def write(path: str, at: int, data: bytes, most: int | None) -> None:
    """Add a piece to the copy of a log. It may come twice, or after a gap, where the original was cut."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
        files.lock(file)
        length = os.fstat(file.fileno()).st_size
        end = length + _shift(_gone(file.fileno()))
        if at > max(end, _HEAD):
            file.truncate(_HEAD)
            file.seek(_HEAD)
            file.write(mark(at - _HEAD) + data)
        else:
            file.seek(length + max(0, at - end))
            file.write(data[max(0, end - at) :])
    trim(path, most)


def was_cut(path: str) -> bool:
    with contextlib.suppress(OSError), open(files.open_now(path), "rb") as file:
        return bool(_gone(file.fileno()))
    return False


def trim(path: str, most: int | None = MOST) -> None:
    """Cut it if it is over `most`, or takes too much of what its disk has left."""
    with contextlib.suppress(OSError):
        if (length := os.stat(path).st_size) <= LEAST:
            return
        disk = os.statvfs(path)
        share = (length + disk.f_bavail * disk.f_frsize) // _SHARE_OF_THE_DISK if disk.f_blocks else length
        if length > (cap := max(LEAST, min(share, most or share))):
            with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b", buffering=0) as file:
                files.lock(file)
                _cut(file.fileno(), cap)


def _cut(fd: int, cap: int) -> None:
    if (length := os.fstat(fd).st_size) <= cap:  # another process was quicker
        return
    start = source = length - min(cap // 4, _LONGEST_TAIL)
    gone, target = start + _shift(_gone(fd)) - _HEAD, _TAIL_AT
    # It catches up with the writer if it can, since what is written after the last read is lost.
    while target < min(start, cap) - (1 << 20) or source < length:
        if not (piece := os.pread(fd, min(1 << 20, start - target), source)):
            break
        source, target = source + len(piece), target + os.pwrite(fd, piece, target)
    os.ftruncate(fd, target)
    os.pwrite(fd, mark(gone), _HEAD)
