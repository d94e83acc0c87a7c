"""Gives a job the constants that the user's modules computed in the kernel, such as a run's name or a folder.

The job imports the module again, and then takes the kernel's values, but for those that are `of_the_machine`.
A library's public floats go in the same way, since some draw their units by chance at each import.

A module that nbexec did not see being imported may have been changed before its baseline was taken. So an
outline of its other contents goes too, and the job says where its own import has given something else.
"""

from __future__ import annotations

import math
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

from nbexec.job_context.tracking.baseline import Baselines
from nbexec.serialization import owned
from nbexec.serialization.owned import ABSENT, Origin, Place, Root, Step
from nbexec.system.units import first_few

_HOMES = ("pathlib", "datetime", "uuid", "decimal", "fractions")
_OUTLINE = "<outline>"  # a stored step
#: A path in the module, and the step to one value in it. With no step, the value is all of its items.
Constant = tuple[tuple[Step, ...], Step | None, Any]


def _is_constant(value: Any) -> bool:
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return all(map(_is_constant, value))
    is_standard = owned.package_of(cls.__module__) in _HOMES and not owned.is_users(cls.__module__)
    return is_standard or any(cls is each for each in owned.ATOMS)


def _constants_of(place: Place) -> Iterator[tuple[Step | None, Any]]:
    attributes, items = place.baseline
    for name, value in (attributes or {}).items():
        if type(name) is str and name not in owned.PYTHONS_OWN and _is_constant(value):
            yield name, value
    if items is None or isinstance(place.value, tuple):
        return
    if _is_constant(tuple(items if type(items) is list else (*items, *items.values()))):
        yield None, items.copy()
    elif type(items) is dict:
        yield from (((key,), each) for key, each in items.items() if _is_constant((key, each)))


def _outline(value: Any) -> Any:
    """Return a scalar as it is, and for any other value the module and the name of its code."""
    if id(type(value)) in map(id, owned.ATOMS):
        return value
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__"), value.__code__.co_name
    cls = value if issubclass(type(value), type) else type(value)
    return str(cls.__module__), cls.__name__


def outline_of(place: Place) -> tuple[dict[Any, Any], list[Any] | None]:
    """Return the outlines of an object's entries by their steps, and those of its items if it is a list."""
    attributes, items = place.baseline
    entries: dict[Any, Any] = {k: _outline(each) for k, each in (attributes or {}).items() if type(k) is str}
    if type(items) is dict:
        entries |= {(key,): _outline(each) for key, each in items.items() if type(key) in (str, int)}
    return entries, [*map(_outline, items)] if type(items) is list else None


def _entries_of(place: Place) -> dict[Step, Any]:
    entries, items = outline_of(place)
    entries |= {(at,): each for at, each in enumerate(items or ())}
    return {
        step: each
        for step, each in entries.items()
        if step not in (*owned.PYTHONS_OWN, "__getattr__") and each != ("builtins", "module")
    }


def _is_to_come(outline: Any) -> bool:
    """Tell whether it is the code of a module that is yet to be imported, and may then register itself."""
    return type(outline) is tuple and outline[0] not in sys.modules


def _differs(own: Any, value: Any) -> bool:
    return own is ABSENT or (_is_constant(own) and (type(own) is not type(value) or own != value))


class Constants:
    def __init__(self, baselines: Baselines) -> None:
        self._baselines = baselines
        self._as_imported: weakref.WeakKeyDictionary[Root, list[Constant]] = weakref.WeakKeyDictionary()
        self._packed: weakref.WeakKeyDictionary[Root, bytes] = weakref.WeakKeyDictionary()
        #: In a job, by module: gives what `pack` made in the kernel.
        self.received: dict[str, Callable[[], bytes]] = {}

    def note_at_import(self, root: Root) -> None:
        """Note a module's constants, which in a job become the kernel's. Call it just as the import ends."""
        if read := self.received.pop(root.name, None):
            self._write(root, pickle.loads(read()))
        if root.origin is Origin.USER:
            self._as_imported[root] = [
                (each.path, *found) for each in root.places for found in _constants_of(each)
            ]

    def differ(self, root: Root, packed: bytes) -> bool:
        """Tell whether the kernel's import of a module gave other constants than the one here."""
        own = {(path, step): value for path, step, value in self._as_imported.get(root, ())}
        theirs = (each for each in pickle.loads(packed) if each[1] != _OUTLINE)
        return any(own.get((path, step), ABSENT) != value for path, step, value in theirs)

    def pack(self, root: Root, left_out: Callable[[str], Container[Any]]) -> bytes:
        """Pickle a module's constants, but for those under the names that `left_out` gives for it."""
        if root not in self._packed:
            kept = self._of_users(root, left_out(root.name)) if root.origin is Origin.USER else _floats(root)
            self._packed[root] = pickle.dumps(kept, 5) if kept else b""
        return self._packed[root]

    def _of_users(self, root: Root, left_out: Container[Any]) -> list[Constant]:
        kept = [each for each in self._as_imported.get(root, ()) if (*each[0], each[1])[0] not in left_out]
        return kept + [(each.path, _OUTLINE, _entries_of(each)) for each in root.places if root.predates_us]

    def _write(self, root: Root, constants: list[Constant]) -> None:
        from nbexec.objects import patches  # only a job needs it, and `import nbexec` must stay quick

        places = {place.path: place for place in root.places}
        unlike: list[str] = []
        for path, step, value in constants:
            if (place := places.get(path)) is None or place.is_leaf:
                continue
            if step == _OUTLINE:
                own = _entries_of(place)
                pairs = ((at, own.get(at, ABSENT), value.get(at, ABSENT)) for at in own | value)
                steps = (at for at, a, b in pairs if a != b == b and not _is_to_come(b))
                unlike += [owned.spell((root.name, (*path, at))) for at in steps]
            elif step is None and type(place.baseline[1]) is type(value) and place.baseline[1] != value:
                items = value.items() if isinstance(place.value, dict) else value
                patches.apply_one(place.value, owned.ITEMS, tuple(items))
                place.baseline = owned.contents_of(place.value)
            elif step is not None and _differs(owned.entry(place.baseline, step), value):
                patches.set_entry(place.value, step, value)
                self._baselines.absorb(place, step, value)
        if unlike:
            print(
                f"nbexec: The job's import has not made {first_few(unlike)} as the submitter has it. That "
                f"imported {root.name} unseen by nbexec, so any change soon after is not sent. Load nbexec "
                f"first, and then use `import {root.name}`.",
                file=sys.stderr,
            )


def _floats(root: Root) -> list[Constant]:
    public = (each for each in (root.places[0].baseline[0] or {}).items() if str(each[0])[:1] != "_")
    return [((), name, each) for name, each in public if type(each) is float and math.isfinite(each)]


def environment_at_import(root: Root, now: dict[Any, Any]) -> dict[str, tuple[str | None, str | None]]:
    """Return each variable that has changed since the module was imported, as it was and as it is."""
    changed = {key for key, _ in root.environment.items() ^ now.items()}
    return {
        os.fsdecode(key): (_text(root.environment.get(key)), _text(now.get(key))) for key in sorted(changed)
    }


def _text(value: Any) -> str | None:
    return None if value is None else os.fsdecode(value)
