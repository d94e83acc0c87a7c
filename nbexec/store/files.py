"""Files in the store are private, appear whole or not at all, and are read only if they are ours."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import io
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, BinaryIO, TypeVar

from nbexec.errors import StoreError
from nbexec.store import sections

TRUST_VARIABLE = "NBEXEC_TRUST_STORE"
TEMPORARY_SUFFIX = ".tmp"
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)

_NOTE_LENGTH = 64
_FULL = (errno.ENOSPC, errno.EDQUOT)

Chunk = bytes | memoryview
T = TypeVar("T")

#: Gives the seconds that a write waits for room on a full disk. Workers hold the only copy of a result.
patience_s: Callable[[], float] = float
_AT_FDCWD = -100
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_SIZE = 0x1000, 0x2000, 0x200


def is_full(error: BaseException) -> bool:
    cause = error.__context__ if isinstance(error, StoreError) else error
    return isinstance(cause, OSError) and cause.errno in _FULL


def _retry_while_full(call: Callable[..., T], *args: Any) -> T:
    deadline = None
    while True:
        try:
            return call(*args)
        except OSError as error:
            deadline = deadline or time.monotonic() + patience_s()
            if error.errno not in _FULL or time.monotonic() >= deadline:
                raise
        time.sleep(0.2)


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Have the block's writes fail at once on a full disk."""
    global patience_s
    usual, patience_s = patience_s, float
    try:
        yield
    finally:
        patience_s = usual


def trusted() -> bool:
    return os.environ.get(TRUST_VARIABLE, "").lower() in ("1", "true", "yes")


def check_private(path: str, info: os.stat_result) -> None:
    """Whoever can write the store can run code as its reader."""
    foreign = info.st_uid != os.geteuid()
    if (foreign or info.st_mode & 0o022) and not trusted():
        problem = "belongs to another user" if foreign else "can be written by other users"
        fix = "Set NBEXEC_HOME to a folder of your own" if foreign else "Run `chmod -R go-rwx` on the store"
        raise StoreError(
            f"{path} {problem} (mode {stat.S_IMODE(info.st_mode):o}), who could run code as you. "
            f"{fix}, or set {TRUST_VARIABLE}=1 if you trust everyone who can write there."
        )


def unwritable(path: str, error: OSError) -> StoreError:
    advice = "Run `nbexec gc`, or set NBEXEC_HOME to another disk."
    return StoreError(f"Cannot write to {path}: {error.strerror or error}. {advice}")


def open_private(path: str) -> int:
    """Open a file that will be unpickled or run. Links, and files that others can write, are refused."""
    try:
        fd = open_now(path)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise StoreError(f"{path} is a symbolic link; nbexec follows none in its store.") from None
        raise
    try:
        check_private(path, os.fstat(fd))
    except BaseException:
        os.close(fd)
        raise
    return fd


def read_private(path: str) -> bytes:
    with open(open_private(path), "rb", buffering=0) as file:
        return file.readall()


def read_json(path: str) -> Any:
    """Return None if there is no file. A damaged one raises ValueError."""
    try:
        fd = open_now(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = chunk = os.read(fd, 16384)
        while len(chunk) >= 16384:
            chunk = os.read(fd, 1 << 22)
            data += chunk
    finally:
        os.close(fd)
    try:
        return json.loads(data.decode())
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def read_note(path: str) -> dict[str, Any] | None:
    """Read a file whose loss does no harm: a damaged one counts as missing."""
    try:
        value = read_json(path)
    except (ValueError, OSError):
        return None
    return value if isinstance(value, dict) else None


_ENCODER = json.JSONEncoder(default=sections.to_json)


def encode(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def write_all(fd: int, chunk: Chunk) -> None:
    view = memoryview(chunk)
    while view:
        view = view[_retry_while_full(os.write, fd, view) :]


def write_new(path: str, chunks: Iterable[Chunk]) -> None:
    fd = _retry_while_full(os.open, path, _NEW, 0o600)
    try:
        try:
            for chunk in chunks:
                write_all(fd, chunk)
        finally:
            os.close(fd)  # NFS reports a full disk only here
    except BaseException:
        remove(path)
        raise


def _stage(path: str, chunks: Iterable[Chunk]) -> str:
    temporary = f"{path}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
    write_new(temporary, chunks)
    return temporary


def publish(path: str, chunks: Iterable[Chunk]) -> None:
    temporary = _stage(path, chunks)
    try:
        _retry_while_full(os.replace, temporary, path)
    except BaseException:
        remove(temporary)
        raise


def publish_unless(path: str, chunks: Iterable[Chunk], is_there: Callable[[], bool]) -> bool:
    """Publish a file that others may be writing too. Return False if one did so first, and that one stays."""
    temporary = _stage(path, chunks)
    try:
        _retry_while_full(os.link, temporary, path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, *_NO_LINKS):
            raise
        if is_there():
            return False
        _retry_while_full(os.replace, temporary, path)
    finally:
        remove(temporary)
    return True


def publish_note(path: str, value: Any) -> None:
    """Publish JSON that is not worth waiting or failing for."""
    temporary = f"{path}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
    try:
        with open(os.open(temporary, _NEW, 0o600), "wb") as file:
            file.write(encode(value))
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def overwrite_note(path: str, value: Any) -> None:
    """Write a short note that changes often. On ext4, a rename over a file waits for the disk."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.write(fd, encode(value).ljust(_NOTE_LENGTH))
        finally:
            os.close(fd)


class _Patient(io.FileIO):
    def write(self, data: Any) -> int:
        write_all(self.fileno(), data)
        return memoryview(data).nbytes


@contextlib.contextmanager
def publishing(path: str) -> Iterator[BinaryIO]:
    """Yield a file that is published when the block ends without an error."""
    temporary = _stage(path, [])
    try:
        with _Patient(temporary, "w") as file:
            yield file
        _retry_while_full(os.replace, temporary, path)
    finally:
        remove(temporary)


def publish_once(path: str, data: bytes) -> bool:
    """Create the file unless it exists. Among any number of writers, on any hosts, one gets True."""
    temporary = _stage(path, [data])
    try:
        _retry_while_full(os.link, temporary, path)
    except FileExistsError:
        return os.stat(temporary).st_nlink == 2  # NFS may repeat a link call that had worked
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        try:
            write_new(path + ".won", [])
        except FileExistsError:
            return False
        _retry_while_full(os.replace, temporary, path)
    finally:
        remove(temporary)
    return True


def copy(source: str, target: str) -> None:
    with open(open_private(source), "rb") as file:
        write_new(target, iter(lambda: file.read(1 << 20), b""))


def open_append(path: str) -> int:
    return _retry_while_full(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)


def lock(file: IO[bytes]) -> None:
    """Wait until this process alone has the file, if its disk has locks. Closing the file lets go."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def append(path: str, data: bytes = b"") -> None:
    fd = open_append(path)
    try:
        write_all(fd, data)
    finally:
        os.close(fd)


def read_text(path: str, tail: int | None = None) -> str:
    """Return the text, or its last `tail` bytes. A missing file reads as empty."""
    try:
        with open(open_now(path), "rb") as file:
            if tail is not None:
                file.seek(max(0, os.fstat(file.fileno()).st_size - tail))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def names_in(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


# Where another host writes a file, this one may have cached what it last saw


def reveal(path: str) -> bool:
    """Tell whether the file is there, and have this host forget a cached "no such file" if it is."""
    folder, name = os.path.split(path)
    try:
        if name not in os.listdir(folder):  # the listing is what makes NFS look again
            return False
    except OSError:
        return False
    _look_up_again(path)
    return True


def _look_up_again(path: str) -> None:
    # FUSE looks again only for a name that is about to be created. A folder cannot be linked, so none is.
    with contextlib.suppress(OSError):
        os.link(f"{os.path.dirname(path)}/.", path)  # without the dot, a symbolic link would be


def refresh(path: str) -> None:
    """Have this host forget what it has cached of a path, and on NFS of the names in that folder.

    No file is opened, since closing one would drop this process's locks on it.
    """
    _look_up_again(path)
    if found := _statx():
        found[0](_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_SIZE, found[1])


def open_now(path: str) -> int:
    """Open a file in a job's folder for reading. Links are refused."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        fd = os.open(path, flags)
    except FileNotFoundError:
        if not reveal(path):
            raise
        fd = os.open(path, flags)
    # Linux numbers a disk that has no device of its own, as every shared one, from major 0.
    if not os.major(os.fstat(fd).st_dev) and (found := _statx()):
        found[0](fd, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_SIZE, found[1])
    return fd


def hand_on(fd: int) -> None:
    """Have other hosts see what was written. NFS sends it when any descriptor of the file is closed."""
    with contextlib.suppress(OSError):
        os.close(os.dup(fd))


@functools.cache
def _statx() -> tuple[Any, Any] | None:
    import ctypes

    call = getattr(ctypes.CDLL(None), "statx", None)
    return call and (call, ctypes.create_string_buffer(256))
