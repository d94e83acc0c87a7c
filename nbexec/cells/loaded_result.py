"""A cell job's result, loaded and ready to be put into a namespace."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.cells.messages import CellResult
from nbexec.objects import patches
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach
from nbexec.serialization.code import rebuild_attribute
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.serialization.partial_unpickler import Broken
from nbexec.store import JobFolder

INPUT = "in"  # the name of a job's table of inputs; that of its outputs has the job's id
CANONICAL = "canonical"  # its inputs again, in the order of their fingerprint
Tables = Mapping[str, ObjectPairs]


class Bindings(NamedTuple):
    values: dict[str, Any]
    deleted: list[str]
    lost: dict[str, str]  # with the reason

    @property
    def names(self) -> set[str]:
        return {*self.values, *self.deleted, *self.lost}

    def write_to(self, namespace: dict[str, Any]) -> Bindings:
        namespace.update(self.values)
        for name in (*self.deleted, *self.lost):
            namespace.pop(name, None)
        return self


@dataclass
class LoadedResult:
    values: dict[str, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    changed: dict[str, Any] = field(default_factory=dict)  # the inputs that it changed in place, by name
    patches: list[Patch] = field(default_factory=list)
    replaced: list[tuple[Any, Any]] = field(default_factory=list)  # old and new
    missing: dict[str, str] = field(default_factory=dict)  # names that could not come back, and why
    spoiled: list[Any] = field(default_factory=list)  # objects whose change could not
    partial: dict[str, str] = field(default_factory=dict)  # lists of a sweep that have gaps, and why
    warnings: list[str] = field(default_factory=list)
    paired: Sequence[Any] = ()
    tables: dict[str, ObjectPairs] = field(default_factory=dict)  # of the objects that it brought
    borrowed: dict[str, Any] = field(
        default_factory=dict
    )  # globals for its functions, if no such name exists
    error: PackedError | None = None
    unloaded: bool = False  # the store has something that did not load here

    def patch_objects(self) -> LoadedResult:
        """Apply the patches. If some are refused, return a result in which their holders are missing."""
        brought = (value for table in self.tables.values() for value in table.objects.values())
        if not (refused := patches.apply(self.patches, brought)):
            return self
        missing = {
            name: f"the job changed it, but that cannot be done here ({type(error).__name__}: {error})"
            for target, error in refused
            for name, value in self.changed.items()
            if id(target) in Reach({}).add([value]).seen
        }
        spoiled = [*self.spoiled, *(target for target, _ in refused)]
        return dataclasses.replace(self, missing=self.missing | missing, spoiled=spoiled)

    def bindings(self, namespace: Mapping[str, Any], wanted: Callable[[str], bool]) -> Bindings:
        """Every name that is bound to a replaced or spoiled object shares that object's fate."""
        values, lost = dict(self.values), dict(self.missing)
        new, spoiled = {id(old): value for old, value in self.replaced}, set(map(id, self.spoiled))
        for name, value in namespace.items() if new or spoiled else ():
            if name not in values and id(value) in new:
                values[name] = new[id(value)]
            elif name not in values and id(value) in spoiled:
                lost.setdefault(name, "the job changed it, and the change could not come back")
        return Bindings(
            {name: value for name, value in values.items() if wanted(name) and name not in lost},
            list(filter(wanted, self.deleted)),
            {name: why for name, why in lost.items() if wanted(name)},
        )

    def apply(self, namespace: dict[str, Any], wanted: Callable[[str], bool] = lambda name: True) -> Bindings:
        return self.patch_objects().bindings(namespace, wanted).write_to(namespace)


def load(folder: JobFolder, tables: Tables, loader: Loader, *, portable: bool = False) -> LoadedResult | None:
    """Return None if the job left no result. `tables` has the objects that the result may refer to."""
    payload = folder.read_result()
    if payload is None:
        return None
    result = CellResult.loads(payload.data)
    for module in result.modules:
        with contextlib.suppress(Exception):  # then whatever needs it says so
            importlib.import_module(module)
    paired = _paired_objects(result, tables, portable or bool(folder.record.cached_from))
    values, changed, changes, replaced = loader.load(result.packed, paired, tolerant=True)
    loaded = LoadedResult(
        dict(values),
        result.deleted,
        dict(changed),
        [Patch(paired[place], *rest) for place, *rest in changes],
        [(paired[place], value) for place, value in replaced.items()],
        result.missing,
        [paired[place] for place in result.spoiled],
        warnings=[*result.warnings, *loader.warnings],
        paired=paired,
        tables={folder.id: loader.table},
        error=result.error,
    )
    for name, source in result.imported.items():
        try:
            loaded.values[name] = rebuild_attribute(*source)
        except FAULTS as error:
            loaded.missing[name] = f"it cannot be imported here ({type(error).__name__}: {error})"
    if loader.broken:
        loaded.unloaded = True
        _leave_out_broken(loaded, loader)
    return loaded


def _paired_objects(result: CellResult, tables: Tables, portable: bool) -> list[Any]:
    if portable and result.portable:
        objects = tables[CANONICAL].objects
        return [objects.get(position) for position in result.portable]
    paired: list[Any] = []
    for name, keys in result.paired:
        objects = tables[name].objects if name in tables else {}
        gone = Broken("it refers to a value that an earlier job could not bring back")
        paired += [objects.get(key, gone) for key in keys]
    return paired


def _leave_out_broken(loaded: LoadedResult, loader: Loader) -> None:
    def why(value: Any) -> str | None:
        return loader.broken.among(Reach(loader.namespace, {}).add([value]).seen)

    lost = [(change.target, why(change.content)) for change in loaded.patches]
    lost += [(old, why(new)) for old, new in loaded.replaced]
    for target, reason in lost:
        if reason:
            loader.broken.note(target, reason)
            loaded.spoiled.append(target)
    spoiled = set(map(id, loaded.spoiled))
    loaded.patches = [change for change in loaded.patches if id(change.target) not in spoiled]
    loaded.replaced = [pair for pair in loaded.replaced if id(pair[0]) not in spoiled]
    for outputs in (loaded.values, loaded.changed):
        for name in list(outputs):
            if reason := why(outputs[name]):
                loaded.missing[name] = f"it cannot be loaded here ({reason})"
                del outputs[name]


def gather(items: Sequence[LoadedResult | None], failed: Sequence[int] = ()) -> LoadedResult:
    whole = LoadedResult()
    for item in filter(None, items):
        whole.values |= dict.fromkeys(item.values)
        whole.missing |= item.missing
        whole.tables |= item.tables
        whole.unloaded |= item.unloaded
        whole.warnings += [warning for warning in item.warnings if warning not in whole.warnings]
    for name in whole.missing:
        whole.values.pop(name, None)
    for name in whole.values:
        whole.values[name] = [item.values.get(name) if item else None for item in items]
        gaps = [position for position, item in enumerate(items) if not item or name not in item.values]
        if gaps or failed:
            some = ", ".join(map(str, (failed or gaps)[:10]))
            if failed:
                whole.partial[name] = f"item {some} of its sweep failed, so None may stand there"
            else:
                whole.warnings.append(f"Item {some} of the sweep did not set `{name}`, so None stands there.")
    return whole
