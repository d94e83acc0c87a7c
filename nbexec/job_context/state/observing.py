"""Lists every change in this process's modules: since their import, or in a job since its cell began."""

from __future__ import annotations

import abc
import contextlib
import functools
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nbexec.job_context.state import applying
from nbexec.job_context.tracking import baseline, differences
from nbexec.job_context.tracking.baseline import Extent
from nbexec.job_context.tracking.differences import UNPATCHABLE, Difference
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects.snapshot import Snapshots, same, state_digest
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.kinds import FAULTS, Snapshot
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.owned import ENTRY, Origin, Place, Root
from nbexec.serialization.pickling import plain_dumps
from nbexec.serialization.references import Refer
from nbexec.system import private_names


def since_import(extent: Extent) -> list[Difference]:
    if extent is None:
        for root in list(tracker.baselines.users_roots):
            is_module = not root.name.startswith(owned.EVERYWHERE)
            if is_module and sys.modules.get(root.name) is not root.places[0].value:
                tracker.baselines.forget(owned.roots.pop(root.name))
        tracker.imports.add_unseen()
    found: list[Difference] = []
    for place, now in tracker.baselines.changed(extent).items():
        with contextlib.suppress(*FAULTS):
            found += differences.between(place, place.baseline, now)
    return [*found, *(registrations() if extent is None or owned.STANDARD in extent else ())]


def all_classes() -> list[type]:
    """Return every class of this process. A base's subclasses come in the order of their definition."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for cls in classes:
        below: list[type] = type.__subclasses__(cls)
        new = [each for each in below if id(each) not in seen]
        seen.update(map(id, new))
        classes += new
    return classes


def registrations() -> list[Difference]:
    """List the notebook's classes that are registered with an abstract one, which compiled code keeps."""
    return _registrations(abc.get_cache_token())


@functools.lru_cache(maxsize=1)
def _registrations(_token: object) -> list[Difference]:
    found = []
    for cls in all_classes():
        if issubclass(type(cls), abc.ABCMeta) and cls.__module__ != "__main__":
            for each in private_names.registered_with(cls):
                if each.__module__ == "__main__":
                    place = Place(
                        cls, Root(cls.__module__, Origin.STANDARD, 0), None, cls.__qualname__, ({}, None)
                    )
                    found.append(Difference(place, "class", None, ((), (), (each,))))
    return found


def leaves_of(roots: Iterable[Root]) -> Iterator[Place]:
    """Yield what these modules own besides containers and attributes, such as arrays."""
    for root in roots:
        leaves = (place for place in root.places if place.is_leaf and type(place.value) is not object)
        yield from (place for place in leaves if adapter_of(type(place.value)).can_change)


def copies_in(roots: Iterable[Root]) -> list[Difference]:
    """Return a change that sets each object of these modules that takes no patch, if it is still there."""
    there = (place for root in roots for place in root.copied if place.is_in_place())
    return [Difference(e.parent, ENTRY, e.step, e.value, e.value) for e in there if e.parent]


class Leaves:
    def __init__(self) -> None:
        self._snapshots = Snapshots([], main_namespace(), Refer.NEVER)
        self._before: dict[Place, tuple[Snapshot, Any, Any]] = {}
        self._copies: dict[Root, list[Any]] = {}  # their digests

    def _look(self, place: Place) -> Snapshot | None:
        found = self._snapshots.of(place.value)
        return None if found is None or found.filled == "unpicklable" else found

    def as_it_is(self, place: Place) -> Difference | None:
        """Return the change that makes the other side's object like this one."""
        now = self._look(place)
        return now and self._change(place, now, now, moved=False)

    def _change(self, place: Place, before: Snapshot, now: Snapshot, *, moved: bool) -> Difference | None:
        patch = self._snapshots.patch(place.value, before, now, new_args=False, moved=moved)
        if patch and not self._snapshots.is_assembled(place.value):
            return Difference(place, patch[0], None, patch[1])
        if place.root.name.startswith(owned.EVERYWHERE):  # its variables would keep the old object
            return Difference(place, UNPATCHABLE, None, None)
        if place.parent and place.is_in_place():
            return Difference(place.parent, ENTRY, place.step, _Copy(place.value), place.value)
        return None

    def watch(self, roots: list[Root]) -> None:
        self._copies |= {root: _digests(root) for root in roots}
        for place in leaves_of(roots):
            if found := self._look(place):
                self._before[place] = found, *_facts(place.value)

    def changes(self) -> Iterator[Difference]:
        for place, (before, *old) in self._before.items():
            now, (position, digest) = self._look(place) or before, _facts(place.value)
            is_unchanged = same(before, now) and [position, digest] == old
            if not is_unchanged and (change := self._change(place, before, now, moved=position != old[0])):
                yield change
        if any(_digests(root) != digests for root, digests in self._copies.items()):
            yield from copies_in(self._copies)  # all, since they may be tied to each other


def _digests(root: Root) -> list[Any]:
    return [state_digest(place.value) for place in root.copied]


def _facts(value: Any) -> tuple[Any, Any]:
    """Return what a snapshot lacks: the value's place, and a digest of a container's items."""
    return adapter_of(type(value)).place(value), isinstance(value, owned.CONTAINERS) and state_digest(value)


class _Copy:
    """Pickles as a copy of a module's object, where that itself would go as its address."""

    __module__ = "builtins"

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return pickle.loads, (plain_dumps(self._value),)


def note_starts(extent: Extent) -> None:
    """Note what has changed by now, which is not the next cell's doing."""
    for place, now in tracker.baselines.changed(extent).items():
        place.start, place.cls = now, type(place.value)


class CellWatch:
    """Finds what a job's cell changes from now on. Unless it `has_starts` already, it notes them."""

    def __init__(self, extent: Extent, *, has_starts: bool = False) -> None:
        self._extent, self._leaves = extent, Leaves()
        self._watched: set[Root] = set()
        self._registered = {(each.place.value, each.value) for each in registrations()}
        applying.rewind_generators()
        if not has_starts:
            note_starts(extent)
        self._watch_leaves()
        tracker.imports.listeners.append(self._watch_leaves)
        tracker.received.is_watched = True

    def _watch_leaves(self, importer: str | None = None) -> None:
        new = (
            [] if importer else [root for root in tracker.baselines.users_roots if root not in self._watched]
        )
        self._watched.update(new)
        self._leaves.watch(new)

    def changes(self) -> list[Difference]:
        found: list[Difference] = []
        for place, now in tracker.baselines.changed(self._extent).items():
            with contextlib.suppress(*FAULTS):
                found += differences.between(place, place.start or place.baseline, now)
        for change, digest, _ in (tracker.received.brought or {}).values():
            is_there = owned.entry(baseline.read(change.place), change.step or "") is change.value
            if is_there and digest and state_digest(change.value) != digest:
                found.append(change)
        found += [each for each in registrations() if (each.place.value, each.value) not in self._registered]
        return [*found, *self._leaves.changes()]

    def close(self) -> None:
        tracker.imports.listeners.remove(self._watch_leaves)
        tracker.received.is_watched = False
