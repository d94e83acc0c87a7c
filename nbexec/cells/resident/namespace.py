"""A resident's variables, and how each update from the kernel is applied to them."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from nbexec.cells.job_namespace import JobInputs, Undefined
from nbexec.cells.measuring import Unpaired
from nbexec.cells.messages import SUBCLASSES, CellInput
from nbexec.cells.outside import Outside
from nbexec.cells.resident.messages import HeldValue, Holdings, Update
from nbexec.errors import NbexecError
from nbexec.objects import patches
from nbexec.objects.patches import Patch
from nbexec.objects.twins import Twins, first_key
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import ATOMS, type_name
from nbexec.serialization.loading import Loader
from nbexec.store import Store

_LONG_WALK = 20_000  # a held value with more objects is looked into again only by a cell that names it


class ResidentNamespace:
    def __init__(self, store: Store, namespace: dict[str, Any]) -> None:
        self.store, self.namespace = store, namespace
        self.names: set[str] = set()  # the notebook's, among those of the namespace
        self.held: dict[str, HeldValue] = {}  # the kernel has no value of these
        self.of_functions: set[str] = set()  # the held names that a function has set, which no kernel knows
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
        self.within = HeldValue()
        self.reached: list[int] = []  # the keys of the pairs that the last update's cell can reach
        self.unpaired: list[int] = []
        self._written: dict[str, int] = {}  # by which update's cell, until the kernel has merged that
        self._outsides: dict[int, Outside] = {}
        self.held = {name: each._replace(keys=()) for name, each in self.held.items()}

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """If the block raises, put back the record of what only this process has."""
        fields = ("held", "of_functions", "stale", "stale_names", "deeper", "within", "warnings")
        before = {name: copy.copy(getattr(self, name)) for name in fields}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def take(self, update: Update, take_changes: Callable[[list[Any]], object]) -> None:
        """If it raises, no object has changed, and the kernel will send all that again."""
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
        self._subclasses = values.pop(SUBCLASSES, self._subclasses)
        self.bind({name: value for name, value in values.items() if name not in spared})
        self._agree_on_held(update.held, spared)
        self._outsides = {n: each for n, each in self._outsides.items() if n in update.unmerged}
        self.applied, self._followed = update.number, update.follows

    def _agree_on_held(self, of_kernel: Iterable[str], spared: set[str]) -> None:
        names = {name for name in of_kernel if name in self.names and name not in spared}
        self.of_functions -= names
        kept = names | self.of_functions | (spared & self.held.keys())
        unknown = kept - self.held.keys()
        self.held = {name: self.held.get(name, HeldValue()) for name in kept}
        self.measure(unknown)

    def inputs(self, sent: CellInput, update: Update) -> JobInputs:
        job = JobInputs(self.store, sent, self.namespace)
        for number, outside in self._outsides.items():
            job.follow_generators(outside, update.unmerged.get(number, ()))
        self.namespace.update({name: Undefined() for name in sent.only_deleted if name not in self.namespace})
        return job

    def bind(self, values: dict[str, Any]) -> None:
        self.namespace.update(values)
        self.names.update(values)

    def unbind(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.namespace.pop(name, None)
            self.names.discard(name)
            self.release(name)

    def release(self, name: str) -> None:
        self.held.pop(name, None)
        self.of_functions.discard(name)

    def note_written(self, names: Iterable[str], outside: Outside | None) -> None:
        """The last update's cell has set or deleted these, and the kernel will hear of that."""
        self._written |= dict.fromkeys(names, self.applied)
        if outside and outside.generators:
            self._outsides[self.applied] = outside

    def forget_written(self, names: Iterable[str]) -> None:
        for name in names:
            self._written.pop(name, None)

    def keep_for_functions(self, names: Iterable[str]) -> None:
        names = list(names)
        self.of_functions.update(name for name in names if name not in self.held)
        self.names.update(names)
        self.held |= dict.fromkeys(names, HeldValue())
        self.measure(names)

    def measure(self, names: Collection[str]) -> None:
        arrays = Memory(self.twins.arrays() if names else ())
        for name in names:
            value = self.namespace[name]
            found = Unpaired(self.namespace, self.twins.keys).add([value])
            self.held[name] = self._describe(value, found, arrays, self.held[name].why)
            (self._long.add if len(found.seen) > _LONG_WALK else self._long.discard)(name)

    def _describe(self, value: Any, found: Unpaired, paired_arrays: Memory, why: str = "") -> HeldValue:
        views = [view for array in found.arrays for view in paired_arrays.sharing(array)]
        keys = sorted({self.twins.keys[id(each)] for each in (*found.paired, *views)})
        size = found.size or sys.getsizeof(value)
        return HeldValue(type_name(value), size, why, keys, sorted(found.names), sorted(found.writes))

    def measure_all(self, named: Collection[str]) -> None:
        """Any of them may share a part with those that a cell has `named`."""
        skipped = self._long.difference(named) & self.held.keys()
        self.measure(self.held.keys() - skipped)
        for name in skipped:
            alike = [self.held[each] for each in (name, *named) if each in self.held]
            keys, reads = {k for each in alike for k in each.keys}, {n for each in alike for n in each.reads}
            self.held[name] = self.held[name]._replace(keys=sorted(keys), reads=sorted(reads))
        stale = {id(value): value for value in self.stale_objects()}
        self.deeper &= self.twins.objects.keys()
        through = stale | {id(self.twins.objects[key]): self.twins.objects[key] for key in self.deeper}
        found = Unpaired(self.namespace, self.twins.keys, through).add(through.values())
        self.within = self._describe(None, found, Memory(()))
        self.stale_names &= self.names - self.held.keys() if stale else set()

    def stale_objects(self) -> list[Any]:
        return [self.twins.objects[key] for key in self.stale]

    def holdings(self) -> Holdings:
        return Holdings(
            self.pairing,
            self.applied,
            held={name: tuple(each) for name, each in self.held.items() if name not in self.of_functions},
            stale=dict(self.stale),
            stale_names=sorted(self.stale_names),
            deeper=sorted(self.deeper),
            within=tuple(self.within),
        )

    def refusal(self) -> Holdings:
        return Holdings(self.pairing, self.applied, refused=True, unpaired=self.unpaired)

    def variables(self) -> dict[str, dict[str, Any]]:
        """Return the type and size of each value that only this process has as it is now."""
        found = {name: {"type": each.type, "size": each.size} for name, each in self.held.items()}
        for name in self.stale_names & self.names if self.stale else ():
            size = Unpaired(self.namespace, {}).add([self.namespace[name]]).size
            found[name] = {"type": type_name(self.namespace[name]), "size": size}
        return dict(sorted(found.items()))
