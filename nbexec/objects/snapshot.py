"""The state of one object, apart from that of the known objects which it holds."""

from __future__ import annotations

import copyreg
import gc
import io
import marshal
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from nbexec.serialization import code
from nbexec.serialization.array_overlap import layout_of, memory_of
from nbexec.serialization.buffers import Hasher
from nbexec.serialization.instances import has_only_attributes, pickles_as
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, is_index, kind_of
from nbexec.serialization.pickling import Pickler
from nbexec.serialization.reducers import reducer_for

_UNPICKLABLE = "unpicklable"


class Snapshot(NamedTuple):
    """Two states are the same if their items are the same objects and their digests are equal."""

    items: Sequence[Any] = ()
    made: Any = None  # of what the object would be made from, if it has its own way of pickling
    filled: Any = None  # of the rest
    met: Sequence[Any] = ()  # the known objects that those digests stopped at; the first `in_args` in `made`
    in_args: int = 0
    attributes: Mapping[str, Any] | None = None

    def same(self, other: Snapshot) -> bool:
        return (self.made, self.filled) == (other.made, other.filled) and identical(self.items, other.items)


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _goes_by_value(value: Any) -> bool:
    """Which equal constants are one object differs between the sides."""
    cls = type(value)
    return kind_of(cls) is Kind.CONSTANT and cls is not object and not is_index(cls)


class _Signer(Pickler):
    positions: Mapping[int, int]
    met: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        position = self.positions.get(id(value))
        if position is None or _goes_by_value(value):
            return None
        self.met.append(value)
        return position


class Snapshots:
    """`known` are the objects that both sides have, in the same order."""

    def __init__(self, known: Sequence[Any], namespace: dict[str, Any]) -> None:
        self.positions = {id(value): position for position, value in enumerate(known)}
        self._namespace = namespace
        self._plain: dict[type, bool] = {}
        self._file = io.BytesIO()
        self.signer = _Signer(self._file, Hasher(), namespace, with_globals=False)
        self.signer.positions = self.positions

    def is_plain(self, cls: type) -> bool:
        """Whether an instance pickles as its `__dict__` and nothing else."""
        if cls not in self._plain:
            default = pickles_as(cls, object)
            default = default and cls not in copyreg.dispatch_table and not reducer_for(cls)
            default = default and has_only_attributes(cls)
            self._plain[cls] = default or cls is types.SimpleNamespace
        return self._plain[cls]

    def of(self, value: Any) -> Snapshot | None:
        """None for what cannot change."""
        cls = type(value)
        if cls is list or cls is set:
            return Snapshot(list(value))
        if cls is dict:
            return Snapshot(flat(value))
        kind = kind_of(cls)
        if kind is Kind.HOLDER or id(value) in self.signer.shared:
            return None
        if kind is Kind.CONSTANT and not is_index(cls):
            return None
        if cls is types.CellType:
            return Snapshot(code.cell_contents(value))
        if kind is Kind.FUNCTION:
            return Snapshot([value.__defaults__, *flat(vars(value))]) if code.by_value(value) else None
        if kind is Kind.CLASS:
            members = {k: v for k, v in vars(value).items() if k not in code.INCIDENTAL}
            return Snapshot(flat(members), attributes=members) if code.by_value(value) else None
        if kind is Kind.ARRAY and value.dtype == object and cls.__name__ == "ndarray":
            return Snapshot(value.ravel().tolist(), value.shape)
        if kind is Kind.OBJECT and self.is_plain(cls):
            return Snapshot([cls, *flat(vars(value))])
        return self._pickled(value, kind)

    def _pickled(self, value: Any, kind: Kind) -> Snapshot:
        attributes = dict(getattr(value, "__dict__", None) or {}) if kind is not Kind.FRAME else {}
        met = self.signer.met = []
        try:
            reduced = self.signer.reduce(value)
            if isinstance(reduced, str):
                return Snapshot()
            make, args, state, items, pairs = (*reduced, None, None, None)[:5]
            made, in_args = self._digest((make, args)), len(met)
            if type(state) is dict:
                state = dict(state)  # the object's own would be known on one side only
            filled = self._digest((state, tuple(items or ()), tuple(pairs or ())))
        except FAULTS:
            return Snapshot(filled=_UNPICKLABLE, attributes=attributes)
        return Snapshot((), made, filled, met, in_args, attributes)

    def _digest(self, value: Any) -> int:
        signer, file = self.signer, self._file
        file.seek(0)
        file.truncate()
        signer.clear_memo()
        signer.buffers.clear()
        signer.dump(value)
        return xxhash.xxh3_128_intdigest(file.getvalue() + repr(signer.buffers).encode())

    def signature(self, value: Any, state: Snapshot) -> str:
        """A digest of a state that the other side gets too, if its object is in that state."""
        items = self._portable(state.items)
        if type(value) is set:
            items = sorted(map(ascii, items))
        return xxhash.xxh3_128_hexdigest(marshal.dumps((items, state.made, state.filled), 2))

    def _portable(self, items: Iterable[Any]) -> list[Any]:
        if set(map(type, items)) <= ATOMS:
            return list(items)
        return [item if type(item) in ATOMS else self._stand_in(item) for item in items]

    def _stand_in(self, item: Any) -> Any:
        if type(item) is tuple:
            return self._portable(item)
        if _goes_by_value(item) and " at 0x" not in (text := repr(item)):
            return (text,)
        return (self.positions.get(id(item), -1),)

    def held_by(self, value: Any, state: Snapshot | None) -> Iterable[Any]:
        """The known objects that are directly in it, or in tuples in it that are not known."""
        if state is None:
            pending = gc.get_referents(value) if kind_of(type(value)) is Kind.HOLDER else []
        else:
            pending = [*state.items, *state.met]
        while pending:
            item = pending.pop()
            if id(item) in self.positions:
                yield item
            elif type(item) is tuple:
                pending += item


def layout(value: Any) -> Any:
    """Where an array's or tensor's elements are; it changes when that is resized or moved."""
    memory = memory_of(value)
    return None if memory is None else (layout_of(memory), memory.dtype)
