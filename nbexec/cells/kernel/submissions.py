"""The kernel's record of one submitted cell, from its submit until its result is merged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells.analysis import syntax
from nbexec.cells.kernel import claims
from nbexec.cells.kernel.claims import Claims, Limits, Upstream
from nbexec.cells.loaded_result import LoadedResult
from nbexec.objects.reach import Reach
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder


@dataclass(eq=False)
class Entry:
    source: str
    limits: Limits = field(default_factory=Limits)
    inputs: dict[str, Any] = field(default_factory=dict)  # what the job's names stand for, as far as known
    names: set[str] = field(default_factory=set)  # all that it may read
    tables: dict[str, ObjectPairs] = field(default_factory=dict)  # the objects that its result may refer to
    # The jobs that it takes results from, in order, each with the names that a later write took from it.
    upstream: dict[Entry, set[str]] = field(default_factory=dict)
    follows: set[str] = field(default_factory=set)  # the ids of those jobs' cells
    fixed_claims: Claims | None = None  # if its inputs are not in this kernel
    into: str | None = None  # if it is a function, whose value goes to this name

    cell: str | None = None
    run: int = 0  # counts executions of cells
    key: str = ""  # of its code and options
    title: str = ""
    time: int = 0  # on the name_table's clock
    folders: Callable[[], Sequence[JobFolder]] = list
    superseded: bool = False
    waived: Claims = field(default_factory=Claims)  # what a new run of a cell that it follows took over
    target: Any = None  # its job or sweep
    card: Any = None
    _claims: Claims | None = None

    @property
    def sweep(self) -> bool:
        return bool(self.limits.swept)

    @property
    def reads(self) -> list[str]:
        return [*syntax.of_cell(self.source).reads, *self.limits.also]

    @property
    def detached(self) -> bool:
        return self.fixed_claims is not None

    def claims(self, namespace: dict[str, Any]) -> Claims:
        if self.superseded:
            return Claims()
        if self._claims is None:
            self.work_out_claims(namespace)
        assert self._claims is not None
        return self._claims

    def work_out_claims(
        self, namespace: dict[str, Any], definitions: Sequence[Any] | None = None, *, only_data: bool = False
    ) -> None:
        if self.fixed_claims is not None:
            self._claims = self.fixed_claims
            return
        usage, upstream = syntax.of_cell(self.source), self._pending(namespace)
        if definitions is None or self.upstream:
            reach = Reach(namespace, self.inputs).add_names(self.reads)
            reach.add_names(name for each in upstream.usages for name in each.reads).add(upstream.inputs)
            definitions, only_data = [*reach.functions, *reach.classes], False
        found = claims.of_cell(
            usage, self.limits, self.inputs, namespace, definitions, upstream, only_data=only_data
        )
        found.release(self.waived.objects)
        found.provisional -= self.waived.names
        self._claims = found

    def _pending(self, namespace: dict[str, Any]) -> Upstream:
        unsettled: set[str] = set()
        for other, overruled in self.upstream.items():
            usage = syntax.of_cell(other.source)
            settled = set() if other.sweep else usage.writes - usage.computed
            unsettled |= other.claims(namespace).names - settled - overruled
        return Upstream(
            [other.claims(namespace) for other in self.upstream],
            [syntax.of_definitions(other.source) for other in self.upstream],
            unsettled,
            [value for other in self.upstream for value in other.inputs.values()],
        )

    def forget_claims(self) -> None:
        self._claims = None

    def learn(self, other: Entry, result: LoadedResult) -> None:
        """An upstream job has ended. Now that its values are known, the claims can narrow."""
        wanted = self.names - self.upstream.pop(other)
        bindings = LoadedResult(result.values, [*result.deleted, *result.missing], replaced=result.replaced)
        if not other.superseded:
            bindings.apply(self.inputs, wanted.__contains__)
        self.tables |= result.tables
        self.forget_claims()

    def let_go(self) -> None:
        """Of all the values that it kept alive."""
        self.inputs, self.tables, self.upstream, self.waived = {}, {}, {}, Claims()
