"""Applies, in a job or on a resident, the results that the kernel had not merged when a cell was submitted.

The kernel will later merge the same results into the same values, by the same code. A result may be a fresh
job's, a sweep's, one part of either, or a resident's answer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from nbexec.cells.analysis import footprint
from nbexec.cells.loaded_result import INPUT, Bindings, LoadedResult, Tables
from nbexec.cells.messages import PAIRS, CellInput, Holdings, UpstreamJob
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import Part, StoredResult
from nbexec.errors import NbexecError
from nbexec.objects.garbage import held_only_by
from nbexec.objects.reach import Reach
from nbexec.objects.twins import first_key, first_key_of_table
from nbexec.serialization.code import is_defined_as
from nbexec.serialization.kinds import type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import Store

J = TypeVar("J", bound="JobInputs")
_NOTHING: Any = itertools.repeat(({}, {}))  # a fetch is linked after the inputs are pickled, and has none
_STAYS = "it is on a resident, and cannot be pickled"


@dataclasses.dataclass
class Link:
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


def _parts_behind(chain: Sequence[Link], names: Collection[str]) -> set[str]:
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
        self.namespace = self.values = namespace
        self.generators = dict(sent.generators or {})
        self.upstream: Sequence[Any] = ()  # for each link: its inputs, and the kernel's objects by table
        self.pairs: dict[str, dict[int, Any]] = {}  # by pairing: the objects that its answers may refer to
        self.tables: dict[str, ObjectPairs] = {}
        self.outside: list[Outside] = []  # what upstream jobs changed
        self.parts: dict[str, LoadedResult] = {}  # those of their parts that it has loaded, by id
        self.sources: dict[str, dict[str, ObjectPairs]] = {}  # by part: the tables that it refers to
        self._remote = dict(sent.remote or {})  # the pairing that has the latest value of each name
        self.missing = dict.fromkeys(self._remote, _STAYS)
        # By pairing: the objects whose changes stayed there as of its last answer, or did not load here.
        self._stale: dict[str, list[tuple[Any, str]]] = {}
        self._unpatched: list[tuple[Any, str]] = []

    def loader(self, bind: dict[str, Any] | None = None) -> Loader:
        return Loader(self.blobs, self.namespace, bind=bind)

    def follow_generators(self, outside: Outside, overruled: Collection[str]) -> None:
        """Go on from where an earlier job left them, which the kernel had not merged at submit."""
        for name, (_, state) in outside.generators.items():
            position = self.generators[name][0] if name in self.generators else None
            if footprint.of_generator(name) not in overruled and outside.follows(name, position):
                self.generators[name] = state

    def apply_upstream(self: J, skip: Collection[str] = (), *, frees: bool = False) -> J:
        """Apply the upstream results in order, but for the jobs and the parts in `skip`.

        With `frees`, what they have replaced is freed as it goes, so the tables then serve only for this
        job's own result.
        """
        results: dict[str, StoredResult] = {}
        chain = []
        for link, sent in zip(self.sent.upstream, itertools.chain(self.upstream, _NOTHING), strict=False):
            folders = [*map(self.store.folder, link.ids)]
            result = results.setdefault(link.ids[0], StoredResult(folders, sweep=link.sweep))
            if link.ids[0] not in skip:
                chain.append(Link(link, result, *sent))
        wanted = self._wanted_parts(chain) - set(skip)
        for position, each in enumerate(chain):
            self._apply_link(each, wanted)
            if frees and position and not self.pairs:
                self._free_replaced(each.result, chain[position + 1 :])
        self._refuse_stale()
        return self

    def _wanted_parts(self, chain: Sequence[Link]) -> set[str]:
        if any(each.link.pairing for each in chain):  # an answer may refer to any
            return {part.id for each in chain for part in each.parts}
        return _parts_behind(chain, self.sent.names)

    def _apply_link(self, upstream: Link, wanted: Collection[str]) -> None:
        link, parts = upstream.link, upstream.parts
        loader = functools.partial(self._lending, upstream.inputs)
        sources = self.tables | {name: ObjectPairs(table) for name, table in upstream.objects.items()}
        if link.pairing:
            sources[PAIRS] = ObjectPairs(self.pairs.setdefault(link.pairing, {}))
        if link.is_borrowed:
            with contextlib.suppress(NbexecError):  # then a value that refers to it says so
                self._pair_answer(link, upstream.result.load(sources, loader))
            return
        if link.part is None:
            first = self._load(link, link.id, lambda: self._load_first(upstream, sources, loader))
            self._apply(link, self._read_answer(link, first) if first.holdings else first)
            sources, parts = sources | first.sources, list(first.parts)
        for part in parts:
            self.sources[part.id] = sources
            if part.id in wanted:
                loaded = self._load(link, part.id, functools.partial(part.load, sources, loader))
                self._apply(link, self.parts.setdefault(part.id, loaded))
                sources |= loaded.tables

    def _lending(self, values: dict[str, Any]) -> Loader:
        loader = self.loader()
        loader.offer(values)
        return loader

    def _load(self, link: UpstreamJob, key: str, load: Callable[[], LoadedResult]) -> LoadedResult:
        return load()

    def _load_first(self, upstream: Link, sources: Tables, loader: Callable[[], Loader]) -> LoadedResult:
        return upstream.result.load(sources, loader)

    def _apply(self, link: UpstreamJob, result: LoadedResult) -> None:
        self._add_tables(result.tables)
        if link.superseded:
            return
        bound = self._bind(link, result, set(self.sent.names) - set(link.overruled))
        self.missing = {
            name: why for name, why in self.missing.items() if name not in bound.names
        } | bound.lost
        self._remote = {name: each for name, each in self._remote.items() if name not in bound.names}
        self._remote |= {name: link.pairing for name, why in bound.lost.items() if why is _STAYS}
        self.outside.append(result.outside)
        self.follow_generators(result.outside, link.overruled)

    def _add_tables(self, tables: Tables) -> None:
        self.tables |= tables
        for pairs in self.pairs.values():  # a resident that has loaded them too knows them by these keys
            for name, table in tables.items():
                pairs |= {first_key_of_table(name) + key: each for key, each in table.objects.items()}

    def _bind(self, link: UpstreamJob, result: LoadedResult, wanted: set[str]) -> Bindings:
        # Plain pickle, as `torch.save` uses it, looks for an object's class under its name.
        defined = {name for name, value in result.values.items() if is_defined_as(value, name)}
        return result.apply(self.values, (wanted | defined.difference(link.overruled)).__contains__)

    def _free_replaced(self, applied: StoredResult, later: Sequence[Link]) -> None:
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

    # Residents' answers

    def _pair_answer(self, link: UpstreamJob, answer: LoadedResult) -> None:
        if answer.holdings and not link.sweep:  # the lists of a sweep are not the resident's
            first, new = first_key(link.number, is_answer=True), answer.tables[link.ids[0]].objects
            self.pairs[link.pairing] |= {first + key: each for key, each in new.items()}

    def _read_answer(self, link: UpstreamJob, answer: LoadedResult) -> LoadedResult:
        """Return an answer as a result. A fetch sets only the names whose latest values were there."""
        self._pair_answer(link, answer)
        holdings = Holdings.from_dict(answer.holdings or {})
        pairs = self.pairs[link.pairing]
        self._stale[link.pairing] = [(pairs[key], why) for key, why in holdings.stale.items() if key in pairs]
        self._unpatched += answer.unpatched
        outdated = {name for name in holdings.fetched if self._remote.get(name) != link.pairing}
        missing = {name: why for name, why in answer.missing.items() if name not in outdated}
        return dataclasses.replace(
            answer,
            values={name: value for name, value in answer.values.items() if name not in outdated},
            deleted=[name for name in answer.deleted if name not in outdated],
            missing=missing | dict.fromkeys(holdings.stayed, _STAYS),
        )

    def _refuse_stale(self) -> None:
        """Raise if the cell can reach an object whose latest state could not leave its resident."""
        if not (stale := [*itertools.chain(*self._stale.values()), *self._unpatched]):
            return
        seen = Reach(self.namespace, self.values).add_names(self.sent.reads).seen
        for value, why in stale:
            if id(value) in seen:
                raise NbexecError(
                    f"The latest state of a {type_name(value)} is on a resident, and cannot come here: "
                    f"{why or 'it was not sent'}. Use it in a cell that runs there, with --on."
                )
