"""The kernel's end of its pairing with a resident: what that has of the notebook, and what only that has.

Each job for the resident takes an update along, and each result is an answer. Both are applied in order.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.cells.analysis.guesses import Guess
from nbexec.cells.kernel.name_table import Failed, Held, Lost, NameTable, Trouble
from nbexec.cells.resident.messages import HeldValue, Holdings, Update
from nbexec.job_context.state import outgoing
from nbexec.objects.reach import Reach, StandIn
from nbexec.objects.twins import Twins, Written, first_key
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import ATOMS
from nbexec.serialization.pickling import Dump
from nbexec.serialization.references import Refer
from nbexec.store import Blobs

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


class Pairing:
    def __init__(self, table: NameTable, name: str) -> None:
        self.name, self.title = name, f"the resident {name!r}"
        self.id = os.urandom(6).hex()
        self.table, self.twins = table, Twins(table.namespace)
        self.held: dict[str, HeldValue] = {}  # as the last answer had them
        self.guesses: dict[str, Guess] = {}  # of those
        self.is_restoring = False  # the next job is the first on a resident that starts from a save
        self._stale: dict[int, str] = {}  # by key, with why the change cannot be pickled
        self._unloadable: dict[int, str] = {}  # those among them whose changes came, but did not load
        self._stale_names: Sequence[str] = ()
        self._deeper: Sequence[int] = ()
        self._within = HeldValue()
        self._in_modules: list[int] = []  # the keys of stale objects that any code may get at
        self._bound: dict[str, Any] = {}  # what each name stands for there, once all that was sent is applied
        self._settled: set[str] = set()
        self._number = self._follows = self._acknowledged = 0
        self._unanswered: list[_Sent] = []
        self._forgotten: set[int] = set()
        self._dropped = 0  # how many updates have let go of an object since the last search
        self._stand_ins: dict[str, StandIn] = {}
        self._stale_memory: Memory | None = None
        self._everything: list[
            Any
        ] = []  # it is in every stand-in, since any two held values may share a part
        table.holders.append(self)

    # What only the resident has

    @property
    def has_stale(self) -> bool:
        return bool(self._stale)

    @property
    def has_deeper(self) -> bool:
        return bool(self._deeper)

    def names_there(self) -> set[str]:
        return {*self.table.held(self), *self._stale_names}

    def stand_in(self, name: str) -> StandIn:
        if name not in self._stand_ins:
            # Nothing is known yet of a value from an earlier kernel, so it may use any name.
            unknown = () if name in self.held else sorted(self._bound.keys() - self.table.held(self).keys())
            self._stand_ins[name] = self._stand_in_for(self.held.get(name) or HeldValue(reads=unknown))
        return self._stand_ins[name]

    def leads_further(self, reach: Reach) -> bool:
        """Tell whether some of these objects hold more on the resident than here."""
        return bool(self.stale_in(reach)) or any(
            id(each) in reach.seen for each in self._objects(self._deeper)
        )

    def within(self) -> StandIn:
        return self._stand_in_for(self._within)

    def _stand_in_for(self, value: HeldValue) -> StandIn:
        return StandIn([self._everything, *self._objects(value.keys)], value.reads, value.writes)

    def _objects(self, keys: Iterable[int]) -> list[Any]:
        return [self.twins.objects[key] for key in keys if key in self.twins.objects]

    def stale_in(self, reach: Reach) -> list[Any]:
        if not self._stale:
            return []
        stale = self._objects(self._stale)
        if self._stale_memory is None:
            self._stale_memory = Memory(stale)
        found = [each for each in stale if id(each) in reach.seen] + self._objects(self._in_modules)
        found += [each for array in reach.arrays for each in self._stale_memory.sharing(array)]
        return list({id(each): each for each in found}.values())

    def why_stale(self, value: Any) -> str:
        return self._stale.get(self.twins.keys.get(id(value), 0), "")

    def knows(self) -> set[str]:
        return {*self._bound, *self._settled}

    def settled_names(self) -> set[str]:
        """Return those whose values have come from this kernel or gone to it."""
        return set(self._settled)

    def take_over(self, names: Collection[str], held: Iterable[str]) -> None:
        """The resident has these `names` from an earlier pairing. Its values stand for the `held` ones."""
        self._bound = dict.fromkeys(names, _UNSURE) | self._bound
        self._stand_ins.clear()
        self.table.mark({name: Held(self) for name in held})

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
        """`values` are the job's variables, and `reached` is all that it can get at from those."""
        twins, table = self.twins, self.table
        objects = {id(each): each for each in reached}
        stale = set(map(id, self._objects(self._stale)))
        arrays = [each for each in objects.values() if _has_memory(each)]
        if arrays and (paired := twins.arrays()):
            memory = Memory(paired)
            objects |= {id(each): each for array in arrays for each in memory.sharing(array)}
        changes = twins.changes_among(objects.values(), skip=stale, known=twins.make_views(arrays, stale))
        unmerged = {each.number: sorted(table.overruled(each)) for each in self.pending()}
        unsure = {name for names in unmerged.values() for name in names if name.isidentifier()}
        # Else a cell that binds the same object again would not be seen to overrule that job.
        unsure.update(
            n
            for e in table.pending
            if e.holder is not self or e.sweep
            for n in e.claims(table.namespace).names
        )

        def has(name: str, value: Any) -> bool:
            is_bound = self._bound.get(name, _UNSURE) is value
            return is_bound and name not in unsure and id(value) not in changes.replaced

        held = table.held(self)
        bound = {name: value for name, value in values.items() if not has(name, value)}
        others = {*self._bound, *unsure} - values.keys() - held.keys()
        unbound = [name for name in others if not has(name, table.namespace.get(name, _ABSENT))]
        changed_ids, patched = changes.ids, self._targets(changes.ids)
        new = (each for each in arrays if id(each) not in twins.keys or id(each) in changes.replaced)
        needs_bases = arrays and (bound or changed_ids)
        unmoved = (e for e in twins.unmoved_arrays() if id(e) not in changes.replaced) if needs_bases else ()
        bases = Memory([*unmoved, *new]) if needs_bases else None

        def dump(seeds: list[Any], patches: list[tuple[Any, ...]], replaced: dict[int, Any]) -> Dump:
            made = Dump(
                blobs, table.namespace, with_globals=True, paired=seeds, bases=bases, refer=Refer.TO_NAMED
            )
            made.write((dict(bound), list(patches), dict(replaced)))
            return made.attach(list(attached)) if attached else made

        warnings = self._replaced_in_held(changes.replaced)
        written = twins.write(dump, changes, objects.values(), list(bound.values()))
        self._number += 1  # also if it is given up, since the resident may have taken it by then
        update = Update(
            self.id,
            self._number,
            self._follows,
            written.seeds,
            written.packed,
            sorted(unbound),
            sorted(self._forgotten),
            sorted(held),
            unmerged,
            reaches_all,
        )
        return Prepared(update, written, bound, patched, changed_ids, warnings)

    def _targets(self, ids: Iterable[int]) -> list[Any]:
        return [self.twins.objects[self.twins.keys[each]] for each in ids]

    def _replaced_in_held(self, replaced: Mapping[int, Any]) -> list[str]:
        return [
            f"A {type(each).__name__} that `{name}` holds has changed here, and cannot be updated in place. "
            f"On {self.title}, `{name}` still has it as it was."
            for name in (self.table.held(self) if replaced else ())
            for each in self.stand_in(name).held_objects
            if id(each) in replaced
        ]

    def commit(self, prepared: Prepared) -> None:
        update, twins = prepared.update, self.twins
        first, restore_states = (
            first_key(update.number, is_answer=False),
            twins.states_of(prepared.changed_ids),
        )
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
        self._settled.update(names)
        self._forgotten.difference_update(forgotten)
        self._unanswered.append(_Sent(update.number, update.follows, prepared.changed_ids, undo))
        self._follows = update.number

    def pending(self) -> list[Any]:
        return [each for each in self.table.pending if each.holder is self]

    # Pairs that are of no more use

    def _note_dropped(self, names: Iterable[str], *, has_patches: bool) -> None:
        self._dropped += has_patches or any(type(self._bound.get(name)) not in ATOMS for name in names)

    def forget_unused(self) -> None:
        """Call it before a job is planned. An answer that is under way may refer to any pair."""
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
            self._stand_ins = {name: self.stand_in(name) for name in self.table.held(self)}
            self.forget(self.twins.unused())

    def forget(self, keys: Collection[int]) -> None:
        self.twins.forget(keys)
        self._forgotten.update(keys)
        self._set_stale({key: why for key, why in self._stale.items() if key in self.twins.objects})

    # Answers

    def newly_stale(self, holdings: Holdings) -> list[Any]:
        return self._objects(holdings.stale.keys() - self._stale.keys())

    def note_names(
        self, values: Mapping[str, Any], unsure: Iterable[str], replaced: Mapping[int, Any]
    ) -> None:
        """An answer says that these names have new values there. `replaced` has new objects by old ids."""
        unsure = list(unsure)
        self._note_dropped([*values, *unsure], has_patches=bool(replaced))
        if replaced:
            self._bound = {name: replaced.get(id(value), value) for name, value in self._bound.items()}
        self._bound |= {**values, **dict.fromkeys(unsure, _UNSURE)}
        self._settled.update(values, unsure)

    def note_patches(self, applied: Iterable[Any], failed: Iterable[tuple[Any, str]]) -> None:
        keys = self.twins.keys
        for each in applied if self._unloadable else ():
            self._unloadable.pop(keys.get(id(each), 0), None)
        self._unloadable |= {keys[id(each)]: why for each, why in failed if id(each) in keys}
        self._set_stale(
            self._stale | {k: why for k, why in self._unloadable.items() if k in self.twins.objects}
        )

    def take_holdings(self, holdings: Holdings) -> None:
        self._acknowledge(holdings.applied)
        self.held = {name: HeldValue(*each) for name, each in holdings.held.items()}
        self._deeper = holdings.deeper
        self._stale_names, self._within = holdings.stale_names, HeldValue(*holdings.within)
        self._unloadable = {key: why for key, why in self._unloadable.items() if key not in holdings.stale}
        stale = holdings.stale | self._unloadable
        self._set_stale({key: why for key, why in stale.items() if key in self.twins.objects})
        self._stand_ins = {}
        self._stand_ins = {name: self.stand_in(name) for name in self.held}  # they keep their objects paired

    def _set_stale(self, stale: dict[int, str]) -> None:
        if stale.keys() - self._stale.keys():
            ids = {key for each in outgoing.all_chosen() for key in each.ids}
            self._in_modules = [key for key in stale if id(self.twins.objects[key]) in ids]
        self._in_modules = [key for key in self._in_modules if key in stale and not stale[key]]
        self._stale, self._stale_memory = stale, None
        self._stale_names = self._stale_names if stale else ()

    def _acknowledge(self, applied: int) -> None:
        self._unanswered = [each for each in self._unanswered if each.number > applied]
        self._acknowledged = applied

    def roll_back(self, holdings: Holdings) -> bool:
        """The resident lacks the later updates. Return False if it has even lost some that it had."""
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

    # Losses

    def take_save(self, holdings: Holdings, stale: Iterable[int], notes: Mapping[str, Any]) -> list[str]:
        """The resident has ended. Return the names that are lost, since it could not save them."""
        self._set_stale(
            self._stale | {key: self._stale.get(key, "") for key in stale if key in self.twins.objects}
        )
        self._stale_names = holdings.stale_names if holdings.pairing == self.id else ()
        unsaved, held = notes["unsaved"], self.table.held(self)
        lost = self.lose(
            {name: f"it cannot be pickled: {why}" for name, why in unsaved.items() if name in held}
        )
        lost += self.lose_pairs(notes["unpaired"], "it cannot be pickled")
        self._bound |= dict.fromkeys(self._bound.keys() - {*notes["names"]}, _UNSURE)
        return lost

    def lose(self, reasons: Mapping[str, str]) -> list[str]:
        self.table.mark({n: Lost(f"`{n}` was lost with {self.title}: {why}.") for n, why in reasons.items()})
        return sorted(reasons)

    def lose_pairs(self, keys: Collection[int], why: str) -> list[str]:
        """The resident no longer has these. Return the names whose latest values went with them."""
        stale = {id(each): each for each in self._objects(self._stale.keys() & set(keys))}
        memory, namespace = Memory(stale.values()), self.table.namespace
        troubles: dict[str, Trouble] = {}
        for name, value in list(namespace.items()) if stale else ():
            reach = Reach(namespace, {}).add([value] if name[:1] != "_" and name != "Out" else ())
            if stale.keys().isdisjoint(reach.seen) and not any(map(memory.sharing, reach.arrays)):
                continue
            if name in self._stale_names or id(value) in stale:
                troubles[name] = Lost(f"The latest `{name}` was lost with {self.title}: {why}.")
            else:
                troubles[name] = Failed(
                    f"A part of `{name}` is out of date: its changes were lost with {self.title}."
                )
        self.table.mark(troubles)
        gone = set(map(id, self._objects(keys)))
        self._bound |= {name: _UNSURE for name, value in self._bound.items() if id(value) in gone}
        self.forget(keys)
        return sorted(name for name, each in troubles.items() if isinstance(each, Lost))

    def close(self, why: str) -> list[str]:
        """Return the names that are lost."""
        lost = self.lose(dict.fromkeys(self.table.held(self), why))
        lost += self.lose_pairs(list(self._stale), why)
        self.table.holders.remove(self)
        return lost


def _has_memory(value: Any) -> bool:
    return adapter_of(type(value)).has_memory
