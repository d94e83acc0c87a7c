"""Finds what a cell has set and deleted. A fresh job and a resident each pack that in their own way."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbexec.cells import caveats
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.job_inputs import JobInputs
from nbexec.cells.messages import CellResult
from nbexec.cells.outside import OutsideWatch
from nbexec.objects import descriptions
from nbexec.objects.diff import Changes
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of, is_scratch_name
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.dumping import Dump
from nbexec.serialization.exceptions import PackedError
from nbexec.serialization.kinds import quoted, type_name
from nbexec.serialization.references import Refer
from nbexec.store import Blobs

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


class Outputs:
    """Compares a namespace with how it was when this was made, just before the cell ran."""

    def __init__(self, job: JobInputs, usage: CellFacts) -> None:
        self._sent, self._blobs = job.sent, job.blobs
        self._usage = usage
        self._namespace = namespace = job.namespace
        self._out: Sequence[str] | None = job.sent.out
        self._swept: Sequence[str] = job.sent.swept
        self._before = dict(namespace)
        self._outside: OutsideWatch | None = None
        items = {name: namespace[name] for name in self._swept}
        self._items = {
            n: (v, state_digest(v)) for n, v in items.items() if not adapter_of(type(v)).is_random_generator
        }
        self.warnings: list[str] = []
        self.missing: dict[str, str] = {}
        self.described: dict[str, Any] = {}  # what it has set or changed, for its outcome

    def _rebound(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._namespace.items()
            if self._before.get(name, _UNSET) is not value
            and name not in _SHELLS_OWN
            and isinstance(name, str)
            and not is_scratch_name(name)
        }

    def _deleted(self) -> list[str]:
        return [name for name in self._before if name not in self._namespace and not is_scratch_name(name)]

    def _surely_set(self, error: PackedError | None) -> dict[str, Any]:
        """Return the names that the cell is sure to set.

        Later jobs count on these, even where `x += [1]` has bound the same object again.
        """
        names = sorted(self._usage.sure) if error is None and not self._swept else ()
        return {name: self._namespace[name] for name in names if name in self._namespace}

    def _changed(self, rebound: Mapping[str, Any], ids: set[int]) -> dict[str, Any]:
        """Return the inputs that hold an object with one of these ids."""
        namespace = self._namespace
        inputs = (name for name in self._sent.names if name in namespace and name not in rebound)
        return {name: namespace[name] for name in inputs if ids and self._reaches(namespace[name], ids)}

    def _result(
        self,
        values: dict[str, Any],
        changed: dict[str, Any],
        deleted: list[str],
        changes: Changes,
        error: PackedError | None,
    ) -> CellResult:
        """Begin the result. It takes what imports have bound out of `values`."""
        namespace = self._namespace
        self.warnings += self._outside.warnings if self._outside else ()
        if error is None and (absent := {*(self._out or ())} - {*namespace, *deleted}):
            self.warnings.append(f"--out names {quoted(absent)}, which the cell did not set.")
        for name, value in changed.items():
            if id(value) in changes.nested:
                self.warnings.append(
                    f"`{name}` changed, but a {type_name(value)} cannot be updated in place. It is now a new "
                    "object, also where the job's other inputs held it; anything else holds the old one."
                )
        self.warnings += detached_attributes(values, namespace)
        imported = {} if self._swept else self._take_imports(values)
        self.described = descriptions.describe_all(values | changed)
        inputs = {name: namespace.get(name) for name in (() if self._swept else self._sent.names)}
        self.warnings += caveats.of_outputs({n: e for n, e in inputs.items() if callable(e)} | values)
        modules = [name for name in self._usage.modules if name in sys.modules and "." in name]
        modules = [] if self._swept else modules
        return CellResult(
            deleted=deleted, imported=imported, modules=modules, warnings=self.warnings, error=error
        )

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
        """Take out and return the imported names.

        What `from module import name` bound is imported again on the other side, not copied.
        """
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

    def _bases(self, values: dict[str, Any], paired: list[Any], arrays: Iterable[Any]) -> Memory:
        """Return the arrays whose views go as views: the given ones, and those among the new values."""
        named = [value for value in values.values() if adapter_of(type(value)).has_memory]
        named += self._shared_bases(values)
        kept = set(map(id, paired))
        return Memory([*arrays, *(value for value in named if id(value) not in kept)])

    def _dump(self, bases: Memory, contents: tuple[Any, ...], paired: list[Any], blobs: Blobs) -> Dump:
        # What an item of a sweep does to a module stays in its job, so the module's objects come as copies.
        refer = Refer.TO_SINGLETONS if self._swept else Refer.TO_NAMED
        dump = Dump(blobs, self._namespace, with_globals=False, paired=paired, bases=bases, refer=refer)
        # Copies, so that they count as made for the occasion.
        return dump.write(tuple(type(each)(each) for each in contents), reopens=len(contents) > 4)

    def _shared_bases(self, values: dict[str, Any]) -> list[Any]:
        """Return the bases of overlapping views.

        Views that overlap must go on doing so, also where their base has no name.
        """
        views: dict[int, list[Any]] = collections.defaultdict(list)
        if "numpy" in sys.modules:
            for array in self._reach(values.values()).arrays:
                if (base := adapter_of(type(array)).base(array)) is not None:
                    views[id(base)].append(array)
        groups = ((Memory(group), group) for group in views.values() if group[1:])
        shared = (group[0] for memory, group in groups if any(memory.sharing(each)[1:] for each in group))
        return [adapter_of(type(each)).base(each) for each in shared]
