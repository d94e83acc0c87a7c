"""The kernel's end of its pairing with a resident. It sends what that lacks of the notebook.

Each job for the resident takes an update along, and each result is an answer. Both are applied in order.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.cells.kernel.name_states import Remote
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.remote_values import RemoteValues
from nbexec.cells.loaded_result import LoadedResult
from nbexec.cells.messages import Holdings, Update
from nbexec.objects.twins import Written, first_key
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import ATOMS
from nbexec.serialization.references import Refer
from nbexec.store import Blobs, Notes

_UNSURE = object()  # the resident may have any value under this name
_ABSENT = object()
_PAIRS_PER_SEARCH = 2000  # the more pairs there are, the less often the unused ones are looked for


class Prepared(NamedTuple):
    """An update that has been packed. Nothing counts as sent until `Pairing.commit` has it."""

    update: Update
    written: Written
    bound: dict[str, Any]
    patched: list[Any]
    changed_ids: set[int]
    warnings: list[str]


class _Sent(NamedTuple):
    number: int
    follows: int
    patched: set[int]  # ids
    undo: Callable[[], None]


class Pairing(RemoteValues):
    def __init__(self, table: NameTable, name: str) -> None:
        super().__init__(table, name)
        self.id = os.urandom(6).hex()
        self.is_restoring = False  # the next job is the first on a resident that starts from a save
        self.settled: set[str] = set()  # the names whose values have come from this kernel or gone to it
        self._bound: dict[str, Any] = {}  # what each name stands for there, once all that was sent is applied
        self._number = self._follows = self._acknowledged = 0
        self._unanswered: list[_Sent] = []
        # The keys and the changed objects of results that the resident is to load, until it has answered.
        self._unconfirmed: list[tuple[int, list[int], list[Any]]] = []
        self._forgotten: set[int] = set()
        self._dropped = 0  # how many updates have let go of an object since the last search

    def names(self) -> set[str]:
        return set(self._bound)

    def take_over(self, names: Collection[str], remote: Iterable[str]) -> None:
        """Note the `names` that the resident has from an earlier pairing. Its values stand for `remote`."""
        self._bound = dict.fromkeys(names, _UNSURE) | self._bound
        self._stand_ins.clear()
        self.table.mark({name: Remote(self) for name in remote})

    # Updates

    def prepare(
        self,
        blobs: Blobs,
        values: Mapping[str, Any],
        reached: Iterable[Any],
        attached: Sequence[Any] = (),
        *,
        reaches_all: bool = False,
    ) -> Prepared:
        """Pack an update.

        `values` are the job's variables, and `reached` is all that it can get at from those.
        """
        twins, namespace = self.twins, self.table.namespace
        objects, stale = {id(each): each for each in reached}, set(map(id, self._objects(self._stale)))
        arrays = [each for each in objects.values() if _has_memory(each)]
        memory = Memory(twins.arrays() if arrays else ())
        objects |= {id(each): each for array in arrays for each in memory.sharing(array)}
        changes = twins.changes_among(objects.values(), skip=stale, known=twins.make_views(arrays, stale))
        changed_ids, patched = changes.ids, self._targets(changes.ids)
        unmerged = {each.number: sorted(self.table.overruled(each)) for each in self.pending()}
        bound, unbound = self._rebindings(values, unmerged, changes.replaced)
        bases = self._bases(arrays, changes.replaced) if arrays and (bound or changed_ids) else None

        def dump(seeds: list[Any], patches: list[tuple[Any, ...]], replaced: dict[int, Any]) -> Dump:
            made = Dump(blobs, namespace, with_globals=True, paired=seeds, bases=bases, refer=Refer.TO_NAMED)
            made.write((dict(bound), list(patches), dict(replaced)))
            return made.attach(list(attached)) if attached else made

        warnings = self._replaced_in_remote(changes.replaced)
        written = twins.write(dump, changes, objects.values(), list(bound.values()))
        self._number += 1  # also if it is given up, since the resident may have taken it by then
        update = Update(
            pairing=self.id,
            number=self._number,
            follows=self._follows,
            seeds=written.seeds,
            packed=written.packed,
            unbound=unbound,
            forgotten=sorted(self._forgotten),
            remote=sorted(self.table.remote(self)),
            unmerged=unmerged,
            reaches_all=reaches_all,
        )
        return Prepared(update, written, bound, patched, changed_ids, warnings)

    def _rebindings(
        self, values: Mapping[str, Any], unmerged: Mapping[int, list[str]], replaced: Container[int]
    ) -> tuple[dict[str, Any], list[str]]:
        """Return those of `values` that the resident must bind, and the other names that it must unbind."""
        table = self.table
        unsure = {name for names in unmerged.values() for name in names if name.isidentifier()}
        # Else a cell that binds the same object again would not be seen to overrule a job elsewhere.
        for other in table.pending:
            if other.holder is not self or other.sweep:
                unsure |= other.claims(table.namespace).names

        def has(name: str, value: Any) -> bool:
            return (
                self._bound.get(name, _UNSURE) is value and name not in unsure and id(value) not in replaced
            )

        others = {*self._bound, *unsure} - values.keys() - table.remote(self).keys()
        unbound = sorted(name for name in others if not has(name, table.namespace.get(name, _ABSENT)))
        return {name: value for name, value in values.items() if not has(name, value)}, unbound

    def _bases(self, arrays: Iterable[Any], replaced: Container[int]) -> Memory:
        """Return the arrays whose views go as views: those that are there already, or go along."""
        there = (each for each in self.twins.unmoved_arrays() if id(each) not in replaced)
        going = (each for each in arrays if id(each) not in self.twins.keys or id(each) in replaced)
        return Memory([*there, *going])

    def _targets(self, ids: Iterable[int]) -> list[Any]:
        return [self.twins.objects[self.twins.keys[each]] for each in ids]

    def _replaced_in_remote(self, replaced: Mapping[int, Any]) -> list[str]:
        if not replaced:
            return []
        return [
            f"A {type(each).__name__} that `{name}` holds has changed here, and cannot be updated in place. "
            f"On {self.title}, `{name}` still has it as it was."
            for name in self.table.remote(self)
            for each in self.stand_in(name).objects_here
            if id(each) in replaced
        ]

    def commit(self, prepared: Prepared) -> None:
        update, twins = prepared.update, self.twins
        first = first_key(update.number, is_answer=False)
        restore_states = twins.states_of(prepared.changed_ids)
        keys, names = [first + key for key in prepared.written.new], [*prepared.bound, *update.unbound]
        forgotten = update.forgotten

        def undo() -> None:
            twins.forget(keys)
            restore_states()
            self._bound |= dict.fromkeys(names, _UNSURE)
            self._forgotten.update(forgotten)

        twins.add(first, prepared.written.new, prepared.patched)
        self._note_dropped(names, has_patches=bool(prepared.patched))
        for name in update.unbound:
            self._bound.pop(name, None)
        self._bound |= {name: value for name, value in prepared.bound.items() if name.isidentifier()}
        self.settled.update(names)
        self._forgotten.difference_update(forgotten)
        self._unanswered.append(_Sent(update.number, update.follows, prepared.changed_ids, undo))
        self._follows = update.number

    def pending(self) -> list[Any]:
        return [each for each in self.table.pending if each.holder is self]

    # Pairs that are of no more use

    def _note_dropped(self, names: Iterable[str], *, has_patches: bool) -> None:
        self._dropped += has_patches or any(type(self._bound.get(name)) not in ATOMS for name in names)

    def forget_unused(self) -> None:
        """Drop the unused pairs, unless an answer is under way, which may refer to any."""
        if self.pending():
            return
        namespace = self.table.namespace
        gone = [
            n for n, old in self._bound.items() if old is not _UNSURE and namespace.get(n, _ABSENT) is not old
        ]
        is_large = any(_has_memory(self._bound[name]) or name in self._stale_names for name in gone)
        self._note_dropped(gone, has_patches=False)
        self._bound |= dict.fromkeys(gone, _UNSURE)
        if is_large or self._dropped > len(self.twins.objects) // _PAIRS_PER_SEARCH:
            self._dropped, self._stale_memory = 0, None
            self._stand_ins = {name: self.stand_in(name) for name in self.table.remote(self)}
            self.forget(self.twins.unused())

    def forget(self, keys: Collection[int]) -> None:
        gone = set(map(id, self._objects(keys)))
        self._bound |= {name: _UNSURE for name, value in self._bound.items() if id(value) in gone}
        self._forgotten.update(keys)
        super().forget(keys)

    # Answers

    def note_names(
        self, values: Mapping[str, Any], unsure: Iterable[str], replaced: Mapping[int, Any]
    ) -> None:
        """Note that these names have new values there. `replaced` has new objects by old ids."""
        unsure = list(unsure)
        self._note_dropped([*values, *unsure], has_patches=bool(replaced))
        if replaced:
            self._bound = {name: replaced.get(id(value), value) for name, value in self._bound.items()}
        self._bound |= {**values, **dict.fromkeys(unsure, _UNSURE)}
        self.settled.update(values, unsure)

    def note_holdings(self, holdings: Holdings) -> None:
        self._acknowledge(holdings.applied)
        self._unconfirmed = [each for each in self._unconfirmed if each[0] > holdings.applied]
        super().note_holdings(holdings)

    def add_result(self, number: int, result: LoadedResult, *, is_applied: bool) -> None:
        """Pair the objects of another job's result, which the resident loads for this update's cell."""
        targets = [patch.target for patch in result.patches]
        for old, _ in result.replaced:
            self.twins.unpair(old)
        self._unconfirmed.append((number, self.twins.add_loaded(result.tables, targets), targets))
        self.twins.distrust([*(each for each, _ in result.unpatched), *(() if is_applied else targets)])
        self.note_names({}, [*result.values, *result.deleted, *result.missing], {})

    def withdraw_results(self) -> None:
        """Take back `add_result` for the cells that never ran, and that no later answer vouches for."""
        while self._unconfirmed:
            _, keys, targets = self._unconfirmed.pop()
            self.twins.distrust(targets)
            self.forget(keys)

    def _acknowledge(self, applied: int) -> None:
        self._unanswered = [each for each in self._unanswered if each.number > applied]
        self._acknowledged = applied

    def roll_back(self, holdings: Holdings) -> bool:
        """Undo the updates that the resident lacks. Return False if it has even lost some that it had."""
        applied = holdings.applied if holdings.pairing == self.id else 0
        if applied < self._acknowledged:
            return False
        self._acknowledge(applied)
        while self._unanswered:
            sent = self._unanswered.pop()
            sent.undo()
            self._follows = sent.follows
        return True

    def was_patched(self, value: Any, after: int) -> bool:
        return any(each.number > after and id(value) in each.patched for each in self._unanswered)

    def awaits(self, number: int) -> bool:
        return any(each.number == number for each in self._unanswered)

    def take_save(self, holdings: Holdings, stale: Iterable[int], notes: Notes) -> list[str]:
        """Note what an ended resident has saved. Return the names that are lost, since it could not."""
        self._set_stale(dict.fromkeys(stale, "") | self._stale)
        self._stale_names = holdings.stale_names if holdings.pairing == self.id else ()
        unsaved = notes.unsaved.keys() & self.table.remote(self).keys()
        lost = self.lose({name: f"it cannot be pickled: {notes.unsaved[name]}" for name in unsaved})
        lost += self.lose_pairs(notes.unpaired, "it cannot be pickled")
        self._bound |= dict.fromkeys(self._bound.keys() - {*notes.names}, _UNSURE)
        return lost


def _has_memory(value: Any) -> bool:
    return adapter_of(type(value)).has_memory
