"""A resident's variables, and how each update from the kernel is applied to them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from nbexec.cells.job_inputs import JobInputs, Link
from nbexec.cells.loaded_result import Bindings, LoadedResult
from nbexec.cells.measuring import Unpaired
from nbexec.cells.messages import (
    PAIRED,
    SUBCLASSES,
    UPSTREAM,
    CellInput,
    Holdings,
    RemoteValue,
    Update,
    UpstreamJob,
)
from nbexec.cells.outside import Outside
from nbexec.errors import NbexecError
from nbexec.objects import patches
from nbexec.objects.patches import Patch
from nbexec.objects.twins import Twins, first_key
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import ATOMS, type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import Store

_LONG_WALK = 20_000  # a remote value with more objects is looked into again only by a cell that names it


class ResidentNamespace:
    def __init__(self, store: Store, namespace: dict[str, Any]) -> None:
        self.store, self.namespace = store, namespace
        self.names: set[str] = set()  # the notebook's, among those of the namespace
        self.remote: dict[str, RemoteValue] = {}  # the kernel has no value of these
        self.of_functions: set[str] = set()  # the remote names that a function has set, which no kernel knows
        self.warnings: list[str] = []
        self._long: set[str] = set()
        self.took_only_atoms = False  # with the last update, so no library's code ran for it
        self._subclasses: Any = None  # a base does not keep them alive
        self.pair_with("")

    def pair_with(self, pairing: str) -> None:
        self.pairing, self.twins = pairing, Twins(self.namespace)
        self.applied = self._followed = 0
        self.stale: dict[int, str] = {}  # by key: the pairs whose changes stay, and why they cannot be sent
        self.stale_names: set[str] = set()
        self.deeper: set[int] = set()  # see `Holdings`
        self.within = RemoteValue()
        self.reached: list[int] = []  # the keys of the pairs that the last update's cell can reach
        self.unpaired: list[int] = []
        self._written: dict[str, int] = {}  # by which update's cell, until the kernel has merged that
        self._outsides: dict[int, Outside] = {}
        self._upstream: tuple[Sequence[Any], dict[str, Any]] = (), {}  # of the last update
        self._loaded: dict[str, tuple[int, LoadedResult]] = {}  # other jobs' results, and the update of each
        self.remote = {name: each._replace(keys=()) for name, each in self.remote.items()}

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """Put back the record of what only this process has, if the block raises."""
        fields = ("remote", "of_functions", "stale", "stale_names", "deeper", "within", "warnings")
        before = {name: copy.copy(getattr(self, name)) for name in fields}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def apply(self, update: Update, take_changes: Callable[[list[Any]], object]) -> None:
        """Apply an update. If that raises, no object has changed, and the kernel will send it all again."""
        if update.pairing != self.pairing:
            self.pair_with(update.pairing)
        if update.number <= self.applied:  # the items of a sweep share one
            return
        twins = self.twins
        self.unpaired = [key for key in update.seeds if key not in twins.objects]
        # The kernel may have given up the last one, as after an interrupt during its submit.
        if update.follows not in (self.applied, self._followed) or self.unpaired:
            raise NbexecError(
                "it lacks the inputs of an earlier cell, which this one builds on. Run it again"
            )
        self._written = {name: n for name, n in self._written.items() if n in update.unmerged}
        spared = {name for name, n in self._written.items() if name not in update.unmerged[n]}
        self.unbind(name for name in update.unbound if name not in spared)
        paired = [twins.objects[key] for key in update.seeds]
        loader = Loader(self.store.blobs, self.namespace, bind={})
        loader.refills = lambda cls, _: id(cls) not in twins.keys
        values, changes, _ = loader.load_inputs(update.packed, take_changes, paired)
        self.took_only_atoms = not (changes or loader.attached) and set(map(type, values.values())) <= ATOMS
        made = [Patch(paired[position], *rest) for position, *rest in changes]
        self.warnings += loader.warnings
        for target, error in patches.apply(made, loader.table.objects.values()):
            self.warnings.append(
                f"The kernel's change to a {type_name(target)} cannot be made on the resident "
                f"({type(error).__name__}: {error}). There it is as it was."
            )
        first = first_key(update.number, is_answer=False)
        for key in (*update.forgotten, *(twins.keys.get(id(each.target), 0) for each in made)):
            self.stale.pop(key, None)
        twins.forget(update.forgotten)
        twins.add(first, loader.table.objects, (each.target for each in made))
        self.reached = [*update.seeds, *(first + key for key in loader.table.objects)]
        self._upstream = values.pop(UPSTREAM, ()), values.pop(PAIRED, {})
        self._loaded = {key: each for key, each in self._loaded.items() if each[0] in update.unmerged}
        self._subclasses = values.pop(SUBCLASSES, self._subclasses)
        self.bind({name: value for name, value in values.items() if name not in spared})
        self._agree_on_remote(update.remote, spared)
        self._outsides = {n: each for n, each in self._outsides.items() if n in update.unmerged}
        self.applied, self._followed = update.number, update.follows

    def _agree_on_remote(self, of_kernel: Iterable[str], spared: set[str]) -> None:
        names = {name for name in of_kernel if name in self.names and name not in spared}
        self.of_functions -= names
        kept = names | self.of_functions | (spared & self.remote.keys())
        unknown = kept - self.remote.keys()
        self.remote = {name: self.remote.get(name, RemoteValue()) for name in kept}
        self.measure(unknown)

    def inputs(self, sent: CellInput, update: Update, waived: set[str]) -> ResidentInputs:
        """Apply the results that a cell follows, after its update, and return what it starts from."""
        job = ResidentInputs(self, sent, self._loaded, self._written, self._outsides)
        job.upstream, pairs = self._upstream
        job.pairs = {key: dict(each) for key, each in pairs.items()}
        linked = {link.number for link in sent.upstream if job.is_own(link)}
        for number in sorted(self._outsides.keys() - linked):
            job.follow_generators(self._outsides[number], update.unmerged.get(number, ()))
        if any(not job.is_own(link) for link in sent.upstream):
            self.took_only_atoms = False
        # A cancelled cell is caught up with, and then only some may have succeeded.
        links = (link for link in sent.upstream if not (link.is_borrowed or job.is_own(link)))
        job.apply_upstream(waived | {link.ids[0] for link in links if not self._has_succeeded(link)})
        return job

    def _has_succeeded(self, link: UpstreamJob) -> bool:
        return all(self.store.folder(job_id).lets_others_go for job_id in link.ids)

    def bind(self, values: dict[str, Any]) -> None:
        self.namespace.update(values)
        self.names.update(values)

    def unbind(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.namespace.pop(name, None)
            self.names.discard(name)
            self.release(name)

    def release(self, name: str) -> None:
        self.remote.pop(name, None)
        self.of_functions.discard(name)

    def note_written(self, names: Iterable[str], outside: Outside | None) -> None:
        """Note the names that the last update's cell has set or deleted, which the kernel will hear of."""
        self._written |= dict.fromkeys(names, self.applied)
        if outside and outside.generators:
            self._outsides[self.applied] = outside

    def forget_written(self, names: Iterable[str]) -> None:
        for name in names:
            self._written.pop(name, None)

    def keep_for_functions(self, names: Iterable[str]) -> None:
        names = list(names)
        self.of_functions.update(name for name in names if name not in self.remote)
        self.names.update(names)
        self.remote |= dict.fromkeys(names, RemoteValue())
        self.measure(names)

    def measure(self, names: Collection[str]) -> None:
        arrays = Memory(self.twins.arrays() if names else ())
        for name in names:
            value = self.namespace[name]
            found = Unpaired(self.namespace, self.twins.keys).add([value])
            self.remote[name] = self._describe(value, found, arrays, self.remote[name].why)
            (self._long.add if len(found.seen) > _LONG_WALK else self._long.discard)(name)

    def _describe(self, value: Any, found: Unpaired, paired_arrays: Memory, why: str = "") -> RemoteValue:
        views = [view for array in found.arrays for view in paired_arrays.sharing(array)]
        keys = sorted({self.twins.keys[id(each)] for each in (*found.paired, *views)})
        size = found.size or sys.getsizeof(value)
        return RemoteValue(type_name(value), size, why, keys, sorted(found.names), sorted(found.writes))

    def measure_all(self, named: Collection[str]) -> None:
        """Measure the remote values again.

        Any of them may share a part with those that a cell has `named`.
        """
        skipped = self._long.difference(named) & self.remote.keys()
        self.measure(self.remote.keys() - skipped)
        for name in skipped:
            alike = [self.remote[each] for each in (name, *named) if each in self.remote]
            keys, reads = {k for each in alike for k in each.keys}, {n for each in alike for n in each.reads}
            self.remote[name] = self.remote[name]._replace(keys=sorted(keys), reads=sorted(reads))
        stale = {id(value): value for value in self.stale_objects()}
        self.deeper &= self.twins.objects.keys()
        through = stale | {id(self.twins.objects[key]): self.twins.objects[key] for key in self.deeper}
        found = Unpaired(self.namespace, self.twins.keys, through).add(through.values())
        self.within = self._describe(None, found, Memory(()))
        self.stale_names &= self.names - self.remote.keys() if stale else set()

    def stale_objects(self) -> list[Any]:
        return [self.twins.objects[key] for key in self.stale]

    def holdings(self) -> Holdings:
        return Holdings(
            self.pairing,
            self.applied,
            remote={name: tuple(each) for name, each in self.remote.items() if name not in self.of_functions},
            stale=dict(self.stale),
            stale_names=sorted(self.stale_names),
            deeper=sorted(self.deeper),
            within=tuple(self.within),
        )

    def refusal(self) -> Holdings:
        return Holdings(self.pairing, self.applied, refused=True, unpaired=self.unpaired)

    def variables(self) -> dict[str, dict[str, Any]]:
        """Return the type and size of each value that only this process has as it is now."""
        found = {name: {"type": each.type, "size": each.size} for name, each in self.remote.items()}
        if self.stale:
            for name in self.stale_names & self.names:
                size = Unpaired(self.namespace, {}).add([self.namespace[name]]).size
                found[name] = {"type": type_name(self.namespace[name]), "size": size}
        return dict(sorted(found.items()))


class ResidentInputs(JobInputs):
    """Applies other jobs' results to a resident's variables, and pairs their objects as the kernel will.

    Several cells may follow one result. It is loaded for the first, and the others only bind its names.
    """

    def __init__(
        self,
        resident: ResidentNamespace,
        sent: CellInput,
        loaded: dict[str, tuple[int, LoadedResult]],
        written: dict[str, int],
        outsides: dict[int, Outside],
    ) -> None:
        super().__init__(resident.store, sent, resident.namespace)
        self._resident, self._loaded, self._written, self._outsides = resident, loaded, written, outsides
        self.new_outside: list[Outside] = []  # what the results that are new here have changed in modules

    def is_own(self, link: UpstreamJob) -> bool:
        """Tell whether it is an earlier cell here, whose effects the variables have already."""
        return link.pairing == self._resident.pairing and not link.sweep

    def _wanted_parts(self, chain: Sequence[Link]) -> set[str]:
        return {part.id for each in chain if not self.is_own(each.link) for part in each.parts}

    def _apply_link(self, upstream: Link, wanted: Collection[str]) -> None:
        link, objects = upstream.link, self._resident.twins.objects
        if self.is_own(link):
            first = first_key(link.number, is_answer=True)
            table = ObjectPairs(
                lambda: {key - first: each for key, each in objects.items() if key >> 32 == first >> 32}
            )
            self._add_tables({link.id: table})
            self.follow_generators(self._outsides.get(link.number, Outside()), link.overruled)
        elif link.pairing == self._resident.pairing:
            self.pairs[link.pairing] = objects
            super()._apply_link(upstream, wanted)
            del self.pairs[link.pairing]
            self._stale.pop(link.pairing, None)
        else:
            super()._apply_link(upstream, wanted)

    def _load(self, link: UpstreamJob, key: str, load: Callable[[], LoadedResult]) -> LoadedResult:
        resident = self._resident
        if key not in self._loaded:
            result = load()
            if link.superseded:
                result = dataclasses.replace(result, patches=[], replaced=[], outside=Outside())
            result.patch_objects()
            for old, _ in result.replaced:
                resident.twins.unpair(old)
            resident.twins.add_loaded(result.tables, (patch.target for patch in result.patches))
            self.new_outside.append(result.outside)
            self._loaded[key] = resident.applied, dataclasses.replace(result, patches=[])
        self._loaded[key] = resident.applied, self._loaded[key][1]
        return self._loaded[key][1]

    def _bind(self, link: UpstreamJob, result: LoadedResult, wanted: set[str]) -> Bindings:
        links = self.sent.upstream
        later = {each.number for each in links[links.index(link) :] if self.is_own(each)}
        wanted -= {name for name, number in self._written.items() if number in later}
        bound = result.bindings(self.namespace, wanted.__contains__)
        self._resident.unbind(bound.names)
        self._resident.bind(bound.values)
        self._resident.forget_written(bound.names)
        return bound
