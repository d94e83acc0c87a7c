"""The kernel's record of a job whose result will set names, from its submit until that is merged."""

from __future__ import annotations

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
from nbexec.cells.analysis.guesses import Guess
from nbexec.cells.kernel import claims
from nbexec.cells.kernel.claims import Claims, Limits, Upstream
from nbexec.cells.loaded_result import LoadedResult
from nbexec.cells.outside import Outside
from nbexec.job_context import seeded
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.state.baseline import Extent
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder, job_kinds


@dataclass(eq=False)
class Submission:
    """Its subclasses differ in where the claims come from, and in how the result is loaded."""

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
    # Once it is in the table of names, only the table changes the rest.
    upstream: dict[Submission, set[str]] = field(default_factory=dict)  # with the names that were overruled
    time: int = 0  # on the table's clock
    superseded: bool = False  # its cell was run again
    _claims: Claims | None = None
    _waived: Claims = field(default_factory=Claims)
    is_remainder = False
    is_detached = False  # its inputs are not in this kernel

    @functools.cached_property
    def host(self) -> str | None:
        """Ask only once it has a job."""
        return next((each.record.options.get("host") for each in self.folders()), None)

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

    def finds_changed(self, patch: Patch, snapshots: Callable[[], Snapshots]) -> bool:
        """Tell whether the kernel's object is no longer as the job found its twin."""
        now = snapshots().of(patch.target)
        return bool(now and snapshots().signature(patch.target, now) != patch.before)

    def apply_outside(self, outside: Outside) -> None:
        outside.apply_state(self.time)

    def release_values(self, *, keep_claims: bool) -> None:
        self.inputs, self.tables, self.upstream = {}, {}, {}
        self._waived, self._claims = Claims(), self._claims if keep_claims else Claims()


class AttachedCell(Submission):
    """A cell whose inputs are not in this kernel. It claims the names that its job's record lists."""

    is_detached = True

    def __init__(self, names: set[str], **fields: Any) -> None:
        super().__init__(_claims=Claims(names), **fields)

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        return job_namespace.load_detached(self.folders(), namespace, sweep=self.sweep)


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

    @property
    def reads(self) -> list[str]:
        return [*syntax.of_cell(self.source).reads, *self.limits.also]

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        return job_namespace.load_results(self.folders(), self.tables, namespace, sweep=self.sweep)

    def claims(self, namespace: dict[str, Any]) -> Claims:
        if self._claims is None and not self.superseded:
            self.work_out_claims(namespace)
        return super().claims(namespace)

    def work_out_claims(
        self, namespace: dict[str, Any], definitions: Sequence[Any] | None = None, *, only_data: bool = False
    ) -> None:
        usage, upstream = syntax.of_cell(self.source), self._pending(namespace)
        if definitions is None or self.upstream:
            reach = Reach(namespace, self.inputs).add_names(self.reads)
            reach.add_names(name for each in upstream.usages for name in each.reads).add(upstream.inputs)
            definitions, only_data = [*reach.functions, *reach.classes], False
        inputs = claims.CellInputs(self.inputs, namespace, definitions, only_data, self.entries)
        self._claims = claims.of_cell(usage, self.limits, inputs, upstream)
        self._claims.outside = self._outside_claims(namespace, upstream, only_data=only_data)
        self.waive(self._waived)

    def _outside_claims(self, namespace: dict[str, Any], upstream: Upstream, *, only_data: bool) -> Footprint:
        tree = syntax.tree_of(self.source)
        guessed = self._held_guesses()
        for other, overruled in self.upstream.items():
            guessed |= {name: guess for name, guess in other.guesses.items() if name not in overruled}
        guessed |= {name: [] for name in self.limits.swept}
        is_inert = outside_use.is_inert(tree)
        reach = (
            None
            if is_inert or (only_data and not self.holder)
            else Reach(namespace, self.inputs).add_names(self.reads)
        )
        found = self.outside = outside_use.read(tree, self.inputs, reach, guessed)
        own = syntax.of_cell(self.source).writes & guessed.keys()
        self.guesses = {} if self.sweep else outside_use.lasting({name: guessed[name] for name in own})
        if is_inert:
            return Footprint()
        coming = [each.outside for each in upstream.claims]
        # Until upstream ends, its values may be anything that its own code drew with.
        drawn = found.draws.union(
            *(each.draws for each in coming if not set(self.reads).isdisjoint(upstream.unsettled))
        )
        seeds = {*map(footprint.of_generator, seeded.names()), *(n for each in coming for n in each.changes)}
        generators = set(map(footprint.of_generator, GENERATORS))
        changes = found.changes | (set(map(footprint.of_generator, drawn)) & seeds)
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

    def _held_guesses(self) -> dict[str, Guess]:
        return {}

    def waive(self, taken: Claims) -> None:
        """Give up what a new run of a cell that this one follows has claimed."""
        self._waived = Claims(self._waived.names | taken.names, objects=self._waived.objects | taken.objects)
        if self._claims:
            self._claims.release(taken.objects)
            self._claims.provisional -= taken.names

    def _pending(self, namespace: dict[str, Any]) -> Upstream:
        unsettled: set[str] = set()
        for other, overruled in self.upstream.items():
            usage = syntax.of_cell(other.source)
            settled = set() if other.sweep else usage.writes - usage.computed - {*other.limits.gather}
            unsettled |= other.claims(namespace).names - settled - overruled
        return Upstream(
            [other.claims(namespace) for other in self.upstream],
            [syntax.of_definitions(other.source) for other in self.upstream],
            unsettled,
            [value for other in self.upstream for value in other.inputs.values()],
        )

    def learn(self, other: Submission, result: LoadedResult) -> None:
        """An upstream job has ended. Now that its values are known, the claims can narrow."""
        wanted = self.names - self.upstream.pop(other)
        if not other.superseded:
            result.bindings(self.inputs, wanted.__contains__).write_to(self.inputs)
        self.tables |= result.tables
        self._claims = None
