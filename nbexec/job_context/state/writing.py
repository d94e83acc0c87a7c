"""Makes one change to one object, beneath any method of its class: those had their say on the other side."""

from __future__ import annotations

import abc
import collections
import contextvars
import types
from typing import Any

import xxhash

from nbexec.job_context.state.differences import CLASS, DELETE, EXTEND, PATCH, REGISTER, SET
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of, library_file
from nbexec.serialization.instances import set_items
from nbexec.serialization.kinds import ATOMS
from nbexec.serialization.owned import ABSENT, Step


def sketch(value: Any) -> str:
    """Return text that the other side gets too, unless it has set something else there."""
    if type(value) in ATOMS:
        return xxhash.xxh3_64_hexdigest(ascii(value).encode())
    return "absent" if value is ABSENT else type(value).__name__


def adder_of(address: owned.Address) -> Any:
    """Return the function through which entries are added to this dict, if its library needs one."""
    registries = getattr(library_file(address[0].partition(".")[0]), "REGISTRIES", None)
    return registries and registries.get(owned.spell(address))


def write(target: Any, how: str, step: Step | None, value: Any, *, onto_baseline: bool = False) -> None:
    """Make a change. With `onto_baseline`, a list's new items replace others that it gained since import."""
    if how in (SET, DELETE) and step is not None:
        value = ABSENT if how == DELETE else value
        (_set_attribute(target, step, value) if type(step) is str else _set_item(target, step[0], value))
    elif how == EXTEND:
        place = owned.places.get(id(target)) if onto_baseline else None
        middle = place.baseline[1] if place else owned.contents_of(target)[1]
        known = {id(each) for each in middle if isinstance(each, type)}
        front, back = ([each for each in part if id(each) not in known] for part in value)
        set_items(target, (*front, *middle, *back))
    elif how == PATCH:
        adapter_of(type(target)).apply(target, *value)
    elif how == REGISTER:
        abc.ABCMeta.register(target, value)
    else:
        set_items(target, value)


def reset(place: owned.Place, step: Step | None) -> None:
    if step is None:
        items = place.baseline[1]
        set_items(place.value, tuple(items.items() if isinstance(place.value, dict) else items))
    elif step != CLASS:
        write(place.value, SET, step, owned.entry(place.baseline, step))


def _set_attribute(target: Any, name: str, value: Any) -> None:
    cls = type(target)
    if cls is contextvars.ContextVar:
        target.set(value)
    elif name == CLASS:
        object.__setattr__(target, name, value)
    elif owned.is_logger(target) and name == "level":
        target.setLevel(value)  # which drops what loggers remember of levels
    elif issubclass(cls, type) or cls in (types.CellType, types.FunctionType) or name in owned.slots_of(cls):
        base: Any = type if issubclass(cls, type) else object
        if value is not ABSENT:
            base.__setattr__(target, name, value)
        elif owned.entry(owned.contents_of(target), name) is not ABSENT:
            base.__delattr__(target, name)
    elif value is ABSENT:
        dict.pop(owned.namespace_of(target), name, None)
    else:
        dict.__setitem__(owned.namespace_of(target), name, value)


def _set_item(target: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    if type(target) is types.FunctionType:
        target.register(key, value)  # type: ignore[attr-defined]
    elif isinstance(target, set):
        (set.discard if value is ABSENT else set.add)(target, key)
    elif not isinstance(target, dict):
        target[key] = value
    elif value is not ABSENT:
        base.__setitem__(target, key, value)
    elif dict.__contains__(target, key):
        base.__delitem__(target, key)
