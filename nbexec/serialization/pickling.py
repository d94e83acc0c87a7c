"""Pickles values."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import linecache
import pickle
import struct
import sys
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle

from nbexec import stored_names
from nbexec.serialization import code, standard_types
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import BufferWriter, MemoryBlobs, Ref, Sink
from nbexec.serialization.kinds import ATOMS, FAULTS, NAN_HOMES, Deferred, Kind, shared_objects
from nbexec.serialization.loading import Loader, Packed
from nbexec.serialization.object_pairs import ObjectPairs, collector_paused
from nbexec.store import Blobs

_NEVER_SENT = frozenset({"get_ipython", "__builtins__", "__builtin__", "__name__", "__spec__"})
_SMALL_STREAM = 1 << 20
_NAN = pickle.BINFLOAT + struct.pack(">d", float("nan"))
# Loading calls these, so their globals cannot wait until it is over.
_HOOKS = frozenset(
    f"__{name}__"
    for name in ["setstate", "hash", "eq", "new", "init_subclass", "setitem", "setattr", "getattr"]
)


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def fresh_main() -> dict[str, Any]:
    """Give a job an empty `__main__`, so that pools and pickles find the notebook's functions there."""
    sys.modules["__main__"] = types.ModuleType("__main__")
    main_namespace()["__builtins__"] = builtins
    return main_namespace()


def is_sendable(name: str, namespace: dict[str, Any]) -> bool:
    """Tell whether the name is bound, and not to something that every shell has its own of."""
    if name not in namespace or name in _NEVER_SENT:
        return False
    if name in ("exit", "quit"):
        return type(namespace[name]).__module__ != "IPython.core.autocall"
    return name != "open" or getattr(namespace[name], "__module__", "") not in ("io", "_io")


class Pickler(cloudpickle.Pickler):
    """Unlike in cloudpickle, notebook functions keep one namespace, and large buffers go to `sink`.

    `needed` collects the globals of the notebook functions met. Unless `with_globals` is set, they
    are taken to be on the other side already.
    """

    def __init__(self, file: Any, sink: Sink, namespace: dict[str, Any], *, with_globals: bool) -> None:
        self.buffers: list[Ref] = []
        buffers = self.buffers
        super().__init__(file, 5, lambda buffer: buffers.append(sink.put(buffer.raw())))
        self.sink = sink
        self.namespace = namespace
        self.with_globals = with_globals
        self.bases: Memory | None = None  # a view of one of these goes as a view
        self.needed: dict[str, None] = {}
        self.definitions: list[Any] = []  # the functions and classes that went by value
        self.sources: dict[str, str] = {}
        self.imports: set[str] = set()  # in those functions
        self.only_data = True  # nothing but plain containers, arrays and constants so far
        self.holds_generator = False  # of random numbers
        self.referred: set[str] = set()  # the modules of the functions and classes that went by name
        self.shared = shared_objects()
        self._homes: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.shared:
            return code.rebuild_attribute, self.shared[id(value)]
        if type(value) is Deferred:
            return value.reduce(self.sink, self.bases)
        adapter = adapter_of(type(value))
        if adapter.kind is Kind.FUNCTION or adapter.kind is Kind.CLASS:
            return stored_names.reduce(value) or self._reduce_definition(value)
        self.only_data = self.only_data and adapter.is_data(value)
        self.holds_generator |= adapter.is_random_generator
        return adapter.reduce(value, self.sink, self.bases) or NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        if not code.by_value(value):
            self.referred.add(value.__module__)
            return super().reducer_override(value) if isinstance(value, type) else NotImplemented
        if typing.is_typeddict(value):  # its metaclass takes no part in cloudpickle's way
            return standard_types.reduce_typed_dict(value)
        self.definitions.append(value)
        return code.reduce_class(value) if isinstance(value, type) else self._reduce_function(value)

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        self.imports.update(code.imports_in(function.__code__))
        filename, home = function.__code__.co_filename, function.__globals__
        if filename not in self.sources and (entry := linecache.cache.get(filename, ()))[1:2] == (None,):
            self.sources[filename] = "".join(entry[2])  # type: ignore[misc]  # it has no file, as a cell
        names = sorted(name for name in code.global_names(function.__code__)[0] if is_sendable(name, home))
        if home is not self.namespace:
            if id(home) not in self._homes:
                keys = ("__name__", "__package__", "__file__")
                self._homes[id(home)] = {key: home[key] for key in keys if key in home}
            return code.reduce_function(function, self._homes[id(home)], {n: home[n] for n in names})
        self.needed.update(dict.fromkeys(names))
        # Other values follow in pickles of their own: one might be an instance of a class that is half built.
        hook = function.__name__ in _HOOKS
        early = {
            name: home[name]
            for name in (names if self.with_globals or hook else ())
            if _is_light(home[name]) or (hook and self.with_globals and _is_library_type(home[name]))
        }
        return code.reduce_function(function, None, early)

    def reduce(self, value: Any) -> Any:
        """Return what this object pickles as: a tuple as from `__reduce_ex__`, or a global's name."""
        reduced = self.reducer_override(value)
        if reduced is not NotImplemented:
            return reduced
        if kind_of(type(value)) in (Kind.CLASS, Kind.FUNCTION):
            return f"{value.__module__}.{value.__qualname__}"
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)


class _NanKeeper(Pickler):
    """`x is np.nan` and `np.nan in xs` hold only for that very object. Looking for it is slow."""

    @functools.cached_property
    def nans(self) -> dict[int, int]:
        return {id(sys.modules[name].nan): n for n, name in enumerate(NAN_HOMES) if name in sys.modules}

    def persistent_id(self, value: Any) -> int | None:
        return self.nans.get(id(value))


def _is_light(value: Any) -> bool:
    if type(value) in ATOMS:
        return sys.getsizeof(value) < 1000
    return isinstance(value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type)


def _is_library_type(value: Any) -> bool:
    return type(value).__module__ != "__main__"


class Dump:
    """Pickles one value, with the globals that its functions need."""

    def __init__(
        self,
        blobs: Blobs,
        namespace: dict[str, Any],
        *,
        with_globals: bool,
        paired: Sequence[Any] = (),
        bases: Memory | None = None,
    ) -> None:
        """Each of `paired`, which are distinct objects, goes as its position."""
        self._blobs = blobs
        self._seeds = paired
        self._first = len(paired)
        self._written: list[Any] = []
        self._parts = 0
        self.globals: dict[str, Any] = {}
        self.table = ObjectPairs({})
        self._begin(Pickler, namespace, with_globals, bases)

    def _begin(
        self, cls: type[Pickler], namespace: dict[str, Any], with_globals: bool, bases: Memory | None
    ) -> None:
        self._file, self._writer = io.BytesIO(), BufferWriter(self._blobs)
        self.pickler = cls(self._file, self._writer, namespace, with_globals=with_globals)
        self.pickler.bases = bases
        if self._seeds:
            with collector_paused():
                self.pickler.memo = {id(seed): (key, seed) for key, seed in enumerate(self._seeds)}

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(self._writer.names)

    def write(self, value: Any) -> Dump:
        first, start = self.pickler, self._file.tell()
        self._written.append(value)
        first.dump(value)
        if type(first) is Pickler and self._holds_nan(start):
            self._begin(_NanKeeper, first.namespace, first.with_globals, first.bases)
            self.pickler.needed, self.pickler.imports = first.needed, first.imports
            for each in self._written:
                self.pickler.dump(each)
        return self

    def _holds_nan(self, start: int) -> bool:
        return self._file.getvalue().find(_NAN, start) >= 0

    def write_globals(self, skip: Iterable[str] = ()) -> Dump:
        """Add what the functions met so far need, and what the functions in that need, and so on."""
        done, namespace = set(skip), self.pickler.namespace
        while part := {name: namespace[name] for name in self.pickler.needed if name not in done}:
            done.update(part)
            self.globals.update(part)
            self.write(part)
            self._parts += 1
        return self

    def finish(self, tracking: Iterable[Any] | None = None) -> tuple[Any, ...]:
        """Return the stored form. With `tracking`, the named values in it, `table` is made as well."""
        self._written.clear()
        tracked: list[int] | None = []
        if tracking is not None and self._file.tell() > _SMALL_STREAM:
            self.table, tracked = ObjectPairs.of_large_dump(self.pickler, self._first), None
        elif tracking is not None:
            self.table = ObjectPairs.of_dump(self.pickler, self._first, tracking)
            tracked = sorted(self.table.objects)
        with self._file.getbuffer() as view:
            stream = self._writer.store(view)
        self._file.close()
        pickler = self.pickler
        return tuple(
            Packed(stream, self._parts, self._writer.bundles(), pickler.buffers, pickler.sources, tracked)
        )


def copy_of(value: Any, kept: Sequence[Any] = (), twins: Sequence[Any] = ()) -> Any:
    """Copy a value as a trip to a job would. Each of `kept` is not copied, but replaced by its twin."""
    blobs, namespace = MemoryBlobs([]), main_namespace()
    dump = Dump(blobs, namespace, with_globals=False, paired=kept).write(value)
    return Loader(blobs, namespace).load(dump.finish(), twins)


class _Nowhere:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def trial(
    value: Any, namespace: dict[str, Any], sink: Sink | None = None, paired: Sequence[Any] = ()
) -> tuple[Pickler, int]:
    """Raise if the value cannot be pickled. Otherwise return the pickler and the stream's length."""
    file = _Nowhere()
    pickler = Pickler(file, sink or Sink(), namespace, with_globals=False)
    if paired:
        pickler.memo = {id(seed): (key, seed) for key, seed in enumerate(paired)}
    pickler.dump(value)
    return pickler, file.size


plain_dumps = cloudpickle.dumps  # for what is loaded with no Loader


def picklable(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """Return those that can be pickled. Their owner's own pickling would leave out all of them."""
    kept = []
    for name, value in attributes:
        with contextlib.suppress(*FAULTS):
            if isinstance(value, io.IOBase):
                continue
            if kind_of(type(value)) is Kind.OBJECT:
                cloudpickle.dumps(value)
            kept.append((name, value))
    return tuple(kept)
