"""Carries the kernel's changes to modules, and makes them again when the job imports each module."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.errors import StoreError
from nbexec.store import Blobs, digest
from nbexec.transport import instances
from nbexec.transport.fingerprint import Fingerprint
from nbexec.transport.kinds import FAULTS, type_name
from nbexec.transport.loading import Loader
from nbexec.transport.pickling import Dump, main_namespace
from nbexec.transport.surroundings import library_patches, randomness
from nbexec.transport.surroundings.module_changes import ABSENT, Change, Place, Tracker
from nbexec.transport.surroundings.on_import import when_imported
from nbexec.transport.surroundings.origins import attributes


class _Stored(NamedTuple):
    """Keep it as a plain tuple."""

    module: str
    path: tuple[Any, ...]
    value: Any  # None for what was deleted
    in_place: bool
    after: tuple[str, ...]  # other modules of the user's, which must be imported first


@dataclass
class Packed:
    changes: list[tuple[Any, ...]] = field(default_factory=list)
    blobs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""


def pack(tracker: Tracker, local: Mapping[str, Any], blobs: Blobs) -> Packed:
    packed, (changes, others) = Packed(), tracker.changes()
    if others:
        places = ", ".join(map(str, others[:5])) + (", ..." if others[5:] else "")
        packed.warnings.append(
            f"{places} changed in this kernel, in a way that no cell shows, so jobs have what the module "
            "itself sets. If they need that change, assign it in a cell, or make it in the submitted code."
        )
    for change in (*changes, *library_patches.changes(local)):
        if why := _add(packed, change, local, blobs):
            packed.warnings.append(
                f"{change.place} was changed in this kernel, but {why}, so the job has what "
                f"{change.place.module} itself sets. Make that change in the submitted code."
            )
    return packed


def _add(packed: Packed, change: Change, local: Container[str], blobs: Blobs) -> str:
    """Returns why it cannot go, if so."""
    namespace, place, stored, content, after = main_namespace(), change.place, None, "", {*change.after}
    if change.value is not ABSENT:
        try:
            dump = Dump(blobs, namespace, with_globals=False).write(change.value)
        except StoreError:
            raise
        except FAULTS:
            is_handle = str(place.path[-1])[:1] == "_"  # such as a connection, which the job opens itself
            return "" if is_handle else f"a {type_name(change.value)} cannot be pickled"
        if any(_is_of_the_notebook(each, namespace) for each in dump.pickler.definitions):
            return "it holds code of the notebook's"
        if dump.pickler.holds_generator:
            packed.warnings.append(randomness.copied_generator([str(place)]))
        after.update(module for module in dump.pickler.referred if module in local)
        stored, content = dump.finish(), Fingerprint(namespace).add(change.value).digest()
        packed.blobs += dump.blobs
    packed.changes.append((*place, stored, change.in_place, tuple(sorted(after - {place.module}))))
    packed.fingerprint = digest(ascii((packed.fingerprint, str(place), content)).encode())
    return ""


def _is_of_the_notebook(definition: Any, namespace: dict[str, Any]) -> bool:
    return getattr(definition, "__globals__", None) is namespace or definition.__module__ == "__main__"


def apply(changes: Iterable[tuple[Any, ...]], local: list[str], tracker: Tracker, blobs: Blobs) -> None:
    """In the job."""
    due: list[_Stored] = []

    def after_import(module: Any) -> None:
        """A change that needs other modules waits until none is half imported."""
        if due and not any(_is_being_imported(name) for name in local if name != module.__name__):
            while due:
                _make(due.pop(0), blobs)

    def note(change: _Stored, module: Any) -> None:
        due.append(change)
        after_import(module)

    stored = [_Stored(*change) for change in changes]
    for change in stored:
        if change.module in local:
            tracker.received[Place(*change[:2])] = change.in_place
        else:
            library_patches.received.add(Place(*change[:2]))
        hook = functools.partial(note, change) if change.after else functools.partial(_make, change, blobs)
        when_imported(change.module, hook)
    for name in local if any(change.after for change in stored) else ():
        when_imported(name, after_import)


def _is_being_imported(name: str) -> bool:
    return bool(getattr(attributes(sys.modules.get(name)).get("__spec__"), "_initializing", False))


def _make(change: _Stored, blobs: Blobs, _module: Any = None) -> None:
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
        value, old = Loader(blobs, main_namespace()).load(change.value), place.value()
        # In place where that can be done, since the module's functions may have it as a default.
        if old is not value and not (change.in_place and instances.overwrite(old, value)):
            (setattr if is_attribute else operator.setitem)(place.owner(), key, value)
    except FAULTS as error:
        print(f"nbexec: the kernel's change to {place} does not apply here: {error!r}", file=sys.stderr)
