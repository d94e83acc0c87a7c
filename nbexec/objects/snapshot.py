"""Tells whether an object has changed: by itself (`Snapshots`), or with its parts (`state_digest`)."""

from __future__ import annotations

import io
import marshal
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.buffers import Hasher, Ref, Sink
from nbexec.serialization.kinds import ATOMS, FAULTS, Comparison, Kind, Snapshot
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.pickling import Pickler
from nbexec.serialization.references import Refer


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def same(first: Snapshot, second: Snapshot) -> bool:
    return (first.made, first.filled) == (second.made, second.filled) and identical(first.items, second.items)


def _goes_by_value(value: Any) -> bool:
    """Which equal constants are one object differs between the sides."""
    adapter = adapter_of(type(value))
    return adapter.kind is Kind.CONSTANT and not adapter.can_change and type(value) is not object


class _Signer(Pickler):
    positions: Mapping[int, int]
    met: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        position = self.positions.get(id(value))
        if position is None or _goes_by_value(value):
            return None
        self.met.append(value)
        return position

    def measure(self, value: Any) -> int:
        """Measure only what is new in it. The paired objects have travelled, and may change between looks."""
        self._trial = None
        return super().measure(value)

    def new_trial(self, file: Any, sink: Sink) -> Pickler:
        trial = _Signer(file, sink, self.namespace, with_globals=False, refer=self.refer)
        trial.positions, trial.met = self.positions, []
        return trial


class Snapshots:
    """Takes the states of objects, to compare later.

    `paired` are the objects that both sides have, in the same order, or their positions by their ids.
    """

    def __init__(
        self, paired: Sequence[Any] | dict[int, int], namespace: dict[str, Any], refer: Refer = Refer.TO_NAMED
    ) -> None:
        self.positions = paired if isinstance(paired, dict) else {id(v): at for at, v in enumerate(paired)}
        self._file = io.BytesIO()
        self.signer = _Signer(self._file, Hasher(), namespace, with_globals=False, refer=refer)
        self.signer.positions = self.positions

    def of(self, value: Any) -> Snapshot | None:
        adapter = adapter_of(type(value))
        if not adapter.can_change or self.signer.is_the_process_own(value):
            return None
        return adapter.snapshot(value) or self._pickled(value, adapter.attributes(value))

    def patch(self, value: Any, before: Snapshot, after: Snapshot, *, new_args: bool, moved: bool) -> Any:
        """Ask the value's adapter for a patch. With `new_args`, a part that it is made from is replaced."""
        removed = tuple(name for name in before.attributes or () if name not in (after.attributes or ()))
        old = before.attributes or {}
        rebound = tuple(
            name for name, each in (after.attributes or {}).items() if old.get(name, old) is not each
        )
        change = Comparison(
            self.signer.reduce,
            before.made == after.made and not new_args,
            removed,
            moved,
            rebound,
            self.signer.sink,
        )
        return adapter_of(type(value)).patch(value, change)

    def is_assembled(self, value: Any) -> bool:
        return adapter_of(type(value)).is_assembled(value, self.signer.sink)

    def can_only_be_replaced(self, value: Any) -> bool:
        """Tell whether a value can be pickled, but no patch would make another one like it."""
        if (now := self.of(value)) is None or now.filled in (None, "unpicklable"):
            return False
        if self.is_assembled(value) or not (
            patch := self.patch(value, now, now, new_args=False, moved=False)
        ):
            return True
        # All its state is in the arguments that it is made from. Code and hashable values have none.
        is_stateless = patch[0] == "state" and patch[1][0] is None
        return is_stateless and not callable(value) and type(value).__hash__ in (None, object.__hash__)

    def _pickled(self, value: Any, attributes: dict[str, Any]) -> Snapshot:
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
            return Snapshot(filled="unpicklable", attributes=attributes)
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
        """Return a digest that the other side gets too, if its twin is in this state."""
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
        """Yield the paired objects that are directly in it, or in its unpaired tuples."""
        if state is None:
            adapter = adapter_of(type(value))
            pending = list(adapter.children(value)) if adapter.kind is Kind.HOLDER else []
        else:
            pending = [*state.items, *state.met]
        while pending:
            item = pending.pop()
            if id(item) in self.positions:
                yield item
            elif type(item) is tuple:
                pending += item


class _Meter(Hasher):
    """The file and the sink of a pickler. Raw memory counts for little, since it hashes quickly."""

    def __init__(self, most: float) -> None:
        self.hash, self.size, self._most = xxhash.xxh3_128(), 0, most

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._most:
            raise OverflowError

    def write(self, data: Any) -> None:
        self._count(memoryview(data).nbytes)
        self.hash.update(data)

    def put(self, buffer: Any) -> Ref:
        self._count(memoryview(buffer).nbytes >> 6)
        self.hash.update(str(name := super().put(buffer)).encode())
        return name


def state_digest(value: Any, most: float = float("inf")) -> tuple[int, int] | None:
    """Return a number that changes when this very object does, and its cost in bytes.

    Return None if it cannot be pickled, or would cost more than `most`.
    """
    meter = _Meter(most)
    try:
        Pickler(meter, meter, main_namespace(), with_globals=False).dump(value)
    except FAULTS:
        return None
    return meter.hash.intdigest(), meter.size
