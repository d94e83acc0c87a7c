"""A cell job's result, loaded and ready to be put into a namespace."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.objects import patches
from nbexec.objects.reach import Reach
from nbexec.serialization.code import rebuild_attribute
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.serialization.partial_unpickler import Broken
from nbexec.store import JobFolder

INPUT = "in"  # the name of a job's table of inputs; that of its outputs has the job's id
CANONICAL = "canonical"  # its inputs again, in the order of their fingerprint
Tables = Mapping[str, ObjectPairs]


class Change(NamedTuple):
    target: Any
    how: str
    content: Any
    before: str


@dataclass
class LoadedResult:
    values: dict[str, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    changed: dict[str, Any] = field(default_factory=dict)  # the inputs that it changed in place, by name
    changes: list[Change] = field(default_factory=list)
    replaced: list[tuple[Any, Any]] = field(default_factory=list)  # old and new
    missing: dict[str, str] = field(default_factory=dict)  # names that could not come back, and why
    spoiled: list[Any] = field(default_factory=list)  # objects whose change could not
    partial: dict[str, str] = field(default_factory=dict)  # lists of a sweep that have gaps, and why
    warnings: list[str] = field(default_factory=list)
    known: Sequence[Any] = ()
    tables: dict[str, ObjectPairs] = field(default_factory=dict)  # of the objects that it brought
    error: Any = None  # packed
    unloaded: bool = False  # the store has something that did not load here

    def apply(self, namespace: dict[str, Any], wanted: Callable[[str], bool] = lambda name: True) -> set[str]:
        """Make the changes, then set and delete the wanted names. Returns those."""
        for change in self.changes:
            try:
                patches.apply(change.target, change.how, change.content)
            except FAULTS as error:
                self.spoiled.append(change.target)
                why = f"the job changed it, but that cannot be done here ({type(error).__name__}: {error})"
                holders = (n for n, v in self.changed.items() if id(change.target) in Reach({}).add([v]).seen)
                self.missing |= dict.fromkeys(holders, why)
        if any(map(_may_move_its_hash, self.changes)):
            patches.rehash(change.target for change in self.changes)
            patches.rehash(value for table in self.tables.values() for value in table.objects.values())
        values = dict(self.values)
        if self.replaced or self.spoiled:
            new, lost = {id(old): value for old, value in self.replaced}, set(map(id, self.spoiled))
            for name, value in namespace.items():
                if name not in values and id(value) in new:
                    values[name] = new[id(value)]
                elif name not in values and id(value) in lost:
                    self.missing.setdefault(name, "the job changed it, and the change could not come back")
        gone = [name for name in (*self.deleted, *self.missing) if wanted(name)]
        values = {name: value for name, value in values.items() if wanted(name)}
        namespace.update(values)
        for name in gone:
            namespace.pop(name, None)
        return {*values, *gone}


def _may_move_its_hash(change: Change) -> bool:
    return change.how in ("attributes", "state") and type(type(change.target).__hash__) is types.FunctionType


def load(folder: JobFolder, tables: Tables, loader: Loader, *, portable: bool = False) -> LoadedResult | None:
    """None if the job left no result. `tables` has the objects that the result may refer to."""
    payload = folder.read_result()
    if payload is None:
        return None
    result = pickle.loads(payload.data)
    for module in result["modules"]:
        with contextlib.suppress(Exception):  # then whatever needs it says so
            importlib.import_module(module)
    known = _known(result, tables, portable or bool(folder.record.cached_from))
    values, changed, changes, replaced = loader.load(result["packed"], known, tolerant=True)
    delivery = LoadedResult(
        dict(values),
        result["deleted"],
        dict(changed),
        [Change(known[place], *rest) for place, *rest in changes],
        [(known[place], value) for place, value in replaced.items()],
        result["missing"],
        [known[place] for place in result["spoiled"]],
        warnings=[*result["warnings"], *loader.warnings],
        known=known,
        tables={folder.id: loader.table},
        error=result["error"],
    )
    for name, source in result["imported"].items():
        try:
            delivery.values[name] = rebuild_attribute(*source)
        except FAULTS as error:
            delivery.missing[name] = f"it cannot be imported here ({type(error).__name__}: {error})"
    if loader.broken:
        delivery.unloaded = True
        _leave_out_broken(delivery, loader)
    return delivery


def _known(result: dict[str, Any], tables: Tables, portable: bool) -> list[Any]:
    if portable and result["portable"]:
        objects = tables[CANONICAL].objects
        return [objects.get(position) for position in result["portable"]]
    known: list[Any] = []
    for name, keys in result["seeds"]:
        objects = tables[name].objects if name in tables else {}
        gone = Broken("it refers to a value that an earlier job could not bring back")
        known += [objects.get(key, gone) for key in keys]
    return known


def _leave_out_broken(delivery: LoadedResult, loader: Loader) -> None:
    def why(value: Any) -> str | None:
        return loader.broken.among(Reach(loader.namespace, {}).add([value]).seen)

    lost = [(change.target, why(change.content)) for change in delivery.changes]
    lost += [(old, why(new)) for old, new in delivery.replaced]
    for target, reason in lost:
        if reason:
            loader.broken.note(target, reason)
            delivery.spoiled.append(target)
    spoiled = set(map(id, delivery.spoiled))
    delivery.changes = [change for change in delivery.changes if id(change.target) not in spoiled]
    delivery.replaced = [pair for pair in delivery.replaced if id(pair[0]) not in spoiled]
    for outputs in (delivery.values, delivery.changed):
        for name in list(outputs):
            if reason := why(outputs[name]):
                delivery.missing[name] = f"it cannot be loaded here ({reason})"
                del outputs[name]


def gather(items: Sequence[LoadedResult | None], failed: Sequence[int] = ()) -> LoadedResult:
    """The result of a sweep: a list for each name, in item order."""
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
