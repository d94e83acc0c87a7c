"""The kernel's record of a job whose result will set names, from its submit until that is merged."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells import job_namespace
from nbexec.cells.analysis import footprint, outside_use, syntax
from nbexec.cells.analysis.footprint import Footprint
from nbexec.cells.analysis.guesses import Guess, lasting
from nbexec.cells.kernel import claims
from nbexec.cells.kernel.claims import Claims, Limits, Upstream
from nbexec.cells.loaded_result import LoadedResult
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import StoredResult
from nbexec.errors import NbexecError
from nbexec.job_context import seeded
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.state import outgoing
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.tracking.baseline import Extent
from nbexec.objects.clock import Clock
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach, StandIn
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder, job_kinds
from nbexec.store.sync import left


@dataclass(eq=False)
class Submission:
    """A job that will set names. Subclasses differ in their claims, and in how they load a result."""

    source: str = ""
    limits: Limits = field(default_factory=Limits)
    cell: str | None = None  # the notebook's id for the cell
    run: int = 0  # counts executions of cells
    key: str = ""  # of its code and options
    id: str = ""  # of its job or sweep
    title: str = ""
    target: Any = None  # that job or sweep, for the notebook's use
    folders: Callable[[], Sequence[JobFolder]] = list  # a sweep's change when items are tried again
    inputs: dict[str, Any] = field(default_factory=dict)  # what the job's names stand for, as far as known
    tables: dict[str, ObjectPairs] = field(default_factory=dict)  # the objects that its result may refer to
    follows: set[str] = field(default_factory=set)  # the cells of the jobs that it takes results from
    extent: Extent = None  # the packages that it can reach
    guesses: dict[str, Guess] = field(default_factory=dict)  # of the values of the names that it sets
    beside: Sequence[str] = ()  # the titles of some pending jobs that it did not wait for
    unknown_files: Any = None  # it rejoined a job on another machine, which does not know of this `FileUse`
    holder: Any = None  # the pairing with its resident, if it runs on one
    applied_by: list[KnownState] = field(default_factory=list)  # of the residents that have its result
    # Once it is in the table of names, only the table changes the rest.
    upstream: dict[Submission, set[str]] = field(default_factory=dict)  # with the names that were overruled
    #: Taken out of `upstream` as needless. Its job may have applied them all the same, and refer to them.
    excused: dict[Submission, set[str]] = field(default_factory=dict)
    time: int = 0  # on the table's clock
    superseded: bool = False  # its cell was run again
    _claims: Claims | None = None
    _waived: Claims = field(default_factory=Claims)
    is_part = False  # it is a `StoredPart`
    is_detached = False  # its inputs are not in this kernel

    @functools.cached_property
    def host(self) -> str | None:
        """Return the machine that it runs on, if that is another. Ask only once it has a job."""
        return next((each.record.replica.host for each in self.folders()), None)

    @property
    def sweep(self) -> bool:
        return bool(self.limits.swept)

    @property
    def may_use_files(self) -> bool:
        return bool(syntax.of_cell(self.source).calls)

    def claims(self, namespace: dict[str, Any]) -> Claims:
        return Claims() if self.superseded or self._claims is None else self._claims

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        raise NotImplementedError

    def written_memory(self, namespace: dict[str, Any]) -> Memory:
        """Return the arrays of the kernel's that its result may write to."""
        return self.claims(namespace).memory

    def stored_result(self) -> StoredResult:
        return StoredResult(self.folders(), sweep=self.sweep)

    def learn(self, other: Submission, result: LoadedResult, parts: Sequence[Any]) -> None:
        """Take in that something upstream has been merged, and has left these parts in the store."""
        raise NotImplementedError

    def reinstate(self) -> None:
        """Put back into `upstream` the excused jobs whose waivers came too late."""
        if self.excused:
            waived = set.intersection(*(folder.waived() for folder in self.folders()))
            for each in [each for each in self.excused if each.folders()[0].id not in waived]:
                self.upstream[each] = self.excused.pop(each)

    def needed_parts(self) -> list[Any]:
        """Return the upstream parts that must be merged before its result, if they can be."""
        parts: list[Any] = [each for each in self.upstream if each.is_part]
        stored = self.stored_result()
        with contextlib.suppress(NbexecError):  # loading the result will say what is wrong with it
            return [each for each in parts if not each.why and stored.needs(each.part.id)]
        return []

    def absent_results(self) -> list[JobFolder]:
        """Return the jobs whose values must come from another machine before it can be merged."""
        return []

    def finds_changed(self, patch: Patch, snapshots: Callable[[], Snapshots]) -> bool:
        """Tell whether the kernel's object is no longer as the job found its twin."""
        now = snapshots().of(patch.target)
        return bool(now and snapshots().signature(patch.target, now) != patch.before)

    def apply_outside(self, outside: Outside, clock: Clock) -> None:
        """Make the job's changes to modules and settings here, and not send them on to who has them."""
        with contextlib.ExitStack() as stack:
            for known in self.applied_by:
                known.note_own(outside.parcels, outside.settings)
                if outside.changes or outside.parcels:
                    stack.enter_context(known.following(outgoing.all_chosen))
            outside.apply_state(clock, self.time)

    @property
    def has_given_way(self) -> bool:
        """Tell whether it has left some of its claims to a new run of a cell that it follows."""
        return bool(self._waived.names or self._waived.objects)

    def has_succeeded(self) -> bool:
        """Tell whether what follows it goes on, which a sweep's gaps allow."""
        return all(each.lets_others_go for each in self.folders())

    @property
    def has_gaps(self) -> bool:
        return self.sweep and not self.is_part and any(each.is_gap for each in self.folders())

    @property
    def follows_fetch(self) -> bool:
        """Tell whether some inputs are still on their way from a resident, so that it claims all there."""
        return any(each.brings()[1] for each in self.upstream)

    def brings(self) -> tuple[Sequence[str], list[Any]]:
        """Return the names that it fetches from a resident, and all that their values may lead to."""
        return (), []

    def release_values(self, *, keep_claims: bool) -> None:
        self.inputs, self.tables, self.upstream, self.excused = {}, {}, {}, {}
        self._waived, self._claims = Claims(), self._claims if keep_claims else Claims()


class AttachedCell(Submission):
    """A cell whose inputs are not in this kernel. It claims the names that its job's record lists."""

    is_detached = True

    def __init__(self, names: set[str], **fields: Any) -> None:
        super().__init__(_claims=Claims(names), **fields)

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        return job_namespace.load_detached(self.stored_result(), namespace)

    def absent_results(self) -> list[JobFolder]:
        """Return those too that it read, if its result must be rebuilt from its inputs."""
        own = list(self.folders())
        absent = list(filter(left.values_of, (*map(own[0].store.folder, own[0].record.needs), *own)))
        return absent if absent and not self.stored_result().stands_alone else []


class FunctionValue(Submission):
    """A function or command whose value goes to a name. Later jobs can get that only through the kernel."""

    def __init__(self, name: str) -> None:
        super().__init__(_claims=Claims({name}, {name}))
        self._name = name

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        (folder,) = self.folders()
        done = (outcome := folder.outcome()) and outcome.state == "done"
        return LoadedResult({self._name: job_kinds.of(folder.record).load_result(folder)} if done else {})


@dataclass(eq=False)
class SubmittedCell(Submission):
    """A cell whose inputs are this kernel's objects. Its claims narrow as its upstream jobs end."""

    names: set[str] = field(default_factory=set)  # all that it may read
    entries: dict[str, list[Any]] = field(default_factory=dict)  # see `Reach.add_names`
    outside: Footprint = field(default_factory=Footprint)
    #: The upstream jobs that it follows only because they may change a value that is still to come.
    tentative: set[Submission] = field(default_factory=set)

    @property
    def reads(self) -> list[str]:
        return [*syntax.of_cell(self.source).reads, *self.limits.also]

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        blobs = self.folders()[0].store.blobs
        return self.stored_result().load(self.tables, lambda: Loader(blobs, namespace, takes_over=True))

    def claims(self, namespace: dict[str, Any]) -> Claims:
        if self._claims is None and not self.superseded:
            self.work_out_claims(namespace)
        return super().claims(namespace)

    def work_out_claims(
        self, namespace: dict[str, Any], definitions: Sequence[Any] | None = None, *, only_data: bool = False
    ) -> None:
        usage, upstream = syntax.of_cell(self.source), self._pending(namespace)
        stand_ins = [each for each in self.inputs.values() if type(each) is StandIn]
        if definitions is None or self.upstream or stand_ins:
            reach = Reach(namespace, self.inputs).add_names(self.reads)
            reach.add_names(name for each in upstream.usages for name in each.reads).add(upstream.inputs)
            definitions, only_data = [*reach.functions, *reach.classes], False
        inputs = claims.CellInputs(self.inputs, namespace, definitions, only_data, self.entries)
        self._claims = claims.of_cell(usage, self.limits, inputs, upstream)
        if not self.sweep and self.limits.out is None:
            self._claim_what_is_elsewhere(self._claims, stand_ins, namespace)
        self._claims.outside = self._outside_claims(namespace, upstream, only_data=only_data)
        self.waive(self._waived)

    def _claim_what_is_elsewhere(
        self, own: Claims, stand_ins: list[StandIn], namespace: dict[str, Any]
    ) -> None:
        """Claim what the functions in such values use, and what stale inputs hold once they are changed."""
        own.names.update(name for each in stand_ins for name in each.written_globals)
        for name in {n for each in stand_ins for n in each.read_globals} - set(self.limits.readonly):
            own.hold(name, Reach(namespace, self.inputs).add_names([name]), guess=True)
        for fetch in self.upstream:
            names, values = fetch.brings()
            own.hold(min(names, default="its inputs"), Reach(namespace).add(values), guess=True)
        parts: list[Any] = [each for each in self.upstream if each.is_part]
        changing = [each for each in parts if each.stale]
        if not changing:
            return
        for name in sorted({*self.reads} - {*self.limits.readonly}):
            reach = Reach(namespace, self.inputs).add_names([name])
            for part in changing:  # each may lead to the stale objects of the next
                if stale := part.stale_in(reach):
                    reach.add([part.stand_in()])
                    if not part.part.is_data or any(id(each) in own.objects for each in stale):
                        own.hold(name, Reach(namespace).add([part.stand_in(), stale]), guess=True)

    def _outside_claims(self, namespace: dict[str, Any], upstream: Upstream, *, only_data: bool) -> Footprint:
        facts = syntax.of_cell(self.source)
        guessed = self._remote_guesses()
        for other, overruled in self.upstream.items():
            guessed |= {name: guess for name, guess in other.guesses.items() if name not in overruled}
        guessed |= {name: [] for name in self.limits.swept}
        reach = (
            None
            if facts.is_inert or (only_data and not self.holder)
            else Reach(namespace, self.inputs).add_names(self.reads)
        )
        found = self.outside = outside_use.read(facts, self.inputs, reach, guessed)
        own = facts.writes & guessed.keys()
        self.guesses = {} if self.sweep else lasting({name: guessed[name] for name in own})
        if facts.is_inert:
            return Footprint()
        coming = [each.outside for each in upstream.claims]
        # Until upstream ends, its values may be anything that its own code drew with.
        drawn = found.draws.union(
            *(each.draws for each in coming if not set(self.reads).isdisjoint(upstream.unsettled))
        )
        seeds = {*map(footprint.of_generator, seeded.names()), *(n for each in coming for n in each.changes)}
        generators = set(map(footprint.of_generator, GENERATORS))
        changes = found.changes | (set(map(footprint.of_generator, drawn)) & seeds)
        changes |= found.uses & set(map(footprint.of_generator, seeded.names() - GENERATORS.keys()))
        if self.limits.out is not None:
            changes &= generators
        for name in self.limits.readonly:
            if type(module := self.inputs.get(name)) is types.ModuleType:
                changes.discard(footprint.of_package(module.__name__.partition(".")[0]))
        changes = set() if self.sweep else changes
        reads = {path for path in found.reads if path in found.listed or os.path.exists(path)}
        return dataclasses.replace(
            found, changes=changes, resets=found.resets & changes, reads=reads, draws=drawn
        )

    def _remote_guesses(self) -> dict[str, Guess]:
        return {}

    def waive(self, taken: Claims) -> None:
        """Give up what a new run of a cell that this one follows has claimed."""
        self._waived = Claims(self._waived.names | taken.names, objects=self._waived.objects | taken.objects)
        if self._claims:
            self._claims.release(taken.objects)
            self._claims.provisional -= taken.names

    def _pending(self, namespace: dict[str, Any]) -> Upstream:
        unsettled: set[str] = set()
        running = {other: overruled for other, overruled in self.upstream.items() if not other.is_part}
        for other, overruled in running.items():
            usage = syntax.of_cell(other.source)
            settled = set() if other.sweep else usage.writes - usage.computed - {*other.limits.gather}
            unsettled |= other.claims(namespace).names.union(other.brings()[0]) - settled - overruled
        return Upstream(
            [other.claims(namespace) for other in self.upstream],
            [syntax.of_definitions(other.source) for other in self.upstream],
            unsettled,
            [value for other in self.upstream for value in other.inputs.values()],
        )

    def drop_needless_upstream(self, namespace: dict[str, Any]) -> list[Submission]:
        """Take out and return the tentative upstream jobs that turn out to leave its inputs alone."""
        self.tentative &= self.upstream.keys()
        if not self.tentative or self.superseded:
            return []
        self.claims(namespace)  # that reads its use of files and generators again
        reach = Reach(namespace, self.inputs).add_names(self.reads)
        needed = self.upstream.keys() - self.tentative
        searched: set[Submission] = set()
        while True:
            for each in needed - searched:
                reach.add([*each.inputs.values(), *each.brings()[1]])
                reach.add_names(syntax.of_definitions(each.source).reads)
                if each.is_part and each.stale_in(reach):  # type: ignore[attr-defined]
                    reach.add([each.stand_in()])  # type: ignore[attr-defined]
            searched |= needed
            needed |= {each for each in self.tentative if self._meets(each, reach, namespace)}
            needed |= {earlier for each in needed for earlier in each.upstream}
            if needed <= searched:
                break
        dropped = [each for each in self.upstream if each not in needed]
        for each in dropped:
            self.excused[each] = self.upstream.pop(each)
            self._claims = None
        if all(each.is_part or each in self.tentative for each in self.upstream):  # all is known by now
            self.tentative = set()
        return dropped

    def _meets(self, other: Submission, reach: Reach, namespace: dict[str, Any]) -> bool:
        """Tell whether an upstream job may change something that this one uses."""
        theirs = other.claims(namespace)
        if other.superseded or other.has_given_way or theirs.open_ended or theirs.object_in(reach):
            return True
        if ((theirs.names | theirs.provisional) & reach.names) - self.upstream[other]:
            return True
        return bool(
            self.outside.state_in(theirs.outside.changes) or any(self.outside.files_in(theirs.outside))
        )

    def learn(self, other: Submission, result: LoadedResult, parts: Sequence[Any]) -> None:
        """Take in an upstream result. Now that its values are known, the claims can narrow."""
        self.tables |= result.tables
        if other in self.excused:
            self.excused |= dict.fromkeys(parts, self.excused.pop(other))
            return
        overruled = self.upstream.pop(other)
        wanted = self.names - overruled
        if other.is_part:  # a later job may have set its names since
            standing = other.stand_in()  # type: ignore[attr-defined]
            wanted -= {name for name in result.values if self.inputs.get(name) is not standing}
        if not other.superseded:
            result.bindings(self.inputs, wanted.__contains__).write_to(self.inputs)
            self.inputs |= {name: each.stand_in() for each in parts for name in each.part.names & wanted}
        self.upstream |= dict.fromkeys(parts, overruled)
        self._claims = None
