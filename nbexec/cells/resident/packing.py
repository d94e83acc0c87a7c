"""Packs the result of a cell on a resident. What is large, or cannot be pickled, stays there."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from nbexec.cells import handles, measuring
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.job_inputs import JobInputs
from nbexec.cells.measuring import Unpaired
from nbexec.cells.messages import PAIRS, CellResult, Holdings, RemoteValue, Update
from nbexec.cells.outputs import Outputs
from nbexec.cells.outside import OutsideWatch
from nbexec.cells.resident.namespace import ResidentNamespace
from nbexec.errors import StoreError
from nbexec.objects.diff import Changes
from nbexec.objects.reach import Reach
from nbexec.objects.twins import Written, first_key
from nbexec.serialization import find_unpicklable
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.dumping import Dump
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import ATOMS, FAULTS, quoted


class _Identity(NamedTuple):
    """Stands for a remote value, which a cell must be able to free before it loads another."""

    id: int


class ResidentPacker(Outputs):
    """Packs a resident's answer.

    Make it just before the cell runs, and call `pack` after. Call `undo` if the result is not stored.
    """

    def __init__(self, resident: ResidentNamespace, job: JobInputs, update: Update, usage: CellFacts) -> None:
        super().__init__(job, usage)
        self._resident, self._twins, self._update = resident, resident.twins, update
        if self._out is None and not self._swept:
            self._before |= {name: _Identity(id(self._namespace[name])) for name in resident.remote}
        # Nothing tells what a value that cannot be pickled, or that no kernel knows, may lead to.
        opaque = {*resident.of_functions, *(name for name, each in resident.remote.items() if each.why)}
        self._reaches_all = update.reaches_all or not opaque.isdisjoint(job.sent.names)
        self._named = {*job.sent.names, *usage.writes}  # a new value may get the id of the one before
        self._uses_remote = self._reaches_all or not resident.remote.keys().isdisjoint(self._named)
        self._uses_remote |= not {*resident.stale, *resident.deeper}.isdisjoint(resident.reached)
        self._staying: dict[str, str] = {}  # with why each cannot be pickled
        self._stale: dict[int, str] = {}  # likewise, by id
        self._set: list[str] = []
        self._states_before = self._twins.states_of(())
        self._new_keys: list[int] = []
        self._paired: list[Any] = []
        self.warnings, resident.warnings = resident.warnings, []

    def _rebound(self) -> dict[str, Any]:
        same = {
            n
            for n, old in self._before.items()
            if type(old) is _Identity and old.id == id(self._namespace.get(n))
        }
        return {name: value for name, value in super()._rebound().items() if name not in same}

    def pack(
        self, error: PackedError | None, outside: OutsideWatch | None = None
    ) -> tuple[CellResult, tuple[str, ...]]:
        """Return the result, and the blobs that it needs."""
        resident, twins, self._outside = self._resident, self._twins, outside
        rebound, deleted = self._rebound(), self._deleted()
        self._set = [*rebound, *deleted]
        self._paired = self._within_reach()
        stale = set(map(id, resident.stale_objects()))
        changes = twins.changes_among(self._paired, skip=stale)
        changed = self._changed(rebound, changes.ids)
        values = rebound | self._surely_set(error)
        if self._swept:
            values, deleted = self._of_sweep(values, {}), []
            self._stale = dict.fromkeys(changes.ids, "")
            if changed:
                self.warnings.append(
                    f"The items ran in turn on the same objects, so each saw the earlier ones' changes to "
                    f"{quoted(changed)}. Those changes stay."
                )
        else:
            if self._out is not None:
                values = {name: value for name, value in values.items() if name in self._out}
                deleted = [name for name in deleted if name in self._out]
            self._keep_large_changes(changes, changed.values())
        result = self._result(values, changed, deleted, changes, error)
        written = {*values, *deleted, *result.imported} if not self._swept else set()
        if not self._swept:
            self._staying = {
                n: why for n, v in values.items() if (why := self._why_it_stays(n, v)) is not None
            }
        fetched = self._add_wanted(values, result, changes)
        blobs = self._store(result, values, changed, changes)
        self._restore(name for name in self._set if name not in written)
        holdings = self._note_holdings(written, fetched, changed)
        result.holdings, result.missing = holdings.to_dict(), self.missing
        return result, blobs

    def _within_reach(self) -> list[Any]:
        objects = self._twins.objects
        keys = objects if self._reaches_all else self._resident.reached
        found = {id(objects[key]): objects[key] for key in keys if key in objects}
        return [value for key, value in found.items() if key in self._twins.keys]

    # What stays

    def _why_it_stays(self, name: str, value: Any) -> str | None:
        """Return None if it comes back, and no words if it is only large."""
        if type(value) in ATOMS:
            return None if sys.getsizeof(value) <= measuring.SMALL else ""
        found = Unpaired(self._namespace, self._twins.keys).add([value])
        is_small = found.size <= measuring.SMALL and measuring.is_small(value, self._namespace, found.paired)
        if is_small is None:
            return str(find_unpicklable.find(name, value, self._namespace, found.paired) or "")
        return None if is_small else ""

    def _keep_large_changes(self, changes: Changes, inputs: Iterable[Any]) -> None:
        """Keep large changes here. Those of one input come back together or not at all."""
        if not changes.ids or self._are_small(changes, changes.ids):
            return
        groups = [changes.ids & {id(each), *self._reach([each]).seen} for each in inputs]
        groups.append(changes.ids.difference(*groups))
        going = [group for group in groups if self._are_small(changes, group)]
        # A module gets the new object now, and the kernel's search does not enter modules.
        going += (
            [changes.replaced.keys() & each.ids for each in self._outside.chosen] if self._outside else []
        )
        # The kernel could not tell that code needs what its search passes over, such as a pandas Index.
        objects, keys = self._twins.objects, self._twins.keys
        staying = [objects[keys[key]] for key in changes.ids.difference(*going)]
        found = Reach(self._namespace, {}).add(staying)
        findable = {*found.objects, *map(id, found.classes), *map(id, found.functions)}
        self._stale = {id(each): "" for each in staying if id(each) in findable}

    def _are_small(self, changes: Changes, ids: Collection[int]) -> bool:
        objects, keys = self._twins.objects, self._twins.keys
        targets = [objects[keys[key]] for key in ids]
        if Unpaired(self._namespace, keys, ids).add(targets).size > measuring.SMALL:
            return False
        paired = [each for each in self._paired if id(each) not in changes.replaced]
        return bool(measuring.is_small([self._content(changes, key) for key in ids], self._namespace, paired))

    @staticmethod
    def _content(changes: Changes, key: int) -> Any:
        return changes.replaced[key] if key in changes.replaced else changes.patches[key].content

    def _add_wanted(self, values: dict[str, Any], result: CellResult, changes: Changes) -> list[str]:
        """Add what a fetch asks for, and return its names."""
        update, twins, namespace = self._update, self._twins, self._namespace
        if not update.is_fetch:
            return []
        result.deleted += [name for name in update.wanted if name not in self._resident.names]
        for name in set(update.wanted) - set(result.deleted):
            values[name] = namespace[name]
            if update.only_small and (why := self._why_it_stays(name, namespace[name])) is not None:
                self._staying[name] = why
        going = [value for name, value in values.items() if name not in self._staying]
        wanted = self._wanted_changes(going)
        others = set(map(id, self._resident.stale_objects())) - set(map(id, wanted))
        views = twins.make_views(Unpaired(namespace, twins.keys).add(going).arrays, others)
        # A function or a thread may have changed a pair that only these lead to.
        behind = Reach(namespace, {}).add([*going, *wanted]).objects.values()
        more = twins.changes_among(behind, skip=others, known=[*wanted, *views])
        self._paired += [*wanted, *Unpaired(namespace, twins.keys, more.ids).add([*going, *wanted]).paired]
        changes.patches |= more.patches
        changes.replaced |= more.replaced
        return list(update.wanted)

    def _wanted_changes(self, going: list[Any]) -> list[Any]:
        update, objects, stale = self._update, self._twins.objects, self._resident.stale_objects()
        if not update.for_job:
            return [objects[key] for key in update.wanted_keys if key in self._resident.stale]
        if update.reaches_all:
            return stale
        reach = Reach(self._namespace, {}).add([*going, *map(objects.get, update.wanted_keys)])
        memory = Memory(stale)
        sharing = {id(each) for array in reach.arrays for each in memory.sharing(array)}
        return [each for each in stale if id(each) in reach.seen or id(each) in sharing]

    # What goes

    def _store(
        self, result: CellResult, values: dict[str, Any], changed: dict[str, Any], changes: Changes
    ) -> tuple[str, ...]:
        of_modules: list[Any] = []
        if self._outside:
            remote = lambda: {*self._twins.keys, *self._reach([*values.values(), *changed.values()]).seen}  # noqa: E731
            of_modules, result.outside = self._outside.pack(remote)
        try:
            written = self._write(values, changed, changes, of_modules)
        except StoreError:
            raise
        except FAULTS:
            with self._without_handles(changes):
                self._keep_failures(values, changes)
                written = self._write(values, changed, changes, of_modules)
        result.packed, result.paired = written.packed, [(PAIRS, written.seeds)]
        return written.blobs

    def _write(
        self, values: dict[str, Any], changed: dict[str, Any], changes: Changes, of_modules: list[Any]
    ) -> Written:
        twins = self._twins
        for key in self._stale:
            changes.patches.pop(key, None)
            changes.replaced.pop(key, None)
        going = {name: value for name, value in values.items() if name not in self._staying}
        inputs = {n: v for n, v in changed.items() if id(v) in twins.keys and id(v) not in changes.replaced}
        targets = [twins.objects[twins.keys[key]] for key in changes.ids]
        is_trivial = not (targets or inputs or of_modules) and set(map(type, going.values())) <= ATOMS
        likely = [] if is_trivial else self._paired
        new = (
            []
            if is_trivial
            else Unpaired(self._namespace, twins.keys, changes.ids).add([*going.values(), *targets]).arrays
        )
        arrays = [each for each in twins.unmoved_arrays() if id(each) not in changes.replaced] if new else []
        if self._update.wanted:  # views of these may have gone ahead
            arrays += [each for each in new if id(each) not in twins.keys]

        def dump(paired: list[Any], patches: list[tuple[Any, ...]], replaced: dict[int, Any]) -> Dump:
            parts = (going, inputs, patches, replaced, *([of_modules] if of_modules else ()))
            return self._dump(self._bases(going, paired, arrays), parts, paired, self._blobs).hand_over()

        written = twins.write(dump, changes, likely, list(going.values()))
        if not self._swept:  # the lists of a sweep are the kernel's own
            first = first_key(self._update.number, is_answer=True)
            self._states_before = twins.states_of([*map(id, targets)])
            for each in targets:
                self._resident.stale.pop(twins.keys[id(each)], None)
            self._new_keys = [first + key for key in written.new]
            twins.add(first, written.new, targets)
            went = (*written.new.values(), *targets)
            if deeper := [each for each in went if adapter_of(type(each)).leaves_children_behind(each)]:
                self._resident.deeper.update(twins.keys[id(each)] for each in deeper)
                self._uses_remote = True
        return written

    @contextlib.contextmanager
    def _without_handles(self, changes: Changes) -> Iterator[None]:
        """Describe the changed inputs without the handles that their libraries have made on first use."""
        twins, namespace = self._twins, self._namespace
        names = {*self._sent.names, *self._resident.stale_names} & namespace.keys()
        inputs = {name: namespace[name] for name in sorted(names) if id(namespace[name]) in twins.keys}
        accept = lambda handle: handle.is_the_librarys_own(twins.differs)  # noqa: E731
        with handles.set_aside(inputs, namespace, twins.keys, accept) as taken:
            holders = [each.holder for each in taken if id(each.holder) in changes.ids]
            changes.patches |= twins.changes_among((), known=holders).patches
            yield

    def _keep_failures(self, values: dict[str, Any], changes: Changes) -> None:
        """Keep here each value and each change that cannot be pickled."""
        namespace, keys = self._namespace, self._twins.keys
        paired = [v for v in self._twins.objects.values() if id(v) in keys and id(v) not in changes.replaced]
        paired = list({id(each): each for each in paired}.values())
        contents = {key: self._content(changes, key) for key in changes.ids}
        for key in find_unpicklable.failing(contents, namespace, paired):
            target = self._twins.objects[keys[key]]
            culprit = find_unpicklable.find(type(target).__name__, target, namespace)
            self._stale[key] = str(culprit or "a part of it cannot be pickled")
        paired += [value for key, value in changes.replaced.items() if key in self._stale]
        for name, value in list(values.items()):
            if name not in self._staying and (
                culprit := find_unpicklable.find(name, value, namespace, paired)
            ):
                if self._swept:
                    self.missing[name] = str(culprit)
                    del values[name]
                else:
                    self._staying[name] = str(culprit)

    # Afterwards

    def _restore(self, names: Iterable[str]) -> None:
        """Bind these names as they were, since the kernel will not hear of them."""
        for name in list(names):
            if name not in self._before:
                self._namespace.pop(name, None)
            elif type(self._before[name]) is not _Identity:
                self._namespace[name] = self._before[name]
            elif name not in self._namespace:
                self._resident.unbind([name])

    def _note_holdings(self, written: set[str], fetched: list[str], changed: dict[str, Any]) -> Holdings:
        """Bring the resident's record of what only it has up to date, and return that for the kernel.

        After `big = load(); model.fit(big); n = 1`, `big` is a remote name, the weights of the kernel's
        `model` are stale pairs, and `n` is neither, since it has gone back.
        """
        resident, keys = self._resident, self._twins.keys
        resident.unbind(written - self._namespace.keys())
        resident.names |= written & self._namespace.keys()
        resident.note_written(written, self._outside.found if self._outside else None)
        if self._uses_remote and self._sent.source:  # it may have made them fit to be pickled
            for name in resident.remote.keys() & set(self._sent.names):
                if resident.remote[name].why:
                    why = self._why_it_stays(name, self._namespace[name]) if name in self._namespace else ""
                    resident.remote[name] = resident.remote[name]._replace(why=why or "")
            resident.stale = dict.fromkeys(resident.stale, "")
        for name in (*written, *fetched):
            resident.release(name)
        resident.remote |= {name: RemoteValue(why=why) for name, why in self._staying.items()}
        resident.stale |= {keys[key]: why for key, why in self._stale.items()}
        stale = set(map(id, resident.stale_objects()))
        resident.stale_names -= written
        resident.stale_names |= {n for n, v in changed.items() if stale and self._reaches(v, stale)}
        if self._uses_remote or self._staying or self._stale or fetched:
            resident.measure_all({*self._named, *self._staying})
        holdings = resident.holdings()
        holdings.stayed = sorted(self._staying.keys() & written)
        holdings.fetched = [name for name in fetched if name not in self._staying]
        return holdings

    def undo(self) -> None:
        """Take back an answer that the kernel will not get, so that its changes are found again."""
        resident = self._resident
        self._twins.forget(self._new_keys)
        self._states_before()
        resident.unbind(name for name in self._set if name not in self._before)
        self._restore(self._set)
        resident.forget_written(self._set)
