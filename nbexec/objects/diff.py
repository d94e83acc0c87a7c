"""Finds which of the objects that a job was sent have changed, and makes a patch for each."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.objects.patches import Patch
from nbexec.objects.snapshot import Snapshots, identical, same
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import layout_of, memory_of
from nbexec.serialization.kinds import Snapshot, flat


@dataclass
class Changes:
    patches: dict[int, Patch] = field(default_factory=dict)  # by the object's id, as is the next
    replaced: dict[int, Any] = field(default_factory=dict)  # these have to travel whole
    nested: set[int] = field(default_factory=set)  # those among them that another object holds

    @property
    def ids(self) -> set[int]:
        return self.patches.keys() | self.replaced.keys()


class ChangeFinder:
    """Finds which paired objects some code changes.

    Make it before the code runs. It follows the `watched` objects, and the paired ones in them.
    """

    def __init__(self, paired: Sequence[Any], watched: Iterable[Any], namespace: dict[str, Any]) -> None:
        self._paired: Iterable[Any] = paired
        self._snapshots = Snapshots(paired, namespace)
        self._before: dict[int, tuple[Any, Snapshot]] = {}
        self._places: dict[int, tuple[Any, Any]] = {}  # of arrays, with the layout of their memory
        pending = list(watched)
        while pending:
            value = pending.pop()
            if id(value) not in self._before and id(value) in self._snapshots.positions:
                pending += self._note(value)

    def _note(self, value: Any) -> Sequence[Any]:
        """Take its state as the one to compare with. Return the paired objects that this stops at."""
        if (state := self._snapshots.of(value)) is None:
            return ()
        self._before[id(value)] = (value, state)
        if (adapter := adapter_of(type(value))).has_memory:
            self._places[id(value)] = adapter.place(value), _layout(value)
        return state.met

    def _moved(self, value: Any) -> bool:
        return id(value) in self._places and self._places[id(value)][0] != adapter_of(type(value)).place(
            value
        )

    def unmoved_arrays(self) -> list[Any]:
        """Return those that a view can be taken of on the other side, before any patch."""
        found = ((self._before[key][0], layout) for key, (_, layout) in self._places.items())
        return [value for value, layout in found if _layout(value) == layout and not self._moved(value)]

    def changes(self, *, in_place: bool) -> Changes:
        """Return the changes since the start.

        Unless `in_place`, a changed object is replaced, and so is everything that holds it.
        """
        now: dict[int, Snapshot] = {}
        changed = [value for value, _ in self._before.values() if self._differs(value, now)]
        return self._describe(changed, now, in_place=in_place)

    def differs(self, value: Any) -> bool:
        return id(value) in self._before and self._differs(value, {})

    def _differs(self, value: Any, now: dict[int, Snapshot]) -> bool:
        before = self._before[id(value)][1]
        now[id(value)] = after = self._snapshots.of(value) or before
        return self._moved(value) or not (same(before, after) or self._restless(value, before, after))

    def _describe(self, pending: list[Any], now: dict[int, Snapshot], *, in_place: bool) -> Changes:
        changes, holders = Changes(), None
        while pending:
            value = pending.pop()
            key = id(value)
            if key in changes.replaced or (isinstance(value, type) and not in_place):
                continue
            if self._snapshots.is_assembled(value):
                parts = self._snapshots.held_by(value, self._snapshots.of(value))
                pending += filter(self._snapshots.is_assembled, parts)
            elif in_place and (patch := self._patch(value, now.get(key), changes)):
                changes.patches[key] = patch
                continue
            changes.patches.pop(key, None)
            changes.replaced[key] = value
            holders = self._holders(now) if holders is None else holders
            if holders[key]:
                changes.nested.add(key)
            pending += holders[key]
        return changes

    def _restless(self, value: Any, before: Snapshot, after: Snapshot) -> bool:
        """Tell whether only its pickle differs.

        Some objects pickle differently every time. Their attributes have to tell.
        """
        if not before.attributes or same(after, self._snapshots.of(value) or after):
            return False
        return identical(flat(before.attributes), flat(after.attributes or {}))

    def _patch(self, value: Any, after: Snapshot | None, changes: Changes) -> Patch | None:
        if after is None:
            return None
        before = self._before[id(value)][1]
        new_args = any(id(part) in changes.replaced for part in after.met[: after.in_args])
        described = self._snapshots.patch(value, before, after, new_args=new_args, moved=self._moved(value))
        position = self._snapshots.positions[id(value)]
        return described and Patch(position, described[0], described[1], self._signature(value, before))

    def _signature(self, value: Any, before: Snapshot) -> str:
        return self._snapshots.signature(value, before)

    def _holders(self, now: dict[int, Snapshot]) -> dict[int, list[Any]]:
        holders = collections.defaultdict(list)
        for value in self._paired:
            for part in self._snapshots.held_by(value, now.get(id(value))):
                if part is not value:
                    holders[id(part)].append(value)
        return holders


def _layout(value: Any) -> Any:
    memory = memory_of(value)
    return None if memory is None else (layout_of(memory), memory.dtype)
