"""What a cell job starts from, rebuilt from the store: the kernel's values, then its upstream jobs' results.

The kernel will later merge the same results into the same values, by the same code.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbexec.cells import loaded_result
from nbexec.cells.loaded_result import CANONICAL, INPUT, LoadedResult
from nbexec.errors import JobFailed
from nbexec.objects.reach import Reach
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder, Store


class Undefined:
    """Stands for a variable that the cell only deletes."""


def read_input(folder: JobFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a sweep's jobs share, and what is this job's alone."""
    own = pickle.loads(folder.read_input().data)
    shared = own["shared"]
    return pickle.loads(shared if isinstance(shared, bytes) else folder.store.blobs.read(shared)), own


class JobNamespace:
    """Functions get `namespace` as their globals. The variables go into `values`."""

    def __init__(
        self,
        store: Store,
        sent: dict[str, Any],
        namespace: dict[str, Any],
        values: dict[str, Any],
        *,
        adopt: bool = False,
        apart: bool = False,
    ) -> None:
        """With `apart`, classes are made anew even if this process has them."""
        self.store, self.blobs = store, store.blobs
        self.sent = sent
        self.namespace = namespace
        self.values = values
        self.missing: dict[str, str] = {}
        self._adopt = adopt
        self._classes: dict[str, type] | None = {} if apart else None
        loader = self.loader(values)
        inputs, self.upstream = loader.load(sent["packed"], tolerant=bool(sent["upstream"]))
        if loader.broken:
            for name, value in inputs.items():
                if why := loader.broken.among(Reach(namespace, {}).add([value]).seen):
                    self.missing[name] = f"it cannot be loaded here ({why})"
        values.update({name: value for name, value in inputs.items() if name not in self.missing})
        values.update({name: Undefined() for name in sent["doomed"] if name not in values})
        self.warnings = loader.warnings
        self.tables = {INPUT: loader.table}

    def loader(self, bind: dict[str, Any] | None = None) -> Loader:
        return Loader(self.blobs, self.namespace, bind=bind, adopt=self._adopt, classes=self._classes)

    def take_upstream(self, skip: Collection[str] = ()) -> JobNamespace:
        """Apply the results of the jobs that were pending at submit, but for those in `skip`."""
        names = set(self.sent["names"])
        for link, (_, objects) in zip(self.sent["upstream"], self.upstream, strict=True):
            if link["ids"][0] in skip:
                continue
            folders = [self.store.folder(job_id) for job_id in link["ids"]]
            if link["detached"]:
                result = detached(folders, self.namespace, sweep=link["sweep"], adopt=True, lend=self.values)
            else:
                tables = self.tables | {name: ObjectPairs(table) for name, table in objects.items()}
                result = _load(folders, tables, self.loader, sweep=link["sweep"])
            self.tables |= result.tables
            if not link["dropped"]:
                wanted = names - set(link["overruled"])
                for name in result.apply(self.values, wanted.__contains__):
                    self.missing.pop(name, None)
                self.missing |= {name: why for name, why in result.missing.items() if name in wanted}
        return self

    def known_objects(self) -> tuple[list[Any], list[tuple[str, list[int]]]]:
        """Every object that the kernel has a twin of, once, and where it finds each."""
        known: dict[int, Any] = {}
        addresses = []
        for name, table in self.tables.items():
            keys = []
            for key, value in table.objects.items():
                if id(value) not in known:
                    known[id(value)] = value
                    keys.append(key)
            addresses.append((name, keys))
        return list(known.values()), addresses


def canonical_table(keys: Sequence[int] | None, inputs: ObjectPairs) -> dict[str, ObjectPairs]:
    if keys is None:
        return {}
    return {
        CANONICAL: ObjectPairs(lambda: {i: inputs.objects[key] for i, key in enumerate(keys) if key >= 0})
    }


def _load(
    folders: Sequence[JobFolder], tables: Any, loader: Callable[[], Loader], *, sweep: bool
) -> LoadedResult:
    items = [loaded_result.load(folder, tables, loader()) for folder in folders]
    if not sweep:
        return items[0] or LoadedResult()
    outcomes = [folder.outcome() for folder in folders]
    return loaded_result.gather(
        items, [i for i, each in enumerate(outcomes) if not each or each.state != "done"]
    )


def load_results(
    folders: Sequence[JobFolder], tables: Any, namespace: dict[str, Any], *, sweep: bool
) -> LoadedResult:
    """Of a job, or a sweep's jobs, whose inputs are at hand in `tables`."""
    return _load(folders, tables, lambda: Loader(folders[0].store.blobs, namespace), sweep=sweep)


def detached(
    folders: Sequence[JobFolder],
    namespace: dict[str, Any],
    *,
    sweep: bool,
    adopt: bool,
    lend: dict[str, Any] | None = None,
) -> LoadedResult:
    """The result of a job whose inputs are no longer at hand. Those that it changed come as new values.

    `lend` gets the globals that the functions in it need, where it has none.
    """
    first = folders[0]
    if not any((outcome := folder.outcome()) and outcome.result for folder in folders):
        return LoadedResult()
    sent = read_input(first)[0]
    try:
        scene = JobNamespace(first.store, sent, namespace, {}, adopt=adopt).take_upstream()
    except FAULTS as error:
        if isinstance(error, JobFailed):
            raise
        return _without_inputs(folders, namespace, sweep, error)
    tables = scene.tables | canonical_table(sent["canonical"], scene.tables[INPUT])
    result = _load(folders, tables, scene.loader, sweep=sweep)
    result.apply(scene.values)
    outputs = {name: scene.values[name] for name in (*result.changed, *result.values) if name in scene.values}
    if lend is not None:
        for name in Reach(namespace, scene.values).add(outputs.values()).names & scene.values.keys():
            if name not in outputs:
                lend.setdefault(name, scene.values[name])
    own = result.tables | {f"{first.id}/{name}": table for name, table in scene.tables.items()}
    warnings = [*dict.fromkeys([*scene.warnings, *result.warnings])]
    return LoadedResult(
        outputs,
        result.deleted,
        missing=result.missing,
        partial=result.partial,
        warnings=warnings,
        tables=own,
        error=result.error,
        unloaded=result.unloaded,
    )


def _without_inputs(
    folders: Sequence[JobFolder], namespace: dict[str, Any], sweep: bool, error: BaseException
) -> LoadedResult:
    """What does not refer to the inputs can still be had."""
    result = load_results(folders, {CANONICAL: ObjectPairs({})}, namespace, sweep=sweep)
    result.warnings.append(f"The job's inputs cannot be loaded here ({type(error).__name__}: {error}).")
    return result
