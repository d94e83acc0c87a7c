"""Updates objects in place. A cell's inputs and a module's objects are both updated through here.

Two kinds of patch suit any object, and work beneath the methods of its class, which had their say on the
other side. The type's adapter applies all others.
"""

from __future__ import annotations

import collections
import contextvars
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.instances import set_items
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.owned import ABSENT, ENTRY, ITEMS


class Patch(NamedTuple):
    """A change to one object, as data that makes the same change to its twin."""

    target: Any  # the twin. Stored, it is a position among the paired objects, or an address in a module
    how: str
    content: Any
    before: str = ""  # the signature of the state that the change started from


def apply(patches: Sequence[Patch], containers: Iterable[Any] = ()) -> list[tuple[Any, BaseException]]:
    """Apply each patch that can be, and return the targets of the others with their errors.

    `containers` are other objects that may have a target as a key.
    """
    refused: list[tuple[Any, BaseException]] = []
    # The twin of an object's `__dict__` is only the state that its copy was filled from, and is out of date.
    namespaces = {id(owned.namespace_of(patch.target)) for patch in patches if type(patch.target) is not dict}
    for target, how, content, _ in patches:
        if type(target) is dict and id(target) in namespaces:
            continue
        try:
            apply_one(target, how, content)
        except FAULTS as error:
            refused.append((target, error))
    if any(may_change_hash(patch.target, patch.how) for patch in patches):
        for each in (*(patch.target for patch in patches), *containers):
            if type(each) in (dict, set) and not set(map(type, each)) <= ATOMS:
                set_items(each, tuple(each.items() if type(each) is dict else each))
    return refused


def apply_one(target: Any, how: str, content: Any) -> None:
    if how == ITEMS:
        set_items(target, content)
    elif how == ENTRY:
        set_entry(target, *content)
    else:
        adapter_of(type(target)).apply(target, how, content)


def may_change_hash(target: Any, how: str) -> bool:
    """Tell whether a patch may change its target's hash.

    If so, the dicts and sets that hold it have it under its old hash.
    """
    return how in ("attributes", "state") and type(type(target).__hash__) is types.FunctionType


def set_entry(target: Any, step: owned.Step, value: Any = ABSENT) -> None:
    """Set one attribute or item, or with no value remove it."""
    if type(step) is str:
        _set_attribute(target, step, value)
    else:
        _set_item(target, step[0], value)


def _set_attribute(target: Any, name: str, value: Any) -> None:
    cls = type(target)
    if cls is contextvars.ContextVar:
        target.set(value)
    elif name == "__class__":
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
