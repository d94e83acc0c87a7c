"""Everything that code can get at from some values: the objects they hold, and their functions' globals."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nbexec.serialization import code, owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.instances import is_frozen
from nbexec.serialization.kinds import ATOMS, Adapter, Kind, shared_objects

# The objects of these packages lead to the whole kernel, and hold nothing of the notebook's.
_PACKAGES = "IPython.core ipykernel comm.base_comm zmq tornado asyncio logging nbexec _pytest"
_MACHINERY = tuple(f"{package}." for package in _PACKAGES.split())
_MANY = 64

R = TypeVar("R", bound="Reach")


@dataclass(eq=False)
class StandIn:
    """Takes the place of a value that is elsewhere, and has what that value leads to here."""

    objects_here: list[Any]
    read_globals: Sequence[str] = ()  # by the functions in it
    written_globals: Sequence[str] = ()
    is_data: bool = False  # the value changes only where code visibly writes to it
    types: Sequence[str] = ()  # of the objects in it, with their modules, as far as they are known


class Reach:
    """Notebook functions are those whose globals are `namespace`; their names are looked up in `values`.

    With no `values`, only what the values hold is followed: neither globals nor classes.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        values: Mapping[str, Any] | None = None,
        hidden: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._namespace = namespace
        self._values = values
        self._hidden = hidden
        self.seen: dict[int, Any] = {id(namespace): namespace}
        self._shared: Mapping[int, Any] | None = None
        self.names: set[str] = set()  # bound or not
        self.writes: set[str] = set()  # globals that the functions may set
        self.objects: dict[int, Any] = {}  # those that can change
        self.arrays: list[Any] = []
        self.functions: list[types.FunctionType] = []
        self.packages: set[str] = set()  # of the functions that travel by value, such as a library's wrappers
        self.classes: list[type] = []
        self.entries: dict[int, set[Any]] = {}  # by the id of each dict that is reached only in part
        self.outer: dict[
            int, Any
        ] = {}  # the tables whose parts are being listed, which may lead back to them
        self.only_data = True
        self.remote_types: set[str] = set()  # of the stand-ins
        self.met_again: dict[int, Any] | None = None  # filled only if a caller has set it

    def add_names(self: R, names: Iterable[str], entries: Mapping[str, list[Any]] | None = None) -> R:
        """Search from these names.

        The code uses only these `entries` of some dicts, unless it also gets at one in another way.
        """
        if not entries:
            return self.add(self._look_up(names))
        dicts = {name: (self._values or {})[name] for name in entries}
        self.add_names(name for name in names if name not in entries)
        self.add(dicts[name].get(key) for name, keys in entries.items() for key in keys)
        if len(set(map(id, dicts.values())) - self.seen.keys()) < len(dicts):
            return self.add_names(entries)
        self.entries = {id(dicts[name]): set(keys) for name, keys in entries.items()}
        self.names.update(entries)
        return self

    def _look_up(self, names: Iterable[str]) -> list[Any]:
        new = set(names) - self.names
        self.names |= new
        values = self._values or {}
        return [values[name] for name in new if name in values and not self._hidden(name)]

    def add(self: R, values: Iterable[Any]) -> R:
        # Level by level, so that a million scalars are sorted out by C code.
        level = list(values)
        while level:
            adapters = {cls: adapter_of(cls) for cls in set(map(type, level))}
            wanted = {cls for cls, adapter in adapters.items() if adapter.kind is not Kind.CONSTANT}
            if tuple in wanted and len(level) > _MANY:
                tuples = level if len(adapters) == 1 else [value for value in level if type(value) is tuple]
                if set(map(type, itertools.chain.from_iterable(tuples))) <= ATOMS:
                    wanted.discard(tuple)
            if not wanted:
                break
            following: list[Any] = []
            for value in itertools.compress(level, map(wanted.__contains__, map(type, level))):
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    following += self._open(value, adapters[type(value)])
                elif self.met_again is not None:
                    self.met_again[id(value)] = value
            level = following
        return self

    def _open(self, value: Any, adapter: Adapter) -> Iterable[Any]:
        cls, kind = type(value), adapter.kind
        if kind is Kind.FUNCTION:
            return self._open_function(value)
        if kind is Kind.CLASS:
            if self._values is None or not code.by_value(value):
                return ()
            self.classes.append(value)
            return [*vars(value).values(), *value.__bases__, cls]
        if cls is StandIn:
            self.only_data = self.only_data and value.is_data
            self.remote_types.update(value.types)
            self.writes.update(value.written_globals)
            return [*value.objects_here, *self._look_up(value.read_globals)]
        if kind is Kind.OBJECT:
            if self._shared is None:
                self._shared = shared_objects()
            is_machinery = cls is types.FrameType or f"{cls.__module__}.".startswith(_MACHINERY)
            if (is_machinery and not owned.is_users(cls.__module__)) or id(value) in self._shared:
                return ()
            if is_frozen(cls):
                return [cls, *(getattr(value, name, None) for name in cls.__dataclass_fields__)]
        if adapter.can_change:
            self.objects[id(value)] = value
            self.only_data = self.only_data and adapter.is_data(value)
        if adapter.has_memory:
            self.arrays.append(value)
        if not adapter.holds_only_data:
            return adapter.children(value)
        parts = Reach(self._namespace)
        parts.outer = {**self.outer, id(value): value}
        parts.seen |= parts.outer
        parts.add(adapter.children(value))
        self.objects |= parts.objects
        self.arrays += parts.arrays
        return ()

    def _open_function(self, function: types.FunctionType) -> Iterable[Any]:
        own = function.__globals__ is self._namespace
        if not own and not code.by_value(function):
            return ()
        self.packages.add(owned.package_of(function.__globals__.get("__name__")))
        held = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        held += vars(function).values()
        if not own or self._values is None:
            return held
        self.functions.append(function)
        reads, writes = code.global_names(function.__code__)
        self.writes |= writes
        return held + self._look_up(reads)
