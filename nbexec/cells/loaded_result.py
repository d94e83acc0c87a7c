"""A cell job's result, loaded and ready to be put into a namespace."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.cells.messages import OWN, CellResult, Pickled
from nbexec.cells.outside import Outside
from nbexec.job_context.state import applying
from nbexec.objects import patches
from nbexec.objects.patches import Patch
from nbexec.objects.reach import Reach
from nbexec.serialization.code import rebuild_attribute
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.find_unpicklable import WAY_OUT
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Broken, Loader
from nbexec.serialization.object_pairs import ObjectPairs
from nbexec.store import JobFolder
from nbexec.store.layout import format_ranks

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
    outside: Outside = field(default_factory=Outside)
    partial: dict[str, str] = field(default_factory=dict)  # lists of a sweep that have gaps, and why
    warnings: list[str] = field(default_factory=list)
    paired: Sequence[Any] = ()
    on_resident: Container[int] = ()  # the ids of all that is paired there, whether or not it refers to them
    tables: dict[str, ObjectPairs] = field(default_factory=dict)  # of the objects that it brought
    borrowed: dict[str, Any] = field(
        default_factory=dict
    )  # globals for its functions, if no such name exists
    error: PackedError | None = None
    copies: Sequence[str] = ()  # the inputs that it changed, but that come as new objects among `values`
    unloaded: bool = False  # the store has something that did not load here
    holdings: dict[str, Any] | None = None  # a resident's
    unpatched: Sequence[tuple[Any, str]] = ()  # the objects whose changes did not load, and why
    stale: Sequence[Any] = ()  # the inputs' objects whose changes stay on a resident
    parts: Sequence[Any] = ()  # each `Part` that is not loaded
    sources: dict[str, ObjectPairs] = field(default_factory=dict)  # the tables that those may refer to

    @property
    def replacements(self) -> dict[int, Any]:
        """Return the new objects by the ids of those that they replace."""
        return {id(old): new for old, new in self.replaced}

    def followed_by(self, part: LoadedResult) -> LoadedResult:
        """Return this result with one of its parts added."""
        joined: dict[str, Any] = {"sources": self.sources | part.tables}
        for name in ("patches", "replaced", "warnings"):
            joined[name] = [*getattr(self, name), *getattr(part, name)]
        for name in ("values", "changed", "missing", "partial", "tables"):
            joined[name] = getattr(self, name) | getattr(part, name)
        return dataclasses.replace(self, **joined, unloaded=self.unloaded or part.unloaded)

    def patch_objects(self) -> LoadedResult:
        """Apply the patches. If some are refused, return a result that warns of their holders."""
        brought = (value for table in self.tables.values() for value in table.objects.values())
        if not (refused := patches.apply(self.patches, brought)):
            return self
        warnings = [
            f"The job changed {what}, but a part of that cannot be done here ({type(error).__name__}: "
            f"{error}). That part may be as it was, or half changed."
            for target, error in refused
            for what in self._holders(target) or [f"a {type(target).__name__}"]
        ]
        return dataclasses.replace(self, warnings=[*self.warnings, *warnings])

    def _holders(self, target: Any) -> list[str]:
        return [
            f"`{name}`" for name, value in self.changed.items() if id(target) in Reach({}).add([value]).seen
        ]

    def keep_as_they_were(self, kept: Mapping[str, tuple[Any, str]]) -> None:
        """Drop all changes to these inputs, each given with why some cannot come back."""
        for name, (_, why) in kept.items():
            self.changed.pop(name, None)
            self.warnings.append(
                f"The job changed `{name}`, but that cannot come back: {why}. So `{name}` is as it was "
                f"before. {WAY_OUT}."
            )
        others = Reach({}).add(self.changed.values()).seen
        spoiled = Reach({}).add(value for value, _ in kept.values()).seen.keys() - others.keys()
        self.patches = [patch for patch in self.patches if id(patch.target) not in spoiled]

    def bindings(self, namespace: Mapping[str, Any], wanted: Callable[[str], bool]) -> Bindings:
        """Every name that is bound to a replaced object gets the new one."""
        values, lost = dict(self.values), dict(self.missing)
        if new := self.replacements:
            for name, value in namespace.items():
                if name not in values and id(value) in new:
                    values[name] = new[id(value)]
        return Bindings(
            {name: value for name, value in values.items() if wanted(name) and name not in lost},
            list(filter(wanted, self.deleted)),
            {name: why for name, why in lost.items() if wanted(name)},
        )

    def apply(self, namespace: dict[str, Any], wanted: Callable[[str], bool] = lambda name: True) -> Bindings:
        return self.patch_objects().bindings(namespace, wanted).write_to(namespace)


def table_name(stored: str, folder: JobFolder) -> str:
    """Return what a table that this job's result names is called outside that result."""
    return folder.id + stored.removeprefix(OWN) if stored.startswith(OWN) else stored


def load(result: CellResult, folder: JobFolder, tables: Tables, loader: Loader) -> LoadedResult:
    """Load the first part of a result. `tables` has the objects that it may refer to."""
    for module in result.modules:
        with contextlib.suppress(Exception):  # then whatever needs it says so
            importlib.import_module(module)
    loaded = load_contents(result, folder, "", tables, loader)
    loaded.deleted, loaded.error = result.deleted, result.error
    loaded.missing |= result.missing
    loaded.warnings[:0] = result.warnings
    loaded.outside = dataclasses.replace(
        Outside.from_dict(result.outside or {}), changes=loaded.outside.changes
    )
    for name, source in result.imported.items():
        try:
            loaded.values[name] = rebuild_attribute(*source)
        except FAULTS as error:
            loaded.missing[name] = f"it cannot be imported here ({type(error).__name__}: {error})"
    if kept := result.kept:
        loaded.keep_as_they_were({name: (loaded.changed.get(name), why) for name, why in kept.items()})
    if result.gathered:
        _gather_ranks(loaded, result.gathered, folder, loader)
    return loaded


def load_contents(
    message: Pickled, folder: JobFolder, suffix: str, tables: Tables, loader: Loader
) -> LoadedResult:
    """Load one pickle. The table of the objects that it brings is named by the job's id and `suffix`."""
    holdings = message.holdings if isinstance(message, CellResult) else None
    paired = _paired_objects(message, folder, tables, is_answer=bool(holdings))
    contents: Any = ({}, {}, [], {})
    if message.packed:
        contents = loader.load(message.packed, [*[None] * message.padding, *paired], tolerant=True)
    values, changed, changes, replaced, *of_modules = contents
    loaded = LoadedResult(
        dict(values),
        changed=dict(changed),
        patches=[Patch(paired[place], *rest) for place, *rest in changes],
        replaced=[(paired[place], value) for place, value in replaced.items()],
        warnings=list(loader.warnings),
        paired=paired,
        tables={folder.id + suffix: loader.table},
        holdings=holdings,
    )
    loaded.outside.changes = of_modules[0] if of_modules else ()
    if loader.broken:
        loaded.unloaded = True
        _leave_out_broken(loaded, loader)
    return loaded


def _gather_ranks(
    loaded: LoadedResult, gathered: Sequence[Mapping[str, Any]], folder: JobFolder, first: Loader
) -> None:
    """Make a list for each name in --gather.

    A name that was never set is left as it is. Each value is a copy that shares nothing with the rest.
    """
    for name in dict.fromkeys(name for of_rank in gathered for name in of_rank):
        values: list[Any] = []
        gaps = []
        for rank, packed in enumerate(of_rank.get(name) for of_rank in gathered):
            gaps += [rank] if packed is None else []
            if isinstance(packed, str):
                loaded.missing[name] = f"on rank {rank}, {packed}"
                break
            try:
                loader = first.another()
                values.append(packed and loader.load(packed))
                loaded.tables |= {f"{folder.id}/{name}/{rank}": loader.table} if packed else {}
            except FAULTS as error:
                loaded.missing[name] = (
                    f"that of rank {rank} cannot be loaded here ({type(error).__name__}: {error})"
                )
                loaded.unloaded = True
                break
        else:
            loaded.values[name], loaded.tables[f"{folder.id}/{name}"] = values, ObjectPairs({0: values})
            loaded.missing.pop(name, None)
            loaded.changed.pop(name, None)
            if gaps:
                loaded.warnings.append(
                    f"`{name}` has no value from {format_ranks(gaps)}, so None stands there."
                )
            continue
        loaded.values.pop(name, None)


def _paired_objects(message: Pickled, folder: JobFolder, tables: Tables, *, is_answer: bool) -> list[Any]:
    why = (
        "only its resident and that one's kernel have" if is_answer else "an earlier job could not bring back"
    )
    paired: list[Any] = []
    for stored, keys in message.paired:
        name = table_name(stored, folder)
        objects = tables[name].objects if name in tables else {}
        gone = Broken(f"it refers to a value that {why}") if name else None  # a blank is never referred to
        paired += [objects.get(key, gone) for key in keys]
    if message.referred is None:
        return paired
    referred = set(message.referred)
    return [None if type(each) is Broken and at not in referred else each for at, each in enumerate(paired)]


def _leave_out_broken(loaded: LoadedResult, loader: Loader) -> None:
    def why(value: Any) -> str | None:
        return loader.broken.among(Reach(loader.namespace, {}).add([value]).seen)

    lost = [(change.target, why(change.content)) for change in loaded.patches]
    lost += [(old, why(new)) for old, new in loaded.replaced]
    spoiled = {id(target) for target, reason in lost if reason}
    for name, value in list(loaded.values.items()):
        if reason := why(value):
            loaded.missing[name] = f"it cannot be loaded here ({reason})"
            del loaded.values[name]
    for target, reason in lost:
        if reason:
            loader.broken.note(target, reason)
    loaded.patches = [change for change in loaded.patches if id(change.target) not in spoiled]
    loaded.replaced = [pair for pair in loaded.replaced if id(pair[0]) not in spoiled]
    reasons = ((name, value, why(value)) for name, value in loaded.changed.items())
    kept = {
        name: (value, f"it cannot be loaded here ({reason})") for name, value, reason in reasons if reason
    }
    loaded.unpatched = [(target, f"it cannot be loaded here ({reason})") for target, reason in lost if reason]
    loaded.keep_as_they_were({} if loaded.holdings else kept)  # a resident still has those changes
    for change in [each for each in loaded.outside.changes or () if why(each)]:
        module = applying.as_patch(change).target[0]
        loaded.warnings.append(f"The job's change to {module} cannot be loaded here ({why(change)}).")
    loaded.outside.changes = [each for each in loaded.outside.changes or () if not why(each)]
