"""Whether an earlier job had the inputs that a cell has now, and which object stands for which."""

from __future__ import annotations

import builtins
from typing import Any

from nbexec.cells.job_namespace import JobNamespace, canonical_table, read_input
from nbexec.cells.loaded_result import INPUT
from nbexec.serialization.fingerprint import Fingerprint
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.serialization.pickling import is_sendable
from nbexec.store import JobFolder


def tables_for(folder: JobFolder, sent: dict[str, Any], live: ObjectPairs) -> dict[str, ObjectPairs] | None:
    """The earlier job's tables, with the kernel's present objects in them; None if its inputs differ.

    `sent` and `live` are from a snapshot taken now. Both snapshots are loaded, apart from the notebook,
    so that neither shows a difference that only comes from pickling.
    """
    earlier = read_input(folder)[0]
    pending = [link["ids"][0] for link in sent["upstream"]]
    ended = [i for link in earlier["upstream"] if link["ids"][0] not in pending for i in link["ids"]]
    if [link["ids"][0] for link in earlier["upstream"] if link["ids"][0] in pending] != pending:
        return None
    if not all((outcome := folder.store.folder(i).outcome()) and outcome.state == "done" for i in ended):
        return None
    old, new = (_scene(folder, each).take_upstream(skip=pending) for each in (earlier, sent))
    names = sent["names"] if pending else sent["reads"]
    was, now = _fingerprint(old, names, pending), _fingerprint(new, names, pending)
    if was.digest() != now.digest():
        return None
    originals = {id(copy): live.objects[key] for key, copy in new.tables[INPUT].objects.items()}
    pairs = zip(was.objects, now.objects, strict=True)
    twins = {id(first): originals[id(second)] for first, second in pairs if id(second) in originals}
    tables = {
        name: ObjectPairs({key: twins.get(id(value), value) for key, value in table.objects.items()})
        for name, table in old.tables.items()
    }
    return tables | canonical_table(earlier["canonical"], tables[INPUT])


def _scene(folder: JobFolder, sent: dict[str, Any]) -> JobNamespace:
    namespace = {"__name__": "__main__", "__builtins__": builtins}
    return JobNamespace(folder.store, {**sent, "doomed": ()}, namespace, namespace, apart=True)


def _fingerprint(scene: JobNamespace, names: list[str], pending: list[str]) -> Fingerprint:
    own = tuple((name, scene.values[name]) for name in names if is_sendable(name, scene.values))
    links = zip(scene.sent["upstream"], scene.upstream, strict=True)
    theirs = tuple(tuple(sorted(inputs.items())) for link, (inputs, _) in links if link["ids"][0] in pending)
    return Fingerprint(scene.namespace).add((own, theirs))
