"""Rebuilds what a cell job starts from: the kernel's values, and then its upstream jobs' results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbexec.cells.job_inputs import JobInputs, Link
from nbexec.cells.loaded_result import CANONICAL, INPUT, Bindings, LoadedResult, Tables
from nbexec.cells.messages import PAIRED, SUBCLASSES, Addresses, CellInput, UpstreamJob, read_input
from nbexec.cells.stored_result import StoredResult, with_parts
from nbexec.errors import JobFailed
from nbexec.job_context.state import applying
from nbexec.objects.reach import Reach
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import ClassRegistry, Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.serialization.owned import ENTRY
from nbexec.store import Store


class Undefined:
    """Stands for a variable that the cell only deletes."""


class JobNamespace(JobInputs):
    """The variables go into `values`."""

    def __init__(
        self,
        store: Store,
        sent: CellInput,
        namespace: dict[str, Any],
        values: dict[str, Any],
        *,
        adopt: bool = False,
        classes: ClassRegistry | None = None,
        take_changes: Callable[[list[Any]], object] = lambda attached: None,
    ) -> None:
        super().__init__(store, sent, namespace)
        self.values = values
        self._adopt = adopt
        self._classes = classes
        self._take_changes = take_changes
        loader = self.loader(values)
        inputs, self.upstream = loader.load_inputs(sent.packed, take_changes, tolerant=bool(sent.upstream))
        if loader.broken:
            for name, value in inputs.items():
                if why := loader.broken.among(Reach(namespace, {}).add([value]).seen):
                    self.missing[name] = f"it cannot be loaded here ({why})"
        self.pairs = {key: dict(each) for key, each in inputs.pop(PAIRED, {}).items()}
        self._subclasses = inputs.pop(SUBCLASSES, None)  # a base does not keep them alive
        values.update({name: value for name, value in inputs.items() if name not in self.missing})
        values.update({name: Undefined() for name in sent.only_deleted if name not in values})
        self.warnings = loader.warnings
        self.tables = {INPUT: loader.table}
        self.attached = loader.attached  # the kernel's changes to modules that hold some of the values

    def loader(self, bind: dict[str, Any] | None = None) -> Loader:
        return Loader(self.blobs, self.namespace, bind=bind, adopt=self._adopt, classes=self._classes)

    def _load_first(self, upstream: Link, sources: Tables, loader: Callable[[], Loader]) -> LoadedResult:
        if not upstream.link.detached:
            return upstream.result.load(sources, loader)
        first = load_detached(upstream.result, self.namespace)
        self.values.update(first.borrowed | self.values)
        return first

    def _bind(self, link: UpstreamJob, result: LoadedResult, wanted: set[str]) -> Bindings:
        """Also give the new object to each module that the kernel has given a replaced one."""
        new = result.replacements
        for at, changes in enumerate(self.attached if new else ()):
            self.attached[at] = changes = [*map(applying.as_patch, changes)]
            for place, patch in enumerate(changes):
                if patch.how == ENTRY and id(old := patch.content[-1]) in new:
                    changes[place] = patch._replace(content=(patch.content[0], new[id(old)]))
                    self._take_changes([[changes[place]]])
        return super()._bind(link, result, wanted)

    def paired_objects(self) -> tuple[list[Any], Addresses]:
        """Return every object that the kernel has a twin of, once, and where it finds each."""
        paired: dict[int, Any] = {}
        addresses: Addresses = []
        for name, table in self.tables.items():
            keys = []
            for key, value in table.objects.items():
                if id(value) not in paired:
                    paired[id(value)] = value
                    keys.append(key)
            addresses.append((name, keys))
        return list(paired.values()), addresses


def canonical_table(keys: Sequence[int] | None, inputs: ObjectPairs) -> dict[str, ObjectPairs]:
    if keys is None:
        return {}
    return {
        CANONICAL: ObjectPairs(lambda: {i: inputs.objects[key] for i, key in enumerate(keys) if key >= 0})
    }


def load_detached(stored: StoredResult, namespace: dict[str, Any], *, whole: bool = False) -> LoadedResult:
    """Load the result of a job whose inputs are no longer at hand. Those that it changed come anew.

    Unless `whole`, the parts that only set names are left for later.
    """
    if not stored.messages:
        return LoadedResult()
    first = stored.folders[0]
    alone = functools.partial(Loader, first.store.blobs, namespace, adopt=True)

    def load(tables: dict[str, ObjectPairs], loader: Callable[[], Loader]) -> LoadedResult:
        result = stored.load({CANONICAL: ObjectPairs({})} | tables, loader)
        return with_parts(result, (part for part in result.parts if whole or not part.names), loader)

    if (
        stored.stands_alone or (sent := read_input(first)[0]).update
    ):  # a resident has the inputs of the latter
        return load({}, alone)
    try:
        job = JobNamespace(first.store, sent, namespace, {}, adopt=True).apply_upstream()
    except JobFailed:
        raise
    except FAULTS as error:  # what does not refer to the inputs can still be had
        result = load({}, alone)
        result.warnings.append(f"The job's inputs cannot be loaded here ({type(error).__name__}: {error}).")
        return result
    result = load(job.tables | canonical_table(sent.canonical, job.tables[INPUT]), job.loader)
    lost = result.apply(job.values).lost
    outputs = {name: job.values[name] for name in (*result.changed, *result.values) if name in job.values}
    reach = Reach(namespace, job.values).add(outputs.values())
    reach.add_names(name for part in result.parts for name in part.reads)
    reach.add(value for part in result.parts for value in part.objects_in(result.sources).values())
    needed = reach.names & job.values.keys() - outputs.keys() - {
        n for part in result.parts for n in part.names
    }
    return dataclasses.replace(
        result,
        values=outputs,
        changed={},
        copies=sorted(result.changed),
        patches=[],
        replaced=[],
        missing=lost,
        warnings=[*job.warnings, *result.warnings],
        tables=result.tables | {f"{first.id}/{name}": table for name, table in job.tables.items()},
        borrowed={name: job.values[name] for name in needed},
    )
