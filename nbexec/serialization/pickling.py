"""Decides how each object is pickled, and tries whether a value can be."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import io
import math
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle

from nbexec.serialization import (
    cell_sources,
    classes,
    clean_up,
    code,
    files,
    left_out,
    owned,
    references,
    standard_types,
)
from nbexec.serialization.adapters import adapter_of, kind_of, reduce_wrapper
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Counter, Ref, Sink
from nbexec.serialization.kinds import (
    ATOMS,
    FAULTS,
    FOLLOWS,
    NAN_HOMES,
    Adapter,
    Deferred,
    Kind,
    shared_objects,
)
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.references import Refer

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_DEEPEST = 20_000 if sys.version_info < (3, 12) else sys.maxsize  # for the usual stack of 8 MiB
# Loading calls these, so their globals cannot wait until it is over.
_HOOKS = frozenset(
    f"__{name}__"
    for name in ["setstate", "hash", "eq", "new", "init_subclass", "setitem", "setattr", "getattr"]
)


def within_the_stack(pickle_it: Callable[[Any], Any], value: Any) -> Any:
    """Pickle under a safe recursion limit. Before Python 3.12, one beyond the stack crashes pickle."""
    if (limit := sys.getrecursionlimit()) <= _DEEPEST:
        return pickle_it(value)
    sys.setrecursionlimit(_DEEPEST)
    try:
        return pickle_it(value)
    finally:
        sys.setrecursionlimit(limit)


class Pickler(cloudpickle.Pickler):
    """Pickles as cloudpickle does, but notebook functions keep one namespace, and buffers go to `sink`.

    `needed` collects the globals of the notebook functions met. Unless `with_globals` is set, they
    are taken to be on the other side already.
    """

    def __init__(
        self,
        file: Any,
        sink: Sink,
        namespace: dict[str, Any],
        *,
        with_globals: bool,
        refer: Refer = Refer.TO_SINGLETONS,
    ) -> None:
        self.buffers: list[Ref] = []
        buffers = self.buffers
        super().__init__(file, 5, lambda buffer: buffers.append(sink.put(buffer.raw())))
        self.sink, self._file = sink, file
        self._following: list[Deferred] = []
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
        self.refer = refer
        self.reopens = False  # locks are made anew and log files opened again, as a module's state needs
        self.addressed: dict[int, owned.Place] = {}  # what went as its address in a module
        self.cleaners: list[Any] = []
        self.types: dict[int, tuple[type, Adapter, bool]] = {}  # all that were met, and if each has `__del__`
        self.shared = shared_objects()
        self._picklable: dict[int, bool] = {}
        self._homes: dict[int, dict[str, Any]] = {}
        self._trial: tuple[Pickler, _Nowhere, Counter] | None = None
        measure = weakref.WeakMethod(self.measure)  # a cycle would keep all that it has met alive
        sink.measure, sink.is_view = lambda value: measure()(value), _is_view  # type: ignore[misc]

    def dump(self, value: Any) -> None:
        """Write a value, and after it what its objects' own pickling has left out."""
        self._following = []
        within_the_stack(super().dump, value)
        while following := self._following:
            self._following = []
            self._file.write(FOLLOWS)
            within_the_stack(super().dump, following)

    def reducer_override(self, value: Any, *, is_whole: bool = False) -> Any:
        key, cls = id(value), type(value)
        if key in self.shared:
            self.referred.add(self.shared[key][0])
            return code.rebuild_attribute, self.shared[key]
        if cls is Deferred:
            return value.reduce(self.sink, self.bases)
        if key in owned.places and (address := self.address(value)):
            return references.rebuild_owned, address
        if id(cls) not in self.types:
            self.types[id(cls)] = cls, adapter_of(cls), clean_up.has_destructor(cls)
        _, adapter, has_destructor = self.types[id(cls)]
        if adapter.kind is Kind.FUNCTION or adapter.kind is Kind.CLASS:
            return self._reduce_definition(value)
        self.only_data = self.only_data and adapter.is_data(value)
        self.holds_generator |= adapter.is_random_generator
        if adapter.kind is Kind.OBJECT and (special := self._reduce_object(value, cls)):
            return special
        if issubclass(cls, types.ModuleType | types.BuiltinFunctionType):
            if found := self._reduce_compiled(value):
                return found
            self.referred.add(str(value.__module__ if cls is types.BuiltinFunctionType else value.__name__))
            if cls is not types.ModuleType and sys.modules.get(name := value.__name__) is value:
                return importlib.import_module, (name,)  # it has put a facade in its own place
        reduced = adapter.reduce(value, self.sink, self.bases)
        if has_destructor or adapter.cleans_up:
            self.cleaners.append(value)
        if has_destructor:
            reduced = clean_up.reduce(
                value, reduced or self.sink.own_reduce(value), hashing=self.sink.hashing
            )
        if reduced and reduced[-1] is left_out.fill_left_out and not is_whole:
            reduced, later = left_out.split(value, reduced)
            self._following.append(later)
        return reduced or NotImplemented

    def address(self, value: Any) -> owned.Address | None:
        place = owned.places.get(id(value))
        if not (place and references.goes_as_address(place, self.refer, self._can_be_pickled)):
            return None
        self.addressed[id(value)], self.only_data = place, False
        needs = (name for name in sorted(place.root.needs) if is_sendable(name, self.namespace))
        self.needed.update(dict.fromkeys(needs))
        return references.address_of(place, hashing=self.sink.hashing)

    def is_the_process_own(self, value: Any) -> bool:
        """Tell whether the other side has one of its own, so that its changes are not the cell's to find."""
        if id(value) in self.shared or (id(value) in owned.places and self.address(value)):
            return True
        return bool(self.refer and kind_of(type(value)) is Kind.OBJECT and references.shared_namespace(value))

    def measure(self, value: Any) -> int:
        """Return the size of what a value adds to those measured before, or raise if it cannot be pickled."""
        if self._trial is None:
            file, counter = _Nowhere(), Counter()
            counter.is_a_trial = True
            self._trial = self.new_trial(file, counter), file, counter
        trial, file, counter = self._trial
        before, self._trial = file.size + counter.size, None  # after a failure, its memo is of no use
        trial.dump(value)
        self._trial = trial, file, counter
        return file.size + counter.size - before

    def new_trial(self, file: Any, sink: Sink) -> Pickler:
        return ThoroughPickler(file, sink, self.namespace, with_globals=False, refer=self.refer)

    def _can_be_pickled(self, value: Any) -> bool:
        if id(value) not in self._picklable:
            self._picklable[id(value)] = False
            with contextlib.suppress(*FAULTS):
                Pickler(_Nowhere(), Sink(), self.namespace, with_globals=False, refer=Refer.NEVER).dump(value)
                self._picklable[id(value)] = True
        return self._picklable[id(value)]

    def _reduce_object(self, value: Any, cls: type) -> Any:
        if self.refer and (place := references.shared_namespace(value)):
            self.addressed[id(place.value)] = place
            new, fill = copyreg.__newobj__, references.fill_shared_namespace  # type: ignore[attr-defined]
            return new, (cls,), references.address_of(place, hashing=self.sink.hashing), None, None, fill
        if self.reopens and cls in _LOCKS:
            return getattr(threading, _LOCKS[cls]), ()
        return files.reduce_log(value) if self.reopens and files.is_log(value) else None

    def _reduce_definition(self, value: Any) -> Any:
        if isinstance(value, type) and (special := adapter_of(type(value)).reduce(value, self.sink, None)):
            self._need_names_of(value)
            return special
        if not code.by_value(value):
            if not code.is_rebuilder(value):
                self.referred.add(value.__module__)
            return super().reducer_override(value) if isinstance(value, type) else NotImplemented
        if found := self._reduce_compiled(value):
            return found
        module, name = value.__module__, value.__qualname__
        if type(value) is types.FunctionType and "." not in name and owned.as_imported(module, name) is value:
            self.referred.add(module)  # something else has taken its place
            return references.rebuild_owned, (module, (name,))
        self._need_names_of(value)
        if typing.is_typeddict(value):  # its metaclass takes no part in cloudpickle's way
            return standard_types.reduce_typed_dict(value)
        self.definitions.append(value)
        if isinstance(value, type):
            return classes.reduce_class(value)
        return reduce_wrapper(value) or self._reduce_function(value)

    def _reduce_compiled(self, value: Any) -> Any:
        if address := references.compiled_address(value):
            self.referred.add(address[0])
        return address and (references.rebuild_owned, address)

    def _need_names_of(self, definition: Any) -> None:
        """Send the names by which plain pickle finds a class, and those that its type hints look up."""
        namespace, outermost = self.namespace, definition.__qualname__.partition(".")[0]
        if definition.__module__ == "__main__":
            names = {name for name in classes.names_in_annotations(definition) if name in namespace}
            self.needed.update((name, None) for name in sorted(names) if _is_type(namespace[name]))
            is_nested = "<" not in definition.__qualname__ and isinstance(namespace.get(outermost), type)
            if namespace.get(outermost) is definition or (is_nested and "." in definition.__qualname__):
                self.needed[outermost] = None

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        self.imports.update(code.imports_in(function.__code__))
        filename, home = function.__code__.co_filename, function.__globals__
        if filename not in self.sources:
            self.sources |= cell_sources.of(filename)
        names = sorted(name for name in code.global_names(function.__code__)[0] if is_sendable(name, home))
        hints = classes.annotations_of(function)
        if home is not self.namespace:
            self.referred.add(str(home.get("__name__")))
            if id(home) not in self._homes:
                keys = ("__name__", "__package__", "__file__")
                self._homes[id(home)] = {key: home[key] for key in keys if key in home}
            return code.reduce_function(function, self._homes[id(home)], {n: home[n] for n in names}, hints)
        self.needed.update(dict.fromkeys(names))
        # Other values follow in pickles of their own: one might be an instance of a class that is half built.
        hook, early = function.__name__ in _HOOKS, {}
        if self.with_globals or hook:
            early = {
                name: home[name]
                for name in names
                if _is_light(home[name]) or (hook and self.with_globals and _is_library_type(home[name]))
            }
        return code.reduce_function(function, None, early, hints)

    def reduce(self, value: Any) -> Any:
        """Return what this object pickles as: a tuple as from `__reduce_ex__`, or a global's name."""
        reduced = self.reducer_override(value, is_whole=True)
        if reduced is not NotImplemented:
            return reduced
        if kind_of(type(value)) in (Kind.CLASS, Kind.FUNCTION):
            return f"{value.__module__}.{value.__qualname__}"
        return self.sink.own_reduce(value)


class ThoroughPickler(Pickler):
    """Pickles slowly, and so keeps the identity of what pickle never asks about.

    `x is np.nan` and `np.nan in xs` hold only for that very object. A module's dict must stay its own.
    """

    @functools.cached_property
    def nans(self) -> dict[int, int]:
        return {id(sys.modules[name].nan): n for n, name in enumerate(NAN_HOMES) if name in sys.modules}

    def persistent_id(self, value: Any) -> Any:
        if id(value) in owned.places and type(value) in (dict, list, set):
            return self.address(value)
        return self.nans.get(id(value))


def _is_view(value: Any) -> bool:
    """Tell whether it is part of another array. One that has only been loaded has a base of its own size."""
    adapter = adapter_of(type(value))
    base = adapter.base(value) if adapter.has_memory else None
    return base is not None and (getattr(base, "shape", None) != value.shape or sys.getrefcount(base) > 3)


def _is_type(value: Any) -> bool:
    return issubclass(type(value), type | types.ModuleType) or type(value).__module__ in ("typing", "types")


def _is_light(value: Any) -> bool:
    if type(value) in ATOMS:
        return sys.getsizeof(value) < 1000
    return isinstance(value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type)


def _is_library_type(value: Any) -> bool:
    return type(value).__module__ != "__main__"


class TooLarge(Exception):
    """A trial has reached its limit."""


class _Nowhere:
    def __init__(self, limit: float = math.inf) -> None:
        self.size, self._limit = 0, limit

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > self._limit:
            raise TooLarge


def trial(
    value: Any,
    namespace: dict[str, Any],
    sink: Sink | None = None,
    paired: Sequence[Any] = (),
    limit: float = math.inf,
    bases: Memory | None = None,
) -> tuple[Pickler, int]:
    """Raise if the value cannot be pickled. Otherwise return the pickler and the stream's length."""
    file = _Nowhere(limit)
    cls = ThoroughPickler if any(name.startswith(owned.EVERYWHERE) for name in owned.roots) else Pickler
    pickler = cls(file, sink or Sink(), namespace, with_globals=False)
    pickler.bases = bases
    if paired:
        pickler.memo = {id(seed): (key, seed) for key, seed in enumerate(paired)}
    pickler.dump(value)
    return pickler, file.size


plain_dumps = functools.partial(within_the_stack, cloudpickle.dumps)  # for what is loaded with no Loader


def picklable(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """Return those that can be pickled. Their owner's own pickling would leave out all of them."""
    kept = []
    for name, value in attributes:
        with contextlib.suppress(*FAULTS):
            if isinstance(value, io.IOBase):
                continue
            if kind_of(type(value)) is Kind.OBJECT:
                plain_dumps(value)
            kept.append((name, value))
    return tuple(kept)
