"""CuPy: an array is copied through NumPy, a view stays a view, and a patch writes into the array."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from nbexec.libraries.numpy import rebuild_view, reduce_array, reduce_view, view_on_device
from nbexec.serialization.array_overlap import Layout, Memory, RawMemory, memory_of
from nbexec.serialization.buffers import Sink
from nbexec.serialization.kinds import Adapter, Comparison, Deferred, Kind


class _Arrays(Adapter):
    kind, has_memory = Kind.DATA, True

    def children(self, value: Any) -> Iterable[Any]:
        return ()

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        if type(value) is not sys.modules["cupy"].ndarray:
            return None
        if not (data := bases and reduce_view(value, self.memory(value), bases)):
            value.device.synchronize()  # a copy would wait only for the current stream
            data = reduce_array(value.get(order="A"), sink)
        return rebuild_on_gpu, data

    def place(self, value: Any) -> Any:
        return value.shape

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        layout = Layout(value.data.ptr, value.shape, value.strides, value.itemsize)
        return value.get() if lasting else RawMemory(value, layout, value.dtype)

    def base(self, value: Any) -> Any:
        return value.base

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        return None if change.moved else ("array", Deferred(lambda sink, _: reduce_array(value.get(), sink)))

    def apply(self, target: Any, how: str, content: Any) -> None:
        with target.device:
            target[...] = sys.modules["cupy"].asarray(content)


def rebuild_on_gpu(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    import cupy

    base, *place = arguments
    is_of_cupy = rebuild is rebuild_view and isinstance(base, cupy.ndarray)
    if is_of_cupy and (view := view_on_device(memory_of(base), *place)):
        return cupy.ndarray(view.shape, place[4], base.data + (view.address - base.data.ptr), view.strides)
    return cupy.asarray(rebuild(*arguments))


WRAPS_SETTERS = True
CALLS = {"sets_compiled_state": r"cupy\.random\.seed"}
ADAPTERS = {"ndarray": _Arrays()}
NOT_CARRIED = r"cupy\.(_|cuda\.|fft\._cache|random\._generator\._random_states)"
