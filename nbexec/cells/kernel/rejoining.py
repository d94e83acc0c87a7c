"""Tells whether an earlier job had the inputs that a cell has now, and which object stands for which."""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Sequence
from typing import Any

from nbexec.cells.job_namespace import JobNamespace, canonical_table
from nbexec.cells.kernel.module_changes import changed_module
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import CellInput, CellResult, UpstreamJob, read_input
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import StoredResult, with_parts
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.serialization.loading import ClassRegistry
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder, layout
from nbexec.store import trace as traces
from nbexec.store.trace import Trace


class Mismatch(Exception):
    """Says in a few words how a cell's inputs differ from an earlier job's."""


def unfollowed(earlier: CellInput, sent: CellInput) -> list[str]:
    """Return the ids of the jobs and parts that the kernel has yet to merge, and that job did not follow."""
    followed = {link.id for link in earlier.upstream}
    return [link.id for link in sent.upstream if followed.isdisjoint([link.id, link.ids[0]])]


def tables_for(folders: Sequence[JobFolder], sent: CellInput, live: ObjectPairs) -> dict[str, ObjectPairs]:
    """Return the earlier job's tables with the kernel's present objects in them, or raise `Mismatch`.

    `sent` and `live` are from a snapshot taken now. Both snapshots are loaded, apart from the notebook,
    so that neither shows a difference that only comes from pickling.
    """
    folder = folders[0]
    earlier, trace = read_input(folder)[0], _whole_trace(folders)
    # The jobs, and the parts, that the kernel has yet to merge. The earlier job must have followed them too.
    pending = [link.id for link in sent.upstream]
    jobs = [link.id for link in sent.upstream if link.part is None]
    if unfollowed(earlier, sent) or [link.id for link in earlier.upstream if link.id in jobs] != jobs:
        raise Mismatch("its inputs come from other jobs")
    items = {link.id: list(link.ids) for link in earlier.upstream}
    if any(items.get(link.id, list(link.ids)) != list(link.ids) for link in sent.upstream):
        raise Mismatch("items of a sweep that it read have been tried again")
    if path := changed_module(folder, earlier, sent, trace):
        raise Mismatch(f"{path} has changed")
    unmerged = {link.ids[0] for link in sent.upstream}
    for link in earlier.upstream:
        if link.ids[0] not in unmerged:
            _check_ended(link, [*map(folder.store.folder, link.ids)], earlier.names)
    old, new = (_load(folder, each).apply_upstream(skip=pending) for each in (earlier, sent))
    if labels := [label for each in old.outside for label in each.labels.values()]:
        raise Mismatch(f"that job got {labels[0]} from another, so the two cannot be compared")
    names = sent.names if pending else sent.reads
    was, now = _fingerprint(old, new, names), _fingerprint(new, new, names)
    if was.digest() != now.digest():
        raise Mismatch(_changed_inputs(old, new, names))
    differing = {name for name in old.generators if old.generators[name] != new.generators.get(name)}
    if trace and not (sent.swept or layout.of(folder.record.options)):  # else its result does not tell
        differing &= outside_of(folder).generators.keys()
    if earlier.generators is not None and (differing or old.generators.keys() != new.generators.keys()):
        raise Mismatch("a seeded random generator is in another state")
    originals = {id(copy): live.objects[key] for key, copy in new.tables[INPUT].objects.items()}
    pairs = zip(was.objects, now.objects, strict=True)
    twins = {id(first): originals[id(second)] for first, second in pairs if id(second) in originals}
    tables = {
        name: ObjectPairs({key: twins.get(id(value), value) for key, value in table.objects.items()})
        for name, table in old.tables.items()
    }
    return tables | canonical_table(earlier.canonical, tables[INPUT])


def _whole_trace(folders: Sequence[JobFolder]) -> Trace | None:
    """Return the trace of a job or a sweep if it tells all: each has ended, and started no other process."""
    found = [traces.of(each) if each.outcome() else None for each in folders]
    return traces.joined(filter(None, found)) if all(each and each.is_one_process for each in found) else None


def _check_ended(link: UpstreamJob, folders: list[JobFolder], names: list[str]) -> None:
    """Raise unless what an earlier job took from this upstream one can be loaded, with no download."""
    if not all((outcome := each.outcome()) and outcome.state == "done" for each in folders):
        raise Mismatch(f"that job followed job {link.ids[0]}, which has not succeeded")
    for part in StoredResult(folders, sweep=link.sweep).parts:
        if link.part in (None, part.key) and (part.names | part.changed) & {*names} and part.absent_blobs():
            raise Mismatch("that job's inputs are on another machine, and cannot be compared")


def _changed_inputs(old: JobNamespace, new: JobNamespace, names: list[str]) -> str:
    def alone(job: JobNamespace, name: str) -> str:
        return Fingerprint(job.namespace).add(job.values[name]).digest() if name in job.values else ""

    changed = [name for name in names if alone(old, name) != alone(new, name)]
    if not changed:
        return "its inputs have changed"
    return (
        f"{quoted(changed[:3])}{' and more' * bool(changed[3:])} {'have' if changed[1:] else 'has'} changed"
    )


def follows_on(folder: JobFolder, sent: CellInput) -> bool:
    """Tell whether a cell's inputs are as that earlier job of it found them, or as it left them."""
    earlier = read_input(folder)[0]
    if earlier.context_key != sent.context_key and not outside_of(folder).labels:
        return False
    try:
        old, new = (_load(folder, each).apply_upstream() for each in (earlier, sent))
        now = _values(new, sent.reads)
        if _values(old, sent.reads) == now:
            return True
        tables = old.tables | canonical_table(earlier.canonical, old.tables[INPUT])
        if sent.swept:
            return False
        first = StoredResult([folder]).load(tables, old.loader)
        with_parts(first, first.parts, old.loader).apply(old.values)
        return _values(old, sent.reads) == now
    except FAULTS:  # inputs that cannot be compared are not known to be equal
        return False


def outside_of(folder: JobFolder) -> Outside:
    """Return what a job's result does to modules, settings and generators."""
    result = folder.read_result()
    return Outside.from_dict((result and CellResult.loads(result.data).outside) or {})


def _values(job: JobNamespace, names: list[str]) -> str:
    own = tuple((name, job.values[name]) for name in names if is_sendable(name, job.values))
    return Fingerprint(job.namespace).add(own).digest()


def _load(folder: JobFolder, sent: CellInput) -> JobNamespace:
    namespace = {"__name__": "__main__", "__builtins__": builtins}
    sent = dataclasses.replace(sent, only_deleted=())
    return JobNamespace(folder.store, sent, namespace, namespace, classes=ClassRegistry())


def _fingerprint(job: JobNamespace, now: JobNamespace, names: list[str]) -> Fingerprint:
    """Fingerprint a job's variables, and the kernel's objects that unmerged results may lead it to."""
    own = tuple((name, job.values[name]) for name in names if is_sendable(name, job.values))
    inputs = {link.id: sent[0] for link, sent in zip(job.sent.upstream, job.upstream, strict=True)}
    theirs: list[Any] = []
    for link, (_, tables) in zip(now.sent.upstream, now.upstream, strict=True):
        if link.part is None:
            theirs.append(tuple(sorted(inputs[link.id].items())))
        else:
            sources = job.sources[link.id]
            theirs += (sources[table].objects[key] for table, keys in tables.items() for key in keys)
    return Fingerprint(job.namespace).add((own, tuple(theirs)))
