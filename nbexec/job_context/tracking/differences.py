"""Turns two looks at an object into the changes that lead from one to the other."""

from __future__ import annotations

import contextvars
import operator
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from nbexec.serialization import owned
from nbexec.serialization.owned import ABSENT, ENTRY, ITEMS, Contents, Origin, Place, Step

# Stored words. The side that applies such a patch turns it into one of `ITEMS` or `ENTRY`.
EXTEND = "extend"  # the content is the items that a list has gained at its start, and those at its end
RESET = "reset"  # to what the import left there. The content is a step, or None for the items
UNPATCHABLE = "unpatchable"  # never stored: a warning names the change
CLASS = "__class__"  # as a step


class Difference(NamedTuple):
    """A change to an object of a module. With no step, `how` and `value` are its patch."""

    place: Place
    how: str
    step: Step | None
    value: Any  # ABSENT if the entry was removed
    old: Any = ABSENT

    def __str__(self) -> str:
        return label(self.place.address, self.step)

    @property
    def sets(self) -> bool:
        return self.how == ENTRY and self.value is not ABSENT

    @property
    def can_be_reset(self) -> bool:
        return self.how in (ENTRY, EXTEND, ITEMS) and not self.place.is_leaf

    def as_patch(self) -> tuple[Any, ...]:
        """Return it as a stored `Patch`."""
        content = self.value if self.step is None else (self.step, self.value)
        if self.how == RESET or (self.how == ENTRY and not self.sets):
            content = (self.step,)
        return self.place.address, self.how, content, sketch(self.old)


def label(address: owned.Address, step: Step | None) -> str:
    return owned.spell((address[0], address[1] if step is None else (*address[1], step)))


def sketch(value: Any) -> str:
    """Return text that the other side gets too, unless it has set something else there."""
    if type(value) in owned.ATOMS:
        return xxhash.xxh3_64_hexdigest(ascii(value).encode())
    return "absent" if value is ABSENT else type(value).__name__


def between(place: Place, old: Contents, new: Contents) -> Iterator[Difference]:
    if type(place.value) is not place.cls:
        yield Difference(place, ENTRY, CLASS, type(place.value), place.cls)
    # Another thread or task has no value, which is not to say that it was deleted.
    deletes = not issubclass(type(place.value), contextvars.ContextVar | threading.local)
    for name, value, before in _of_dicts(old[0] or {}, new[0] or {}):
        if type(name) is str and (deletes or value is not ABSENT):
            yield Difference(place, ENTRY, name, value, before)
    if type(new[1]) is list:
        yield from _of_lists(place, old[1], new[1])
    elif new[1] is not None and _is_reordered(place, old[1], new[1]):
        yield Difference(place, ITEMS, None, tuple(new[1].items()))
    elif new[1] is not None:
        for key, value, before in _of_dicts(old[1], new[1]):
            yield Difference(place, ENTRY, (key,), value, before)


def _of_dicts(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    kept = len(new) >= len(old) and all(map(operator.is_, old, new))
    if kept and all(map(operator.is_, old.values(), new.values())):
        yield from ((key, value, ABSENT) for key, value in list(new.items())[len(old) :])
        return
    yield from ((key, ABSENT, value) for key, value in old.items() if key not in new)
    for key, value in new.items():
        if (before := old.get(key, ABSENT)) is not value and not same_scalar(before, value):
            yield key, value, before


def same_scalar(one: Any, other: Any) -> bool:
    return type(one) is type(other) and any(type(one) is cls for cls in (int, str, bytes)) and one == other


def _is_reordered(place: Place, old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    if place.root.origin is not Origin.USER or not isinstance(place.value, dict):
        return False
    kept = [key for key in old if key in new]
    return not all(a is b or a == b for a, b in zip(kept, new, strict=False))


def _of_lists(place: Place, old: list[Any], new: list[Any]) -> Iterator[Difference]:
    for start in range(len(new) - len(old) + 1):
        if all(map(operator.is_, old, new[start : start + len(old)])):
            if len(new) > len(old):
                yield Difference(place, EXTEND, None, (new[:start], new[start + len(old) :]))
            return
    yield Difference(place, ITEMS, None, tuple(new), old)
