"""The kernel's record of a part of a result that is still in the store, here or behind `host`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells import measuring
from nbexec.cells.kernel.submissions import Submission
from nbexec.cells.loaded_result import LoadedResult, Tables
from nbexec.cells.stored_result import Part
from nbexec.job_context.state import outgoing
from nbexec.objects.reach import Reach, StandIn
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs


@dataclass(eq=False, kw_only=True)
class StoredPart(Submission):
    """A `Place` to the table of names, and an upstream job to the jobs that read it.

    Its objects are not here, so `token` stands for all of them: in searches, in the claims of a job that
    may change one, and among the stale objects of a later part that does.
    """

    part: Part
    adopts: bool  # its job was another kernel's; see `Loader`
    has_failed: bool  # its job did not succeed
    token: list[Any] = field(default_factory=list)
    stale: list[Any] = field(default_factory=list)  # the objects that it changes
    why: str = ""  # it could not be loaded, the last time that this was tried
    #: Cells that did not wait for its job have used objects that it changes, and may have changed them too.
    bystanders: Sequence[Any] = ()
    is_part = True

    @classmethod
    def all_of(cls, job: Submission, first: LoadedResult, *, failed: bool) -> list[StoredPart]:
        """Return the parts that a job's result has left, once its first part is loaded."""
        known = {each.part.id: each for each in job.upstream if isinstance(each, StoredPart)}
        for part in first.parts:
            needed = [known[each] for each in part.needs if each in known]
            builds_on = {earlier for each in needed for earlier in (each, *each.upstream)}
            known[part.id] = new = cls(
                source=job.source,
                limits=job.limits,
                key=job.key,
                id=job.id,
                title=job.title,
                target=job.target,
                folders=functools.partial(list, part.folders),
                extent=job.extent,
                guesses=job.guesses,
                upstream={each: set() for each in known.values() if each in builds_on},
                time=job.time,
                superseded=job.superseded,
                part=part,
                adopts=job.is_detached,
                has_failed=failed,
            )
            new._find_objects(first.sources)
        return [known[part.id] for part in first.parts]

    def __post_init__(self) -> None:
        part = self.part
        self._stand_in = StandIn(
            [], sorted(part.reads), sorted(part.writes), part.is_data, sorted(part.types)
        )
        for folder, packed in part.items.items():  # another kernel may have collected its job
            for blob in packed.blobs or ():
                folder.store.clients.pin_while(blob, self)

    def _find_objects(self, tables: Tables) -> None:
        """Keep those objects of these tables that it refers to, and no others."""
        for (table, key), value in self.part.objects_in(tables).items():
            self.tables.setdefault(table, ObjectPairs({})).objects[key] = value
        earlier = [each for each in self.upstream if isinstance(each, StoredPart)]
        self._stand_in.objects_here = [
            self.token,
            *(each.stand_in() for each in earlier),
            *self.part.objects_in(self.tables).values(),
        ]
        tokens = {table: each.token for each in earlier for table in each.part.tables}
        self.stale = []
        for table, key in self.part.targets():
            target = self.tables[table].objects.get(key) if table in self.tables else tokens.get(table)
            if target is not None:
                self.stale.append(target)
        self._memory = Memory(self.stale)
        self._in_modules = outgoing.ids_in_modules() & set(map(id, self.stale)) if self.stale else set()

    def learn(self, other: Submission, result: LoadedResult, parts: Sequence[Any]) -> None:
        del self.upstream[other]
        self._find_objects(result.tables)

    def contest(self, uses: Sequence[Any], sources: Tables) -> None:
        """Note the bystanders among these uses. To tell what they changed takes all of the job's inputs."""
        self.bystanders = [use for use in uses if any(id(each) in use.ids for each in self.stale)]
        if self.bystanders:
            self.tables = dict(sources)

    def written_memory(self, namespace: dict[str, Any]) -> Memory:
        return self._memory

    # As a place

    @property
    def where(self) -> str:
        return f"on {self.host}" if self.host else "in the store"

    def stand_in(self, name: str = "") -> StandIn:
        return self._stand_in

    def stale_in(self, reach: Reach) -> list[Any]:
        if self.superseded:
            return []
        met = reach.seen, reach.entries, self._in_modules
        found = [each for each in self.stale if any(id(each) in ids for ids in met)]
        return found or [each for array in reach.arrays for each in self._memory.sharing(array)]

    def describe(self, name: str) -> tuple[str, int]:
        return self.part.type, self.part.size

    # Loading

    @property
    def is_small(self) -> bool:
        return self.part.size <= measuring.LARGE and not self.superseded

    @property
    def is_at_hand(self) -> bool:
        """Tell whether it can be merged with no download and no other part."""
        return not (self.upstream or self.why or self.part.absent_blobs())

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        blobs = self.folders()[0].store.blobs
        loader = functools.partial(Loader, blobs, namespace, adopt=self.adopts, takes_over=not self.adopts)
        return self.part.load(self.tables, loader)
