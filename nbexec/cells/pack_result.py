"""Packs what a cell has set, deleted and changed as its job's result."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbexec.cells.analysis.usage import Usage
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.messages import CellResult
from nbexec.cells.outside import OutsideWatch
from nbexec.errors import StoreError
from nbexec.objects.diff import ChangeFinder, Changes
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import find_unpicklable, owned
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, quoted, type_name
from nbexec.serialization.pickling import Dump
from nbexec.serialization.references import Refer
from nbexec.serialization.standard_types import ENTRIES, entries_patch
from nbexec.store import Payload

_SHELLS_OWN = frozenset({"_exit_code", "__warningregistry__", "__annotations__", "__builtins__", "__doc__"})
_UNSET = object()


def detached_attributes(values: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    """Say which of the values is `vars()` of one of the others. Their copies are two separate things."""
    dicts = {id(value): name for name, value in values.items() if type(value) is dict}
    owners = ((name, id(owned.namespace_of(each))) for name, each in others.items() if dicts)
    return [
        f"`{dicts[key]}` is vars({name}), but travels as a copy: a change to one will not show in the other."
        for name, key in owners
        if key in dicts
    ]


class ResultPacker:
    """Make it just before the cell runs, and call `pack` after."""

    def __init__(self, job: JobNamespace, usage: Usage, canonical: Sequence[Any] | None) -> None:
        """With `canonical`, the result can also be loaded over equal inputs that list their objects alike."""
        self._job = job
        self._usage = usage
        self._namespace = namespace = job.namespace
        self._out: Sequence[str] | None = job.sent.out
        self._swept: Sequence[str] = job.sent.swept
        self._before = dict(namespace)
        self._paired, self._addresses = job.paired_objects()
        self._portable = None
        if canonical is not None:
            positions = {id(value): position for position, value in reversed(list(enumerate(canonical)))}
            self._portable = [positions.get(id(value), -1) for value in self._paired]
        watched: Iterable[Any] = self._paired
        if job.sent.upstream:  # much of what upstream jobs had is out of this one's reach
            reach = Reach(namespace, namespace).add_names(job.sent.names)
            reach.add([job.attached, [each.changes for each in job.outside]])
            reached = reach.add(namespace[name] for name in self._swept).seen.values()
            # A search passes over constants, but one such as a pandas Index has a name that can change.
            watched = [*reached, *(each for each in self._paired if kind_of(type(each)) is Kind.CONSTANT)]
        self._finder = ChangeFinder(self._paired, watched, namespace)
        self._entries = {name: dict(namespace[name]) for name in job.sent.entries or () if name in namespace}
        self._outside: OutsideWatch | None = None
        self._kept: dict[str, str] = {}
        items = {name: namespace[name] for name in self._swept}
        self._items = {
            n: (v, state_digest(v)) for n, v in items.items() if not adapter_of(type(v)).is_random_generator
        }
        self.warnings: list[str] = []
        self.missing: dict[str, str] = {}

    def pack(self, error: PackedError | None, outside: OutsideWatch | None = None) -> Payload:
        namespace, before, self._outside = self._namespace, self._before, outside
        values = {
            name: value
            for name, value in namespace.items()
            if before.get(name, _UNSET) is not value and name not in _SHELLS_OWN and isinstance(name, str)
        }
        deleted = [name for name in before if name not in namespace]
        changes = self._finder.changes(in_place=not self._swept)
        ids = changes.ids
        inputs = (name for name in self._job.sent.names if name in namespace and name not in values)
        changed = {name: namespace[name] for name in inputs if ids and self._reaches(namespace[name], ids)}
        if error is None and not self._swept:
            # Later jobs count on these, even where `x += [1]` has bound the same object again.
            values |= {name: namespace[name] for name in sorted(self._usage.sure) if name in namespace}
        self._patch_only_entries(changes)
        if self._swept:
            values, deleted, changed = self._of_sweep(values, changed), [], {}
            changes = Changes(replaced=changes.replaced)
        elif self._out is not None:
            values = {name: value for name, value in values.items() if name in self._out}
            changed = {name: value for name, value in changed.items() if name in self._out}
            deleted = [name for name in deleted if name in self._out]
            wanted = self._reach([*values.values(), *changed.values()]).seen
            changes.patches = {key: patch for key, patch in changes.patches.items() if key in wanted}
            changes.held &= wanted.keys()
            if outside:
                named = (namespace[name] for name in self._out if name in namespace)
                outside.keep_only(self._reach(named).seen)
        self.warnings += outside.warnings if outside else ()
        if error is None and (absent := {*(self._out or ())} - {*namespace, *deleted}):
            self.warnings.append(f"--out names {quoted(absent)}, which the cell did not set.")
        for name, value in changed.items():
            if id(value) in changes.held:
                self.warnings.append(
                    f"`{name}` changed, but a {type_name(value)} cannot be updated in place. It is now a new "
                    "object, also where the job's other inputs held it; anything else holds the old one."
                )
        self.warnings += detached_attributes(values, namespace)
        imported = {} if self._swept else self._take_imports(values)
        modules = [name for name in self._usage.modules if name in sys.modules and "." in name]
        result = CellResult(deleted, imported, [] if self._swept else modules, self.warnings, error, [])
        return self._store(result, values, changed, changes)

    def _patch_only_entries(self, changes: Changes) -> None:
        """Other cells may have set other entries of these dicts meanwhile."""
        for name, before in self._entries.items():
            if patch := changes.patches.get(id(now := self._before[name])):
                earlier = (*before, *(self._job.sent.entries or {})[name])
                content = entries_patch(before, now, earlier, changes.replaced)
                changes.patches[id(now)] = patch._replace(how=ENTRIES, content=content)

    def _reach(self, values: Iterable[Any]) -> Reach:
        return Reach(self._namespace).add(values)

    def _reaches(self, value: Any, ids: set[int]) -> bool:
        if isinstance(value, type):
            value = [*vars(value).values()] if id(value) not in ids else value
        return id(value) in ids or not ids.isdisjoint(self._reach([value]).seen)

    def _of_sweep(self, values: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
        if self._out is not None:
            kept = {name: self._namespace[name] for name in self._out if name in self._namespace}
        else:
            defined = self._usage.writes - self._usage.variables
            kept = {
                name: value
                for name, value in values.items()
                if (name not in self._before or name in self._usage.guessed)
                and name not in defined
                and type(value) is not types.ModuleType
            }
        assigned = (name for name in values if name in self._before and name not in self._usage.imports)
        items = {name for name, (item, digest) in self._items.items() if state_digest(item) != digest}
        if self._outside and (of_modules := self._outside.keep_only(())):
            self.warnings.append(
                f"The sweep's changes to {quoted(of_modules[:5])} were dropped, since each item had a copy."
            )
        if dropped := ({*changed, *assigned} - {*self._swept} | items) - {*kept, "_"}:
            self.warnings.append(
                f"The sweep's changes to {quoted(dropped)} were dropped, since each item had a copy. "
                f"To get them as lists, add -o {','.join(sorted({*dropped, *kept}))}."
            )
        return kept

    def _take_imports(self, values: dict[str, Any]) -> dict[str, tuple[str, str]]:
        """What `from module import name` bound is imported again on the other side, not copied."""
        imported = {}
        for name, (module, attribute, _) in self._usage.imports.items():
            if (
                attribute
                and name in values
                and getattr(sys.modules.get(module), attribute, _UNSET) is values[name]
            ):
                imported[name] = (module, attribute)
                del values[name]
        for module in self._usage.stars:
            for name in values.keys() & getattr(sys.modules.get(module), "__dict__", {}).keys():
                if vars(sys.modules[module])[name] is values[name]:
                    imported[name] = (module, name)
                    del values[name]
        return imported

    def _store(
        self, result: CellResult, values: dict[str, Any], changed: dict[str, Any], changes: Changes
    ) -> Payload:
        small = all(type(value) in ATOMS and sys.getsizeof(value) < 1000 for value in values.values())
        paired: list[Any] = []
        of_modules: list[Any] = []
        if self._outside:
            held = lambda: {*map(id, self._paired), *self._reach(values.values()).seen}  # noqa: E731
            of_modules, result.outside = self._outside.pack(held)
        more = (of_modules,) if of_modules else ()
        if not small or changes.patches or changes.replaced or more:
            # What has to travel whole gives up its place to a stand-in.
            portable = self._portable or [0] * len(self._paired)
            paired = [
                object() if id(value) in changes.replaced or position < 0 else value
                for value, position in zip(self._paired, portable, strict=True)
            ]
            result.paired, result.portable = self._addresses, self._portable
        places = {id(value): place for place, value in enumerate(self._paired)} if changes.replaced else {}
        replaced = {places[key]: value for key, value in changes.replaced.items() if not self._swept}
        patches = [tuple(patch) for patch in changes.patches.values()]
        try:
            dump = self._dump((values, changed, patches, replaced, *more), paired)
        except StoreError:
            raise
        except FAULTS:
            self._leave_out_failures(values, changed, patches, replaced, paired)
            dump = self._dump((values, changed, patches, replaced, *more), paired)
        dump.hand_over()
        if self._swept and (lost := dump.pickler.needed.keys() & {*self._swept, *self._usage.variables}):
            self.warnings.append(
                f"Functions or classes that came back from the sweep read {quoted(lost)}, which here is not "
                "what it was in their job. Pass it as an argument or a default, or keep it in an attribute."
            )
        roots = list(values.values())
        del patches, replaced, more, of_modules
        changes.patches.clear()  # so that what they hold counts as made for the occasion
        result.packed, result.missing, result.kept = dump.finish(roots), self.missing, self._kept or None
        return Payload(result.dumps(), dump.blobs)

    def _dump(self, parts: tuple[Any, ...], paired: list[Any]) -> Dump:
        named = [value for value in parts[0].values() if adapter_of(type(value)).has_memory]
        named += self._shared_bases(parts[0])
        kept = set(map(id, paired))
        sent = [value for value in self._finder.unmoved_arrays() if id(value) in kept]
        bases = Memory([*sent, *(value for value in named if id(value) not in kept)])
        # What an item of a sweep does to a module stays in its job, so the module's objects come as copies.
        refer = Refer.TO_SINGLETONS if self._swept else Refer.TO_NAMED
        dump = Dump(
            self._job.blobs, self._namespace, with_globals=False, paired=paired, bases=bases, refer=refer
        )
        # Copies, so that they count as made for the occasion.
        return dump.write(tuple(type(part)(part) for part in parts), reopens=len(parts) > 4)

    def _shared_bases(self, values: dict[str, Any]) -> list[Any]:
        """Views that overlap must go on doing so, also where their base has no name."""
        views: dict[int, list[Any]] = collections.defaultdict(list)
        for array in self._reach(values.values()).arrays if "numpy" in sys.modules else ():
            if (base := adapter_of(type(array)).base(array)) is not None:
                views[id(base)].append(array)
        groups = ((Memory(group), group) for group in views.values() if group[1:])
        shared = (group[0] for memory, group in groups if any(memory.sharing(each)[1:] for each in group))
        return [adapter_of(type(each)).base(each) for each in shared]

    def _leave_out_failures(
        self,
        values: dict[str, Any],
        changed: dict[str, Any],
        patches: list[tuple[Any, ...]],
        replaced: dict[int, Any],
        paired: list[Any],
    ) -> None:
        """Each output stands or falls alone."""
        spoiled = find_unpicklable.failing(
            {patch[0]: patch[2] for patch in patches} | replaced, self._namespace, paired
        )
        patches[:] = [patch for patch in patches if patch[0] not in spoiled]
        for place in spoiled:
            replaced.pop(place, None)
        lost = {id(self._paired[place]) for place in spoiled}
        outputs: Mapping[str, Any] = values | changed
        for name, value in outputs.items():
            holds_lost = bool(lost) and self._reaches(value, lost)
            culprit = find_unpicklable.find(name, value, self._namespace, () if holds_lost else paired)
            why = str(culprit or "part of it cannot be pickled")
            if (culprit or holds_lost) and self._before.get(name, _UNSET) is value:
                self._kept[name] = why
                values.pop(name, None)
                if id(value) in map(id, paired):
                    changed[name] = value
                else:
                    changed.pop(name, None)
            elif culprit and find_unpicklable.find(name, value, self._namespace, paired):
                self.missing[name] = f"{why}. {find_unpicklable.WAY_OUT}"
                values.pop(name, None)
