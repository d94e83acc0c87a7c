"""Reads the result of a cell's job or sweep from the store: its first part, and a manifest of the others."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbexec.cells import loaded_result
from nbexec.cells.loaded_result import CANONICAL, LoadedResult, Tables
from nbexec.cells.messages import OWN, CellResult, PackedPart
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder, gaps
from nbexec.store.sync import left
from nbexec.system.units import first_few

_MOST_NAMED = 10
Address = tuple[str, int]  # the name of a table, and a key in it


@dataclass(eq=False)
class Part:
    """Some of a result, which can be loaded without the rest. A sweep's has that part of each item."""

    key: str
    folders: Sequence[JobFolder]
    is_sweep: bool
    items: dict[JobFolder, PackedPart]

    def __post_init__(self) -> None:
        packed, first = self.items.values(), self.folders[0].id
        self.id = f"{first}/{self.key}"
        self.names = {name for each in packed for name in each.names}
        self.changed = {name for each in packed for name in each.changed}
        self.reads = {name for each in packed for name in each.reads}
        self.writes = {name for each in packed for name in each.writes}
        self.types = {name for each in packed for name in each.types}
        self.size = sum(each.size for each in packed)
        self.is_data = all(each.is_data for each in packed)
        self.type = "list" if self.is_sweep else next(iter(packed)).type
        own = {
            table for each in packed for table, _ in each.referred_addresses() if table.startswith(f"{OWN}/")
        }
        #: The ids of the parts that must be loaded before it.
        self.needs = {*(part for each in packed for part in each.needs or ()), *(first + t[1:] for t in own)}
        #: The names of the tables that loading it makes.
        self.tables = {f"{folder.id}/{self.key}" for folder in self.items}
        self.tables |= {f"{_early(self.folders)}/{name}" for name in self.names if self.is_sweep}

    def referred(self) -> Iterator[Address]:
        """Yield the objects that it holds or changes, and does not bring itself."""
        if self.is_sweep:
            yield _early(self.folders), 0
        for folder, packed in self.items.items():
            for table, key in packed.referred_addresses():
                yield loaded_result.table_name(table, folder), key

    def objects_in(self, tables: Tables) -> dict[Address, Any]:
        """Return those of the objects that it refers to which these tables have."""
        present = ((table, key) for table, key in self.referred() if table in tables)
        return {(t, key): tables[t].objects[key] for t, key in present if key in tables[t].objects}

    def targets(self) -> list[Address]:
        """Return the objects that it changes."""
        return [address for each in self.items.values() for address in each.addresses(each.targets)]

    def absent_blobs(self) -> list[str]:
        """Return those of its blobs that are still on another machine."""
        found = []
        for folder, packed in self.items.items():
            if packed.blobs is None:
                found += left.values_of(folder)
            elif folder.record.replica.host:
                found += (name for name in packed.blobs if not os.path.exists(folder.store.blobs.path(name)))
        return found

    def load(self, tables: Tables, loader: Callable[[], Loader]) -> LoadedResult:
        """Load it. `tables` has the objects that it refers to."""
        loaded = {
            folder: loaded_result.load_contents(packed, folder, f"/{self.key}", tables, loader())
            for folder, packed in self.items.items()
        }
        if not self.is_sweep:
            return loaded[self.folders[0]]
        items = [loaded.get(folder) or LoadedResult() for folder in self.folders]
        for item, early in zip(items, tables[_early(self.folders)].objects[0], strict=True):
            item.values |= {name: early[name] for name in self.names & early.keys()}
        return _gather(items, self.folders)


class StoredResult:
    def __init__(self, folders: Sequence[JobFolder], *, sweep: bool = False) -> None:
        self.folders, self._is_sweep = folders, sweep

    @functools.cached_property
    def messages(self) -> dict[JobFolder, CellResult]:
        """Return the message of each job that left a result."""
        payloads = ((folder, folder.read_result()) for folder in self.folders)
        return {folder: CellResult.loads(payload.data) for folder, payload in payloads if payload}

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Return its parts, in an order in which they can be loaded."""
        found: dict[str, dict[JobFolder, PackedPart]] = {}
        for folder, message in self.messages.items():
            for packed in map(PackedPart.from_dict, message.parts):
                found.setdefault(packed.key, {})[folder] = packed
        keys = sorted(found) if self._is_sweep else found
        return [Part(key, self.folders, self._is_sweep, found[key]) for key in keys]

    def needs(self, part: str) -> bool:
        """Tell whether its first part builds on this part of an upstream job's."""
        return any(each.needs is None or part in each.needs for each in self.messages.values())

    @property
    def stands_alone(self) -> bool:
        """Tell whether all of it can be loaded without the job's inputs."""
        for message in self.messages.values():
            for each in (message, *map(PackedPart.from_dict, message.parts)):
                if each.reads or not all(table.startswith(OWN) for table, _ in each.referred_addresses()):
                    return False
        return True

    def load(self, tables: Tables, loader: Callable[[], Loader], *, portable: bool = False) -> LoadedResult:
        """Load the first part, which is mostly all. `tables` has the objects that it may refer to.

        With `portable`, those are equal to the job's inputs, and listed in the table `CANONICAL`.
        """
        loaded, sources = {}, dict(tables)
        for folder, message in self.messages.items():
            own = tables
            if (portable or folder.record.cached_from) and message.portable:
                own = _translated(message, tables[CANONICAL])
                sources |= own
            loaded[folder] = loaded_result.load(message, folder, own, loader())
        items = [loaded.get(folder) or LoadedResult() for folder in self.folders]
        if self._is_sweep:
            # A name that is large in any item waits in all of them.
            waiting = {name for part in self.parts for name in part.names}
            early = [{name: item.values.pop(name) for name in waiting & item.values.keys()} for item in items]
            result = _gather(items, self.folders, _unreached(self.folders) - waiting)
            result.tables |= {_early(self.folders): ObjectPairs({0: early})} if waiting else {}
        else:
            result = items[0]
        result.parts, result.sources = self.parts, sources | result.tables
        return result


def with_parts(result: LoadedResult, parts: Iterable[Part], loader: Callable[[], Loader]) -> LoadedResult:
    """Load these of a result's parts too, and those that they need."""
    wanted = {part.id for part in parts}
    for part in reversed(result.parts):
        wanted |= part.needs if part.id in wanted else set()
    for part in [part for part in result.parts if part.id in wanted]:
        result = result.followed_by(part.load(result.sources, loader))
    result.parts = [part for part in result.parts if part.id not in wanted]
    return result


def _early(folders: Sequence[JobFolder]) -> str:
    """Name the table of a sweep's small values that wait for its parts. Its lists' tables are below that."""
    return f"{folders[0].id}/early"


def _translated(message: CellResult, canonical: ObjectPairs) -> dict[str, ObjectPairs]:
    """Put equal inputs in the places that the job's own had."""
    objects = map(canonical.objects.get, message.portable or ())
    return {table: ObjectPairs(dict(zip(keys, objects, strict=False))) for table, keys in message.paired}


def _unreached(folders: Sequence[JobFolder]) -> set[str]:
    """Return the names that a sweep was to set, if it goes on though no item has succeeded."""
    return set(folders[0].record.meta.sets) if all(folder.is_gap for folder in folders) else set()


def _gather(
    items: Sequence[LoadedResult], folders: Sequence[JobFolder], more: Iterable[str] = ()
) -> LoadedResult:
    """Join the results of a sweep's items, so that each of their names, and each in `more`, has a list."""
    whole = LoadedResult(dict.fromkeys(sorted(more)))
    for item, folder in zip(items, folders, strict=True):
        whole.values |= dict.fromkeys(item.values)
        whole.tables |= item.tables
        whole.holdings = item.holdings or whole.holdings
        if not folder.is_gap:
            whole.missing |= item.missing
            whole.unloaded |= item.unloaded
            whole.warnings += [warning for warning in item.warnings if warning not in whole.warnings]
    for name in whole.missing:
        whole.values.pop(name, None)
    # What an item had set before it failed may be half done.
    usable = [{} if folder.is_gap else item.values for item, folder in zip(items, folders, strict=True)]
    why = _why_incomplete(folders)
    for name in whole.values:
        whole.values[name] = [values.get(name) for values in usable]
        whole.tables[f"{_early(folders)}/{name}"] = ObjectPairs({0: whole.values[name]})
        if why:
            whole.partial[name] = why
        unset = [str(at) for at, values in enumerate(usable) if name not in values and _is_done(folders[at])]
        if unset:
            some = first_few(unset, _MOST_NAMED)
            whole.warnings.append(f"Item {some} of the sweep did not set `{name}`, so None stands there.")
    return whole


def _is_done(folder: JobFolder) -> bool:
    return bool((outcome := folder.outcome()) and outcome.state == "done")


def _why_incomplete(folders: Sequence[JobFolder]) -> str:
    if not (lacking := [folder for folder in folders if not _is_done(folder)]):
        return ""
    if all(folder.is_gap for folder in lacking):
        return f"{gaps.listed(lacking)} of its sweep failed, so None stands there"
    is_cancelled = {bool((end := folder.outcome()) and end.state == "cancelled") for folder in lacking}
    how = " or ".join("was cancelled" if each else "failed" for each in sorted(is_cancelled))
    some = first_few([str(at) for at, each in enumerate(folders) if not _is_done(each)], _MOST_NAMED)
    return f"item {some} of its sweep {how}, so None may stand there"
