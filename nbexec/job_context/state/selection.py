"""Chooses the changes that travel, by trying to pickle those that are no mere `bookkeeping`."""

from __future__ import annotations

import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from nbexec.job_context.state import bookkeeping, extent, first_use
from nbexec.job_context.state.bookkeeping import is_machinery
from nbexec.job_context.state.differences import CLASS, DELETE, EXTEND, ITEMS, SET, Difference
from nbexec.serialization import owned
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.dumping import in_memory
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, type_name
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.owned import ABSENT, Origin, Place
from nbexec.serialization.references import Refer

_LARGEST_PRIVATE = 4 << 20


class Chosen(NamedTuple):
    change: Difference
    ids: set[int]  # of the objects in its value
    holds_notebook_code: bool
    is_setting: bool  # the user means it, so it counts in a cache key, and a clash over it is told
    packages: frozenset[str] = frozenset()  # that loading it imports


class _Contents(NamedTuple):
    ids: set[int]
    has_notebook_code: bool
    has_users_code: bool
    size: int
    packages: frozenset[str] = frozenset()


def choose(
    changes: Iterable[Difference], addressed: Container[int] = ()
) -> tuple[list[Chosen], dict[str, str]]:
    """Return what travels, and why each of those that should cannot.

    `addressed` has the ids of the modules' objects that the values which travel refer to.
    """
    changes = list(changes)
    # An object that has become another class has set itself up on first use. That goes whole or not at all.
    whole = {each.place for each in changes if each.step == CLASS}
    chosen: list[Chosen] = []
    failed: list[Difference] = []
    for change in _candidates(changes, addressed, whole):
        try:
            contents = _look_into(change)
        except FAULTS:
            failed.append(change)
            continue
        is_meant = bookkeeping.is_users(change) or contents.has_notebook_code or contents.has_users_code
        is_needed = is_meant or id(change.place.value) in addressed or change.place in whole
        is_large = contents.size > _LARGEST_PRIVATE and not bookkeeping.is_offered(change)
        if is_needed or not (is_large or bookkeeping.needs_a_reason(change)):
            is_setting = is_meant or (change.place not in whole and bookkeeping.is_setting(change))
            chosen.append(
                Chosen(change, contents.ids, contents.has_notebook_code, is_setting, contents.packages)
            )
    for change in failed:
        chosen = [each for each in chosen if not _goes_with(each.change, change, whole)]
    told = (each for each in failed if bookkeeping.is_worth_a_word(each) or _is_in_an_input(each, addressed))
    refused = {str(each): _why_not(each) for each in told}
    return [*chosen, *_emptied_caches(changes, chosen)], refused


def _is_in_an_input(change: Difference, addressed: Container[int]) -> bool:
    """Tell whether it is a named entry in a table of an object that the job's code is given."""
    holder, step = change.place.parent, change.step
    is_named = type(step) is tuple and type(step[0]) is str
    return bool(is_named and holder and id(holder.value) in addressed and not isinstance(holder.value, type))


def _candidates(
    changes: list[Difference], addressed: Container[int], whole: set[Place]
) -> Iterator[Difference]:
    for found in changes:
        try:
            if bookkeeping.is_never_carried(found) or not (change := _without_machinery(found)):
                continue
            place = change.place
            is_input = id(place.value) in addressed and place.baseline[0] is None  # a container of the job's
            is_sure = bookkeeping.is_users(change) or is_input or place in whole
            if is_sure or (place.is_in_place() and not bookkeeping.is_cached(change)):
                yield change
        except FAULTS:  # an object of some library's answered our look with an error
            continue


def _without_machinery(change: Difference) -> Difference | None:
    if change.how == EXTEND:
        front, back = ([each for each in part if not is_machinery(each)] for part in change.value)
        return change._replace(value=(front, back)) if front or back else None
    if change.how == ITEMS and type(change.old) is list:
        return change._replace(value=tuple(each for each in change.value if not is_machinery(each)))
    return change


def _look_into(change: Difference) -> _Contents:
    """Raise if it cannot be pickled."""
    key = None if type(change.step) is not tuple else change.step[0]
    value = None if change.value is ABSENT else change.value
    if type(value) in ATOMS and type(key) in ATOMS:
        return _Contents(set(), False, False, 0)
    dump, pieces = in_memory((key, value), Refer.TO_ALL, reopens=True)
    pickler = dump.pickler
    homes = (owned.roots.get(name) for name in pickler.referred)
    has_users_code = any(root and root.origin is Origin.USER for root in homes)
    ids = {key for key, (_, each) in pickler.memo.copy().items() if _can_change(each)}
    packages = frozenset(extent.packages_in(pickler))
    dump.finish()
    size = sum(memoryview(piece).nbytes for piece in pieces)
    return _Contents(ids, any(map(_is_the_notebooks, pickler.definitions)), has_users_code, size, packages)


def _is_the_notebooks(definition: Any) -> bool:
    is_function = type(definition) is types.FunctionType
    return definition.__globals__ is main_namespace() if is_function else definition.__module__ == "__main__"


def _can_change(value: Any) -> bool:
    return kind_of(type(value)) in (Kind.DATA, Kind.OBJECT) and id(value) not in owned.places


def _goes_with(change: Difference, failed: Difference, whole: set[Place]) -> bool:
    """Tell whether a change stays with a failed one, as a flag must with the connection it stands for."""
    if change.place is not failed.place or type(failed.step) is not str:
        return False
    return change.place in whole or change.step in first_use.set_together(
        bookkeeping.homes_of(failed.place), failed.step
    )


def _why_not(change: Difference) -> str:
    return f"a {type_name(change.value) if change.how == SET else 'part of it'} cannot be pickled"


def _emptied_caches(changes: list[Difference], chosen: list[Chosen]) -> Iterator[Chosen]:
    """Yield changes that empty a cache on the other side too, where a changed object emptied it here."""
    owners = {each.change.place for each in chosen}
    emptied = dict.fromkeys(
        each.place for each in changes if each.how == DELETE and each.place.parent in owners
    )
    for place in emptied:
        if bookkeeping.is_named_a_cache(place) and isinstance(place.value, dict) and place not in owners:
            yield Chosen(Difference(place, ITEMS, None, ()), set(), False, False)
