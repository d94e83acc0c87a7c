"""Works out what a cell needs, from the kernel and from pending jobs, and takes the snapshot."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbexec.cells.analysis import ipython_syntax, syntax
from nbexec.cells.kernel.claims import Limits
from nbexec.cells.kernel.name_table import Block, NameTable
from nbexec.cells.kernel.submissions import Entry
from nbexec.cells.loaded_result import INPUT
from nbexec.errors import StoreError, SubmitError
from nbexec.objects.reach import Reach
from nbexec.serialization import find_unpicklable
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.pickling import Dump, is_sendable
from nbexec.store import Blobs

_LONGEST_QUERY = 10_000


class Plan:
    """`again` is the cell's id, if it has older jobs: the new one does not wait for those."""

    def __init__(
        self,
        name_table: NameTable,
        source: str,
        limits: Limits,
        again: str | None,
        needed: Iterable[str] = (),
    ) -> None:
        self._ledger = name_table
        self._namespace = namespace = name_table.namespace
        self._again = again
        self.usage = usage = syntax.of_cell(source)
        self.entry = Entry(source, limits)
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
        self.imports = {*usage.modules}
        self.blocks: list[Block] = []
        self.reach: Reach | None = None
        if name_table.busy or name_table.unset:
            self.reach = name_table.reach(again).add_names(self.names)
            self._find_upstream(self.reach)

    def _find_upstream(self, reach: Reach) -> None:
        name_table, found = self._ledger, set(self.entry.upstream)
        while True:
            self.blocks = name_table.blocks(reach, self._again)
            direct = {block.entry for block in self.blocks if block.entry in name_table.pending}
            new = {each for entry in direct for each in (entry, *entry.upstream)} - found
            if not new:
                break
            found |= new
            for entry in new:
                # Its outputs may hold any of its inputs, and any function that it defines.
                reach.add(value for table in entry.tables.values() for value in table.objects.values())
                reach.add_names(syntax.of_definitions(entry.source).reads)
        self.entry.upstream = {
            entry: name_table.overruled(entry) for entry in name_table.pending if entry in found
        }
        self.entry.follows = {cell for entry in found for cell in (entry.cell, *entry.follows) if cell}
        self.names |= reach.names

    def snapshot(self, blobs: Blobs) -> tuple[dict[str, Any], tuple[str, ...]]:
        """What the job is sent, and the blobs that it needs. Completes `entry`."""
        dump = self._dump(blobs)
        while self.reach and (unforeseen := dump.pickler.needed.keys() - self.reach.names):
            before = len(self.entry.upstream)
            self._find_upstream(self.reach.add_names(unforeseen))
            if len(self.entry.upstream) > before:
                dump = self._dump(blobs)
        entry = self.entry
        entry.inputs |= dump.globals
        self.imports |= dump.pickler.imports
        entry.names = self.names = self.names | dump.pickler.needed.keys()
        packed = dump.finish(entry.inputs.values())
        entry.tables = {INPUT: dump.table}
        entry.work_out_claims(self._namespace, dump.pickler.definitions, only_data=dump.pickler.only_data)
        doomed = (name for name in self.usage.deletes - self.reads if name in self._namespace)
        sent = {
            "source": entry.source,
            "packed": packed,
            "reads": sorted(self.reads - self.left_out.keys()),
            "names": sorted(self.names),
            "doomed": sorted(doomed),
            "left_out": self.left_out,
            "out": entry.limits.out,
            "swept": entry.limits.swept,
            "upstream": [_link(other, overruled & self.names) for other, overruled in entry.upstream.items()],
            "canonical": None,
        }
        return sent, dump.blobs

    def values(self) -> dict[str, Any]:
        """The kernel's variables that go with the cell, apart from those that only its functions need."""
        names = self.names - self._skipped()
        if not self.entry.upstream:  # else a function from there may read it first
            names -= self.usage.deletes - self.reads
        return {name: self._namespace[name] for name in sorted(names) if is_sendable(name, self._namespace)}

    def _skipped(self) -> set[str]:
        replaced = self._ledger.everything.sure & self.names if self.entry.upstream else ()
        coming = {name for name in replaced if self._ledger.will_set(name, self._again)}
        return {*self.left_out, *coming, *(set(self.entry.limits.swept))}

    def _dump(self, blobs: Blobs) -> Dump:
        upstream = [
            (dict(entry.inputs), {name: dict(table.objects) for name, table in entry.tables.items()})
            for entry in self.entry.upstream
        ]
        try:
            return self._try_dump(blobs, upstream)
        except StoreError:
            raise
        except FAULTS as error:
            self._leave_out_failures(upstream)
            try:
                return self._try_dump(blobs, upstream)
            except StoreError:
                raise
            except FAULTS:
                raise SubmitError(
                    f"Cannot send the cell's inputs: {type(error).__name__}: {error}\nNothing was submitted."
                ) from None

    def _try_dump(self, blobs: Blobs, upstream: list[Any]) -> Dump:
        values = self.entry.inputs = self.values()
        dump = Dump(blobs, self._namespace, with_globals=True, bases=self._linked_arrays())
        return dump.write((dict(values), upstream)).write_globals(skip={*values, *self._skipped()})

    def _linked_arrays(self) -> Memory | None:
        """What an upstream job writes to an array has to show in the views of it that this one reads."""
        claimed = [entry.claims(self._namespace).memory for entry in self.entry.upstream]
        if not any(claimed) or self.reach is None:
            return None
        arrays = (a for a in self.reach.arrays if any(memory.sharing(a) for memory in claimed))
        return Memory(arrays)

    def _leave_out_failures(self, upstream: list[Any]) -> None:
        namespace, values, skipped = self._namespace, self.values(), self._skipped()
        required = {name: value for name, value in values.items() if name in self.reads - self._optional}
        for culprit in find_unpicklable.find_with_globals(required, namespace, skipped):
            line = self.usage.reads.get(culprit.name)
            where = (
                f"by {culprit.needed_by}"
                if culprit.needed_by
                else f"on line {line}"
                if line
                else "through -i"
            )
            raise SubmitError(
                f"Cannot send `{culprit.name}` (read {where}): {culprit}.\n"
                "Nothing was submitted. Create that object in the cell, or send only the parts that it needs."
            )
        for culprit in find_unpicklable.find_with_globals(values, namespace, skipped):
            self.left_out[culprit.name] = str(culprit)
        for inputs, tables in upstream:
            for objects in (inputs, *tables.values()):
                for key in find_unpicklable.failing(objects, namespace):
                    del objects[key]


def _link(entry: Entry, overruled: set[str]) -> dict[str, Any]:
    return {
        "ids": [folder.id for folder in entry.folders()],
        "sweep": entry.sweep,
        "detached": entry.detached,
        "dropped": entry.superseded,
        "overruled": sorted(overruled),
    }
