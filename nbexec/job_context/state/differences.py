"""Turns two looks at an object into the changes that lead from one to the other."""

from __future__ import annotations

import contextvars
import operator
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbexec.serialization import owned
from nbexec.serialization.owned import ABSENT, Contents, Origin, Place, Step

# These words are stored.
SET, DELETE = "set", "delete"
EXTEND = "extend"  # the value is the items that a list has gained at its start, and those at its end
ITEMS = "items"  # the value is all of a container's items
PATCH = "patch"  # the value is what an adapter's `patch` gave
REGISTER = "register"  # the value is a class that an abstract class now counts as its own
RESET = "reset"  # to what the import left there
CLASS = "__class__"  # as a step


class Difference(NamedTuple):
    place: Place
    how: str
    step: Step | None
    value: Any
    old: Any = ABSENT

    def __str__(self) -> str:
        name, path = self.place.address
        return owned.spell((name, path if self.step is None else (*path, self.step)))


def between(place: Place, old: Contents, new: Contents) -> Iterator[Difference]:
    if type(place.value) is not place.cls:
        yield Difference(place, SET, CLASS, type(place.value), place.cls)
    # Another thread or task has no value, which is not to say that it was deleted.
    deletes = not issubclass(type(place.value), contextvars.ContextVar | threading.local)
    for name, value, before in _of_dicts(old[0] or {}, new[0] or {}):
        if type(name) is str and (deletes or value is not ABSENT):
            yield Difference(place, DELETE if value is ABSENT else SET, name, value, before)
    if type(new[1]) is list:
        yield from _of_lists(place, old[1], new[1])
    elif new[1] is not None and _is_reordered(place, old[1], new[1]):
        yield Difference(place, ITEMS, None, tuple(new[1].items()))
    elif new[1] is not None:
        for key, value, before in _of_dicts(old[1], new[1]):
            yield Difference(place, DELETE if value is ABSENT else SET, (key,), value, before)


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
