"""Raw memory on its way to blobs and back."""

from __future__ import annotations

import ctypes
import functools
import mmap
import pickle
import resource
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from nbexec.store import Blobs, digest

LARGE = 1 << 20  # from here on a buffer is a blob of its own, and is mapped
_INLINE = 64 << 10
_BUNDLE = 16 << 20
_ALWAYS_MAPPED = 64 << 20

Stored = bytes | str  # the bytes, or the name of their blob
Ref = str | tuple[int, int, int]  # a blob, or a bundle's number with a start and a stop

_mappings: dict[tuple[int, int], tuple[weakref.ref[mmap.mmap], str]] = {}  # by address and length
# The top byte of a pagemap entry says whether the page is swapped out, or is no longer the file's.
_TOUCHED = bytes(bool(b & 0x40 or (b & 0x80 and not b & 0x20)) for b in range(256))


class Sink:
    """Takes a pickle's raw memory. It also lets an adapter ask things of the pickler, which sets those."""

    hashing = False
    is_a_trial = False  # the pickle is made only to answer `measure`
    has_left_handles = False  # some object's own pickling has left one out
    measure: Callable[[Any], int]  # gives the size of a value's pickle, or raises
    is_view: Callable[[Any], bool]

    @staticmethod
    def own_reduce(value: Any) -> Any:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)

    def put(self, buffer: Any) -> Ref:
        return ""


class Counter(Sink):
    size = 0

    def put(self, buffer: Any) -> Ref:
        self.size += memoryview(buffer).nbytes
        return ""


class Hasher(Sink):
    hashing = True

    def put(self, buffer: Any) -> Ref:
        return name_if_untouched(buffer) or digest(buffer)


class MemoryBlobs(Blobs):
    """Takes the place of a store's blobs, for a checkpoint, a copy or a dry run. It copies no array."""

    def __init__(self, pieces: list[Any]) -> None:
        self.pieces = pieces

    def put(self, buffer: Any) -> str:
        # The pickle stream is lent only for this call; an array's memory stays.
        lent = type(getattr(buffer, "obj", None)).__module__ == "_io"
        self.pieces.append(bytes(buffer) if lent else pickle.PickleBuffer(buffer))
        return str(len(self.pieces) - 1)

    def keep(self, name: str) -> bool:
        return False

    def size(self, name: str) -> int:  # type: ignore[override]
        return memoryview(self.pieces[int(name)]).nbytes

    def read(self, name: str) -> bytes:
        return bytes(self.pieces[int(name)])

    def map(self, name: str) -> mmap.mmap:
        memory = mmap.mmap(-1, self.size(name), access=mmap.ACCESS_COPY)
        memory.write(self.pieces[int(name)])
        return memory


class BufferWriter(Sink):
    """Writes large buffers as they are, and small ones in bundles."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self.names: dict[str, None] = {}
        self.size = 0
        self._bundles: list[Stored] = []
        self._open = bytearray()

    def put(self, buffer: Any) -> Ref:
        view = memoryview(buffer)
        self.size += view.nbytes
        if view.nbytes >= LARGE:
            name = name_if_untouched(view)
            if name is None or not self._blobs.keep(name):
                name = self._blobs.put(view)
            self.names[name] = None
            return name
        if len(self._open) > _BUNDLE:
            self._seal()
        start = len(self._open)
        self._open += view
        return len(self._bundles), start, len(self._open)

    def store(self, data: Any) -> Stored:
        if len(data) <= _INLINE:
            return bytes(data)
        name = self._blobs.put(data)
        self.names[name] = None
        return name

    def _seal(self) -> None:
        self._bundles.append(self.store(self._open))
        self._open = bytearray()

    def bundles(self) -> list[Stored]:
        self._seal()
        return self._bundles


class BufferReader:
    def __init__(self, blobs: Blobs, bundles: list[Stored]) -> None:
        self._blobs = blobs
        self._bundles = bundles
        self._last: tuple[int, bytes] = (-1, b"")

    def read(self, stored: Stored) -> bytes:
        return stored if isinstance(stored, bytes) else self._blobs.read(stored)

    def get(self, ref: Ref) -> bytearray | mmap.mmap:
        if isinstance(ref, str):
            return self._map(ref)
        number, start, stop = ref
        if self._last[0] != number:
            self._last = (number, self.read(self._bundles[number]))
        return bytearray(memoryview(self._last[1])[start:stop])

    def _map(self, name: str) -> bytearray | mmap.mmap:
        # Each mapping holds a file descriptor.
        allowed = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 256)
        if len(_mappings) >= allowed > 0 and self._blobs.size(name) < _ALWAYS_MAPPED:
            return bytearray(self._blobs.read(name))
        mapping = self._blobs.map(name)
        key = (_address(mapping), len(mapping))

        def forget(dead: weakref.ref[mmap.mmap]) -> None:
            if _mappings.get(key, (None,))[0] is dead:
                del _mappings[key]

        _mappings[key] = (weakref.ref(mapping, forget), name)
        return mapping


def mapped_blobs() -> list[str]:
    return sorted({name for _, name in list(_mappings.values())})


def _address(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _touched(address: int, length: int) -> bool:
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(address // mmap.PAGESIZE * 8)
        wanted = -(-length // mmap.PAGESIZE) * 8
        entries = file.read(wanted)
    return len(entries) != wanted or 1 in entries[7::8].translate(_TOUCHED)


@functools.cache
def _writes_show() -> bool:
    try:
        with open(__file__, "rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as page:
            page[0] = 0
            return _touched(_address(page), 1)
    except (OSError, ValueError):
        return False


def name_if_untouched(buffer: Any) -> str | None:
    """Return the blob that this memory is a mapping of, if nothing has written to it: no need to hash it."""
    view = memoryview(buffer)
    if view.nbytes < LARGE or view.readonly or not _mappings:
        return None
    key = (_address(view), view.nbytes)
    mapping, name = _mappings.get(key, (None, None))
    if mapping is None or mapping() is None or not _writes_show():
        return None
    try:
        return None if _touched(*key) else name
    except OSError:
        return None
