"""Puts a finished job's result into the kernel's namespace."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbexec.cells import job_namespace
from nbexec.cells.kernel.name_table import NameTable, Use
from nbexec.cells.kernel.submissions import Entry
from nbexec.cells.loaded_result import Change, LoadedResult
from nbexec.cells.pack_result import quoted
from nbexec.objects import patches
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.kinds import FAULTS, Kind, kind_of
from nbexec.serialization.results import load_result


class MergeReport(NamedTuple):
    returned: list[str]
    missing: dict[str, str]
    warnings: list[str]
    error: Any = None  # the cell's exception, packed
    whole: bool = True  # else the store has the only copy of something


def load(entry: Entry, namespace: dict[str, Any], lend: dict[str, Any]) -> LoadedResult:
    folders = entry.folders()
    if entry.into:
        done = (outcome := folders[0].outcome()) and outcome.state == "done"
        return LoadedResult({entry.into: load_value(folders[0])}) if done else LoadedResult()
    if entry.detached:
        return job_namespace.detached(folders, namespace, sweep=entry.sweep, adopt=True, lend=lend)
    return job_namespace.load_results(folders, entry.tables, namespace, sweep=entry.sweep)


def load_value(folder: Any) -> Any:
    return folder.completed_process() if folder.record.kind == "command" else load_result(folder)


def merge(
    name_table: NameTable, entry: Entry, *, failed: bool, fault: BaseException | None = None
) -> MergeReport:
    """Loads everything first, so that an interrupt or an error there leaves the namespace as it was.

    With the `fault` of an earlier try, it only says that the result is lost to this kernel.
    """
    namespace = name_table.namespace
    claims = entry.claims(namespace)
    downstream = [other for other in name_table.pending if entry in other.upstream]
    lent: dict[str, Any] = {}
    try:
        if fault:
            raise fault
        result = load(entry, namespace, lent) if downstream or not entry.superseded else LoadedResult()
    except FAULTS as error:
        why = f"the job's result cannot be loaded ({type(error).__name__}: {error})"
        result = LoadedResult(missing=dict.fromkeys(claims.sure, why), unloaded=True)
        stale = quoted({*claims.holders.values(), *claims.names} - claims.sure)
        result.warnings.append(f"T{why[1:]}." + (f" {stale} may be out of date." if stale else ""))

    name_table.notice_writes()
    written: set[str] = set()
    if not entry.superseded:
        uses = [use for use in name_table.uses if use.time > entry.time]
        _settle_unclaimed(entry, result, uses, namespace)
        _warn_of_shared_memory(entry, result, namespace)
        written = result.apply(namespace, lambda name: name_table.may_write(entry, name))
        _warn_of_old_holders(entry, result, namespace)
        for name in sorted(written - claims.names - result.changed.keys()):
            users = [use for use in uses if name in use.names and entry not in use.upstream]
            _warn_of_stale_use(entry, result, f"`{name}`", users)
        name_table.wrote(written, entry.time)
        for name, value in lent.items():
            namespace.setdefault(name, value)
    missing = {name: why for name, why in result.missing.items() if name in written}
    name_table.missing |= {
        name: f"`{name}` could not come back from {entry.title}: {why}." for name, why in missing.items()
    }
    if failed:
        unset = {name for name in claims.names - written if name_table.may_write(entry, name)}
        name_table.unset |= {
            name: f"`{name}` was never set by {entry.title}, which did not succeed." for name in unset
        }
        name_table.unset |= {
            n: f"`{n}` is incomplete: {why}." for n, why in result.partial.items() if n in written
        }
    name_table.watch([*name_table.missing, *name_table.unset])

    for other in downstream:
        other.learn(entry, result)
        name_table.note_inputs(other)
    name_table.pending.remove(entry)
    if failed and not entry.superseded:
        name_table.failures.append(entry)
    else:
        entry.forget_claims()
    if not (failed and entry.sweep):  # that may yet be mended
        entry.let_go()
    name_table.changed()
    returned = (written & result.values.keys()) | (set() if entry.superseded else result.changed.keys())
    return MergeReport(
        sorted(returned - missing.keys()), missing, result.warnings, result.error, not result.unloaded
    )


def _name_of(target: Any, result: LoadedResult, namespace: dict[str, Any]) -> str:
    names = [name for name, value in result.changed.items() if value is target]
    holders = (
        n for n, value in result.changed.items() if id(target) in Reach(namespace, {}).add([value]).seen
    )
    return quoted(names or holders) or f"a {type(target).__name__}"


def _settle_unclaimed(entry: Entry, result: LoadedResult, uses: list[Use], namespace: dict[str, Any]) -> None:
    """Where nothing waited for a change, the user may have used the object, or changed it too."""
    if not uses:
        return
    claimed = entry.claims(namespace).objects
    states = functools.cache(lambda: Snapshots(result.known, namespace))
    bystanders = [use for use in uses if entry not in use.upstream]

    def stands(change: Change) -> bool:
        target = change.target
        users = [use for use in bystanders if id(target) in use.ids]
        # An array can also have been written to through a view.
        if not users and (id(target) in claimed or kind_of(type(target)) is not Kind.ARRAY):
            return True
        if patches.is_idle(*change[:3]):
            return False
        name = _name_of(target, result, namespace)
        if (state := states().of(target)) and states().signature(target, state) != change.before:
            given = ", ".join(use.title for use in uses if entry in use.upstream)
            _add(
                result,
                f"{name} was changed both by {entry.title} and in the notebook while that ran. "
                "The notebook's change stays, and the job's is dropped."
                + (given and f" But {given} got it."),
            )
            return False
        _warn_of_stale_use(entry, result, name, users)
        return True

    result.changes = list(filter(stands, result.changes))
    for old, _ in result.replaced:
        if users := [use for use in bystanders if id(old) in use.ids]:
            _warn_of_stale_use(entry, result, _name_of(old, result, namespace), users)


def _warn_of_stale_use(entry: Entry, result: LoadedResult, what: str, users: Iterable[Use]) -> None:
    if titles := ", ".join(dict.fromkeys(use.title for use in users)):
        _add(
            result,
            f"{what} was changed by {entry.title}, which had not claimed it, and {titles} used the old value "
            "meanwhile. Run that again.",
        )


def _warn_of_shared_memory(entry: Entry, result: LoadedResult, namespace: dict[str, Any]) -> None:
    targets = [change.target for change in result.changes if change.how in ("array", "tensor")]
    if not targets:
        return
    reaches = {name: Reach(namespace).add([value]) for name, value in entry.inputs.items()}
    memory = Memory({id(array): array for reach in reaches.values() for array in reach.arrays}.values())
    for target in targets:
        if len(sharing := memory.sharing(target)) > 1:
            names = (name for name, reach in reaches.items() if any(id(a) in reach.objects for a in sharing))
            _add(
                result,
                f"The arrays in {quoted(names)} share memory here, but were separate in {entry.title}, "
                "which wrote to one. There, the write did not show in the other.",
            )


def _warn_of_old_holders(entry: Entry, result: LoadedResult, namespace: dict[str, Any]) -> None:
    """What held a replaced input, and did not go with the job, still has the old object."""
    replaced = {id(old) for old, _ in result.replaced}
    for name, old in entry.inputs.items():
        if id(old) in replaced:
            variables = ((n, v) for n, v in namespace.items() if n[:1] != "_" and n != "Out")
            if holders := [n for n, v in variables if id(old) in Reach(namespace).add([v]).seen]:
                _add(
                    result, f"`{name}` could not be updated in place, so {quoted(holders)} has its old value."
                )


def _add(result: LoadedResult, warning: str) -> None:
    if warning not in result.warnings:
        result.warnings.append(warning)
