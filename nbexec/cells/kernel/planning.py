"""Works out what a cell needs, from the kernel and from pending jobs, and takes the snapshot."""

from __future__ import annotations

import marshal
import types
from collections.abc import Iterable
from typing import Any

from nbexec.cells import cache_key, measuring
from nbexec.cells.analysis import footprint, ipython_syntax, outside_use, syntax
from nbexec.cells.job_namespace import canonical_table
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_states import Wanted
from nbexec.cells.kernel.name_table import Block, NameTable
from nbexec.cells.kernel.resident_cell import ResidentCell
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import FunctionValue, Submission, SubmittedCell
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import PAIRED, SUBCLASSES, CellInput, UpstreamJob
from nbexec.errors import StoreError, SubmitError
from nbexec.job_context import context, seeded
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.state import extent
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.state.observing import all_classes
from nbexec.job_context.state.outgoing import Outgoing
from nbexec.job_context.tracking.baseline import Extent
from nbexec.objects.reach import Reach, StandIn
from nbexec.serialization import find_unpicklable
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.references import Refer
from nbexec.store import Blobs
from nbexec.store.sync.outputs import LARGE as LARGE_FOR_HOST

_LONGEST_QUERY = 10_000


class Plan:
    """Finds what a cell follows and what it is sent.

    `rerun` is the cell's id, if it has older jobs: the new one does not wait for those.
    """

    known: KnownState | None = None
    host: str | None = None  # where the job will run

    def __init__(
        self, table: NameTable, source: str, limits: Limits, rerun: str | None, needed: Iterable[str] = ()
    ) -> None:
        self._table = table
        self._namespace = namespace = table.namespace
        self._rerun = rerun
        self.usage = usage = syntax.of_cell(source)
        self.cell = self._new_cell(source, limits)
        self._optional = usage.guessed - {*limits.also, *needed}
        self.reads = {*usage.reads, *limits.also, *needed} - set(limits.swept)
        if usage.queries:  # the query may be in a variable
            texts = [text for name in self.reads if type(text := namespace.get(name)) is str]
            quoted = {
                n for text in texts for n in ipython_syntax.AT_NAME.findall(text[:_LONGEST_QUERY])
            } - self.reads
            self._optional |= quoted
            self.reads |= quoted
        self.names = self.reads | usage.deletes
        self.left_out: dict[str, str] = {}
        self.needed: set[str] = set()  # by the functions among the inputs
        self.imports = {*usage.modules}
        self.blocks: list[Block] = []
        self.residents: list[Any] = []  # the pairings that must be asked for some of its inputs
        self.elsewhere: list[Wanted] = []
        self.reach: Reach | None = None
        self.state = Outgoing()
        self.packages = {name.partition(".")[0] for name in usage.modules}  # besides those of its inputs
        self._with_modules, self._only_data = False, False
        self._definitions: list[Any] = []
        coming = table.coming()
        coming.update((name, []) for name in limits.swept)
        is_whole = limits.swept or limits.also or self.cell.holder or table.holds
        entries = {} if is_whole else usage.entries(namespace, set(coming))
        if not (table.busy or table.troubles or entries):
            return
        reach = table.reach(rerun)
        reach.add_names(self.names, entries)
        self.cell.entries = entries if reach.entries else {}
        if table.busy or table.troubles:
            if not usage.is_inert:
                reach.outside = outside_use.read(usage, namespace, reach, coming)
                reach.outside.uses -= set(map(footprint.of_generator, GENERATORS if limits.swept else ()))
            self.reach = reach
            self._find_upstream(reach)

    def _new_cell(self, source: str, limits: Limits) -> SubmittedCell:
        return SubmittedCell(source, limits)

    def must_end_first(self, submission: Submission) -> bool:
        """Tell whether this cell can have that job's result only through the kernel."""
        return isinstance(submission, FunctionValue) or getattr(submission, "is_exclusive", False)

    def wanted(self) -> list[Wanted]:
        """Return what must be brought into the kernel before the cell is submitted."""
        return []

    def follow_fetch(self, fetch: Submission, sent: CellInput) -> None:
        """Have the cell follow a fetch from one of its `residents`, which came after its snapshot."""
        self.cell.upstream[fetch] = set()
        self.cell.work_out_claims(self._namespace)
        sent.upstream.append(_link(fetch, set(), self.names))

    def _find_upstream(self, reach: Reach) -> None:
        """Find the jobs and the parts that it follows: first for firm reasons, and then for any."""
        table, before = self._table, self.cell.upstream.keys() - self.cell.tentative
        is_first = not self.cell.tentative
        firm = self._follow_blocks(reach, set(self.cell.upstream), only_firm=is_first)
        found = self._follow_blocks(reach, firm, only_firm=False) if table.all_claims.names else firm
        self.cell.upstream = {
            job: table.overruled(job) for job in (*table.parts, *table.pending) if job in found
        }
        if is_first:
            self.cell.tentative = {job for job in found - firm - before if not (job.is_part or job.holder)}
        else:
            self.cell.tentative = set()
        self.cell.follows = {cell for job in found for cell in (job.cell, *job.follows) if cell}
        self.names |= reach.names

    def _follow_blocks(self, reach: Reach, found: set[Submission], *, only_firm: bool) -> set[Submission]:
        """Return `found` with all that is in the way of `reach`, and widen that by their inputs."""
        table = self._table
        while True:
            self.blocks = table.blocks(reach, self._rerun, only_firm=only_firm)
            direct = {block.submission for block in self.blocks if table.is_pending(block.submission)}
            self.elsewhere = table.remote_in(reach)
            direct.update(each.holder for each in self.elsewhere if isinstance(each.holder, StoredPart))
            pairings = {*(each.holder for each in self.elsewhere), *(each.holder for each in direct)}
            pairings = {each for each in table.holders if each in pairings} - {
                self.cell.holder,
                *self.residents,
            }
            for pairing in pairings:
                self.residents.append(pairing)
                reach.add([pairing.within()])
                direct.update(each for each in pairing.pending() if each.is_fetch)  # a change comes only once
            new = {each for job in direct for each in (job, *job.upstream)} - found
            if not (new or pairings):
                return found
            found = found | new
            for job in new:
                if isinstance(job, StoredPart):
                    reach.add([job.stand_in()])
                else:  # its outputs may hold any of its inputs, and any function that it defines
                    reach.add(value for pairs in job.tables.values() for value in pairs.objects.values())
                    reach.add_names(syntax.of_definitions(job.source).reads).add(job.brings()[1])

    def _chain(self) -> list[Submission]:
        """Return its upstream, and the other pending cells of the residents that it has answers from."""
        upstream = self.cell.upstream
        pairings = {*self.residents, *(job.holder for job in upstream)} - {None, self.cell.holder}
        if not pairings:
            return list(upstream)
        everything = (*self._table.parts, *self._table.pending)
        return [job for job in everything if job in upstream or (job.holder in pairings and not job.sweep)]

    def borrowed(self) -> list[Submission]:
        """Return the cells whose answers it reads, though it does not depend on them."""
        return [job for job in self._chain() if job not in self.cell.upstream]

    def _paired(self) -> dict[str, Any]:
        """Return the input that has the objects which those answers may refer to."""
        pairings = {*self.residents, *(job.holder for job in self.cell.upstream)} - {None, self.cell.holder}
        if not (pairings and self.reach):
            return {}
        return {PAIRED: {each.id: each.objects_for(self.reach) for each in pairings}}

    def snapshot(self, blobs: Blobs, *, with_modules: bool = False) -> tuple[CellInput, tuple[str, ...]]:
        """Return what the job is sent, and the blobs that it needs. This completes `cell` and `state`."""
        self._with_modules = with_modules
        dump = self._dump(blobs)
        while self.reach and (unforeseen := dump.pickler.needed.keys() - self.reach.names):
            before = len(self.cell.upstream), len(self.residents)
            self._find_upstream(self.reach.add_names(unforeseen))
            if self.residents or before != (len(self.cell.upstream), len(self.residents)):
                dump = self._dump(blobs)
        job = self.cell
        job.inputs |= dump.globals
        self.imports |= dump.pickler.imports
        self.needed = set(dump.pickler.needed)
        job.names = self.names = self.names | dump.pickler.needed.keys()
        packed = dump.finish(job.inputs.values())
        job.tables = {INPUT: dump.table}
        places = {name: each.holder for name, each in self._table.remote().items() if name in self.names}
        remote = {
            name: each for name, each in places.items() if each in job.upstream or each in self.residents
        }
        job.inputs |= {name: remote[name].stand_in(name) for name in remote.keys() - self._skipped()}
        job.work_out_claims(self._namespace, self._definitions, only_data=self._only_data)
        job.extent, is_plain = self.state.extent, self.state.extent == extent.PLAIN
        job.beside = [each.title for each in self._table.pending[-5:] if each not in job.upstream]
        sent = CellInput(
            source=job.source,
            packed=packed,
            reads=sorted(self.reads - self.left_out.keys()),
            names=sorted(self.names),
            only_deleted=sorted((self.usage.deletes - self.reads) & self._namespace.keys()),
            left_out=self.left_out,
            out=job.limits.out,
            swept=job.limits.swept,
            gather=job.limits.gather or None,
            upstream=[_link(other, job.upstream.get(other), self.names) for other in self._chain()],
            remote={name: each.id for name, each in remote.items() if not each.is_part} or None,
            canonical=None,
            generators=None if is_plain else seeded.states(),
            resets=sorted(job.outside.resets),
            limit=LARGE_FOR_HOST if self.host else measuring.LARGE,
            is_far=bool(self.host),
            entries={name: self._earlier_keys(name) for name in job.entries} or None,
        )
        return sent, dump.blobs

    def _earlier_keys(self, name: str) -> list[Any]:
        claims = (each.claims(self._namespace) for each in self._table.pending)
        return [key for each in claims for key in each.entries.get(id(self._namespace[name]), ())]

    def content_key(self, sent: CellInput) -> str:
        """Return the cell's key in the cache, and note the order in which an equal cell lists its inputs."""
        inputs = self.cell.tables[INPUT]
        fingerprint = cache_key.fingerprint(sent, self._namespace, self._namespace)
        numbers = {id(value): key for key, value in inputs.objects.items()}
        sent.canonical = [numbers.get(id(value), -1) for value in fingerprint.objects]
        self.cell.tables |= canonical_table(sent.canonical, inputs)
        return fingerprint.digest()

    def values(self) -> dict[str, Any]:
        names = self.names - self._skipped()
        if not self._has_unseen_code():  # else that may read it first
            names -= self.usage.deletes - self.reads
        return {name: self._namespace[name] for name in sorted(names) if is_sendable(name, self._namespace)}

    def _has_unseen_code(self) -> bool:
        return bool(self.cell.upstream or self.residents)

    def _skipped(self) -> set[str]:
        coming = {
            name for name in self.names if self.cell.upstream and self._table.will_set(name, self._rerun)
        }
        return {*self.left_out, *coming, *self.cell.limits.swept}

    def _dump(self, blobs: Blobs) -> Dump:
        upstream = [
            (
                {name: value for name, value in job.inputs.items() if type(value) is not StandIn},
                {name: dict(pairs.objects) for name, pairs in job.tables.items()},
            )
            if job in self.cell.upstream
            else ({}, {})
            for job in self._chain()
        ]
        paired = self._paired()
        for last_try in (False, True):
            self.cell.inputs = self.values()
            values = self.cell.inputs | paired
            try:
                dump = self._write(blobs, values, upstream)
                if self._lists_subclasses(dump):
                    dump = self._write(blobs, {SUBCLASSES: _subclasses(self._namespace)} | values, upstream)
                return self._add_state(dump)
            except StoreError:
                raise
            except FAULTS as error:
                if not last_try:
                    self._leave_out_failures([*upstream, *(({}, each) for each in paired.values())])
                why = f"Cannot send the cell's inputs: {type(error).__name__}: {error}"
        raise SubmitError(f"{why}\nNothing was submitted.")

    def _write(self, blobs: Blobs, values: dict[str, Any], upstream: list[Any]) -> Dump:
        dump = Dump(
            blobs, self._namespace, with_globals=True, bases=self._linked_arrays(), refer=Refer.TO_NAMED
        )
        return dump.write((dict(values), upstream)).write_globals(skip={*values, *self._skipped()})

    def _lists_subclasses(self, dump: Dump) -> bool:
        functions = (each for each in dump.pickler.definitions if type(each) is types.FunctionType)
        if "__subclasses__" in self.usage.words or any(
            b"__subclasses__" in marshal.dumps(e.__code__) for e in functions
        ):
            return True
        return any(map(extent.may_be_users, extent.packages_in(dump.pickler))) and context.mentions(
            "__subclasses__"
        )

    def _add_state(self, dump: Dump) -> Dump:
        """Add the changes to modules.

        The code that comes with a module's changes goes with most jobs, so it claims nothing.
        """
        self._definitions, self._only_data = list(dump.pickler.definitions), dump.pickler.only_data
        if self._with_modules:
            names = self.usage.reads
            self.state = context.add_state(
                dump,
                self.packages,
                names,
                alone=not self.cell.sweep,
                text=" ".join([*self.usage.words, *self.usage.strings]),
                upstream=self._extent_beyond(),
                known=self.known,
            )
        return dump

    def _extent_beyond(self) -> Extent:
        """Return the packages that it can reach through values which the kernel does not have."""
        return extent.joined(each.extent for each in self.cell.upstream)

    def _linked_arrays(self) -> Memory | None:
        """Return the arrays that an upstream job may write to. Views of them must go as views."""
        claimed = [job.written_memory(self._namespace) for job in self.cell.upstream]
        if not any(claimed) or self.reach is None:
            return None
        arrays = (a for a in self.reach.arrays if any(memory.sharing(a) for memory in claimed))
        return Memory(arrays)

    def _leave_out_failures(self, upstream: list[Any]) -> None:
        namespace, values, skipped = self._namespace, self.values(), self._skipped()
        required = {name: value for name, value in values.items() if name in self.reads - self._optional}
        for culprit in find_unpicklable.find_with_globals(required, namespace, skipped):
            line = self.usage.reads.get(culprit.name)
            direct = f"on line {line}" if line else "through -i"
            where = f"by {culprit.needed_by}" if culprit.needed_by else direct
            raise SubmitError(
                f"Cannot send `{culprit.name}` (read {where}): {culprit}.\n"
                "Nothing was submitted. Create that object in the cell, or send only the parts that it "
                f"needs. {find_unpicklable.WAY_OUT}."
            )
        for culprit in find_unpicklable.find_with_globals(values, namespace, skipped):
            self.left_out[culprit.name] = str(culprit)
        for inputs, tables in upstream:
            for objects in (inputs, *tables.values()):
                for key in find_unpicklable.failing(objects, namespace):
                    del objects[key]


def _subclasses(namespace: dict[str, Any]) -> list[type]:
    own = (cls for cls in all_classes() if cls.__module__ == "__main__" and cls.__bases__ != (object,))
    return [cls for cls in own if not any(find_unpicklable.find_with_globals({"it": cls}, namespace))]


def _link(other: Submission, overruled: set[str] | None, names: set[str]) -> UpstreamJob:
    """Describe an upstream job to the cell's own. With no `overruled`, its answer is only borrowed."""
    is_borrowed = overruled is None
    overruled = {name for name in overruled or () if name in names or not name.isidentifier()}
    ids, detached = [folder.id for folder in other.folders()], other.is_detached
    part = other.part.key if isinstance(other, StoredPart) else None
    link = UpstreamJob(ids, other.sweep, detached, other.superseded, sorted(overruled), part)
    if isinstance(other, ResidentCell):
        link.pairing, link.number, link.is_borrowed = other.pairing.id, other.number, is_borrowed
    return link
