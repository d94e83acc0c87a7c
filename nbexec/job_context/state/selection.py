"""Chooses the changes that travel: it looks into each new value by pickling it, and asks the `rule`."""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from nbexec.job_context.state import extent, rule, setters
from nbexec.job_context.state.rule import Content, InLibrary, is_machinery
from nbexec.job_context.tracking.differences import CLASS, EXTEND, UNPATCHABLE, Difference
from nbexec.serialization import owned
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.dumping import in_memory
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, type_name
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.owned import ABSENT, ENTRY, ITEMS, Origin, Place
from nbexec.serialization.references import Refer

_LARGEST_PRIVATE = 4 << 20
_MERE_HOLDERS = (functools.partial, types.SimpleNamespace, contextvars.ContextVar)


class Chosen(NamedTuple):
    change: Difference
    ids: set[int]  # of the objects in its value
    holds_notebook_code: bool
    is_setting: bool  # the user means it, so it counts in a cache key, and a clash over it is told
    packages: frozenset[str] = frozenset()  # that loading it imports


class Selection(NamedTuple):
    chosen: list[Chosen]
    refused: dict[str, str]  # why each of those that should travel cannot
    kept: list[Difference]  # these stay in their process


class _Value(NamedTuple):
    content: Content
    ids: set[int]
    has_notebook_code: bool = False
    size: int = 0
    packages: frozenset[str] = frozenset()


def choose(changes: Iterable[Difference], addressed: Container[int] = ()) -> Selection:
    """Sort these changes. `addressed` has the ids of the modules' objects that the job's values refer to."""
    changes = [*filter(None, map(_real, changes))]
    # An object that has become another class has set itself up on first use. That goes whole or not at all.
    whole = {each.place for each in changes if each.step == CLASS}
    variables = (
        {id(each) for name, each in main_namespace().items() if str(name)[:1] != "_"} if changes else ()
    )
    found, failed = Selection([], {}, []), []
    for change in changes:
        try:
            if rule.is_users(change):
                chosen = _of_the_user(change, found.refused)
            else:
                chosen = _of_a_library(change, addressed, whole, variables)
        except FAULTS:
            failed.append(change)
            chosen = None
        if chosen:
            found.chosen.append(chosen)
        else:
            found.kept.append(change)
    for change in failed:
        if _is_worth_a_word(change, addressed):
            what = type_name(change.value) if change.sets else "part of it"
            found.refused[str(change)] = f"a {what} cannot be pickled"
        for each in [each for each in found.chosen if _goes_with(each.change, change, whole)]:
            found.chosen.remove(each)
            found.kept.append(each.change)
            if str(change) in found.refused:
                found.refused[str(change)] += f", and {each.change} goes with it"
    found.chosen.extend(_emptied_caches(found))
    return found


def _real(change: Difference) -> Difference | None:
    """Return a change without what Python, IPython and nbexec have done, if anything is left."""
    try:
        if rule.is_incidental(change):
            return None
        if rule.is_users(change):
            return change
        if change.place.root.origin < Origin.INSTALLED and InLibrary(change).is_never_carried():
            return None
        if change.how == EXTEND:
            front, back = ([each for each in part if not is_machinery(each)] for part in change.value)
            return change._replace(value=(front, back)) if front or back else None
        if change.how == ITEMS and type(change.old) is list:
            return change._replace(value=tuple(each for each in change.value if not is_machinery(each)))
    except FAULTS:  # an object of some library's answered our look with an error
        return change
    return change


def _of_the_user(change: Difference, refused: dict[str, str]) -> Chosen | None:
    if change.how == UNPATCHABLE:
        refused[str(change)] = f"a {type_name(change.place.value)} cannot be updated in place"
        return None
    if handle := rule.handle_around(change):
        steps = (*change.place.path[handle.depth :], change.step)
        if rule.is_standard(handle.value) and all(map(rule.is_public_step, steps)) and _is_users_own(handle):
            refused[owned.spell(handle.address)] = f"a {type_name(handle.value)} belongs to its process"
        return None
    value = _look_into(change)
    return Chosen(change, value.ids, value.has_notebook_code, True, value.packages)


def _is_users_own(place: Place) -> bool:
    """Tell whether no library's object lies between it and its module."""
    return not any(map(rule.is_a_librarys, [*place.lineage()][1:-1]))


def _of_a_library(
    change: Difference, addressed: Container[int], whole: set[Place], variables: Container[int]
) -> Chosen | None:
    place, access = change.place, InLibrary(change)
    is_input = id(place.value) in addressed  # the job's own code is given this object
    is_sure = place in whole or (is_input and place.baseline[0] is None)
    if access.is_never_carried() or not (is_sure or place.is_in_place()):
        return None
    if not is_sure and access.is_cache_entry:  # it may be large, so it is not even pickled
        return None
    value = _look_into(change)
    content = Content.USERS if id(change.value) in variables and value.ids else value.content
    is_large = value.size > _LARGEST_PRIVATE and content < Content.USERS and not access.is_offered
    if not (is_sure or (is_input and not access.is_filled) or (access.travels(content) and not is_large)):
        return None
    is_setting = content is Content.USERS or (place not in whole and access.is_setting())
    return Chosen(change, value.ids, value.has_notebook_code, is_setting, value.packages)


def _is_worth_a_word(change: Difference, addressed: Container[int]) -> bool:
    if rule.is_users(change):
        return True
    holder, step = change.place.parent, change.step
    is_named = type(step) is tuple and type(step[0]) is str
    if is_named and holder and id(holder.value) in addressed and not isinstance(holder.value, type):
        return True  # it is an entry in a table of an object that the job's code is given
    try:
        return InLibrary(change).is_worth_a_word()
    except FAULTS:
        return False


def _look_into(change: Difference) -> _Value:
    """Raise if it cannot be pickled."""
    key = None if type(change.step) is not tuple else change.step[0]
    value = None if change.value is ABSENT else change.value
    if type(value) in ATOMS and type(key) in ATOMS:
        return _Value(Content.PLAIN, set())
    dump, pieces = in_memory((key, value), Refer.TO_ALL, reopens=True)
    pickler = dump.pickler
    has_notebook_code = any(map(_is_the_notebooks, pickler.definitions))
    content = (
        Content.USERS if has_notebook_code or any(map(owned.is_users, pickler.referred)) else Content.PLAIN
    )
    classes = [cls for cls, adapter, _ in pickler.types.values() if adapter.kind is Kind.OBJECT]
    if content is Content.PLAIN and any(cls not in _MERE_HOLDERS for cls in classes):
        is_live = pickler.sink.has_left_handles or any(cls.__module__ == "_thread" for cls in classes)
        content = Content.LIVE if is_live else Content.BUILT
    ids = {key for key, (_, each) in pickler.memo.copy().items() if _can_change(each)}
    packages = frozenset(extent.packages_in(pickler))
    dump.finish()
    return _Value(content, ids, has_notebook_code, sum(memoryview(each).nbytes for each in pieces), packages)


def _is_the_notebooks(definition: Any) -> bool:
    is_function = type(definition) is types.FunctionType
    return definition.__globals__ is main_namespace() if is_function else definition.__module__ == "__main__"


def _can_change(value: Any) -> bool:
    return kind_of(type(value)) in (Kind.DATA, Kind.OBJECT) and id(value) not in owned.places


def _goes_with(change: Difference, failed: Difference, whole: set[Place]) -> bool:
    """Tell whether a change stays with a failed one, as a flag must with the connection it stands for."""
    if change.place is not failed.place or type(failed.step) is not str:
        return False
    if change.place in whole:
        return True
    return type(change.value) in (bool, int) and change.step in setters.set_together(
        failed.place, failed.step
    )


def _emptied_caches(found: Selection) -> Iterator[Chosen]:
    """Yield changes that empty a cache on the other side too, where a changed object emptied it here."""
    owners = {each.change.place for each in found.chosen}
    removals = (each for each in found.kept if each.how == ENTRY and not each.sets)
    emptied = {
        each.place: each for each in removals if each.place.parent in owners and each.place not in owners
    }
    for place, change in emptied.items():
        if isinstance(place.value, dict) and not rule.is_users(change) and InLibrary(change).is_filled:
            yield Chosen(Difference(place, ITEMS, None, ()), set(), False, False)
