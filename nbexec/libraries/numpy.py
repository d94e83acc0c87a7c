"""NumPy: an array's memory goes out uncopied, a view can stay a view, and a patch writes into the array."""

from __future__ import annotations

import contextlib
import io
import itertools
import mmap
import operator
import os
import pickle
import sys
from collections.abc import Container, Iterable
from typing import Any

from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.job_context.standard_settings import Setting
from nbexec.serialization import files, loading
from nbexec.serialization.array_overlap import Layout, Memory, RawMemory, layout_of, memory_of
from nbexec.serialization.buffers import Ref, Sink
from nbexec.serialization.files import PathToReopen
from nbexec.serialization.instances import CONSTANT, ByOwnPickling, RandomGenerator, fill_attributes
from nbexec.serialization.kinds import ATOMS, Adapter, Comparison, Deferred, Kind, Snapshot
from nbexec.serialization.pickling import picklable
from nbexec.store import digest

_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_PIECE = 1 << 20


class _Arrays(Adapter):
    kind, has_memory = Kind.DATA, True

    def children(self, value: Any) -> Iterable[Any]:
        cls = type(value)
        attributes = vars(value).values() if cls.__module__ == "__main__" and cls.__dictoffset__ else ()
        return [cls, *attributes, *(objects_in(value) if value.dtype == object else ())]

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        if type(value) is not sys.modules["numpy"].ndarray:
            return _reduce_subclass(value, sink, bases)
        view = bases and reduce_view(value, value, bases)
        return view or reduce_array(value, sink) or value.__reduce_ex__(5)

    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        is_mapped = type(value) is sys.modules["numpy"].memmap and value.mode in ("r+", "w+")
        if is_sent and is_mapped and "flush" in calls:
            return (
                "is a copy in the job, so even what is flushed reaches its file only when the result arrives"
            )
        return ""

    def snapshot(self, value: Any) -> Snapshot | None:
        holds_objects = value.dtype == object and type(value) is sys.modules["numpy"].ndarray
        return Snapshot(value.ravel().tolist(), value.shape) if holds_objects else None

    def place(self, value: Any) -> Any:
        return value.shape, value.dtype

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        return sys.modules["numpy"].asarray(value)

    def base(self, value: Any) -> Any:
        return value.base if type(value.base) is sys.modules["numpy"].ndarray else None

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        plain = self.memory(value) if type(value) is sys.modules["numpy"].memmap else value
        if type(plain) is sys.modules["numpy"].ndarray and plain.dtype.names and not plain.dtype.hasobject:
            plain = plain.view(pickle.loads(pickle.dumps(plain.dtype)))  # the paired one has the old names
        return None if change.moved else ("array", Deferred(lambda sink, _: self.reduce(plain, sink, None)))

    def apply(self, target: Any, how: str, content: Any) -> None:
        if target.flags.writeable or content.flags.writeable:
            target.flags.writeable = True
            _copy_into(self.memory(target), self.memory(content))
            target.flags.writeable = content.flags.writeable
        if target.dtype.names != content.dtype.names and len(target.dtype) == len(content.dtype):
            target.dtype.names = content.dtype.names
        if hasattr(target, "__dict__") and type(target) is type(content):
            attributes = dict(vars(content))  # a mask, a unit
            old: Any = vars(target).get("_mask")
            if getattr(old, "ndim", 0) and getattr(attributes.get("_mask"), "shape", ()) == old.shape:
                old[...] = attributes.pop("_mask")  # views share it
            vars(target).update(attributes)


class _Records(Adapter):
    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        is_view = is_sent and value.base is not None and value.dtype.names
        return (
            "is one record of an array, and travels as a copy that is no view of that array"
            if is_view
            else ""
        )


def objects_in(array: Any) -> list[Any]:
    items = array.ravel().tolist()
    return [] if set(map(type, items)) <= ATOMS else items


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
    dtype = array.dtype if sink.hashing else _unshared(array.dtype)
    return rebuild_array, (ref, dtype, array.shape, axes and tuple(axes), writeable)


def _unshared(dtype: Any) -> Any:
    """Return a plain number's dtype as text. The object would tie the array to others that have it too."""
    is_plain = dtype.kind in "biufc" and dtype.metadata is None and dtype.names is None
    return dtype.str if is_plain and sys.modules["numpy"].dtype(dtype.str).num == dtype.num else dtype


def rebuild_array(ref: Ref, dtype: Any, shape: tuple[int, ...], axes: Any, writeable: bool) -> Any:
    import numpy

    array = numpy.ndarray(shape, dtype, loading.current().reader.get(ref))
    if axes:
        array = array.transpose(numpy.argsort(axes))
    if not isinstance(ref, str):
        array = array.copy("K")  # aligned, and the owner of its memory
    array.flags.writeable = writeable
    return array


def rebuild_atoms(ref: Ref, shape: tuple[int, ...], writeable: bool, nans: Ref | None = None) -> Any:
    """Make an array of scalar objects. `nans` marks the items that are `numpy.nan` itself."""
    import numpy

    array, reader = numpy.empty(shape, object), loading.current().reader
    items = pickle.loads(reader.get(ref))
    if nans is not None:
        for position in numpy.frombuffer(reader.get(nans), bool).nonzero()[0].tolist():
            items[position] = numpy.nan
    fill_objects(array, (items, writeable))
    return array


def fill_objects(array: Any, state: tuple[Any, bool]) -> None:
    items, writeable = state
    array.reshape(-1)[:] = sys.modules["numpy"].fromiter(items, object, len(items))
    array.flags.writeable = writeable


def _reduce_subclass(value: Any, sink: Sink, bases: Memory | None) -> Any:
    """Send a subclass with what NumPy's pickling leaves out: its attributes, and whether a mask is hard."""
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
        return rebuild_memmap, (data, files.for_client(os.fspath(value.filename)), value.offset)
    return rebuild_subclass, (data, cls)


def rebuild_subclass(data: Any, cls: type) -> Any:
    return data[0](*data[1]).view(cls)


def fill_hard_masked(value: Any, state: Any) -> None:
    value.__setstate__(state)
    value.harden_mask()


def rebuild_memmap(data: Any, path: str, offset: int) -> Any:
    """Return a map of the file that the job had mapped, if that is here and holds the same."""
    import numpy

    copy, path = rebuild_subclass(data, numpy.memmap), files.for_here(path)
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
    if found is None or (array.dtype.hasobject and not array.dtype == found[1].dtype == object):
        return None
    base, memory = found
    offset = layout_of(array).address - layout_of(memory).address
    place = (offset, array.shape, array.strides, _unshared(array.dtype), array.flags.writeable)
    return rebuild_view, (base, memory.strides, *place)


def rebuild_view(
    base: Any, base_strides: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool
) -> Any:
    import numpy

    ordered = _in_order_of(memory_of(base, lasting=True), base_strides)
    place = (offset, shape, strides, numpy.dtype(dtype))
    if (view := _view_of(ordered, *place)) is None:
        view = _view_of(numpy.ascontiguousarray(ordered), *place)
    if not writeable:
        view.flags.writeable = False
    return view


def view_on_device(memory: RawMemory, base_strides: Any, *place: Any) -> Layout | None:
    """Return where `rebuild_view` would put a view of a GPU's memory, or None if it would make a copy."""
    import numpy

    offset, shape, strides, dtype, _ = place
    ordered = _in_order_of(numpy.asarray(memory), base_strides)  # reading an element would crash
    view = _view_of(ordered, offset, shape, strides, numpy.dtype(dtype))
    return None if view is None else layout_of(view)


def _in_order_of(memory: Any, strides: Any) -> Any:
    """Put an array's axes in the order that the other side's memory had."""
    return memory.transpose(sorted(range(memory.ndim), key=lambda axis: -strides[axis]))


def _view_of(base: Any, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    import numpy
    from numpy.lib.stride_tricks import as_strided

    if base.flags.c_contiguous and not dtype.hasobject:
        return numpy.ndarray(shape, dtype, base.reshape(-1).view(numpy.uint8), offset, strides)
    if (moved := _through_gaps(base, offset, shape, strides, dtype)) is None:
        return None
    corner, steps = moved
    return as_strided(base[(*(slice(i, None) for i in corner), ...)], shape, steps)


def _through_gaps(base: Any, offset: int, shape: Any, strides: Any, dtype: Any) -> tuple[Any, Any] | None:
    """Return the first index and the strides of the same view of a base that has gaps here, if any."""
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


def _copy_into(target: Any, source: Any) -> None:
    """Copy elements. A large source is a mapping, let go piece by piece; equal pieces are not written."""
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


def _reduce_archive(archive: Any) -> Any:
    path = archive.zip and archive.zip.filename
    return path and (sys.modules["numpy"].load, (PathToReopen(path), None, archive.allow_pickle))


def _read_settings(numpy: Any) -> dict[str, Any]:
    return numpy.get_printoptions() | {f"on {key}": mode for key, mode in numpy.geterr().items()}


def _write_settings(numpy: Any, values: dict[str, Any]) -> None:
    now = numpy.get_printoptions()
    if printing := {key: value for key, value in values.items() if now.get(key, value) != value}:
        numpy.set_printoptions(**{"formatter": now["formatter"], **printing})
    errors = {
        key[3:]: mode for key, mode in values.items() if key[:3] == "on " and mode not in ("call", "log")
    }
    if not errors.items() <= numpy.geterr().items():
        numpy.seterr(**errors)


class _Generators(RandomGenerator):
    @staticmethod
    def _bits(value: Any) -> Any:
        return value._bit_generator

    def state(self, value: Any) -> Any:
        return value.get_state(legacy=False) if hasattr(value, "get_state") else self._bits(value).state

    def set_state(self, value: Any, state: Any) -> None:
        if hasattr(value, "set_state"):
            value.set_state(state)
        else:
            self._bits(value).state = state

    def is_seeded(self, value: Any) -> bool:
        """Tell whether its seed is other than the 128 random bits that NumPy starts from."""
        entropy = getattr(self._bits(value)._seed_seq, "entropy", 0)
        return type(entropy) is not int or entropy < 1 << 96

    def seed_by_chance(self, value: Any) -> None:
        self._bits(value).state = type(self._bits(value))().state


def save_generator(random: Any) -> bytes:
    return pickle.dumps(random.get_state(legacy=False), 5)


def load_generator(random: Any, data: bytes) -> None:
    state = pickle.loads(data)
    if type(random.mtrand._rand._bit_generator).__name__ != state["bit_generator"]:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)


def is_seeded(random: Any) -> bool:
    return random.mtrand._rand._bit_generator._seed_seq is None


def start_unseeded(random: Any, number: int) -> None:
    random.set_bit_generator(random.MT19937(number))


REACHES_OTHERS_BY = ("load", "read_array", "NpzFile")  # an array of objects is a pickle
RESTORES_GENERATOR = {"set_state", "set_bit_generator"}
CALLS = {
    "writes": "fill itemset partition put resize setfield setflags",
    "writes_first": "at copyto fill_diagonal place put put_along_axis putmask",
    "may_be_pure": "partition",
    "gives_own_part": "diagonal ravel reshape squeeze swapaxes transpose view",
    "gives_part": """
        asanyarray asarray ascontiguousarray as_strided atleast_1d atleast_2d expand_dims flip fliplr flipud
        frombuffer moveaxis nditer ravel reshape squeeze swapaxes transpose""",
    "gives_items": "array_split hsplit vsplit",
    "writes_file": "tofile",
    "is_of_generator": r"numpy\.random\.(?!(default_rng|get_\w+|bit_generator|mtrand)$)[a-z]\w*",
    "seeds": "set_state",
    "spares_numpy": r"numpy\..*",
}
ADAPTERS = {
    "void": _Records(Kind.CONSTANT),
    "ndarray": _Arrays(),
    "NpzFile": ByOwnPickling(Kind.CONSTANT, _reduce_archive),
    **dict.fromkeys(("generic", "dtype", "ufunc", "_ArrayFunctionDispatcher"), CONSTANT),
    **dict.fromkeys(("Generator", "RandomState"), _Generators()),
}
SETTING = Setting(_read_settings, _write_settings)
NOT_CARRIED = r"numpy\._?core\.(printoptions|arrayprint|_multiarray_umath\._extobj|_ufunc_config|umath)"
