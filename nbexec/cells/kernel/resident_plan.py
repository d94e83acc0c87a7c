"""Plans a cell for a resident as for any job, and then sends only what the resident lacks of that."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_states import Wanted
from nbexec.cells.kernel.pairing import Pairing, Prepared
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.resident_cell import WITHIN, ResidentCell
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import PAIRED, SUBCLASSES, UPSTREAM, CellInput
from nbexec.errors import StoreError
from nbexec.job_context.state import outgoing
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.tracking.baseline import Extent
from nbexec.objects.reach import Reach, StandIn
from nbexec.serialization.array_overlap import Memory, memory_of
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.code import global_names
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS
from nbexec.store import Blobs

_OUT_OF_SIGHT = {"eval", "exec", "globals"}


class ResidentPlan(Plan):
    """Plans a cell for a resident. Call `commit` once the job has been submitted."""

    cell: ResidentCell

    def __init__(
        self,
        pairing: Pairing,
        known: KnownState | None,
        source: str,
        limits: Limits,
        rerun: str | None,
        needed: Iterable[str] = (),
    ) -> None:
        self._pairing, self.known = pairing, known
        self._extras: dict[str, Any] = {}
        self._within: dict[str, StandIn] = {}
        self._prepared: Prepared | None = None
        pairing.forget_unused()
        super().__init__(pairing.table, source, limits, rerun, needed)
        self._sees_all = False
        if self.usage.invisible:
            self._see_all()
        elif self.reach or pairing.has_deeper:
            self._widen(())

    def _see_all(self) -> None:
        """Bring every name there up to date, since `eval` or `globals` may find any."""
        self._sees_all = True
        self._widen(self._pairing.names() & {*self._namespace, *self._table.remote(self._pairing)})

    def _widen(self, names: Collection[str]) -> None:
        if names or not self.reach:
            self.reach = self.reach or self._table.reach(self._rerun).add_names(self.names)
            self._find_upstream(self.reach.add_names(names))
        if self._pairing.leads_further(self.reach):
            self._within[WITHIN] = self._pairing.within()
            self._find_upstream(self.reach.add(self._within.values()))

    def _new_cell(self, source: str, limits: Limits) -> ResidentCell:
        return ResidentCell(source, limits, holder=self._pairing, known=self.known)

    def must_end_first(self, submission: Submission) -> bool:
        # Behind `host`, a cell that waited here for a job elsewhere would be overtaken by the next.
        is_apart = bool(self.host) and submission.host != self.host and submission.holder is not self._pairing
        if is_apart or submission.is_detached or super().must_end_first(submission):
            return True
        return bool(self._separate(submission.written_memory(self._namespace)))

    def wanted(self) -> list[Wanted]:
        found = []
        for part in self.cell.upstream:
            # Its answer will be merged only after the part, so what is here may as well come now.
            if isinstance(part, StoredPart) and (
                not part.host or part.has_failed or self.must_end_first(part)
            ):
                found.append(Wanted(part, sorted(self._table.remote(part)), part.stale))
        for each in self.elsewhere:
            if each.holder is self._pairing and (stale := self._separate(Memory(each.stale))):
                found.append(Wanted(each.holder, [], stale))
        return found

    def _separate(self, written: Memory) -> list[Any]:
        """Return the written arrays that share memory with an input here, but not on the resident."""
        arrays = self.reach.arrays if self.reach and written else ()
        pairs = [(each, other) for each in arrays for other in written.sharing(each) if other is not each]
        paired = Memory(self._pairing.twins.arrays() if pairs else ())

        def base(array: Any) -> Any:
            return (paired.base_of(array, memory_of(array)) or [array])[0]

        return [other for each, other in pairs if base(each) is not base(other)]

    def _stand_ins(self) -> dict[str, StandIn]:
        remote = self.names.intersection(self._table.remote(self._pairing)) - self._skipped()
        return {name: self._pairing.stand_in(name) for name in sorted(remote)} | self._within

    def values(self) -> dict[str, Any]:
        return super().values() | self._stand_ins()

    def _has_unseen_code(self) -> bool:
        return bool(self._stand_ins()) or super()._has_unseen_code()

    def _write(self, blobs: Blobs, values: dict[str, Any], upstream: list[Any]) -> Dump:
        self._extras = {name: values[name] for name in (SUBCLASSES, PAIRED) if name in values}
        foreign = [job.holder is not self._pairing or job.sweep for job in self._chain()]
        if any(foreign):
            pairs = zip(upstream, foreign, strict=True)
            self._extras[UPSTREAM] = [each if is_foreign else ({}, {}) for each, is_foreign in pairs]
        return super()._write(blobs, values, upstream)

    def _extent_beyond(self) -> Extent:
        # A save may need any module of the user's.
        return None if self._stand_ins() or self._pairing.is_restoring else super()._extent_beyond()

    def snapshot(self, blobs: Blobs, *, with_modules: bool = False) -> tuple[CellInput, tuple[str, ...]]:
        """Return what the resident is sent.

        The first pickle only lists what the cell can reach. It copies no array.
        """
        sent, _ = super().snapshot(MemoryBlobs([]), with_modules=with_modules)
        functions = (
            each for each in self._definitions if getattr(each, "__globals__", None) is self._namespace
        )
        if not self._sees_all and any(
            _OUT_OF_SIGHT & {*global_names(each.__code__)[0]} for each in functions
        ):
            self._see_all()
            sent, _ = super().snapshot(MemoryBlobs([]), with_modules=with_modules)
        cell, pairing, keys = self.cell, self._pairing, self._pairing.twins.keys
        cell.follows = set()
        values = {name: each for name, each in cell.inputs.items() if type(each) is not StandIn}
        of_modules = (pairing.twins.objects[keys[each]] for each in self.state.ids if each in keys)
        reached = [*cell.tables[INPUT].objects.values(), *of_modules]
        # What a remote value leads to is known only as of the last answer.
        remote = self._stand_ins().keys()
        is_unsure = bool(remote) and bool(pairing.pending() or remote - {WITHIN, *pairing.remote})
        self._prepared = prepared = pairing.prepare(
            blobs,
            self._extras | values,
            reached,
            self.state.attached,
            reaches_all=bool(cell.upstream) or is_unsure,
        )
        cell.number = prepared.update.number
        self.state.warnings += prepared.warnings
        update = prepared.update.to_dict()
        return dataclasses.replace(sent, packed=(), update=update), prepared.written.blobs

    def commit(self) -> None:
        assert self._prepared
        self._pairing.commit(self._prepared)
        self._pairing.is_restoring, self._prepared = False, None


class FetchPlan:
    """Asks a resident for some remote values, and for the changes to some stale objects."""

    def __init__(
        self,
        pairing: Pairing,
        blobs: Blobs,
        names: Sequence[str],
        stale: Sequence[Any],
        *,
        only_small: bool = False,
        for_job: bool = False,
    ) -> None:
        self._pairing = pairing
        # A view that has gone ahead of its base may have been written to since.
        remote = pairing.table.remote(pairing).keys() & names
        parts = Reach(pairing.table.namespace, {}).add(map(pairing.stand_in, remote))
        try:
            self._prepared = pairing.prepare(blobs, {}, parts.arrays)
        except StoreError:
            raise
        except FAULTS:
            self._prepared = pairing.prepare(blobs, {}, ())
        keys = [pairing.twins.keys[id(each)] for each in stale]
        update = dataclasses.replace(
            self._prepared.update, wanted=names, wanted_keys=keys, only_small=only_small
        )
        if for_job:
            # The kernel cannot tell which objects of other jobs' results its pending cells may have changed.
            is_open = any(
                other.holder is not pairing for each in pairing.pending() for other in each.upstream
            )
            update.for_job, update.reaches_all = True, is_open
            stale = pairing.stale_in(Reach({}).add(stale))
        self.cell = ResidentCell(
            holder=pairing, number=update.number, is_fetch=True, wanted=names, wanted_stale=stale
        )
        self.sent = CellInput("", (), [], [], (), {}, None, (), [], None, update=update.to_dict())
        self.blobs = self._prepared.written.blobs

    @classmethod
    def for_plan(cls, pairing: Pairing, blobs: Blobs, plan: Plan) -> FetchPlan:
        """Ask for all that a cell elsewhere may need, as it is after the pending cells."""
        table, reach = pairing.table, plan.reach
        assert reach
        names = set(table.remote(pairing))
        for each in plan.cell.upstream:
            if each.holder is pairing and not each.sweep:
                names |= each.claims(table.namespace).names
        ids = (
            reach.seen.keys() | reach.objects.keys() | outgoing.ids_in_modules()
        ) & pairing.twins.keys.keys()
        objects = [pairing.twins.objects[pairing.twins.keys[each]] for each in ids]
        return cls(pairing, blobs, sorted(names & plan.names), objects, for_job=True)

    def commit(self) -> None:
        self._pairing.commit(self._prepared)
