"""Packs what a cell has set, deleted and changed as its job's result."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbexec.cells import handles
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.dividing import Contents, Divider
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.messages import CellResult
from nbexec.cells.outputs import Outputs
from nbexec.cells.outside import OutsideWatch
from nbexec.errors import StoreError
from nbexec.objects.diff import ChangeFinder, Changes
from nbexec.objects.reach import Reach
from nbexec.serialization import find_unpicklable
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, quoted
from nbexec.serialization.standard_types import ENTRIES, entries_patch
from nbexec.store import Payload


class _Unpicklable(Exception):
    """Has the outputs, of which some part cannot be pickled."""


class ResultPacker(Outputs):
    """Packs a fresh job's result. Make it just before the cell runs, and call `pack` after."""

    later: Sequence[str] = ()  # the blobs that the first part of the result does not need

    def __init__(self, job: JobNamespace, usage: CellFacts, canonical: Sequence[Any] | None) -> None:
        """Take the snapshots to compare with.

        With `canonical`, the result can also be loaded over equal inputs that list their objects alike.
        """
        super().__init__(job, usage)
        self._upstream_parts = job.parts
        namespace = job.namespace
        self._paired, self._addresses = job.paired_objects()
        self._portable = None
        if canonical is not None:
            positions = {id(value): position for position, value in reversed(list(enumerate(canonical)))}
            self._portable = [positions.get(id(value), -1) for value in self._paired]
        watched: Iterable[Any] = self._paired
        if job.sent.upstream:  # much of what upstream jobs had is out of this one's reach
            reach = Reach(namespace, namespace).add_names(job.sent.names)
            reach.add([job.attached, [each.changes for each in job.outside]])
            reached = reach.add(namespace[name] for name in self._swept).seen.values()
            # A search passes over constants, but one such as a pandas Index has a name that can change.
            watched = [*reached, *(each for each in self._paired if kind_of(type(each)) is Kind.CONSTANT)]
        self._finder = ChangeFinder(self._paired, watched, namespace)
        self._entries = {name: dict(namespace[name]) for name in job.sent.entries or () if name in namespace}
        self._kept: dict[str, str] = {}

    def pack(
        self,
        error: PackedError | None,
        outside: OutsideWatch | None = None,
        gathered: list[dict[str, Any]] | None = None,
    ) -> Payload:
        self._outside = outside
        try:
            return self._pack(error, gathered, may_fail=True)
        except _Unpicklable as failure:
            outputs = failure.args[0]
        with handles.set_aside(outputs, self._namespace, set(map(id, self._paired)), bool) as taken:
            self.warnings += [
                str(each) for each in taken if not each.is_the_librarys_own(self._finder.differs)
            ]
            return self._pack(error, gathered, may_fail=False)

    def _pack(
        self, error: PackedError | None, gathered: list[dict[str, Any]] | None, *, may_fail: bool
    ) -> Payload:
        namespace, outside, said = self._namespace, self._outside, len(self.warnings)
        values, deleted = self._rebound(), self._deleted()
        changes = self._finder.changes(in_place=not self._swept)
        changed = self._changed(values, changes.ids)
        values |= self._surely_set(error)
        self._patch_only_entries(changes)
        if self._swept:
            values, deleted, changed = self._of_sweep(values, changed), [], {}
            changes = Changes(replaced=changes.replaced)
        elif self._out is not None:
            values = {name: value for name, value in values.items() if name in self._out}
            changed = {name: value for name, value in changed.items() if name in self._out}
            deleted = [name for name in deleted if name in self._out]
            wanted = self._reach([*values.values(), *changed.values()]).seen
            changes.patches = {key: patch for key, patch in changes.patches.items() if key in wanted}
            changes.nested &= wanted.keys()
            if outside:
                named = (namespace[name] for name in self._out if name in namespace)
                outside.keep_only(self._reach(named).seen)
        result = self._result(values, changed, deleted, changes, error)
        result.gathered = gathered
        result.sets = sorted({*values, *result.imported})
        try:
            return self._store(result, values, changed, changes, may_fail=may_fail)
        except _Unpicklable:
            del self.warnings[said:]
            raise

    def _patch_only_entries(self, changes: Changes) -> None:
        """Narrow the patches of dicts to the entries used.

        Other cells may have set other entries of these dicts meanwhile.
        """
        for name, before in self._entries.items():
            if patch := changes.patches.get(id(now := self._before[name])):
                earlier = (*before, *(self._sent.entries or {})[name])
                content = entries_patch(before, now, earlier, changes.replaced)
                changes.patches[id(now)] = patch._replace(how=ENTRIES, content=content)

    def _store(
        self,
        result: CellResult,
        values: dict[str, Any],
        changed: dict[str, Any],
        changes: Changes,
        *,
        may_fail: bool,
    ) -> Payload:
        of_modules: list[Any] = []
        if self._outside:
            held = lambda: {*map(id, self._paired), *self._reach([*values.values(), *changed.values()]).seen}  # noqa: E731
            of_modules, result.outside = self._outside.pack(held)
        more = (of_modules,) if of_modules else ()
        if result.gathered:  # those come as lists
            values = {name: value for name, value in values.items() if name not in result.gathered[0]}
        paired: list[Any] = []
        is_small = all(type(value) in ATOMS and sys.getsizeof(value) < 1000 for value in values.values())
        if not is_small or changes.patches or changes.replaced or more:
            # What has to travel whole gives up its place to a blank.
            portable = self._portable or [0] * len(self._paired)
            paired = [
                object() if id(value) in changes.replaced or position < 0 else value
                for value, position in zip(self._paired, portable, strict=True)
            ]
            result.portable = self._portable
        places = {id(value): place for place, value in enumerate(self._paired)} if changes.replaced else {}
        replaced = {places[key]: value for key, value in changes.replaced.items() if not self._swept}
        whole = Contents(values, changed, [tuple(patch) for patch in changes.patches.values()], replaced)
        try:
            divider = self._write(result, whole, more, paired)
        except StoreError:
            raise
        except FAULTS:
            if may_fail:
                raise _Unpicklable(values | changed) from None
            self._leave_out_failures(*whole, paired)
            result.kept = self._kept or None
            divider = self._write(result, whole, more, paired)
        del whole, replaced, more, of_modules
        changes.patches.clear()  # so that what they hold counts as made for the occasion
        at_once, self.later = divider.finish(result)
        result.missing, result.changes = self.missing, sorted(changed.keys() - self._kept.keys())
        result.holds = self._held_inputs(result)
        return Payload(result.dumps(), (*at_once, *self.later))

    def _held_inputs(self, result: CellResult) -> list[str]:
        """Return the inputs whose mutable objects the result refers to."""
        places = {*(result.referred or ()), *(at for part in result.parts for at in part["referred"])}
        held = (self._paired[at] for at in places if at < len(self._paired))
        ids = self._reach(held).objects.keys() if places else ()

        def holds(value: Any) -> bool:
            return id(value) in ids or not self._reach([value]).objects.keys().isdisjoint(ids)

        return [name for name in self._sent.names if ids and holds(self._before.get(name))]

    def _write(
        self, result: CellResult, whole: Contents, more: tuple[Any, ...], paired: list[Any]
    ) -> Divider:
        kept = set(map(id, paired))
        arrays = [value for value in self._finder.unmoved_arrays() if id(value) in kept]
        divider = Divider(
            self._namespace,
            self._paired,
            paired,
            self._addresses if paired else [],
            self._upstream_parts if paired else {},
            functools.partial(self._dump, self._bases(whole.values, paired, arrays)),
            math.inf if self._sent.limit is None else self._sent.limit,
        )
        if not self._sent.is_far:
            divider.spare_in_place(whole)
        dumps = divider.write(result, whole, more, self._blobs, by_name=bool(self._swept))
        needed = {name for dump in dumps for name in dump.hand_over().pickler.needed}
        if self._swept and (lost := needed & {*self._swept, *self._usage.variables}):
            self.warnings.append(
                f"Functions or classes that came back from the sweep read {quoted(lost)}, which here is not "
                "what it was in their job. Pass it as an argument or a default, or keep it in an attribute."
            )
        return divider

    def _leave_out_failures(
        self,
        values: dict[str, Any],
        changed: dict[str, Any],
        patches: list[tuple[Any, ...]],
        replaced: dict[int, Any],
        paired: list[Any],
    ) -> None:
        """Take out each output that cannot be pickled, so that it spoils no other."""
        spoiled = find_unpicklable.failing(
            {patch[0]: patch[2] for patch in patches} | replaced, self._namespace, paired
        )
        patches[:] = [patch for patch in patches if patch[0] not in spoiled]
        for place in spoiled:
            replaced.pop(place, None)
        lost = {id(self._paired[place]) for place in spoiled}
        outputs: Mapping[str, Any] = values | changed
        for name, value in outputs.items():
            holds_lost = bool(lost) and self._reaches(value, lost)
            culprit = find_unpicklable.find(name, value, self._namespace, () if holds_lost else paired)
            why = str(culprit or "part of it cannot be pickled")
            if (culprit or holds_lost) and name in self._before and self._before[name] is value:
                self._kept[name] = why
                values.pop(name, None)
                if id(value) in map(id, paired):
                    changed[name] = value
                else:
                    changed.pop(name, None)
            elif culprit and find_unpicklable.find(name, value, self._namespace, paired):
                self.missing[name] = f"{why}. {find_unpicklable.WAY_OUT}"
                values.pop(name, None)
