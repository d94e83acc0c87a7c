"""After `from config import cfg`, the variable and the module's `cfg` are one object, also in a job."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from nbexec.job_context.modules import edits
from nbexec.job_context.modules.module_changes import ModuleTracker
from nbexec.job_context.modules.origins import attributes
from nbexec.job_context.on_import import when_imported
from nbexec.serialization import instances
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.kinds import ATOMS, Kind

Link = tuple[str, str, str, bool]  # variable, module, its name there, and whether jobs may write to it

_SAME_EVERYWHERE = (Kind.CONSTANT, Kind.CLASS, Kind.FUNCTION)
_MOST_PARTS = 500  # finding who holds them takes a pass over all objects for each


def find(tracker: ModuleTracker) -> list[Link]:
    found = []
    for name, value in list(vars(sys.modules["__main__"]).items()) if tracker.holders else ():
        for module, path in tracker.holders.get(id(value), (None, ()))[1]:
            if len(path) == 1 and attributes(sys.modules.get(module)).get(path[0]) is value:
                found.append((name, module, path[0]))
    written = edits.of_main().later if found else ()
    return [(*link, link[0] in written) for link in found]


def make(links: Iterable[Link], values: Mapping[str, Any]) -> None:
    for name, module, attribute, written in links:
        if name in values:
            when_imported(module, functools.partial(_bind, attribute, values[name], written))


def _bind(name: str, value: Any, written: bool, module: Any) -> None:
    names, place = attributes(module), f"{module.__name__}.{name}"
    if type(names.get(name)) is not type(value) or names[name] is value:
        return
    here, there = _scalars(names[name]), _scalars(value)
    differing = sorted(str(key) for key in here.keys() & there.keys() if here[key] != there[key])
    if differing and not written:
        return  # what the module has worked out on this node counts for more
    functions = [each for each in names.values() if type(each) is types.FunctionType and each.__defaults__]
    if not _stands_alone(names[name], [function.__defaults__ for function in functions]):
        if written:
            _say(f"`{name}` is a copy of {place} in this job. To change what the module uses, write {place}.")
        return
    if differing:
        parts = ", ".join(differing)
        _say(f"{place} is the notebook's in this job, so its {parts} is not what the import gives here.")
    for function in functions:
        function.__defaults__ = tuple(
            value if each is names[name] else each for each in function.__defaults__ or ()
        )
    names[name] = value


def _stands_alone(old: Any, defaults: list[Any]) -> bool:
    """It must be plain, and held only by modules. An optimizer would keep a replaced model's weights."""
    parts, known = [old], {id(old)}
    for part in parts:
        if len(parts) > _MOST_PARTS or not instances.pickles_as_items_or_attributes(type(part)):
            return False
        for inner in gc.get_referents(part):
            if kind_of(type(inner)) in _SAME_EVERYWHERE or id(inner) in known:
                continue
            if type(inner) is not tuple or not set(map(type, inner)) <= ATOMS:
                known.add(id(inner))
                parts.append(inner)
    inside = {*known, id(parts)}
    around = {*inside, *map(id, defaults), *(id(attributes(each)) for each in list(sys.modules.values()))}
    return _held_only_by(around, parts[:1]) and _held_only_by(inside, parts[1:])


def _held_only_by(holders: set[int], objects: list[Any]) -> bool:
    found = gc.get_referrers(*objects) if objects else []
    return all(id(each) in holders or each is objects or type(each) is types.FrameType for each in found)


def _say(text: str) -> None:
    print(f"nbexec: {text}", file=sys.stderr)


def _scalars(value: Any) -> dict[str, str]:
    found, parts = {}, [("", value)]
    for prefix, part in itertools.islice(parts, _MOST_PARTS):
        for key, item in dict.items(part) if isinstance(part, dict) else attributes(part).items():
            if type(item) in ATOMS or isinstance(item, os.PathLike):
                found[f"{prefix}{key}"] = repr(item)
            elif type(item) is dict or kind_of(type(item)) is Kind.OBJECT:
                parts.append((f"{prefix}{key}.", item))
    return found
