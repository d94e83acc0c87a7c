"""Tells whether one live object has changed. `fingerprint` compares content across processes."""

from __future__ import annotations

from typing import Any

import xxhash

from nbexec.serialization.buffers import Hasher, Ref
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.pickling import Pickler, main_namespace


class _Meter(Hasher):
    """The file and the sink of a pickler. Raw memory counts for little, since it hashes quickly."""

    def __init__(self, most: float) -> None:
        self.hash, self.size, self._most = xxhash.xxh3_128(), 0, most

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._most:
            raise OverflowError

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        self.hash.update(data)

    def put(self, buffer: Any) -> Ref:
        self._count(memoryview(buffer).nbytes >> 6)
        self.hash.update(str(name := super().put(buffer)).encode())
        return name


def state_digest(value: Any, most: float = float("inf")) -> tuple[int, int] | None:
    """Return a number that changes when this very object does, and its cost in bytes.

    Return None if it cannot be pickled, or would cost more than `most`.
    """
    meter = _Meter(most)
    try:
        Pickler(meter, meter, main_namespace(), with_globals=False).dump(value)
    except FAULTS:
        return None
    return meter.hash.intdigest(), meter.size
