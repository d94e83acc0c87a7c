"""The kernel's record of a cell, or a fetch, on a resident. Its result is an answer in their pairing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells.analysis.guesses import Guess
from nbexec.cells.kernel.claims import Claims
from nbexec.cells.kernel.name_states import Lost, Remote
from nbexec.cells.kernel.name_table import MergePlan
from nbexec.cells.kernel.pairing import Pairing
from nbexec.cells.kernel.submissions import Submission, SubmittedCell
from nbexec.cells.loaded_result import LoadedResult
from nbexec.cells.messages import PAIRS, Holdings
from nbexec.job_context.state.known import KnownState
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach, StandIn
from nbexec.objects.snapshot import Snapshots
from nbexec.objects.twins import first_key
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder

WITHIN = "<within>"  # among the inputs: what some of them lead to only on the resident


def _is_void(folder: JobFolder) -> bool:
    return bool((outcome := folder.outcome()) and not (outcome.started or outcome.result))


@dataclass(eq=False)
class ResidentCell(SubmittedCell):
    number: int = 0  # of its update
    known: KnownState | None = None
    is_fetch: bool = False
    wanted: Sequence[str] = ()  # by a fetch, as are the next
    wanted_stale: Sequence[Any] = ()
    has_followed_others: bool = False  # it was to apply other jobs' results on the resident
    _holdings: Holdings | None = None
    _fetched: LoadedResult = field(default_factory=LoadedResult)

    def __post_init__(self) -> None:
        if self.known:
            self.applied_by.append(self.known)

    @property
    def pairing(self) -> Pairing:
        return self.holder  # type: ignore[no-any-return]

    def work_out_claims(
        self, namespace: dict[str, Any], definitions: Sequence[Any] | None = None, *, only_data: bool = False
    ) -> None:
        if self.is_fetch:
            self._claims = Claims()
            return
        remote = self.names & self.pairing.table.remote(self.pairing).keys() - self.inputs.keys()
        self.inputs |= {name: self.pairing.stand_in(name) for name in remote}
        super().work_out_claims(namespace, definitions, only_data=only_data)
        assert self._claims
        within, names = self.inputs.get(WITHIN), self._claims.holders.values()
        if within and names and not self.sweep and self.limits.out is None:
            self._claims.hold(min(names), Reach(namespace).add([within]), guess=True)

    def brings(self) -> tuple[Sequence[str], list[Any]]:
        if not self.is_fetch:
            return (), []
        remote = self.pairing.table.remote(self.pairing).keys() & self.wanted
        return self.wanted, [*map(self.pairing.stand_in, remote), self.pairing.within(), *self.wanted_stale]

    def learn(self, other: Submission, result: LoadedResult, parts: Sequence[Any]) -> None:
        is_foreign = other in self.upstream and (other.holder is not self.pairing or other.sweep)
        if is_foreign and other.has_succeeded() and not any(map(_is_void, self.folders())):
            self.pairing.add_result(self.number, result, is_applied=not other.superseded)
            self.has_followed_others = True
            if self.known and self.known not in other.applied_by:
                other.applied_by.append(self.known)
        super().learn(other, result, parts)

    def _remote_guesses(self) -> dict[str, Guess]:
        remote = (name for name, each in self.inputs.items() if type(each) is StandIn)
        return {name: self.pairing.guesses.get(name, []) for name in remote}

    def finds_changed(self, patch: Patch, snapshots: Callable[[], Snapshots]) -> bool:
        return self.pairing.twins.differs(patch.target) or self.pairing.was_patched(patch.target, self.number)

    def release_values(self, *, keep_claims: bool) -> None:
        self.wanted_stale = ()
        super().release_values(keep_claims=keep_claims)

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        self.tables[PAIRS] = ObjectPairs(self.pairing.twins.objects)
        result = super().load(namespace)
        result.on_resident = self.pairing.twins.keys
        if result.holdings is None:
            return result
        holdings = self._holdings = Holdings.from_dict(result.holdings)
        fetched = set(holdings.fetched)
        self._fetched = LoadedResult(
            {name: result.values.pop(name) for name in fetched & result.values.keys()},
            sorted(fetched.intersection(result.deleted)),
            missing={name: result.missing.pop(name) for name in fetched & result.missing.keys()},
        )
        result.deleted = [*(name for name in result.deleted if name not in fetched), *holdings.stayed]
        result.stale = self.pairing.newly_stale(holdings)
        return result

    def complete(self, plan: MergePlan) -> MergePlan:
        """Return the plan with the names that stayed or were fetched. Its patches must have been applied."""
        pairing, result, holdings = self.pairing, plan.result, self._holdings
        if holdings is None or result.holdings is None:
            if len(pairing.pending()) == 1:
                pairing.withdraw_results()
            if self.known and self.has_followed_others:
                self.known.distrust()
            pairing.note_names({}, self.claims(pairing.table.namespace).names, {})
            return self._after_failure_to_load(plan) if result.unloaded else self._after_refusal(plan)
        self._pair(result)
        values, bindings, table = result.values, plan.bindings, pairing.table
        remote = table.remote(pairing)
        fetched = {name: value for name, value in self._fetched.values.items() if name in remote}
        standing = {} if self.sweep else {n: v for n, v in values.items() if n in bindings.values}
        unsure = {*values, *result.deleted, *result.missing, *holdings.fetched} - {*standing, *fetched}
        pairing.note_names(standing | fetched, unsure, result.replacements)
        pairing.note_holdings(holdings)
        pairing.guesses |= self.guesses
        troubles = dict(plan.troubles)
        troubles |= {name: Remote(pairing) for name in holdings.stayed if name in bindings.deleted}
        # What cannot be loaded here is still there.
        unloadable = {} if self.sweep else {n: why for n, why in bindings.lost.items() if n in result.missing}
        unloadable |= {name: why for name, why in self._fetched.missing.items() if name in remote}
        troubles |= {name: Remote(pairing, why) for name, why in unloadable.items()}
        for name in remote.keys() & self._fetched.deleted:
            troubles[name] = Lost(f"`{name}` is no longer on {pairing.title}.")
        self._fetched = LoadedResult()
        return plan._replace(troubles=troubles, fetched=fetched)

    def _pair(self, result: LoadedResult) -> None:
        pairing, twins = self.pairing, self.pairing.twins
        if self.sweep:  # its lists are the kernel's own
            return
        first, new = first_key(self.number, is_answer=True), next(iter(result.tables.values())).objects
        if result.unloaded:
            loaded = [
                *result.values.values(),
                *self._fetched.values.values(),
                *(p.content for p in result.patches),
            ]
            sound = (
                Reach(pairing.table.namespace, {}).add([*loaded, *(each for _, each in result.replaced)]).seen
            )
            pairing.forget([first + key for key, each in new.items() if id(each) not in sound])
            new = {key: each for key, each in new.items() if id(each) in sound}
        for old, _ in result.replaced:
            twins.unpair(old)
        twins.add(first, new, patched := [patch.target for patch in result.patches])
        pairing.note_patches(patched, result.unpatched)

    def _after_failure_to_load(self, plan: MergePlan) -> MergePlan:
        """Asking again for what a fetch wanted would end in the same way."""
        why, pairing = plan.result.warnings[0].rstrip("."), self.pairing
        pairing.note_patches((), [(each, why) for each in self.wanted_stale])
        remote = pairing.table.remote(pairing).keys() & self.wanted
        return plan._replace(troubles=plan.troubles | {name: Remote(pairing, why) for name in remote})

    def _after_refusal(self, plan: MergePlan) -> MergePlan:
        pairing, outcome = self.pairing, self.folders()[0].outcome()
        if not (outcome and outcome.notes.refusal and pairing.awaits(self.number)):
            return plan
        refusal, why = Holdings.from_dict(outcome.notes.refusal), "its save could not be loaded there"
        if self.known:
            self.known.distrust()
        lost = pairing.lose_pairs(refusal.unpaired, why) if pairing.roll_back(refusal) else pairing.close(why)
        warnings = [
            *plan.result.warnings,
            *(f"`{name}` was lost with {pairing.title}: {why}." for name in lost),
        ]
        return plan._replace(result=dataclasses.replace(plan.result, warnings=warnings))
