"""Carries the kernel's changes to modules, and makes them again when the job imports each module."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
import time
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec import private_names
from nbexec.errors import StoreError
from nbexec.job_context import randomness
from nbexec.job_context.modules import library_patches
from nbexec.job_context.modules.module_changes import ModuleChange, ModuleTracker, is_of_the_notebook
from nbexec.job_context.modules.module_spaces import ABSENT, Place
from nbexec.job_context.modules.origins import attributes
from nbexec.job_context.on_import import when_imported
from nbexec.objects.fingerprint import Fingerprint
from nbexec.objects.patches import overwrite
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.kinds import FAULTS, type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.store import Blobs, digest

_SLOW_S = 1.0


class _Stored(NamedTuple):
    module: str
    path: tuple[Any, ...]
    value: Any  # packed with the named objects in it, each by its place; None for what was deleted
    in_place: bool
    after: tuple[str, ...]  # other modules of the user's, which must be imported first
    holds_tensors: bool


@dataclass
class PackedChanges:
    changes: list[tuple[Any, ...]] = field(default_factory=list)
    blobs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""


def pack(tracker: ModuleTracker, local: Mapping[str, Any], blobs: Blobs) -> PackedChanges:
    packed, (changes, others) = PackedChanges(), tracker.changes()
    if others:
        places = ", ".join(map(str, others[:5])) + (", ..." if others[5:] else "")
        packed.warnings.append(
            f"{places} changed in this kernel, in a way that no cell shows, so jobs have what the module "
            "itself sets. If they need that change, assign it in a cell, or make it in the submitted code."
        )
    named = tracker.named(changes)
    for change in (*changes, *library_patches.changes(local)):
        began = time.monotonic()
        if why := _add(packed, change, named, local, blobs):
            packed.warnings.append(
                f"{change.place} was changed in this kernel, but {why}, so the job has what "
                f"{change.place.module} itself sets. Make that change in the submitted code."
            )
        elif time.monotonic() - began > _SLOW_S:
            packed.warnings.append(
                f"{change.place} was changed in this kernel, so it goes with every job, which is slow. "
                "Keep it in a variable instead, which goes only to the jobs that use it."
            )
    return packed


def _add(
    packed: PackedChanges, change: ModuleChange, named: dict[int, Place], local: Container[str], blobs: Blobs
) -> str:
    """Return why it cannot go, or nothing."""
    namespace, place, stored, content, after = main_namespace(), change.place, None, "", {*change.after}
    parts: list[Any] = []
    if change.value is not ABSENT:
        try:
            dump = Dump(blobs, namespace, with_globals=False).write((change.value, []))
            parts = [part for _, part in dump.pickler.memo.copy().values()]
            held = [(*named[id(part)], part) for part in parts if named.get(id(part), place) != place]
            if held:
                dump = Dump(blobs, namespace, with_globals=False).write((change.value, held))
        except StoreError:
            raise
        except FAULTS:
            is_handle = str(place.path[-1])[:1] == "_"  # such as a connection, which the job opens itself
            return "" if is_handle else f"a {type_name(change.value)} cannot be pickled"
        if any(map(is_of_the_notebook, (change.value, *dump.pickler.definitions))):
            return "it holds code of the notebook's"
        if dump.pickler.holds_generator:
            packed.warnings.append(randomness.copied_generator([str(place)]))
        after.update(module for module in dump.pickler.referred if module in local)
        after.update(module for module, *_ in held)
        stored, content = dump.finish(), Fingerprint(namespace).add(change.value).digest()
        packed.blobs += dump.blobs
    tensors = any(adapter_of(cls).is_parameter for cls in set(map(type, parts)))
    packed.changes.append((*place, stored, change.in_place, tuple(sorted(after - {place.module})), tensors))
    packed.fingerprint = digest(ascii((packed.fingerprint, str(place), content)).encode())
    return ""


def apply(changes: Iterable[tuple[Any, ...]], local: list[str], tracker: ModuleTracker, blobs: Blobs) -> None:
    due: list[_Stored] = []

    def after_import(module: Any) -> None:
        """A change that needs other modules waits until none is half imported."""
        if due and not any(_is_being_imported(name) for name in local if name != module.__name__):
            while due:
                _make(due.pop(0), local, blobs)

    def note(change: _Stored, module: Any) -> None:
        due.append(change)
        after_import(module)

    stored = [_Stored(*change) for change in changes]
    for change in stored:
        if change.module in local:
            tracker.received[Place(*change[:2])] = change.in_place
        else:
            library_patches.received.add(Place(*change[:2]))
        at_once = functools.partial(_make, change, local, blobs)
        when_imported(change.module, functools.partial(note, change) if change.after else at_once)
    for name in local if any(change.after for change in stored) else ():
        when_imported(name, after_import)


def _is_being_imported(name: str) -> bool:
    return private_names.is_being_imported(attributes(sys.modules.get(name)).get("__spec__"))


def _make(change: _Stored, local: list[str], blobs: Blobs, _module: Any = None) -> None:
    place, step = Place(change.module, change.path), change.path[-1]
    is_attribute = isinstance(step, str)
    key = step if is_attribute else step[0]
    try:
        for name in change.after:
            importlib.import_module(name)
        if change.value is None:
            with contextlib.suppress(AttributeError, LookupError):
                (delattr if is_attribute else operator.delitem)(place.owner(), key)
            return
        (value, held), old = Loader(blobs, main_namespace()).load(change.value), place.value()
        named = (each for name in local for each in attributes(sys.modules.get(name)).values())
        twins = {id(copy): Place(module, path).value() for module, path, copy in held}
        pairs = [(twins[id(copy)], copy) for *_, copy in held]
        value = twins.get(id(value), value)
        # In place where that can be done, since the module's functions may have it as a default.
        spared = set(map(id, named)) if change.holds_tensors else None
        if (change.in_place and id(old) in overwrite([*pairs, (old, value)], twins, spared)) or old is value:
            return
        owner = place.owner()
        try:
            (setattr if is_attribute else operator.setitem)(owner, key, value)
        except FAULTS:
            if not (isinstance(owner, dict) and key in owner):
                raise
            dict.__setitem__(owner, key, value)  # a config that its module has frozen
    except FAULTS as error:
        print(f"nbexec: the kernel's change to {place} does not apply here: {error!r}", file=sys.stderr)
