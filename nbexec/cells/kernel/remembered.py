"""The places of the names that `%jobs resume` binds. Each loads when a cell first needs one of its names."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.cells import job_namespace
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.kernel import interrupts, merging
from nbexec.cells.kernel.claims import Claims
from nbexec.cells.kernel.name_states import MissingVariable
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.recollection import Step
from nbexec.cells.kernel.submissions import AttachedCell, Submission
from nbexec.cells.loaded_result import INPUT, LoadedResult
from nbexec.cells.messages import read_input
from nbexec.cells.outside import Outside
from nbexec.cells.stored_result import StoredResult, with_parts
from nbexec.errors import NbexecError
from nbexec.objects.fingerprint import Fingerprint
from nbexec.objects.reach import Reach, StandIn
from nbexec.serialization.code import rebuild_attribute
from nbexec.serialization.dumping import copy_of
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder
from nbexec.store.sync import left


@dataclass(eq=False, kw_only=True)
class Remembered(Submission):
    """A `Place` to the table of names. Once it is needed, it is merged as a job's result is."""

    names: set[str] = field(default_factory=set)  # those that it still has
    _stand_in: StandIn = field(default_factory=lambda: StandIn([]))
    is_part = is_detached = True
    where = "in the store"

    def stand_in(self, name: str = "") -> StandIn:
        return self._stand_in

    def stale_in(self, reach: Reach) -> list[Any]:
        return []

    def describe(self, name: str) -> tuple[str, int]:
        return "", 0

    def bring(self, table: NameTable, wanted: Collection[str]) -> list[str]:
        """Bind its names, and return the warnings. A name that does not load stays, for a later try."""
        self.names = set(table.remote(self))
        self._claims = Claims(set(self.names), set(self.names))
        result = merging.load(table, self)
        missing = {name: why for name, why in result.missing.items() if name in self.names}
        staying = missing if result.unloaded else {}
        result = dataclasses.replace(
            result,
            values={name: value for name, value in result.values.items() if name in self.names},
            missing={} if staying else missing,
            deleted=[],
            borrowed={},
            outside=Outside(),
        )
        with interrupts.deferred():
            table.reopen(self)
            warnings = merging.apply(table, self, result, failed=False).warnings
            table.record_writes(table.remote(self).keys() - staying.keys())  # its jobs never set them
        for name in staying.keys() & wanted:
            raise MissingVariable(
                f"`{name}` stays in the store, since {staying[name]}. Run the plain cells that it needs, "
                "such as those that set `sys.path` or start with %%everywhere, and try again."
            )
        return warnings


@dataclass(eq=False, kw_only=True)
class Imported(Remembered):
    address: Sequence[str]  # as in an `Entry`
    where = "not imported yet"

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        module, attribute, *below = self.address
        for each in below:
            importlib.import_module(each)
        value = rebuild_attribute(module, attribute) if attribute else importlib.import_module(module)
        return LoadedResult(dict.fromkeys(self.names, value))


@dataclass(eq=False, kw_only=True)
class Definitions(Remembered):
    """The functions and classes that a job was sent, and their globals."""

    folder: JobFolder

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        job = JobNamespace(self.folder.store, read_input(self.folder)[0], namespace, {}, adopt=True)
        return LoadedResult(job.values, missing=job.missing, unloaded=bool(job.missing))


@dataclass(eq=False, kw_only=True)
class Results(Remembered):
    """The variables that a group of jobs made. A lone job leaves its large values in the store."""

    steps: Sequence[Step]  # in order
    makers: Mapping[str, Step]
    folders_of: Callable[[Step], Sequence[JobFolder]]
    altered: Collection[str] = ()  # plain cells changed these afterwards
    _doubts: dict[str, str] = field(default_factory=dict)

    def bring(self, table: NameTable, wanted: Collection[str]) -> list[str]:
        warnings = super().bring(table, wanted)
        for name in sorted(self.names):
            table.makers.note([name], (step := self.makers[name]).id)
            if step.has_failed and not step.entry.sweep:  # a sweep's lists name their own gaps
                table.caution(name, f"`{name}` is as {step.title} left it, which did not succeed.")
            elif name in self._doubts:
                table.caution(name, self._doubts[name])
            elif name in self.altered:
                table.caution(
                    name, f"`{name}` is as {step.title} left it. Plain cells changed it after that."
                )
        return warnings

    def _stored(self, step: Step) -> StoredResult:
        return StoredResult(self.folders_of(step), sweep=bool(step.entry.sweep))

    def absent_results(self) -> list[JobFolder]:
        if not self.steps[1:] and self._stored(self.steps[0]).stands_alone:
            return []
        own = [folder for step in self.steps for folder in self.folders_of(step)]
        read = (step.folder.store.folder(job) for step in self.steps for job in step.folder.record.needs)
        return list(filter(left.values_of, (*read, *own)))

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        if not self.steps[1:]:
            return job_namespace.load_detached(self._stored(self.steps[0]), namespace)
        replay = _Replay(namespace)
        for step in self.steps:
            replay.add(step, self._stored(step))
        makers = {name: self.makers[name] for name in self.names}
        self._doubts = replay.doubts(makers)
        return replay.result(makers)


class _Replay:
    """Applies each job of a group to the objects of those before it, apart from the notebook."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._values: dict[Step, dict[str, Any]] = {}  # as each job left them, with the later jobs' changes
        self._loaded: dict[Step, LoadedResult] = {}
        self._stale: dict[tuple[Step, str], Step] = {}  # with the job whose change each lacks
        self._doubts: dict[tuple[Step, str], Step] = {}

    def add(self, step: Step, stored: StoredResult) -> None:
        known = ((name, self._values.get(source, {})) for name, source in step.sources.items())
        earlier = {name: values[name] for name, values in known if name in values}
        linked = {name: earlier[name] for name in earlier.keys() & {*step.holds, *step.changes}}
        result, values = load_onto(stored, self._namespace, linked)
        targets = [*(patch.target for patch in result.patches), *(old for old, _ in result.replaced)]
        for name in earlier.keys() & {*step.reaches}:
            if not self._reached(earlier[name]).keys() & map(id, targets):
                self._stale[step.sources[name], name] = step
        self._suspect(
            step,
            targets,
            {n: linked[n] for n in step.changes if n in linked and values.get(n) is not linked[n]},
        )
        self._loaded[step] = result = result.patch_objects()
        result.bindings(values, lambda name: True).write_to(values)
        if new := result.replacements:
            for each in self._values.values():
                each |= {name: new[id(value)] for name, value in each.items() if id(value) in new}
        self._values[step] = values

    def _reached(self, value: Any) -> dict[int, Any]:
        return Reach(self._namespace).add([value]).objects

    def _suspect(self, step: Step, targets: list[Any], unpaired: Mapping[str, Any]) -> None:
        """Note the variables that have what looks like an object which this job changed, but not that one."""
        if step.folder.delivered:  # the kernel that merged it has listed them
            return
        paired, kinds = set(map(id, targets)), set(map(type, targets))
        outdated = {key for value in unpaired.values() for key in self._reached(value)}
        contents = functools.cache(lambda: {self._content(each) for each in targets})
        for other in self._values.keys() & {*step.suspects, *(step.group if outdated else ())}:
            for name in {*other.sets, *other.changes} & self._values[other].keys():
                reached = self._reached(self._values[other][name])
                alike = (each for key, each in reached.items() if type(each) in kinds and key not in paired)
                if any(id(each) in outdated or self._content(each) in contents() for each in alike):
                    self._doubts[other, name] = step

    def _content(self, value: Any) -> str:
        return _fingerprint(self._namespace, [value]).digest()

    def result(self, makers: Mapping[str, Step]) -> LoadedResult:
        whole = LoadedResult(unloaded=any(each.unloaded for each in self._loaded.values()))
        for name, step in makers.items():
            loaded, key = self._loaded[step], (step, name)
            if key in self._stale:
                whole.missing[name] = (
                    f"{self._stale[key].title} changed a part of it through another variable, and plain "
                    "cells had joined the two. Run the cells from the top"
                )
            elif name in loaded.missing:
                whole.missing[name] = loaded.missing[name]
            elif name in self._values[step]:
                whole.values[name] = self._values[step][name]
                whole.partial |= {name: loaded.partial[name]} if name in loaded.partial else {}
        return whole

    def doubts(self, makers: Mapping[str, Step]) -> dict[str, str]:
        found = {name: self._doubts.get((step, name)) for name, step in makers.items()}
        return {
            name: f"If `{name}` shares an object with {quoted(job.changes)}, it lacks what {job.title} "
            "did to that. Then run the cells from the top."
            for name, job in found.items()
            if job
        }


class Followed(AttachedCell):
    """A job that still ran at `%jobs resume`. Its changes go to the resumed variables, in place."""

    sources: Collection[str] = ()  # the inputs that earlier jobs made
    changes: Collection[str] = ()  # those that it may change
    after: Sequence[Submission] = ()  # the other jobs that were followed, and that it waits for
    overruled: Collection[str] = ()  # the names that later cells have taken from it

    @property
    def is_exclusive(self) -> bool:
        """Tell whether only the kernel can apply its result. A job would change copies, or set too much."""
        return bool(self.overruled or self.claims({}).objects)

    def claim_objects(self, table: NameTable) -> None:
        """Claim the objects of the inputs that it may change, as far as they have been loaded."""
        remote, claims = table.remote(), self.claims(table.namespace)
        for name in {*self.changes} & {*self.sources} - {*self.overruled}:
            if table.may_write(self, name) and not isinstance(
                getattr(remote.get(name), "holder", None), Remembered
            ):
                value = remote[name].holder.stand_in(name) if name in remote else table.namespace.get(name)
                claims.hold(name, Reach(table.namespace).add([value]), guess=True)
        table.reopen(self)

    def linked(self) -> set[str]:
        """Return those of them that its result holds or changes."""
        with contextlib.suppress(NbexecError):  # loading the result will say what is wrong with it
            messages = self.stored_result().messages.values() if self.sources else ()
            return {name for each in messages for name in (*each.holds, *each.changes)} & {*self.sources}
        return set()

    def load(self, namespace: dict[str, Any]) -> LoadedResult:
        if linked := {name: namespace[name] for name in self.linked() if name in namespace}:
            result = self._load_onto(namespace, linked)
        else:
            result = job_namespace.load_detached(self.stored_result(), namespace, whole=bool(self.overruled))
        for name in self.overruled:
            for names in (result.values, result.changed, result.missing, result.borrowed):
                names.pop(name, None)
        result.deleted = [name for name in result.deleted if name not in self.overruled]
        return result

    def _load_onto(self, namespace: dict[str, Any], linked: Mapping[str, Any]) -> LoadedResult:
        result, values = load_onto(self.stored_result(), namespace, linked)
        rebound = result.bindings(values, result.changed.__contains__).values
        copies = {name: value for name, value in result.changed.items() if namespace.get(name) is not value}
        changed = {name: value for name, value in result.changed.items() if name not in copies}
        values = copies | rebound | result.values
        return dataclasses.replace(result, values=values, changed=changed, copies=sorted(copies))


def load_onto(
    stored: StoredResult, namespace: dict[str, Any], given: Mapping[str, Any]
) -> tuple[LoadedResult, dict[str, Any]]:
    """Load a whole result, so that it refers to the `given` values where they equal the job's inputs.

    Return it, with its patches still to be applied, and the inputs that it refers to.
    """
    first = stored.folders[0]
    if not stored.messages or stored.stands_alone:
        return job_namespace.load_detached(stored, namespace, whole=True), {}
    sent = read_input(first)[0]
    job = JobNamespace(first.store, sent, namespace, {}, adopt=True).apply_upstream()
    held = {name for each in stored.messages.values() for name in (*each.holds, *each.changes)}
    twins = _twins(namespace, {name: job.values[name] for name in sorted(held & job.values.keys())}, given)
    tables = {
        name: ObjectPairs({key: twins.get(id(value), value) for key, value in table.objects.items()})
        for name, table in job.tables.items()
    }
    result = stored.load(tables | job_namespace.canonical_table(sent.canonical, tables[INPUT]), job.loader)
    result = with_parts(result, result.parts, job.loader)
    result.tables |= {f"{first.id}/{name}": table for name, table in tables.items()}
    return result, {name: twins.get(id(value), value) for name, value in job.values.items() if name in held}


def _twins(namespace: dict[str, Any], own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[int, Any]:
    """Return, by the id of each object in a job's inputs, the given one that stands for it.

    An input that is not given may share objects with one that is, as an optimizer does with its model. It
    is copied around the given objects.
    """
    alone = functools.partial(_fingerprint, namespace)
    try:
        names = [n for n in own if n in given and alone([own[n]]).digest() == alone([given[n]]).digest()]
        was, now = alone([own[name] for name in names]), alone([given[name] for name in names])
        if not names or was.digest() != now.digest():
            return {}
        paired = Reach(namespace).add(own[name] for name in names).objects.keys()
        others = [
            own[n] for n in own if n not in names and paired & Reach(namespace).add([own[n]]).objects.keys()
        ]
        if others:
            pairs = {
                id(first): (first, second) for first, second in zip(was.objects, now.objects, strict=True)
            }
            copies = copy_of(others, *zip(*(pairs[key] for key in paired if key in pairs), strict=True))
            was, now = was.add(others), now.add(copies)
        if was.digest() != now.digest():
            return {}
        return dict(zip(map(id, was.objects), now.objects, strict=True))
    except FAULTS:  # what cannot be compared is not known to be equal
        return {}


def _fingerprint(namespace: dict[str, Any], values: Sequence[Any]) -> Fingerprint:
    """Fingerprint values without the globals of their functions, which are variables of their own."""
    fingerprint = Fingerprint(namespace, {})
    for value in values:
        fingerprint.add(value)
    return fingerprint
