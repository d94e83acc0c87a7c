"""NumPy arrays and PyTorch tensors: their memory goes out uncopied, and views can stay views."""

from __future__ import annotations

import contextlib
import io
import itertools
import operator
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import cloudpickle

from nbexec.environment import JOB_VARIABLE
from nbexec.serialization import loading
from nbexec.serialization.array_overlap import Memory, layout_of, memory_of, numpy_of
from nbexec.serialization.buffers import Ref, Sink
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, kind_of
from nbexec.store import digest
from nbexec.stored_names import stored

_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_LOST_GRAPH = (
    "This tensor was computed in another process, and its autograd graph stayed there. "
    "Compute it and call backward() in one cell."
)


def reduce_array(array: Any, sink: Sink) -> tuple[Any, ...] | None:
    numpy = sys.modules["numpy"]
    writeable = array.flags.writeable
    if array.dtype == object:
        items = array.ravel().tolist()
        if (found := set(map(type, items))) <= ATOMS:
            file = io.BytesIO()
            pickler = pickle.Pickler(file, 5)
            pickler.fast = sink.hashing  # which equal strings are one object is no part of the content
            pickler.dump(items)
            args = (sink.put(file.getbuffer()), array.shape, writeable)
            nans = bytes(map(operator.is_, items, itertools.repeat(numpy.nan))) if float in found else b""
            return rebuild_atoms, (*args, sink.put(nans)) if 1 in nans and not sink.hashing else args
        return numpy.empty, (array.shape, "O"), (tuple(items), writeable), None, None, fill_objects
    if array.dtype.hasobject or not array.itemsize or array.dtype.kind == "T":
        return None
    axes = None
    if not array.flags.c_contiguous:
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        array = numpy.ascontiguousarray(array.transpose(axes))
    ref = sink.put(array.reshape(-1).view(numpy.uint8))
    return rebuild_array, (ref, array.dtype, array.shape, axes and tuple(axes), writeable)


@stored
def rebuild_array(ref: Ref, dtype: Any, shape: tuple[int, ...], axes: Any, writeable: bool) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, loading.current().reader.get(ref))
    if axes:
        array = array.transpose(numpy.argsort(axes))
    if not isinstance(ref, str):
        array = array.copy("K")  # aligned, and the owner of its memory
    array.flags.writeable = writeable
    return array


@stored
def rebuild_atoms(ref: Ref, shape: tuple[int, ...], writeable: bool, nans: Ref | None = None) -> Any:
    """`nans` marks the items that are `numpy.nan` itself."""
    import numpy

    array, reader = numpy.empty(shape, object), loading.current().reader
    items = pickle.loads(reader.get(ref))
    for position in () if nans is None else numpy.frombuffer(reader.get(nans), bool).nonzero()[0].tolist():
        items[position] = numpy.nan
    fill_objects(array, (items, writeable))
    return array


@stored
def fill_objects(array: Any, state: tuple[Any, bool]) -> None:
    items, writeable = state
    array.reshape(-1)[:] = sys.modules["numpy"].fromiter(items, object, len(items))
    array.flags.writeable = writeable


def reduce_subclass(value: Any, sink: Sink, bases: Memory | None) -> Any:
    """NumPy's own pickling leaves out a subclass's attributes, and whether a mask is hard."""
    numpy, cls = sys.modules["numpy"], type(value)
    if cls is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None) and value.hardmask:
        return *value.__reduce__(), None, None, fill_hard_masked
    array = numpy.asarray(value)
    stock = all(getattr(cls, name) is getattr(numpy.ndarray, name) for name in _PICKLING)
    if not stock or array.dtype.hasobject:
        return value.__reduce_ex__(5)
    data = (bases and reduce_view(value, array, bases)) or reduce_array(array, sink)
    if data is None:
        return value.__reduce_ex__(5)
    if cls is not numpy.memmap:
        attributes = picklable(getattr(value, "__dict__", {}).items())
        return rebuild_subclass, (data, cls), attributes or None, None, None, fill_attributes
    made_in_a_job = JOB_VARIABLE in os.environ and value.filename and value.base is value._mmap
    if made_in_a_job and value.mode in ("r+", "w+") and not sink.hashing:
        value.flush()
        return rebuild_memmap, (data, os.fspath(value.filename), value.offset)
    return rebuild_subclass, (data, cls)


def picklable(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """The others are left out, as their owner's own pickling leaves out all."""
    kept = []
    for name, value in attributes:
        with contextlib.suppress(*FAULTS):
            if isinstance(value, io.IOBase):
                continue
            if kind_of(type(value)) is Kind.OBJECT:
                cloudpickle.dumps(value)
            kept.append((name, value))
    return tuple(kept)


@stored
def rebuild_subclass(data: Any, cls: type) -> Any:
    return data[0](*data[1]).view(cls)


@stored
def fill_attributes(value: Any, attributes: tuple[tuple[str, Any], ...]) -> None:
    vars(value).update(attributes)


@stored
def fill_hard_masked(value: Any, state: Any) -> None:
    value.__setstate__(state)
    value.harden_mask()


@stored
def rebuild_memmap(data: Any, path: str, offset: int) -> Any:
    """A map of the file that the job had mapped, if that is here and holds the same."""
    import numpy

    copy = rebuild_subclass(data, numpy.memmap)
    with contextlib.suppress(OSError, ValueError):
        if os.path.getsize(path) >= offset + copy.nbytes:  # else mapping it would make it longer
            order: Any = "C" if copy.flags.c_contiguous else "F"
            mapped = numpy.memmap(path, copy.dtype, "r+", offset, copy.shape, order)
            if digest(mapped.ravel("K").view("u1")) == digest(copy.ravel("K").view("u1")):
                return mapped
    loading.current().warnings.append(
        f"The job's memory map of {path} is a copy here, since that file is missing or differs. "
        "What you write to it does not reach the file."
    )
    return copy


def reduce_view(value: Any, array: Any, bases: Memory) -> tuple[Any, ...] | None:
    found = bases.base_of(value, array) if array.nbytes else None
    if found is None or array.dtype.hasobject:
        return None
    base, memory = found
    offset = layout_of(array).address - layout_of(memory).address
    place = (offset, array.shape, array.strides, array.dtype, array.flags.writeable)
    return rebuild_view, (base, memory.strides, *place)


@stored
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
    """Pickles as the elements of an array or tensor, even where that would go as a reference.

    They are a copy, unless they have `moved`: then they may be a view of another value.
    """

    def __init__(self, value: Any, *, moved: bool = False) -> None:
        self.value = value
        self.moved = moved


@stored
def _refuse_backward(gradient: Any) -> None:
    raise RuntimeError(_LOST_GRAPH)


_refuse_backward.__torch_unserializable__ = True  # type: ignore[attr-defined]


def reduce_tensor(tensor: Any, sink: Sink, bases: Memory | None) -> tuple[Any, ...]:
    array = numpy_of(tensor)
    data = (bases and tensor.is_cpu and reduce_view(tensor, array, bases)) or reduce_array(array, sink)
    facts = (type(tensor), tensor.dtype, str(tensor.device), tensor.requires_grad, is_cut_off(tensor))
    return rebuild_tensor, (data, *facts), state_of_tensor(tensor), None, None, fill_tensor


def is_cut_off(tensor: Any) -> bool:
    """Whether a copy of it lacks the graph that it was computed by."""
    return not tensor.is_leaf or _refuse_backward in (tensor._backward_hooks or {}).values()


def state_of_tensor(tensor: Any) -> tuple[Any, ...]:
    """Its gradient, its attributes, and its tables of hooks by name."""
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = () if is_cut_off(tensor) else ((name, getattr(tensor, name, None)) for name in _HOOKS)
    return gradient, tuple(vars(tensor).items()), *(pair for pair in tables if pair[1])


@stored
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


@stored
def fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    gradient, attributes, *hooks = state
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient
    vars(tensor).update(attributes)
    for name, table in hooks:
        if getattr(tensor, name) is not table:
            setattr(tensor, name, table)
