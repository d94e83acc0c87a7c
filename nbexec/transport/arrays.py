"""NumPy arrays and PyTorch tensors: their memory goes out uncopied, and views can stay views."""

from __future__ import annotations

import bisect
import io
import itertools
import mmap
import pickle
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbexec.transport import loading
from nbexec.transport.buffers import Ref, Sink
from nbexec.transport.kinds import ATOMS, Kind, kind_of

_PIECE = 1 << 20
_LOST_GRAPH = (
    "This tensor was computed in another process, and its autograd graph stayed there. "
    "Compute it and call backward() in one cell."
)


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


def _numpy_of(tensor: Any, *, lasting: bool = False) -> Any:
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
        array = _numpy_of(value, lasting=lasting)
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


def reduce_array(array: Any, sink: Sink) -> tuple[Any, ...] | None:
    numpy = sys.modules["numpy"]
    writeable = array.flags.writeable
    if array.dtype == object:
        items = array.ravel().tolist()
        if set(map(type, items)) <= ATOMS:
            file = io.BytesIO()
            pickler = pickle.Pickler(file, 5)
            pickler.fast = sink.hashing  # which equal strings are one object is no part of the content
            pickler.dump(items)
            return rebuild_atoms, (sink.put(file.getbuffer()), array.shape, writeable)
        return numpy.empty, (array.shape, "O"), (tuple(items), writeable), None, None, fill_objects
    if array.dtype.hasobject or not array.itemsize or array.dtype.kind == "T":
        return None
    axes = None
    if not array.flags.c_contiguous:
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        array = numpy.ascontiguousarray(array.transpose(axes))
    ref = sink.put(array.reshape(-1).view(numpy.uint8))
    return rebuild_array, (ref, array.dtype, array.shape, axes and tuple(axes), writeable)


def rebuild_array(ref: Ref, dtype: Any, shape: tuple[int, ...], axes: Any, writeable: bool) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, loading.current().reader.get(ref))
    if axes:
        array = array.transpose(numpy.argsort(axes))
    if not isinstance(ref, str):
        array = array.copy("K")  # aligned, and the owner of its memory
    array.flags.writeable = writeable
    return array


def rebuild_atoms(ref: Ref, shape: tuple[int, ...], writeable: bool) -> Any:
    import numpy

    array = numpy.empty(shape, object)
    fill_objects(array, (pickle.loads(loading.current().reader.get(ref)), writeable))
    return array


def fill_objects(array: Any, state: tuple[Any, bool]) -> None:
    items, writeable = state
    array.reshape(-1)[:] = sys.modules["numpy"].fromiter(items, object, len(items))
    array.flags.writeable = writeable


def reduce_view(value: Any, array: Any, bases: Memory) -> tuple[Any, ...] | None:
    found = bases.base_of(value, array) if array.nbytes else None
    if found is None or array.dtype.hasobject:
        return None
    base, memory = found
    offset = layout_of(array).address - layout_of(memory).address
    place = (offset, array.shape, array.strides, array.dtype, array.flags.writeable)
    return rebuild_view, (base, memory.strides, *place)


def rebuild_view(
    base: Any, base_strides: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool
) -> Any:
    import numpy
    from numpy.lib.stride_tricks import as_strided

    memory = memory_of(base, lasting=True)
    axes = sorted(range(memory.ndim), key=lambda axis: -base_strides[axis])
    ordered = memory.transpose(axes)  # in the order that the other side's memory had
    moved = None if ordered.flags.c_contiguous else _through_gaps(ordered, offset, shape, strides, dtype)
    if moved is None:
        flat = numpy.ascontiguousarray(ordered).reshape(-1).view(numpy.uint8)
        view = numpy.ndarray(shape, dtype, flat, offset, strides)
    else:
        corner, steps = moved
        view = as_strided(ordered[(*(slice(i, None) for i in corner), ...)], shape, steps)
    if not writeable:
        view.flags.writeable = False
    return view


def _through_gaps(base: Any, offset: int, shape: Any, strides: Any, dtype: Any) -> tuple[Any, Any] | None:
    """The first index and the strides of the same view of a base that has gaps here, if there is one."""
    numpy = sys.modules["numpy"]
    if dtype != base.dtype or any(step % base.itemsize for step in (offset, *strides)):
        return None

    def index(at: int) -> Any:
        return numpy.array(numpy.unravel_index(at // base.itemsize, base.shape))

    corner = index(offset)
    moves = [index(offset + s) - corner if n > 1 else corner * 0 for n, s in zip(shape, strides, strict=True)]
    spans = [move * (n - 1) for move, n in zip(moves, shape, strict=True)]
    low, high = corner + sum(s.clip(max=0) for s in spans), corner + sum(s.clip(min=0) for s in spans)
    if (low < 0).any() or (high >= base.shape).any():
        return None
    return corner, [int(move @ base.strides) for move in moves]


class Content:
    """Pickles as a copy of an array's or tensor's content, even where that would go as a reference."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _refuse_backward(gradient: Any) -> None:
    raise RuntimeError(_LOST_GRAPH)


_refuse_backward.__torch_unserializable__ = True  # type: ignore[attr-defined]


def reduce_tensor(tensor: Any, sink: Sink, bases: Memory | None) -> tuple[Any, ...]:
    array = _numpy_of(tensor)
    data = (bases and tensor.is_cpu and reduce_view(tensor, array, bases)) or reduce_array(array, sink)
    cut_off = not tensor.is_leaf or _refuse_backward in (tensor._backward_hooks or {}).values()
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    facts = (type(tensor), tensor.dtype, str(tensor.device), tensor.requires_grad, cut_off)
    state = (gradient, tuple(vars(tensor).items()))
    return rebuild_tensor, (data, *facts), state, None, None, fill_tensor


def rebuild_tensor(data: Any, cls: Any, dtype: Any, device: str, requires_grad: bool, cut_off: bool) -> Any:
    import torch

    tensor = torch.from_numpy(data[0](*data[1]))
    if data[0] is rebuild_array and not isinstance(data[1][0], str):
        tensor = tensor.clone()  # a small one owns its memory, so that it can be resized
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype)
    tensor = tensor.to(device)
    if cls is torch.nn.Parameter:
        return cls(tensor, requires_grad)
    tensor.requires_grad_(requires_grad)
    if cut_off and requires_grad:
        tensor.register_hook(_refuse_backward)
    return tensor


def fill_tensor(tensor: Any, state: tuple[Any, Any]) -> None:
    tensor.grad = state[0]
    vars(tensor).update(state[1])
