from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.system import file_versions, processes
from nbexec.system.units import format_size

BLOB_NAME = re.compile(r"[0-9a-f]{32}-\d+")
_CHUNK = 32 << 20  # an interrupt is seen, and progress shown, between chunks

#: A client sets this. Given a store's root, it downloads a blob that a job has left on another machine.
download: Callable[[str, str], object] = lambda root, name: None  # noqa: E731


def _bytes_of(buffer: Any) -> memoryview:
    if hasattr(buffer, "raw") and callable(buffer.raw):  # a PickleBuffer, in either memory order
        buffer = buffer.raw()
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")


def digest(buffer: Any) -> str:
    """Return the name of the blob for a contiguous buffer: its hash and its length."""
    view = _bytes_of(buffer)
    return f"{xxhash.xxh3_128_hexdigest(view)}-{len(view)}"


def _predates_boot(info: os.stat_result) -> bool:
    """Tell whether a power cut may have left the file with the right length and no content."""
    return info.st_mtime < processes.boot_time()


class Blobs:
    #: A job notes here when each of its inputs was submitted. One that was touched since is hashed first.
    submitted: Mapping[str, float] = {}

    def __init__(self, folder: str, prepare: Callable[[], None], on_map: Callable[[str, Any], None]) -> None:
        self.folder = folder
        self._prepare = prepare
        self._on_map = on_map
        self._thread = threading.local()

    def path(self, name: str) -> str:
        if not BLOB_NAME.fullmatch(name):
            raise StoreError(f"{name!r} is not the name of a blob.")
        return f"{self.folder}/{name}"

    @staticmethod
    def size(name: str) -> int:
        length = name.rpartition("-")[2]
        return int(length) if length.isdecimal() else 0  # from a damaged record

    def keep(self, name: str) -> bool:
        """Tell whether the blob is there and whole, and mark it as in use, so that clean-up spares it."""
        path = self.path(name)
        try:
            if _predates_boot(os.stat(path)):
                os.close(self._open(name))
            os.utime(path)
            return os.stat(path).st_size == self.size(name)
        except (FileNotFoundError, StoreError):
            return False

    def put(self, buffer: Any) -> str:
        view = _bytes_of(buffer)
        name = digest(view)
        if self.keep(name):
            return name
        self._prepare()
        if len(view) > _CHUNK and len(view) > (free := shutil.disk_usage(self.folder).free):
            raise StoreError(
                f"A value of {format_size(len(view))} does not fit in the {format_size(free)} free at "
                f"{self.folder}. Run `nbexec gc`, or set NBEXEC_HOME to a larger disk."
            )
        path = self.path(name)
        try:
            # On NFS, to replace a file that another host has mapped kills the process there.
            is_new = files.publish_unless(path, self._chunks(view), lambda: self.keep(name))
        except OSError as error:
            raise files.unwritable(self.folder, error) from None
        staged = getattr(self._thread, "staged", None)
        if staged is not None and is_new:
            staged[path] = os.stat(path).st_mtime_ns
        return name

    def _chunks(self, view: memoryview) -> Iterator[memoryview]:
        on_write = getattr(self._thread, "on_write", None)
        for start in range(0, len(view), _CHUNK):
            chunk = view[start : start + _CHUNK]
            yield chunk
            if on_write:
                on_write(len(chunk))

    @contextlib.contextmanager
    def staging(self, on_write: Callable[[int], None] | None = None) -> Iterator[None]:
        """Remove the blobs that this thread first wrote inside the block, if the block raises.

        `on_write` gets the length of each piece written.
        """
        outer = getattr(self._thread, "staged", None), getattr(self._thread, "on_write", None)
        staged: dict[str, int] = {}
        self._thread.staged, self._thread.on_write = staged, on_write or outer[1]
        try:
            yield
        except BaseException:
            for path, written in staged.items():
                with contextlib.suppress(OSError):
                    if os.stat(path).st_mtime_ns == written:  # else another submit has taken it up
                        os.unlink(path)
            raise
        else:
            if outer[0] is not None:
                outer[0].update(staged)
        finally:
            self._thread.staged, self._thread.on_write = outer

    def bring(self, name: str) -> None:
        if not os.path.exists(self.path(name)):
            download(os.path.dirname(self.folder), name)

    def adopt(self, path: str, name: str) -> bool:
        """Make a downloaded file the blob of that name, or remove it if it is damaged."""
        with open(path, "rb") as file:
            is_whole = file_versions.digest_of(file.fileno()) == name
        if is_whole and not self.keep(name):
            os.replace(path, self.path(name))
        files.remove(path)
        return is_whole

    def _open(self, name: str, *, is_mapped: bool = True) -> int:
        self.bring(name)
        try:
            fd = files.open_private(self.path(name))
        except FileNotFoundError:
            raise StoreError(f"The stored value {self.path(name)} is gone. Run the job again.") from None
        info = os.fstat(fd)
        was_touched = info.st_ctime > self.submitted.get(name, info.st_ctime)
        is_doubtful = is_mapped and (was_touched or _predates_boot(info))
        if info.st_size != self.size(name) or (is_doubtful and file_versions.digest_of(fd) != name):
            os.close(fd)
            raise self._damaged(name)
        return fd

    def _damaged(self, name: str) -> StoreError:
        return StoreError(f"The stored value {self.path(name)} is damaged. Run the job again.")

    def read(self, name: str) -> bytes:
        with open(self._open(name, is_mapped=False), "rb", buffering=0) as file:
            data = file.readall()
        if digest(data) != name:
            raise self._damaged(name)
        return data

    def map(self, name: str) -> mmap.mmap:
        """Return a private, writable, copy-on-write view. The blob must not be empty."""
        fd = self._open(name)
        try:
            self._on_map(name, mapping := mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))
            return mapping
        finally:
            os.close(fd)
