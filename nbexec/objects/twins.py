"""Keeps objects paired across any number of messages. A kernel and its resident each have one `Twins`.

Both know a pair by one key. Each remembers the state that the other side has, and so can tell what to send.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from nbexec.objects import garbage
from nbexec.objects.diff import ChangeFinder, Changes
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization import code, owned
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.array_overlap import Memory, memory_of
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import Deferred, Kind, Snapshot, shared_objects
from nbexec.serialization.loading import Packed
from nbexec.serialization.object_pairs import ObjectPairs

_ELSEWHERE = ("elsewhere",)  # a place that no array has, so that one which is given it counts as moved
#: What `Twins.describe_state` gives: a snapshot's `made`, its attributes' names, and whether it has moved.
StoredState = tuple[Any, tuple[str, ...] | None, bool]
#: It is given the paired objects that it may refer to, the patches, and the replacements by position.
MakeDump = Callable[[list[Any], list[tuple[Any, ...]], dict[int, Any]], Dump]


class Written(NamedTuple):
    seeds: list[int]  # the keys of the pairs that it may refer to
    packed: tuple[Any, ...]
    blobs: tuple[str, ...]
    new: dict[int, Any]  # the objects that it brings, by their memo keys


def first_key(number: int, *, is_answer: bool) -> int:
    """Return what is added to the memo keys of an update, or of the answer to it, to make pairs' keys."""
    return (2 * number + is_answer) << 32


def first_key_of_table(name: str) -> int:
    """Return the same for a table of another job's result, which both sides have loaded."""
    return (1 << 64 | xxhash.xxh3_64_intdigest(name.encode())) << 32


class Twins(ChangeFinder):
    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__((), (), namespace)
        self._namespace = namespace
        self.objects: dict[int, Any] = {}
        self.keys: dict[int, int] = {}  # by id. An object may also have older keys in `objects`.
        self._paired = self.objects.values()
        self._skipped: Container[int] = ()

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """Give one look its own snapshots, since those keep what they meet."""
        self._snapshots = Snapshots(self.keys, self._namespace)
        try:
            yield
        finally:
            del self._snapshots

    def add(self, first: int, new: Mapping[int, Any], changed: Iterable[Any] = ()) -> None:
        """Note that the other side has the `new` objects, and the present state of the `changed` ones."""
        for key, value in new.items():
            self.objects[first + key], self.keys[id(value)] = value, first + key
        if values := [*new.values(), *changed]:
            with self._looking():
                for value in values:
                    if id(value) in self.keys:
                        self._note(value)

    def add_loaded(self, tables: Mapping[str, ObjectPairs], changed: Iterable[Any]) -> list[int]:
        """Pair the objects that both sides have loaded from one result, and return their keys."""
        new = {
            first_key_of_table(name) + key: value
            for name, table in tables.items()
            for key, value in table.objects.items()
        }
        shared = shared_objects()
        copies = {
            key: each
            for key, each in new.items()
            if _is_copied(each) and id(each) not in owned.places and id(each) not in shared
        }
        self.objects |= new  # a message may refer to the others too
        self.add(0, copies, changed)
        return list(new)

    def distrust(self, values: Iterable[Any]) -> None:
        """Have these count as changed, since the other side may have them in any state."""
        for value in values:
            if id(value) in self._before:
                self.restore_state(value, (_ELSEWHERE, self.describe_state(value)[1], False))

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            if key in self.objects and self.keys.get(id(value := self.objects.pop(key))) == key:
                self.unpair(value)

    def unpair(self, value: Any) -> None:
        """Have it count as new. Its key still leads to it, for messages that are under way."""
        self.keys.pop(id(value), None)
        self._before.pop(id(value), None)
        self._places.pop(id(value), None)

    def unused(self) -> list[int]:
        """Return the keys of the objects that nothing but this table holds."""
        states = (state for _, state in self._before.values())
        parts = [part for state in states for part in (state, state.items, state.met, state.attributes)]
        dead = garbage.held_only_by(self.objects, [*self._before.values(), *filter(None, parts)])
        return [key for key, value in self.objects.items() if id(value) in dead or id(value) not in self.keys]

    # Changes

    def differs(self, value: Any) -> bool:
        with self._looking():
            return super().differs(value)

    def changes_among(
        self, values: Iterable[Any], *, skip: Container[int] = (), known: Iterable[Any] = ()
    ) -> Changes:
        """Return the changes to these objects.

        Those that are `known` to have changed are not compared. None of `skip` is looked at or patched.
        """
        with self._looking():
            known = [value for value in known if id(value) in self._before]
            now = {id(v): self._snapshots.of(v) or self._before[id(v)][1] for v in known}
            others = (v for v in values if id(v) in self._before and id(v) not in skip and id(v) not in now)
            self._skipped = skip
            return self._describe([*known, *(v for v in others if self._differs(v, now))], now, in_place=True)

    def _holders(self, now: dict[int, Snapshot]) -> dict[int, list[Any]]:
        holders = super()._holders({key: state for key, (_, state) in self._before.items()} | now)
        for values in holders.values():
            values[:] = [each for each in values if id(each) in self.keys and id(each) not in self._skipped]
        return holders

    def _patch(self, value: Any, after: Snapshot | None, changes: Changes) -> Any:
        return super()._patch(value, after or self._snapshots.of(value), changes)

    def _moved(self, value: Any) -> bool:
        return self._places.get(id(value), [None])[0] is _ELSEWHERE or super()._moved(value)

    def _signature(self, value: Any, before: Snapshot) -> str:
        return ""  # the kernel has the state itself to compare with

    def arrays(self) -> list[Any]:
        return [self._before[key][0] for key in self._places]

    def make_views(self, bases: Iterable[Any], skip: Container[int] = ()) -> list[Any]:
        """Return the arrays that went ahead of these `bases` as copies, and must go again as views."""
        if not (self._places and (bases := [each for each in bases if id(each) not in self.keys])):
            return []
        arrays = [each for each in self.arrays() if id(each) not in skip and memory_of(each) is not None]
        memory = Memory([*arrays, *bases])
        found = ((each, memory.base_of(each, memory_of(each))) for each in arrays)
        views = [each for each, base in found if base and id(base[0]) not in self.keys]
        self._places |= {id(each): (_ELSEWHERE, None) for each in views}
        return views

    def states_of(self, ids: Iterable[int]) -> Callable[[], None]:
        """Return a function that makes these states the other side's again."""
        before = {key: self._before[key] for key in ids if key in self._before}
        places = {key: self._places[key] for key in before if key in self._places}
        keys = {key: self.keys[key] for key in ids if key in self.keys}

        def restore() -> None:
            self._before |= before
            self._places |= places
            self.keys |= keys

        return restore

    def describe_state(self, value: Any) -> StoredState:
        """Return what a patch needs to know of the other side's state, for a process that has a copy."""
        state = self._before[id(value)][1]
        return state.made, state.attributes and tuple(state.attributes), self._moved(value)  # type: ignore[return-value]

    def restore_state(self, value: Any, stored: StoredState) -> None:
        made, names, moved = stored
        self._before[id(value)] = (
            value,
            Snapshot(made=made, attributes=dict.fromkeys(names or (), _ELSEWHERE)),
        )
        if moved:
            self._places[id(value)] = _ELSEWHERE, None

    # Messages

    def write(self, dump: MakeDump, changes: Changes, likely: Iterable[Any], roots: Sequence[Any]) -> Written:
        """Pickle a message, which uses up the patches. Call `add` once the other side is sure to get it.

        `likely` are most of the paired objects that it refers to, and `roots` are its named values.
        """
        whole = changes.replaced
        targets = (self._before[key][0] for key in changes.patches)
        seeds = {id(v): v for v in (*targets, *likely) if id(v) in self.keys and id(v) not in whole}
        while True:
            # The patched ones come first. What travels whole gives up its place to a stand-in.
            written = dump(
                [*seeds.values(), *(object() for _ in whole)],
                [(position, *patch[1:]) for position, patch in enumerate(changes.patches.values())],
                dict(enumerate(whole.values(), len(seeds))),
            )
            met = written.pickler.memo.copy()
            missed = [
                met[key][1] for key in (met.keys() - seeds.keys()) & self.keys.keys() if key not in whole
            ]
            if all(map(_goes_as_equal, missed)):
                break
            seeds |= {id(each): each for each in missed}
        changes.patches.clear()  # so that what they hold counts as made for the occasion
        del met, missed
        by_address = {*written.pickler.addressed, *written.pickler.shared}
        packed = Packed(*written.finish(roots))
        new = written.table.objects
        namespaces = {id(owned.namespace_of(each)) for each in new.values()} - set(map(id, roots))
        new = {
            key: each
            for key, each in new.items()
            if id(each) not in by_address and id(each) not in namespaces and _is_copied(each)
        }
        keys = [self.keys[key] for key in (*seeds, *whole)]
        return Written(keys, tuple(packed._replace(tracked=sorted(new))), written.blobs, new)


def _goes_as_equal(value: Any) -> bool:
    """Tell whether an equal copy will do.

    Many values share such an object, as arrays do their dtype, so it is not worth pickling them again.
    """
    return (
        not adapter_of(type(value)).can_change
        and kind_of(type(value)) is Kind.CONSTANT
        and type(value) is not object
    )


def _is_copied(value: Any) -> bool:
    """Tell whether pickling copies it. Each side has its own modules, with their functions and classes."""
    if kind_of(type(value)) in (Kind.CLASS, Kind.FUNCTION):
        return code.by_value(value)
    if type(value) is types.BuiltinFunctionType:
        return not isinstance(value.__self__, types.ModuleType | None)
    return not issubclass(type(value), Deferred | types.ModuleType | types.CodeType)
