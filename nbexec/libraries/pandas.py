"""pandas: each frame, series and index is pickled by itself, so that it keeps its insides to itself.

pandas counts who shares a block and copies it before a write. The counts do not survive pickling,
so two loaded frames with one array between them would write into each other.
"""

from __future__ import annotations

import io
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbexec.job_context import settings
from nbexec.job_context.standard_settings import Setting
from nbexec.libraries import numpy as arrays
from nbexec.serialization import loading
from nbexec.serialization.buffers import Ref, Sink
from nbexec.serialization.instances import CONSTANT, OtherData, fill_attributes
from nbexec.serialization.kinds import ATOMS, Adapter, Comparison, Kind
from nbexec.serialization.pickling import picklable
from nbexec.store import digest

_OWN = {"builtins", "copyreg", "datetime", "numpy", "pandas", "pyarrow"}


class _Frames(Adapter):
    kind = Kind.DATA

    def children(self, value: Any) -> Iterable[Any]:
        blocks = (block.values for block in value._mgr.blocks if block.dtype == object)
        return [type(value), *(item for block in blocks for item in arrays.objects_in(block))]

    def reduce(self, value: Any, sink: Sink, bases: Any) -> Any:
        return reduce_frame(value, sink)

    def size(self, value: Any) -> int:
        return sum(int(block.values.nbytes) for block in value._mgr.blocks)

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        copy = value.copy(deep=False)
        copy._mgr.axes = list(value._mgr.axes)
        fill_attributes(copy, users_attributes(value))
        return "frame", copy

    def apply(self, target: Any, how: str, content: Any) -> None:
        # The old blocks stay as they are: other frames may share them until one of them is written to.
        target._update_inplace(content)
        target.attrs = content.attrs
        target.flags.allows_duplicate_labels = content.flags.allows_duplicate_labels
        for name in content._metadata:
            object.__setattr__(target, name, getattr(content, name, None))
        fill_attributes(target, users_attributes(content))

    def is_up_to_date(self, target: Any, content: Any) -> bool:
        return target.equals(content) and _labels(target) == _labels(content)


def normal_form(value: Any) -> Any:
    """Return a frame's content. Reading one may join its blocks, and give its index a frequency."""
    pandas = sys.modules["pandas"]
    if not isinstance(value, pandas.DataFrame | pandas.Series):
        return None
    labels = [(list(axis.names), pandas.util.hash_pandas_object(axis).to_numpy()) for axis in value.axes]
    bare = value.copy()
    bare._mgr.axes = [pandas.RangeIndex(len(axis)) for axis in value.axes]
    return bare, labels


def _labels(frame: Any) -> str:
    names = [axis.names for axis in frame.axes]
    floats = (
        (frame.to_frame() if frame.ndim == 1 else frame).select_dtypes("floating").to_numpy(float, na_value=0)
    )
    signs = digest(sys.modules["numpy"].signbit(floats).tobytes())  # -0.0 equals 0.0
    return repr(
        (names, signs, frame.flags, frame.attrs, frame.ndim == 1 and frame.name, users_attributes(frame))
    )


class _Indexes(Adapter):
    """Treats an index as a constant but for its name. No cell waits for that, but a change to it is seen."""

    def __init__(self) -> None:
        super().__init__(Kind.CONSTANT)
        self.can_change = True

    def reduce(self, value: Any, sink: Sink, bases: Any) -> Any:
        return reduce_frame(value, sink) if type(value).__module__.startswith("pandas") else None

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "names", (tuple(value.names), getattr(value, "freq", None))

    def apply(self, target: Any, how: str, content: Any) -> None:
        target.names, frequency = content
        if getattr(target, "freq", None) != frequency:
            target.freq = frequency


class _Inner(pickle.Pickler):
    def __init__(self, file: io.BytesIO, sink: Sink, axes: Iterable[Any]) -> None:
        self._axes = set() if sink.hashing else set(map(id, axes))  # frames may share those
        self.outside: list[Any] = []
        self.buffers: list[Ref] = []
        self._sink = sink
        self._ndarray = sys.modules["numpy"].ndarray
        buffers = self.buffers
        super().__init__(file, 5, buffer_callback=lambda buffer: buffers.append(sink.put(buffer.raw())))
        self.fast = sink.hashing

    def reducer_override(self, value: Any) -> Any:
        # `Dump` pickles twice where it finds a plain NaN. This dtype makes np.nan of any other.
        is_text = type(value) is sys.modules["pandas"].StringDtype
        if is_text and type(value.na_value) is float and not self.fast:
            return type(value), (value.storage, -value.na_value)
        return NotImplemented

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in ATOMS:
            return None
        if type(value) is self._ndarray and (reduced := arrays.reduce_array(value, self._sink)):
            self.outside.append((True, reduced))
        elif (
            id(value) not in self._axes
            and str(getattr(value if callable(value) else type(value), "__module__", "")).split(".")[0]
            in _OWN
        ):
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
    inner = _Inner(file, sink, getattr(frame, "axes", ()))
    # As its parts, since an instance of a subclass would count as outside.
    inner.dump(_Parts(frame.__reduce_ex__(5)))
    args = (file.getvalue(), tuple(inner.buffers), tuple(inner.outside))
    if attributes := users_attributes(frame):
        return rebuild_frame, args, attributes, None, None, fill_attributes
    return rebuild_frame, args


def users_attributes(frame: Any) -> tuple[tuple[str, Any], ...]:
    """Return those that users set, as by `df.name = "train"`, which pandas neither pickles nor copies."""
    own = vars(frame).items()
    return picklable(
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


def rebuild_frame(data: bytes, buffers: tuple[Ref, ...], outside: tuple[tuple[bool, Any], ...]) -> Any:
    loaded: Iterator[Any] = map(loading.current().reader.get, buffers)
    unpickler = _Outer(io.BytesIO(data), buffers=loaded)
    unpickler.outside = outside
    return unpickler.load()


def _options(pandas: Any) -> dict[str, Any]:
    found, pending = {}, [("", pandas._config.config._global_config)]
    for prefix, group in pending:
        for name, value in group.items():
            if type(value) is dict:
                pending.append((f"{prefix}{name}.", value))
            else:
                found[prefix + name] = value
    return found


def _set_option(pandas: Any, key: str, value: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the kernel has heard of any deprecation
        pandas.set_option(key, value)


CALLS = {
    "writes": "isetitem",
    "is_in_place": "inplace=",
    "gives_own_part": "to_numpy",
    "writes_file": "to_(csv|excel|feather|hdf|html|json|latex|markdown|orc|parquet|pickle|sql|stata|xml)",
    "draws_from_numpy": "sample",
    "changes_settings": "pandas",  # another library adds to it, as `tqdm.pandas()` does
}
ADAPTERS = {
    "NDFrame": _Frames(),
    "Index": _Indexes(),
    "ExtensionArray": OtherData(),
    **dict.fromkeys(("Period", "Interval", "NAType", "ExtensionDtype", "BaseOffset"), CONSTANT),
}
SETTING = Setting(
    _options,
    settings.for_each_key(_set_option),
    lambda pandas: {key: option.defval for key, option in pandas._config.config._registered_options.items()},
    lambda key: key.startswith(("mode.", "future.", "compute.")),
)
NOT_CARRIED = r"pandas\.(_config\.|options|io\.formats\.printing|plotting\._matplotlib\.converter)"
