"""Where the elements of arrays and tensors are, and which of them share memory."""

from __future__ import annotations

import bisect
import itertools
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbexec.serialization.kinds import Kind, kind_of

_PIECE = 1 << 20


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


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
        and "numpy" in sys.modules
    )


class _Borrowed:
    """Shows NumPy a tensor's memory. `Tensor.numpy()` would forbid resizing that tensor ever after."""

    def __init__(self, tensor: Any, dtype: Any) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
            "typestr": dtype.str,
        }


def numpy_of(tensor: Any, *, lasting: bool = False) -> Any:
    """The same memory if it is on the CPU, as numbers of the same width that NumPy knows.

    Unless it is `lasting`, its elements may be touched only until user code runs again.
    """
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    data = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        dtype = data.new_empty(0).numpy().dtype
    except TypeError:
        data = data.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[data.element_size()])
        dtype = data.new_empty(0).numpy().dtype
    if not data.numel():
        return numpy.empty(tuple(data.shape), dtype)
    return data.numpy() if lasting or not data.data_ptr() else numpy.asarray(_Borrowed(data, dtype))


def memory_of(value: Any, *, lasting: bool = False) -> Any:
    """The memory of an array or CPU tensor as a plain array; None for anything else, or if empty."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY:
        array = sys.modules["numpy"].asarray(value)
    elif kind is Kind.TENSOR and is_plain_tensor(value) and value.is_cpu:
        array = numpy_of(value, lasting=lasting)
    else:
        return None
    return array if array.nbytes else None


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
        """Those that share an element with `value`, which may be one of them."""
        array = memory_of(value) if self._spans else None
        if array is None:
            return []
        return [v for _, _, v, other in self._near(*layout_of(array).bounds) if overlap(array, other)]

    def base_of(self, value: Any, array: Any) -> tuple[Any, Any] | None:
        """Another of them that is gapless and has all of `array` inside, with its memory."""
        low, high = layout_of(array).bounds
        found, best = None, self._ranks.get(id(value), len(self._spans))
        for start, stop, base, memory in self._near(low, high):
            inside = start <= low and high <= stop and stop - start == memory.nbytes
            if inside and self._ranks[id(base)] < best and min(memory.strides, default=0) >= 0:
                found, best = (base, memory), self._ranks[id(base)]
        return found


def copy_into(target: Any, source: Any) -> None:
    """A large source is a mapping. It is let go piece by piece, and equal pieces are not written."""
    numpy, mapping = sys.modules["numpy"], source
    while getattr(mapping, "base", None) is not None:
        mapping = mapping.base
    if target.flags.f_contiguous and not target.flags.c_contiguous:
        target, source = target.T, source.T
    alike = target.flags.c_contiguous and source.flags.c_contiguous and target.nbytes == source.nbytes
    if not (alike and isinstance(mapping, mmap.mmap)):
        target[...] = source
        return
    old, new = (array.reshape(-1).view(numpy.uint8) for array in (target, source))
    for start in range(0, len(new), _PIECE):
        piece = slice(start, start + _PIECE)
        if not numpy.array_equal(old[piece], new[piece]):
            old[piece] = new[piece]
        mapping.madvise(mmap.MADV_DONTNEED, start, _PIECE)


def place_of(tensor: Any) -> Any:
    """It changes when the tensor is pointed at other memory, as by `p.data = x`, on any device."""
    from torch.multiprocessing.reductions import StorageWeakRef

    if not is_plain_tensor(tensor):
        return None
    # The weak reference keeps a later storage from getting this one's address.
    weak = StorageWeakRef(tensor.untyped_storage())
    return weak, tensor.storage_offset(), tensor.stride()
