"""Carries the kernel's changes to modules, and makes them again when the job imports each module."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbexec.errors import StoreError
from nbexec.store import Blobs, digest
from nbexec.transport import instances
from nbexec.transport.fingerprint import Fingerprint
from nbexec.transport.kinds import FAULTS, type_name
from nbexec.transport.loading import Loader
from nbexec.transport.pickling import Dump, main_namespace
from nbexec.transport.surroundings import library_patches
from nbexec.transport.surroundings.module_changes import Change, Place, Tracker
from nbexec.transport.surroundings.on_import import when_imported
from nbexec.transport.surroundings.origins import attributes

tracker = Tracker()


@dataclass
class Packed:
    # Each has its place, its stored value, whether it was rebound, and whether it needs other own modules.
    changes: list[tuple[tuple[str, ...], Any, bool, bool]] = field(default_factory=list)
    blobs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""


def pack(changes: Iterable[Change], local: Mapping[str, Any], blobs: Blobs) -> Packed:
    packed, namespace = Packed(), main_namespace()
    for change in changes:
        try:
            dump = Dump(blobs, namespace, with_globals=False).write(change.value)
        except StoreError:
            raise
        except FAULTS:
            if change.asked and change.rebound:  # else it is likely a connection, which the job opens itself
                packed.warnings.append(
                    _warning(change.place, f"a {type_name(change.value)} cannot be pickled")
                )
            continue
        if any(_is_of_the_notebook(each, namespace) for each in dump.pickler.definitions):
            packed.warnings.append(_warning(change.place, "it holds code of the notebook's"))
            continue
        others = bool(dump.pickler.referred & local.keys() - {change.place.module})
        packed.changes.append((tuple(change.place), dump.finish(), change.rebound, others))
        packed.blobs += dump.blobs
        content = Fingerprint(namespace).add(change.value).digest()
        packed.fingerprint = digest(f"{packed.fingerprint} {change.place} {content}".encode())
    return packed


def _is_of_the_notebook(definition: Any, namespace: dict[str, Any]) -> bool:
    return getattr(definition, "__globals__", None) is namespace or definition.__module__ == "__main__"


def _warning(place: Place, why: str) -> str:
    return (
        f"{place} was changed in this kernel, but {why}, so the job has what {place.module} itself sets. "
        "Make that change in the submitted code."
    )


def links(namespace: Mapping[str, Any]) -> dict[str, list[tuple[str, ...]]]:
    """The variables that are objects of the user's modules, as after `from config import cfg`."""
    holders, found = tracker.holders, {}
    for name, value in list(namespace.items()) if holders else ():
        if places := [tuple(p) for p in holders.get(id(value), ()) if not p.owner and _holds(p, value)]:
            found[name] = places
    return found


def _holds(place: Place, value: Any) -> bool:
    return attributes(sys.modules.get(place.module)).get(place.name) is value


# In the job


def apply(changes: list[Any], local: Iterable[str], blobs: Blobs) -> None:
    local = set(local)
    due: list[tuple[Place, Any, bool]] = []

    def after_import(module: Any) -> None:
        """Loading a value that needs a half-imported module would fail."""
        if due and not any(_is_being_imported(name) for name in local - {module.__name__}):
            while due:
                _make(*due.pop(0), blobs)

    def note(change: tuple[Place, Any, bool], module: Any) -> None:
        due.append(change)
        after_import(module)

    for where, stored, rebound, needs_others in changes:
        change = (place := Place(*where), stored, rebound)
        (tracker.received if place.module in local else library_patches.received).add(place)
        if needs_others:
            when_imported(place.module, functools.partial(note, change))
        else:
            when_imported(place.module, functools.partial(_make, *change, blobs))
    for name in local if any(change[3] for change in changes) else ():
        when_imported(name, after_import)


def _is_being_imported(name: str) -> bool:
    return bool(getattr(attributes(sys.modules.get(name)).get("__spec__"), "_initializing", False))


def _make(place: Place, stored: Any, rebound: bool, blobs: Blobs, _module: Any = None) -> None:
    try:
        owner, value = library_patches.owner_of(place), Loader(blobs, main_namespace()).load(stored)
        # In place where that can be done, since the module's functions may have it as a default.
        if rebound or not instances.overwrite(attributes(owner).get(place.name), value):
            setattr(owner, place.name, value)
    except FAULTS as error:
        print(f"nbexec: the kernel's change to {place} does not apply here: {error!r}", file=sys.stderr)


def link(found: Mapping[str, list[tuple[str, ...]]], namespace: Mapping[str, Any]) -> None:
    """Give the modules the copies that came as variables, so that each is one object again."""
    for name in found.keys() & namespace.keys():
        for module, _, attribute in found[name]:
            when_imported(module, functools.partial(_bind, attribute, namespace[name]))


def _bind(name: str, value: Any, module: Any) -> None:
    old = attributes(module).get(name)
    setattr(module, name, value)
    for function in list(attributes(module).values()):
        defaults = (type(function) is types.FunctionType and function.__defaults__) or ()
        if old is not None and any(each is old for each in defaults):
            function.__defaults__ = tuple(value if each is old else each for each in defaults)
