"""Where the elements of arrays and tensors are, and which of them share memory."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbexec.serialization.adapters import adapter_of


class Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def bounds(self) -> tuple[int, int]:
        spans = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.address + low, self.address + high + self.itemsize


class RawMemory:
    """Describes memory as an array would. It may be a GPU's, and then only its place can be asked for.

    CUDA's addresses lie apart from the host's, so one `Memory` serves both.
    """

    flags = types.SimpleNamespace(writeable=True, c_contiguous=False, f_contiguous=False)

    def __init__(self, owner: Any, layout: Layout, dtype: Any) -> None:
        self.owner, self.dtype = owner, dtype
        address, self.shape, self.strides, self.itemsize = layout
        self.nbytes = math.prod(self.shape) * self.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": dtype.str,
        }


def memory_of(value: Any, *, lasting: bool = False) -> Any:
    array = adapter_of(type(value)).memory(value, lasting=lasting)
    return array if array is not None and array.nbytes else None


def layout_of(array: Any) -> Layout:
    return Layout(array.__array_interface__["data"][0], array.shape, array.strides, array.itemsize)


def overlap(first: Any, second: Any) -> bool:
    numpy = sys.modules["numpy"]
    try:
        return bool(numpy.shares_memory(first, second, max_work=100_000))
    except (RuntimeError, OverflowError):  # too hard to tell
        return True


class Memory:
    """Finds, among many arrays and tensors, those whose memory meets that of another."""

    def __init__(self, values: Iterable[Any]) -> None:
        spans = [(*layout_of(a).bounds, v, a) for v in values if (a := memory_of(v)) is not None]
        # A value can be a view only of one that ranks before it, so two never refer to each other.
        ranked = sorted(spans, key=lambda span: -span[3].nbytes)
        self._ranks = {id(span[2]): rank for rank, span in reversed(list(enumerate(ranked)))}
        self._spans = sorted(spans, key=lambda span: span[0])
        self._starts = [span[0] for span in self._spans]
        self._furthest = list(itertools.accumulate((span[1] for span in self._spans), max))

    def __bool__(self) -> bool:
        return bool(self._spans)

    def _near(self, low: int, high: int) -> Iterable[tuple[int, int, Any, Any]]:
        position = bisect.bisect_left(self._starts, high) - 1
        while position >= 0 and self._furthest[position] > low:
            if self._spans[position][1] > low:
                yield self._spans[position]
            position -= 1

    def sharing(self, value: Any) -> list[Any]:
        array = memory_of(value) if self._spans else None
        if array is None:
            return []
        return [v for _, _, v, other in self._near(*layout_of(array).bounds) if overlap(array, other)]

    def base_of(self, value: Any, array: Any) -> tuple[Any, Any] | None:
        """Return another of them that is gapless and has all of `array` inside, with its memory."""
        low, high = layout_of(array).bounds
        found, best = None, self._ranks.get(id(value), len(self._spans))
        for start, stop, base, memory in self._near(low, high):
            inside = start <= low and high <= stop and stop - start == memory.nbytes
            if inside and self._ranks[id(base)] < best and min(memory.strides, default=0) >= 0:
                found, best = (base, memory), self._ranks[id(base)]
        return found
