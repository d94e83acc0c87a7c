"""Keeps copies of this package in the store, so that an upgrade changes no file of a process that runs.

A copy is named by its content. Each job's record names its submitter's, and the job starts from that, as
do the supervisor and the agent behind `host`. What they start in turn has their `boot.PATH`.

    code/NAME-INODE/nbexec/boot.py

INODE is that of `code/`. So the code in a store that was copied or cloned from elsewhere is never run.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from nbexec import boot
from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.blobs import BLOB_NAME, digest
from nbexec.system import processes

_COPY = re.compile(rf"({BLOB_NAME.pattern})(-\d+)?(\.[0-9a-f]+\.tmp)?")
_UNUSED_S = 3600.0  # a process that has yet to say that it uses a copy has touched it more recently
_HOME = os.path.dirname(os.path.dirname(boot.PATH))
_OWN_COPY = _COPY.fullmatch(os.path.basename(_HOME))  # None if this process runs the installed package


class _File(NamedTuple):
    data: bytes
    info: os.stat_result


def _read_package(folder: str) -> dict[str, _File]:
    """Read all files but the bytecode, by their paths within the package."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            path = os.path.join(parent, name)
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                found[path[len(folder) :]] = _File(file.readall(), os.fstat(file.fileno()))
    return found


def _name_of(package: dict[str, _File]) -> str:
    parts = (b"%b\0%d\0%b" % (os.fsencode(path), len(data), data) for path, (data, _) in package.items())
    return digest(b"".join(parts))


@functools.cache
def _own_package() -> dict[str, _File]:
    """Read the package once, so that what goes with `own_name` is still at hand after an upgrade."""
    return _read_package(boot.FOLDER)


@functools.cache
def own_name() -> str:
    """Return the name of the code that this process runs."""
    return _OWN_COPY[1] if _OWN_COPY else _name_of(_own_package())


def touch_own() -> None:
    """Keep clean-up from the copy that this process runs. One that is no client or job repeats this."""
    if _OWN_COPY:
        with contextlib.suppress(OSError):
            os.utime(_HOME)


@functools.cache
def archive() -> bytes:
    """Return a tar.gz of the folder `nbexec`, for a machine that does not see the store."""
    import gzip
    import tarfile

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path, (data, _) in _own_package().items():
            info = tarfile.TarInfo(f"nbexec/{path}")
            info.size, info.mode, info.mtime = len(data), 0o600, 10**9
            tar.addfile(info, io.BytesIO(data))
    return gzip.compress(packed.getvalue(), 6, mtime=0)


def _write_package(target: str) -> None:
    """Write this process's files, with whatever bytecode their installation has for them."""
    package = _own_package()
    if _name_of(package) != own_name():
        raise StoreError(f"This process runs nbexec from {boot.FOLDER}, which was deleted or changed.")
    for folder in dict.fromkeys(map(os.path.dirname, package)):
        # Python would make `__pycache__` under the job's umask.
        for each in (f"{target}/{folder}", f"{target}/{folder}/__pycache__"):
            os.makedirs(each, 0o700, exist_ok=True)
    for path, (data, info) in package.items():
        files.write_new(f"{target}/{path}", [data])
        os.utime(f"{target}/{path}", ns=(info.st_atime_ns, info.st_mtime_ns))  # or its bytecode is stale
        folder, name = os.path.split(path)
        cached = os.path.join(folder, f"__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc")
        with contextlib.suppress(FileNotFoundError, PermissionError):
            with open(boot.FOLDER + cached, "rb", buffering=0) as file:
                bytecode = file.readall()
            if os.stat(boot.FOLDER + path).st_ctime_ns == info.st_ctime_ns:  # else it is another version's
                files.write_new(f"{target}/{cached}", [bytecode])


class CodeCopies:
    def __init__(self, folder: str, pin: Callable[[str], None]) -> None:
        self.folder = folder
        self._pin = pin
        self._making = threading.Lock()

    def _path(self, name: str) -> str:
        files.check_private(self.folder, info := os.stat(self.folder))
        return f"{self.folder}/{name}-{info.st_ino}"

    def has(self, name: str) -> bool:
        """Tell whether that copy is here and whole, and mark it as in use."""
        if not BLOB_NAME.fullmatch(name):
            return False
        try:
            path = self._path(name)
            may_be_cut_short = os.stat(path).st_mtime < processes.boot_time()  # by a power cut
            if may_be_cut_short and _name_of(_read_package(f"{path}/nbexec/")) != name:
                _remove(path)
            os.utime(path)
        except FileNotFoundError:
            return False
        return True

    def keep_own(self) -> str:
        """Copy this process's code unless it is here, keep it while this client lives, and give its name."""
        name = own_name()
        self._pin(name)
        with self._making:
            try:
                if not self.has(name):
                    self._make(name)
            except OSError as error:
                raise files.unwritable(self.folder, error) from None
        return name

    def boot_file(self, name: str = "") -> str:
        """Return the file that starts that copy. With no such copy, it is one of this process's code."""
        return f"{self._path(name if self.has(name) else self.keep_own())}/nbexec/boot.py"

    def command(self, module: str, *args: str) -> list[str]:
        """Return a command line as `boot.command` does, for a process that must outlive an upgrade."""
        return [sys.executable, self.boot_file(), module, *args]

    def _make(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.folder, 0o700)
        path = self._path(name)
        os.mkdir(staged := _temporary(path), 0o700)
        try:
            files.write_new(f"{staged}/.gitignore", [b"*\n"])
            _write_package(f"{staged}/nbexec")
            os.rename(staged, path)
        except OSError:
            if not os.path.isdir(path):  # else another process was quicker
                raise
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def remove_unused(self, of_jobs: Collection[str], pinned: Collection[str]) -> None:
        """Remove the copies that no unfinished job names, and that no live process uses."""
        if os.path.islink(self.folder) or not all(map(self.has, of_jobs)):
            return  # a job with no copy of its own may have been started from any
        for entry in files.names_in(self.folder):
            path, copy = f"{self.folder}/{entry}", _COPY.fullmatch(entry)
            if not copy or os.path.islink(path):
                continue
            with contextlib.suppress(OSError):
                is_used = path == self._path(copy[1]) and copy[1] in (*of_jobs, *pinned, own_name())
                if not is_used and time.time() - os.stat(path).st_mtime > _UNUSED_S:
                    _remove(path)


def _temporary(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}{files.TEMPORARY_SUFFIX}"


def _remove(path: str) -> None:
    """Remove a copy so that nobody finds a part of it."""
    if not path.endswith(files.TEMPORARY_SUFFIX):
        os.rename(path, path := _temporary(path))
    shutil.rmtree(path, ignore_errors=True)
