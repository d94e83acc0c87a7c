"""Remembers which changes to modules and settings a resident has, so that each is sent once.

Sending all of them with each job would undo what a cell that has not been merged yet has done there. And a
change that the kernel has taken back would stay.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.job_context import settings
from nbexec.job_context.standard_settings import Values
from nbexec.job_context.state.selection import Chosen
from nbexec.job_context.tracking.baseline import Extent
from nbexec.job_context.tracking.differences import RESET, Difference
from nbexec.objects.clock import equal
from nbexec.serialization.dumping import in_memory
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.owned import ABSENT, Place
from nbexec.serialization.pickling import plain_dumps
from nbexec.serialization.references import Refer
from nbexec.store import digest
from nbexec.system import private_names

_UNKNOWN = object()


class _Entry(NamedTuple):
    change: Difference  # without its values
    content: Any  # a digest, or None if it has to be sent again


def _key(change: Difference) -> tuple[Any, ...]:
    return change.place.address, change.value if change.how == "class" else change.step


def _entry(change: Difference) -> _Entry:
    value, bare = change.value, change._replace(value=None, old=None)
    if type(value) in ATOMS or value is ABSENT:
        return _Entry(bare, (change.how, digest(ascii(value).encode())))
    try:
        dump, pieces = in_memory(value, Refer.TO_ALL, reopens=True)
    except FAULTS:
        return _Entry(bare, None)
    return _Entry(bare, (change.how, digest(pickle.dumps(dump.finish())), *map(digest, pieces)))


class KnownState:
    """Tells what a resident has yet to be sent. Ask as often as a job is packed; `commit` at its submit."""

    def __init__(self, surroundings: Mapping[str, Values], fixed: Mapping[str, Iterable[str]]) -> None:
        """Start from a resident's first `surroundings`. Its own options decide the `fixed` keys."""
        self._changes: dict[tuple[Any, ...], _Entry] = {}
        self._settings: dict[str, Values] = {name: dict(values) for name, values in surroundings.items()}
        self._surroundings = {name: set(fixed.get(name, ())) for name in surroundings}
        self._packed: dict[str, bytes] = {}
        self._parcels: set[bytes] = set()
        self._everywhere: list[str] = []
        self._looked: dict[Any, Any] | None = None  # the environment, as the last job was sent it
        self._next: dict[str, Any] = {}

    def begin(self, everywhere: list[str]) -> None:
        """Begin a job. After a new `%%everywhere` cell all goes again, as that sets things as they were."""
        self._next = {}
        if everywhere != self._everywhere:
            self._everywhere = everywhere
            self.distrust()

    def distrust(self) -> None:
        self._changes = {key: entry._replace(content=None) for key, entry in self._changes.items()}
        self._packed = {}
        for name in self._settings.keys() - self._surroundings.keys():
            del self._settings[name]

    def commit(self) -> None:
        self._changes = self._next.get("changes", self._changes)
        self._looked = self._next.get("looked", self._looked)
        self._parcels.update(self._next.get("parcels", ()))
        self._packed |= self._next.get("packed", {})
        for name, values in self._next.get("settings", {}).items():
            self._settings.setdefault(name, {}).update(values)
        self._next = {}

    @property
    def has_builtins(self) -> bool:
        return any(change.place.root.package == "builtins" for change, _ in self._changes.values())

    @property
    def leaves(self) -> set[Place]:
        return {change.place for change, _ in self._changes.values() if change.place.is_leaf}

    def news(self, chosen: list[Chosen], found: Iterable[Difference], within: Extent) -> list[Chosen]:
        """Return the `chosen` changes that the resident lacks, and resets of those that the kernel took back.

        `found` are all the changes `within` these packages, whether or not they travel.
        """
        entries = [(_key(each.change), _entry(each.change), each) for each in chosen]
        present = {*map(_key, found), *(key for key, _, _ in entries)}
        undone = {
            key: change._replace(how=RESET)
            for key, (change, _) in self._changes.items()
            if key not in present and change.can_be_reset
            if within is None or change.place.root.package in within
        }
        kept = {key: entry for key, entry in self._changes.items() if key not in undone}
        self._next["changes"] = kept | {key: entry for key, entry, _ in entries}
        new = (
            each
            for key, entry, each in entries
            if entry.content is None or key not in kept or kept[key].content != entry.content
        )
        return [*(Chosen(change, set(), False, True) for change in undone.values()), *new]

    def new_parcels(self, parcels: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        new = [parcel for parcel in parcels if parcel[2] not in self._parcels]
        self._next["parcels"] = [parcel[2] for parcel in new]
        return new

    def new_settings(self, packed: dict[str, bytes]) -> dict[str, bytes]:
        self._next["packed"] = packed = {n: data for n, data in packed.items() if self._packed.get(n) != data}
        now = {name: pickle.loads(data) for name, data in packed.items()}
        looked = self._next["looked"] = dict(private_names.raw_environment())
        for name, fixed in self._surroundings.items():
            if name == "environment" and looked == self._looked:
                continue
            values = dict.fromkeys(self._settings[name]) | (settings.read(name) or self._settings[name])
            now[name] = {key: value for key, value in values.items() if key not in fixed}
        new = self._next["settings"] = {}
        for name, values in now.items():
            known = self._settings.get(name, {})
            if differing := {k: v for k, v in values.items() if not equal(known.get(k, _UNKNOWN), v)}:
                new[name] = differing
        return {name: plain_dumps(values) for name, values in new.items()}

    def note_own(self, parcels: Iterable[tuple[Any, ...]], changed: Iterable[tuple[str, str, bytes]]) -> None:
        """Note that the resident has these already, since they came from there."""
        self._parcels.update(parcel[2] for parcel in parcels)
        for name, key, data in changed:
            with contextlib.suppress(*FAULTS):
                self._packed.pop(name, None)
                self._looked = None
                self._settings.setdefault(name, {})[key] = pickle.loads(data)[1]

    @contextlib.contextmanager
    def following(self, look: Callable[[], Iterable[Chosen]]) -> Iterator[None]:
        """Note as known the resident's own changes, which the block makes here. `look()` gives all."""
        before = {_key(each.change): _entry(each.change) for each in look()}
        yield
        after = {_key(each.change): _entry(each.change) for each in look()}
        for key in before.keys() - after.keys():
            self._changes.pop(key, None)
        self._changes |= {k: e for k, e in after.items() if k not in before or before[k].content != e.content}
