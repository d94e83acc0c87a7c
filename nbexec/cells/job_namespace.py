"""Rebuilds what a cell job starts from: the kernel's values, then its upstream jobs' results.

The kernel will later merge the same results into the same values, by the same code.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbexec.cells.analysis import footprint
from nbexec.cells.loaded_result import CANONICAL, INPUT, LoadedResult
from nbexec.cells.messages import SUBCLASSES, Addresses, CellInput, UpstreamJob, read_input
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import Part, StoredResult, with_parts
from nbexec.errors import JobFailed
from nbexec.objects.garbage import held_only_by
from nbexec.objects.reach import Reach
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import ClassRegistry, Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import Store


class Undefined:
    """Stands for a variable that the cell only deletes."""


@dataclasses.dataclass
class _Link:
    """An upstream job, with the kernel's objects that its result refers to."""

    link: UpstreamJob
    result: StoredResult
    inputs: dict[str, Any]
    objects: dict[str, dict[int, Any]]

    @property
    def parts(self) -> list[Part]:
        return [part for part in self.result.parts if self.link.part in (None, part.key)]

    @functools.cached_property
    def referred(self) -> set[tuple[str, int]]:
        firsts = self.result.messages.values()
        return {
            *(address for first in firsts for address in first.referred_addresses()),
            *(address for part in self.parts for address in part.referred()),
        }


def _wanted_parts(chain: Sequence[_Link], names: Collection[str]) -> set[str]:
    """Return the ids of the parts that a job needs, if it may read these names."""
    parts = {part.id: part for each in chain for part in each.parts}
    wanted, unbound = set[str](), set(names)
    for each in reversed(chain):
        if each.link.part is None:
            wanted.update(filter(each.result.needs, parts))
        for part in each.parts:
            bound = (part.names & unbound).difference(each.link.overruled)
            if bound and not each.link.superseded:
                wanted.add(part.id)
                unbound -= bound
    # A change is wanted if its object is there. That may bring further parts, with objects of their own.
    owners = {table: part.id for part in parts.values() for table in part.tables}
    changing = (part for each in chain if not each.link.superseded for part in each.parts)
    homes = {part.id: {owners.get(table) for table, _ in part.targets()} for part in changing}
    while True:
        more = {needed for each in wanted for needed in parts[each].needs if needed in parts}
        more |= {part for part, its in homes.items() if None in its or not its.isdisjoint(wanted)}
        if more <= wanted:
            return wanted
        wanted |= more


class JobInputs:
    """What a cell's job starts from. Functions get `namespace` as their globals."""

    def __init__(self, store: Store, sent: CellInput, namespace: dict[str, Any]) -> None:
        self.store, self.blobs = store, store.blobs
        self.sent = sent
        self.namespace = namespace
        self.missing: dict[str, str] = {}
        self.generators = dict(sent.generators or {})

    def follow_generators(self, outside: Outside, overruled: Collection[str]) -> None:
        """Go on from where an earlier job left them, which the kernel had not merged at submit."""
        for name, (_, state) in outside.generators.items():
            position = self.generators[name][0] if name in self.generators else None
            if footprint.of_generator(name) not in overruled and outside.follows(name, position):
                self.generators[name] = state


class JobNamespace(JobInputs):
    """The variables go into `values`."""

    def __init__(
        self,
        store: Store,
        sent: CellInput,
        namespace: dict[str, Any],
        values: dict[str, Any],
        *,
        adopt: bool = False,
        classes: ClassRegistry | None = None,
        take_changes: Callable[[list[Any]], object] = lambda attached: None,
    ) -> None:
        super().__init__(store, sent, namespace)
        self.values = values
        self._adopt = adopt
        self._classes = classes
        loader = self.loader(values)
        inputs, self.upstream = loader.load_inputs(sent.packed, take_changes, tolerant=bool(sent.upstream))
        if loader.broken:
            for name, value in inputs.items():
                if why := loader.broken.among(Reach(namespace, {}).add([value]).seen):
                    self.missing[name] = f"it cannot be loaded here ({why})"
        self._subclasses = inputs.pop(SUBCLASSES, None)  # a base does not keep them alive
        values.update({name: value for name, value in inputs.items() if name not in self.missing})
        values.update({name: Undefined() for name in sent.only_deleted if name not in values})
        self.warnings = loader.warnings
        self.tables = {INPUT: loader.table}
        self.attached = loader.attached  # the kernel's changes to modules that hold some of the values
        self.outside: list[Outside] = []  # what upstream jobs changed
        self.parts: dict[str, LoadedResult] = {}  # those of their parts that it has loaded, by id
        self.sources: dict[str, dict[str, ObjectPairs]] = {}  # by part: the tables that it refers to

    def loader(self, bind: dict[str, Any] | None = None) -> Loader:
        return Loader(self.blobs, self.namespace, bind=bind, adopt=self._adopt, classes=self._classes)

    def _lending(self, values: dict[str, Any]) -> Loader:
        loader = self.loader()
        loader.offer(values)
        return loader

    def take_upstream(self, skip: Collection[str] = (), *, frees: bool = False) -> JobNamespace:
        """Apply the results that the kernel had not merged at submit, but for the jobs and parts in `skip`.

        With `frees`, what they have replaced is freed as it goes, so the tables then serve only for this
        job's own result.
        """
        results: dict[str, StoredResult] = {}
        for link in self.sent.upstream:
            results.setdefault(
                link.ids[0], StoredResult([*map(self.store.folder, link.ids)], sweep=link.sweep)
            )
        chain = [
            _Link(link, results[link.ids[0]], *sent)
            for link, sent in zip(self.sent.upstream, self.upstream, strict=True)
            if link.ids[0] not in skip
        ]
        wanted = _wanted_parts(chain, self.sent.names) - set(skip)
        for position, each in enumerate(chain):
            self._take(each, wanted)
            if frees and position:
                self._free_replaced(each.result, chain[position + 1 :])
        return self

    def _take(self, upstream: _Link, wanted: Collection[str]) -> None:
        link, parts = upstream.link, upstream.parts
        loader = functools.partial(self._lending, upstream.inputs)
        sources = self.tables | {name: ObjectPairs(table) for name, table in upstream.objects.items()}
        if link.part is None:
            if link.detached:
                first = load_detached(upstream.result, self.namespace)
                self.values.update(first.borrowed | self.values)
            else:
                first = upstream.result.load(sources, loader)
            self._apply(link, first)
            sources, parts = first.sources, list(first.parts)
        for part in parts:
            self.sources[part.id] = sources
            if part.id in wanted:
                self.parts[part.id] = loaded = part.load(sources, loader)
                self._apply(link, loaded)
                sources |= loaded.tables

    def _free_replaced(self, applied: StoredResult, later: Sequence[_Link]) -> None:
        """Free what no later result refers to, and no variable holds. Without a blob that is too little."""
        if not any((outcome := folder.outcome()) and outcome.blobs for folder in applied.folders):
            return
        needed = {address for each in later for address in each.referred}
        own = {name: pairs.objects for name, pairs in self.tables.items() if name != INPUT}
        unneeded = {
            (name, key): value
            for name, objects in own.items()
            for key, value in objects.items()
            if (name, key) not in needed and not weakref.getweakrefcount(value)
        }
        garbage = held_only_by(unneeded, list(own.values()))
        for (name, key), value in unneeded.items():
            if id(value) in garbage:
                del own[name][key]

    def _apply(self, link: UpstreamJob, result: LoadedResult) -> None:
        self.tables |= result.tables
        if not link.superseded:
            wanted = set(self.sent.names) - set(link.overruled)
            bound = result.apply(self.values, wanted.__contains__)
            self.missing = {n: why for n, why in self.missing.items() if n not in bound.names} | bound.lost
            self.outside.append(result.outside)
            self.follow_generators(result.outside, link.overruled)

    def paired_objects(self) -> tuple[list[Any], Addresses]:
        """Return every object that the kernel has a twin of, once, and where it finds each."""
        paired: dict[int, Any] = {}
        addresses: Addresses = []
        for name, table in self.tables.items():
            keys = []
            for key, value in table.objects.items():
                if id(value) not in paired:
                    paired[id(value)] = value
                    keys.append(key)
            addresses.append((name, keys))
        return list(paired.values()), addresses


def canonical_table(keys: Sequence[int] | None, inputs: ObjectPairs) -> dict[str, ObjectPairs]:
    if keys is None:
        return {}
    return {
        CANONICAL: ObjectPairs(lambda: {i: inputs.objects[key] for i, key in enumerate(keys) if key >= 0})
    }


def load_detached(stored: StoredResult, namespace: dict[str, Any], *, whole: bool = False) -> LoadedResult:
    """Load the result of a job whose inputs are no longer at hand. Those that it changed come anew.

    Unless `whole`, the parts that only set names are left for later.
    """
    if not stored.messages:
        return LoadedResult()
    first = stored.folders[0]
    alone = functools.partial(Loader, first.store.blobs, namespace, adopt=True)

    def load(tables: dict[str, ObjectPairs], loader: Callable[[], Loader]) -> LoadedResult:
        result = stored.load({CANONICAL: ObjectPairs({})} | tables, loader)
        return with_parts(result, (part for part in result.parts if whole or not part.names), loader)

    if (
        stored.stands_alone or (sent := read_input(first)[0]).update
    ):  # a resident has the inputs of the latter
        return load({}, alone)
    try:
        job = JobNamespace(first.store, sent, namespace, {}, adopt=True).take_upstream()
    except JobFailed:
        raise
    except FAULTS as error:  # what does not refer to the inputs can still be had
        result = load({}, alone)
        result.warnings.append(f"The job's inputs cannot be loaded here ({type(error).__name__}: {error}).")
        return result
    result = load(job.tables | canonical_table(sent.canonical, job.tables[INPUT]), job.loader)
    lost = result.apply(job.values).lost
    outputs = {name: job.values[name] for name in (*result.changed, *result.values) if name in job.values}
    reach = Reach(namespace, job.values).add(outputs.values())
    reach.add_names(name for part in result.parts for name in part.reads)
    reach.add(value for part in result.parts for value in part.objects_in(result.sources).values())
    needed = reach.names & job.values.keys() - outputs.keys() - {
        n for part in result.parts for n in part.names
    }
    return dataclasses.replace(
        result,
        values=outputs,
        changed={},
        copies=sorted(result.changed),
        patches=[],
        replaced=[],
        missing=lost,
        warnings=[*job.warnings, *result.warnings],
        tables=result.tables | {f"{first.id}/{name}": table for name, table in job.tables.items()},
        borrowed={name: job.values[name] for name in needed},
    )
