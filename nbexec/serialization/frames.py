"""Keeps the insides of each pandas object to itself.

pandas counts who shares a block and copies it before a write. The counts do not survive pickling,
so two loaded frames with one array between them would write into each other.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbexec.serialization import arrays, loading
from nbexec.serialization.buffers import Ref, Sink
from nbexec.serialization.kinds import ATOMS
from nbexec.stored_names import stored

_OWN = {"builtins", "copyreg", "datetime", "numpy", "pandas", "pyarrow"}


class _Inner(pickle.Pickler):
    def __init__(self, file: io.BytesIO, sink: Sink) -> None:
        self.outside: list[Any] = []
        self.buffers: list[Ref] = []
        self._sink = sink
        self._ndarray = sys.modules["numpy"].ndarray
        buffers = self.buffers
        super().__init__(file, 5, buffer_callback=lambda buffer: buffers.append(sink.put(buffer.raw())))
        self.fast = sink.hashing

    def reducer_override(self, value: Any) -> Any:
        # `Dump` pickles twice where it finds a plain NaN. This dtype makes np.nan of any other.
        if (
            type(value) is sys.modules["pandas"].StringDtype
            and type(value.na_value) is float
            and not self.fast
        ):
            return type(value), (value.storage, -value.na_value)
        return NotImplemented

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in ATOMS:
            return None
        if type(value) is self._ndarray and (reduced := arrays.reduce_array(value, self._sink)):
            self.outside.append((True, reduced))
        elif str(getattr(value if callable(value) else type(value), "__module__", "")).split(".")[0] in _OWN:
            return None
        else:
            self.outside.append((False, value))
        return len(self.outside) - 1


class _Outer(pickle.Unpickler):
    outside: tuple[tuple[bool, Any], ...]

    def persistent_load(self, position: int) -> Any:
        is_array, value = self.outside[position]
        if not is_array:
            return value
        make: Callable[..., Any] = value[0]
        array = make(*value[1])
        if len(value) > 2:
            arrays.fill_objects(array, value[2])
        return array


def reduce_frame(frame: Any, sink: Sink) -> tuple[Any, ...]:
    file = io.BytesIO()
    inner = _Inner(file, sink)
    # As its parts, since an instance of a subclass would count as outside.
    inner.dump(_Parts(frame.__reduce_ex__(5)))
    args = (file.getvalue(), tuple(inner.buffers), tuple(inner.outside))
    if attributes := users_attributes(frame):
        return rebuild_frame, args, attributes, None, None, arrays.fill_attributes
    return rebuild_frame, args


def fill_frame(target: Any, new: Any) -> None:
    # The old blocks stay as they are: other frames may share them until one of them is written to.
    target._update_inplace(new)
    target.attrs = new.attrs
    for name in new._metadata:
        object.__setattr__(target, name, getattr(new, name, None))
    arrays.fill_attributes(target, users_attributes(new))


def users_attributes(frame: Any) -> tuple[tuple[str, Any], ...]:
    """As from `df.name = "train"`, which pandas leaves out of its pickles and copies."""
    own = vars(frame).items()
    return arrays.picklable(
        (name, value) for name, value in own if name[:1] != "_" and not hasattr(type(frame), name)
    )


class _Parts:
    __module__ = "builtins"

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        make, args, *rest = self._reduced
        if getattr(make, "__name__", "") == "__newobj__":
            return object.__new__, args, *rest
        return self._reduced


@stored
def rebuild_frame(data: bytes, buffers: tuple[Ref, ...], outside: tuple[tuple[bool, Any], ...]) -> Any:
    loaded: Iterator[Any] = map(loading.current().reader.get, buffers)
    unpickler = _Outer(io.BytesIO(data), buffers=loaded)
    unpickler.outside = outside
    return unpickler.load()


def objects_in(frame: Any) -> list[Any]:
    """The arrays of its columns that can hold any Python object."""
    return [block.values for block in frame._mgr.blocks if block.dtype == object]
