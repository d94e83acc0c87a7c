"""Tells whether an earlier job had the inputs that a cell has now, and which object stands for which."""

from __future__ import annotations

import builtins
import dataclasses
from typing import Any

from nbexec.cells.job_namespace import JobNamespace, canonical_table
from nbexec.cells.loaded_result import INPUT
from nbexec.cells.messages import CellInput, CellResult, read_input
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import StoredResult, with_parts
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import ClassRegistry
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder
from nbexec.store.sync import left


def tables_for(folder: JobFolder, sent: CellInput, live: ObjectPairs) -> dict[str, ObjectPairs] | None:
    """Return the earlier job's tables with the kernel's present objects in them, or None if inputs differ.

    `sent` and `live` are from a snapshot taken now. Both snapshots are loaded, apart from the notebook,
    so that neither shows a difference that only comes from pickling.
    """
    earlier = read_input(folder)[0]
    # The jobs, and the parts, that the kernel has yet to merge. The earlier job must have followed them too.
    pending = [link.id for link in sent.upstream]
    jobs = [link.id for link in sent.upstream if link.part is None]
    followed = [link.id for link in earlier.upstream]
    if [each for each in followed if each in jobs] != jobs:
        return None
    if not all(link.id in followed or link.ids[0] in followed for link in sent.upstream):
        return None
    unmerged = {link.ids[0] for link in sent.upstream}
    ended = [
        folder.store.folder(i) for link in earlier.upstream if link.ids[0] not in unmerged for i in link.ids
    ]
    if not all((outcome := each.outcome()) and outcome.state == "done" for each in ended):
        return None
    if any(map(left.values_of, ended)):
        return None
    old, new = (_load(folder, each).apply_upstream(skip=pending) for each in (earlier, sent))
    names = sent.names if pending else sent.reads
    was, now = _fingerprint(old, new, names), _fingerprint(new, new, names)
    if was.digest() != now.digest() or (earlier.generators is not None and old.generators != new.generators):
        return None
    originals = {id(copy): live.objects[key] for key, copy in new.tables[INPUT].objects.items()}
    pairs = zip(was.objects, now.objects, strict=True)
    twins = {id(first): originals[id(second)] for first, second in pairs if id(second) in originals}
    tables = {
        name: ObjectPairs({key: twins.get(id(value), value) for key, value in table.objects.items()})
        for name, table in old.tables.items()
    }
    return tables | canonical_table(earlier.canonical, tables[INPUT])


def follows_on(folder: JobFolder, sent: CellInput) -> bool:
    """Tell whether a cell's inputs are as that earlier job of it found them, or as it left them."""
    earlier = read_input(folder)[0]
    if earlier.context_key != sent.context_key and not _changed_modules(folder):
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


def _changed_modules(folder: JobFolder) -> bool:
    result = folder.read_result()
    return bool(result and Outside.from_dict(CellResult.loads(result.data).outside or {}).labels)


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
