"""Everything that code can get at from some values: the objects they hold, and their functions' globals."""

from __future__ import annotations

import gc
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbexec.serialization import code, frames
from nbexec.serialization.arrays import state_of_tensor
from nbexec.serialization.kinds import ATOMS, Kind, is_frozen, kind_of, shared_objects

# Machinery that leads to the whole kernel, and holds nothing of the notebook's.
_MACHINERY = (
    "IPython.core",
    "ipykernel",
    "comm.",
    "zmq",
    "tornado",
    "asyncio",
    "logging",
    "nbexec.",
    "_pytest",
)
_MANY = 64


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
        self.classes: list[type] = []
        self.only_data = True
        self.again: dict[int, Any] | None = None  # if set, it gets what is met a second time

    def add_names(self, names: Iterable[str]) -> Reach:
        return self.add(self._look_up(names))

    def _look_up(self, names: Iterable[str]) -> list[Any]:
        new = set(names) - self.names
        self.names |= new
        values = self._values or {}
        return [values[name] for name in new if name in values and not self._hidden(name)]

    def add(self, values: Iterable[Any]) -> Reach:
        # Level by level, so that a million scalars are sorted out by C code.
        level = list(values)
        while level:
            kinds = {cls: kind_of(cls) for cls in set(map(type, level))}
            wanted = {cls for cls, kind in kinds.items() if kind is not Kind.CONSTANT}
            if tuple in wanted and len(level) > _MANY:
                tuples = level if len(kinds) == 1 else [value for value in level if type(value) is tuple]
                if set(map(type, itertools.chain.from_iterable(tuples))) <= ATOMS:
                    wanted.discard(tuple)
            following: list[Any] = []
            for value in (
                itertools.compress(level, map(wanted.__contains__, map(type, level))) if wanted else ()
            ):
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    following += self._open(value, kinds[type(value)])
                elif self.again is not None:
                    self.again[id(value)] = value
            level = following
        return self

    def _open(self, value: Any, kind: Kind) -> Iterable[Any]:
        cls = type(value)
        if kind is Kind.FUNCTION:
            return self._open_function(value)
        if kind is Kind.CLASS:
            if self._values is None or not code.by_value(value):
                return ()
            self.classes.append(value)
            return [*vars(value).values(), *value.__bases__, cls]
        if kind is Kind.HOLDER:
            return gc.get_referents(value)
        if kind is Kind.OBJECT:
            if self._shared is None:
                self._shared = shared_objects()
            if (
                cls is types.FrameType
                or id(value) in self._shared
                or str(cls.__module__).startswith(_MACHINERY)
            ):
                return ()
            if is_frozen(cls):
                return [cls, *(getattr(value, name, None) for name in cls.__dataclass_fields__)]
            self.only_data = False
        self.objects[id(value)] = value
        if kind is Kind.ARRAY:
            self.arrays.append(value)
            attributes = vars(value).values() if cls.__module__ == "__main__" and cls.__dictoffset__ else ()
            return [cls, *attributes, *(_objects_in(value) if value.dtype == object else ())]
        if kind is Kind.TENSOR:
            self.arrays.append(value)
            self.only_data = self.only_data and not value.requires_grad
            if value.is_leaf:
                return [cls, *state_of_tensor(value)]
            return [cls, *_leaves(value.grad_fn)]
        if kind is Kind.FRAME:
            return [cls, *itertools.chain.from_iterable(map(_objects_in, frames.objects_in(value)))]
        if kind is Kind.DATA:
            plain, held = self.only_data, Reach(self._namespace).add(gc.get_referents(value))
            self.objects |= held.objects
            self.arrays += held.arrays
            self.only_data = plain
            return ()
        return [value()] if cls is weakref.ref else gc.get_referents(value)

    def _open_function(self, function: types.FunctionType) -> Iterable[Any]:
        own = function.__globals__ is self._namespace
        if not own and not code.by_value(function):
            return ()
        held = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        held += vars(function).values()
        if not own or self._values is None:
            return held
        self.functions.append(function)
        reads, writes = code.global_names(function.__code__)
        self.writes |= writes
        return held + self._look_up(reads)


def _objects_in(array: Any) -> list[Any]:
    items = array.ravel().tolist()
    return [] if set(map(type, items)) <= ATOMS else items


def _leaves(node: Any) -> list[Any]:
    """The tensors that a backward pass from here would give gradients to."""
    found, pending, seen = [], [node], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(getattr(node, "variable", None))
            pending += [following for following, _ in node.next_functions]
    return found
