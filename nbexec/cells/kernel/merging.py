"""Merges a finished job's result into the kernel: load it, plan, patch the objects, and commit the names.

Loading changes nothing, so an interrupt or an error there leaves the notebook as it was. The other steps
hold only together, so an interrupt has to wait for their end.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

from nbexec.cells.kernel import interrupts, outside_merge
from nbexec.cells.kernel.name_states import Failed, Lost, MissingVariable, Remote, Trouble
from nbexec.cells.kernel.name_table import Access, MergePlan, NameTable, titles_of
from nbexec.cells.kernel.resident_cell import ResidentCell
from nbexec.cells.kernel.stored_part import StoredPart
from nbexec.cells.kernel.submissions import Submission
from nbexec.cells.loaded_result import Bindings, LoadedResult
from nbexec.job_context import seeded
from nbexec.job_context.state import extent
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.array_overlap import Memory, memory_of
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import FAULTS, quoted, type_name
from nbexec.serialization.left_out import WithAttributes, tied_parts
from nbexec.serialization.standard_types import ENTRIES


class MergeReport(NamedTuple):
    returned: list[str]
    missing: dict[str, str]
    warnings: list[str]
    error: PackedError | None  # the cell's own exception
    whole: bool  # else something could not be loaded
    stayed: list[str]  # on its resident, or in the store


def merge(table: NameTable, job: Submission, *, failed: bool) -> MergeReport:
    result = load(table, job)
    with interrupts.deferred():
        return apply(table, job, result, failed=failed)


def merge_part(table: NameTable, part: StoredPart) -> MergeReport:
    """Merge a part whose upstream parts are merged. One that does not load stays, for jobs to read."""
    result = load(table, part)
    if result.unloaded:
        part.why = next(iter(result.missing.values()), "") or result.warnings[0].rstrip(".")
        raise MissingVariable(
            f"{quoted(part.part.names | part.part.changed) or 'A change'} stays in the store, since "
            f"{part.why}. Nothing is lost: a cell that starts with %%submit can use it."
        )
    with interrupts.deferred():
        return apply(table, part, result, failed=False)


def _merge_due_parts(table: NameTable) -> Iterator[MergeReport]:
    """Merge the parts that nothing is gained by leaving. A resident pairs its objects with the kernel's."""

    def is_due(part: StoredPart) -> bool:
        is_paired = not part.has_failed and any(
            each.holder and part in each.upstream for each in table.pending
        )
        return (part.is_small or is_paired) and part.is_at_hand

    while part := next(filter(is_due, table.parts), None):
        if (result := load(table, part)).unloaded:
            part.why = "it could not be loaded"  # the cell that reads it will try again, and say why
        else:
            yield _apply(table, part, result, failed=False)


def load(table: NameTable, job: Submission) -> LoadedResult:
    """Load the job's result, or else make one that says why it cannot be loaded."""
    if job.superseded and not table.downstream(job):
        return LoadedResult()
    try:
        with contextlib.nullcontext() if job.extent == extent.PLAIN else seeded.undisturbed():
            return job.load(table.namespace)
    except FAULTS as error:  # or every later cell would run into it again
        return _unloadable(job, error, table.namespace)


def apply(table: NameTable, job: Submission, result: LoadedResult, *, failed: bool) -> MergeReport:
    """Patch the objects and commit the names, also of the parts that are due. Defer interrupts for it."""
    report = _apply(table, job, result, failed=failed)
    for other in _merge_due_parts(table):
        report.warnings.extend(each for each in other.warnings if each not in report.warnings)
    waiting = {
        name for each in table.parts if each.id == job.id for name in each.part.names | each.part.changed
    }
    stayed = waiting.intersection(report.returned).union(report.stayed)
    return report._replace(returned=sorted({*report.returned} - stayed), stayed=sorted(stayed))


def _apply(table: NameTable, job: Submission, result: LoadedResult, *, failed: bool) -> MergeReport:
    namespace, inputs = table.namespace, job.inputs
    unsent = [] if job.superseded else _unsent_parts(result)
    try:
        table.notice_writes()
        plan = plan_merge(table, job, result, failed=failed)
        if not job.superseded and (patched := plan.result.patch_objects()) is not plan.result:
            plan = _plan_names(table, job, patched, failed)
    except FAULTS as error:
        table.notice_writes()
        plan = _plan_names(table, job, _unloadable(job, error, namespace), failed)
    said = [] if job.superseded or job.is_part else outside_merge.merge(table, job, plan.result)
    if not job.superseded and plan.result.replaced:
        said += outside_merge.rebind_in_modules(plan.result.replacements)
    if isinstance(job, ResidentCell):
        plan = job.complete(plan)
    parts = StoredPart.all_of(job, plan.result, failed=failed)
    said += _contest(table, job, parts, plan.result)
    table.commit(plan._replace(parts=parts))
    result, lost = plan.result, plan.bindings.lost
    returned = plan.bindings.values.keys() & result.values.keys() | (
        set() if job.superseded else {*result.changed}
    )
    warnings = [*result.warnings, *said, *(() if job.superseded else _old_holders(inputs, result, namespace))]
    warnings += _cut_off(unsent, result, namespace)
    stayed = {*plan.bindings.names, *result.changed} & job.holder.names_there() if job.holder else set()
    returned |= {name for each in parts if not job.superseded for name in each.part.names | each.part.changed}
    returned -= {*lost, *stayed}
    warnings = [*dict.fromkeys(warnings)]
    return MergeReport(sorted(returned), lost, warnings, result.error, not result.unloaded, sorted(stayed))


def plan_merge(table: NameTable, job: Submission, result: LoadedResult, *, failed: bool) -> MergePlan:
    """Decide which patches stand, and what becomes of each name. It changes nothing."""
    if not job.superseded:
        standing, warnings = _check_unclaimed(table, job, result)
        warnings = [*result.warnings, *warnings, *_shared_memory(job, standing, table.namespace)]
        result = dataclasses.replace(result, patches=standing, warnings=warnings)
    return _plan_names(table, job, result, failed)


def _plan_names(table: NameTable, job: Submission, result: LoadedResult, failed: bool) -> MergePlan:
    if job.superseded:
        return MergePlan(job, failed, result, Bindings({}, [], {}), {})
    namespace, claimed = table.namespace, job.claims(table.namespace).names
    bindings = result.bindings(namespace, functools.partial(table.may_write, job))
    warnings, written = list(result.warnings), bindings.names.union(*(each.names for each in result.parts))
    for name in sorted(written - claimed - result.changed.keys()):
        users = [use for use in table.uses_since(job) if name in use.names and job.id not in use.upstream]
        warnings += _stale_use(job, f"`{name}`", users)
    if copies := [name for name in result.copies if name in bindings.values and name in namespace]:
        warnings.append(
            f"The inputs of {job.title} were not this kernel's objects, so its own copy now stands for "
            f"{quoted(copies)}. Whatever holds the old object keeps that, with your changes to it."
        )
    borrowed = {name: value for name, value in result.borrowed.items() if name not in namespace}
    borrowed = {name: value for name, value in borrowed.items() if name not in table.remote()}
    troubles: dict[str, Trouble] = {}
    if failed:
        for name in claimed - written:
            if table.may_write(job, name) and not isinstance(earlier := table.troubles.get(name), Lost):
                never = Failed(f"`{name}` was never set by {job.title}, which did not succeed.", True)
                troubles[name] = (
                    dataclasses.replace(earlier, failed=never) if isinstance(earlier, Remote) else never
                )
    troubles |= {name: each.failed for name, each in table.remote(job).items() if each.failed}
    for name in result.partial.keys() & bindings.names:
        troubles[name] = Failed(f"`{name}` is incomplete: {result.partial[name]}.")
    for name, why in bindings.lost.items():
        troubles[name] = Lost(f"`{name}` could not come back from {job.title}: {why}.")
    bindings = bindings._replace(values=borrowed | bindings.values)
    return MergePlan(job, failed, dataclasses.replace(result, warnings=warnings), bindings, troubles)


def _unloadable(job: Submission, error: BaseException, namespace: dict[str, Any]) -> LoadedResult:
    claims, why = job.claims(namespace), f"job's result cannot be loaded ({type(error).__name__}: {error})"
    stale = quoted({*claims.holders.values(), *claims.names} - claims.sure)
    warning = f"The {why}." + (f" {stale} may be out of date." if stale else "")
    return LoadedResult(missing=dict.fromkeys(claims.sure, f"the {why}"), warnings=[warning], unloaded=True)


def _check_unclaimed(
    table: NameTable, job: Submission, result: LoadedResult
) -> tuple[list[Patch], list[str]]:
    """Return the patches that stand, and warnings.

    Where nothing waited for a change, the user may have used the object, or changed it too.
    """
    namespace, uses = table.namespace, table.uses_since(job)
    if not uses:
        return result.patches, []
    claimed = job.claims(namespace).objects
    snapshots = functools.cache(lambda: Snapshots(result.paired, namespace))
    bystanders = [use for use in uses if job.id not in use.upstream]
    warnings: list[str] = []

    def stands(patch: Patch) -> bool:
        target, adapter = patch.target, adapter_of(type(patch.target))
        users = [use for use in bystanders if id(target) in use.ids]
        if patch.how == ENTRIES and id(target) in claimed:
            return True
        # An array can also have been written to through a view.
        if not users and (
            job.is_part or id(target) in claimed or not adapter.has_memory or adapter.is_parameter
        ):
            return True
        if adapter.is_up_to_date(target, patch.content):
            return False
        name = _name_of(target, result, namespace)
        if job.finds_changed(patch, snapshots):
            given = ", ".join(use.title for use in uses if job.id in use.upstream)
            warnings.append(
                f"{name} was changed both by {job.title} and in the notebook while that ran. "
                "The notebook's change stays, and the job's is dropped." + (given and f" But {given} got it.")
            )
            return False
        warnings.extend(_stale_use(job, name, users))
        return True

    standing = list(filter(stands, result.patches))
    for old, _ in result.replaced:
        if users := [use for use in bystanders if id(old) in use.ids]:
            warnings += _stale_use(job, _name_of(old, result, namespace), users)
    for stale in result.stale:
        if users := [use for use in bystanders if id(stale) in use.ids]:
            warnings += _stale_use(job, _name_of(stale, result, namespace), users)
    return standing, warnings


def _contest(table: NameTable, job: Submission, parts: list[StoredPart], first: LoadedResult) -> list[str]:
    """Warn of the cells that used an object whose change stays in the store, and did not wait for that."""
    bystanders = [use for use in table.uses_since(job) if job.id not in use.upstream]
    warnings: list[str] = []
    for part in parts:
        if not part.superseded:
            part.contest(bystanders, first.sources)
            warnings += _stale_use(job, quoted(part.part.changed) or "an input", part.bystanders)
    return warnings


def _name_of(target: Any, result: LoadedResult, namespace: dict[str, Any]) -> str:
    changed = result.changed.items()
    names = [name for name, value in changed if value is target]
    holders = (name for name, value in changed if id(target) in Reach(namespace, {}).add([value]).seen)
    return quoted(names or holders) or f"a {type(target).__name__}"


def _stale_use(job: Submission, what: str, users: Iterable[Access]) -> Iterator[str]:
    if not job.is_part and (titles := titles_of(users)):  # a part's was said with its job's
        yield (
            f"{what} was changed by {job.title}, which had not claimed it, and {titles} used the old value "
            "meanwhile. Run that again."
        )


def _shared_memory(job: Submission, patches: list[Patch], namespace: dict[str, Any]) -> Iterator[str]:
    in_place = (patch.target for patch in patches if not patch.how.startswith("moved"))
    if not (targets := [target for target in in_place if adapter_of(type(target)).has_memory]):
        return
    reaches = {name: Reach(namespace).add([value]) for name, value in job.inputs.items()}
    arrays = {id(array): array for reach in reaches.values() for array in reach.arrays}
    # A view that its class makes anew as it loads is a view in the job too.
    sent = {id(each) for pairs in job.tables.values() for each in pairs.objects.values()} or arrays.keys()
    memory = Memory(array for key, array in arrays.items() if job.holder or key in sent)
    for target in targets:
        sharing = memory.sharing(target)
        # On a resident, a view of another input is a view too.
        if sum(not (job.holder and memory.base_of(each, memory_of(each))) for each in sharing) > 1:
            names = (name for name, reach in reaches.items() if any(id(a) in reach.objects for a in sharing))
            yield (
                f"The arrays in {quoted(names)} share memory here, but were separate in {job.title}, "
                "which wrote to one. There, the write did not show in the other."
            )


def _old_holders(inputs: dict[str, Any], result: LoadedResult, namespace: dict[str, Any]) -> Iterator[str]:
    """Warn of the variables that still have a replaced object: what held one, and did not go with the job."""
    replaced = result.replacements
    named = {id(old): f"`{name}`" for name, old in inputs.items() if id(old) in replaced}
    holders: dict[str, list[str]] = {}
    for name, found in _variables_that_reach(replaced.keys(), namespace):
        inner = f"A {min(type_name(replaced[key]) for key in found)} that the job changed"
        for what in [named[key] for key in named if key in found] or [inner]:
            holders.setdefault(what, []).append(name)
    for what, names in holders.items():
        yield f"{what} could not be updated in place, so {quoted(names)} has its old value."
    for name, old in inputs.items():
        if id(old) in replaced:
            kept = Reach(namespace).add([replaced[id(old)]]).seen
            left = Reach(namespace).add([old]).objects.keys() - kept.keys() - replaced.keys()
            if parts := [n for n, v in namespace.items() if n[:1] != "_" and id(v) in left]:
                yield f"`{name}` could not be updated in place, so {quoted(parts)} is no longer part of it."


def _variables_that_reach(ids: Set[int], namespace: dict[str, Any]) -> Iterator[tuple[str, set[int]]]:
    """Yield each variable that leads to some of these objects, with their ids."""
    if not ids:
        return
    variables = {name: each for name, each in namespace.items() if str(name)[:1] != "_" and name != "Out"}
    if Reach(namespace).add(variables.values()).seen.keys().isdisjoint(ids):
        return
    for name, value in variables.items():
        if found := Reach(namespace).add([value]).seen.keys() & ids:
            yield name, found


def _unsent_parts(result: LoadedResult) -> list[tuple[Any, str, Any]]:
    """List the attributes of the patched objects that did not travel as they are, each after its holder."""
    targets = [
        each.target for each in result.patches if isinstance(adapter_of(type(each.target)), WithAttributes)
    ]
    paired = set(map(id, result.paired)) if targets else ()
    parts = ((each, *item) for each in targets for item in (owned.namespace_of(each) or {}).items())
    unsent = (each for each in parts if id(each[2]) not in paired and id(each[2]) not in result.on_resident)
    return [each for each in unsent if adapter_of(type(each[2])).can_change and not callable(each[2])]


def _cut_off(
    unsent: list[tuple[Any, str, Any]], result: LoadedResult, namespace: dict[str, Any]
) -> Iterator[str]:
    """Warn of the variables that point to a part which a library has replaced, as it took a patch."""
    replaced = {id(part): holder for holder, name, part in unsent if vars(holder).get(name) is not part}
    tied = {id(each): holder for holder in replaced.values() for each in tied_parts(holder)}
    cut = {name: replaced[found.pop()] for name, found in _variables_that_reach(replaced.keys(), namespace)}
    if tied:
        cut |= {name: tied[id(v)] for name, v in namespace.items() if id(v) in tied and name[:1] != "_"}
    for name, holder in cut.items():
        changed = _name_of(holder, result, namespace)
        yield (
            f"`{name}` points into the state that {changed} had before the job, which its library has "
            f"replaced. Make `{name}` again, or what you do through it will not show in {changed}."
        )
