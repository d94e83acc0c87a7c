"""Gathers, at a submit, all that the job must do to its modules to have them as the kernel's are."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbexec.job_context import randomness
from nbexec.job_context.state import applying, earlier, extent, observing, packing, rule, selection
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.state.selection import Chosen
from nbexec.job_context.tracking.baseline import Extent
from nbexec.job_context.tracking.differences import Difference
from nbexec.job_context.tracking.tracker import tracker
from nbexec.objects.fingerprint import Fingerprint
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import find_unpicklable, owned
from nbexec.serialization.adapters import LIBRARIES, adapter_of, library_file
from nbexec.serialization.dumping import Dump
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.owned import ABSENT, Origin, Place, package_of
from nbexec.store import digest

_Addition = tuple[str, str]  # the module that it is made to, and a word that a job which needs it has
_SMALL_LEAF = 1 << 20


@dataclass
class Outgoing:
    extent: Extent = extent.PLAIN
    parcels: list[tuple[Any, ...]] = field(default_factory=list)
    additions: list[tuple[list[str], str]] = field(default_factory=list)  # see `applying.import_with`
    packages: list[str] | None = None  # that the job visibly uses, or None if its upstream jobs may bring any
    reaches_users: bool = False
    changes: list[Difference] = field(default_factory=list)
    kept: list[Difference] = field(default_factory=list)  # those that stay in the kernel
    unsent: dict[str, str] = field(default_factory=dict)  # by module of the user's: a large array in it
    attached: list[tuple[Any, ...]] = field(default_factory=list)  # those that go with the job's values
    ids: set[int] = field(default_factory=set)  # for a resident: of the objects in all the changes
    fingerprint: str = ""
    refused: dict[str, str] = field(default_factory=dict)  # why each of those that cannot go does not
    warnings: list[str] = field(default_factory=list)


def note_leaves() -> None:
    """Remember the first state of those that are sent only once they have changed."""
    for root in tracker.baselines.users_roots:
        if root not in tracker.sent.first_digests:
            leaves = observing.leaves_of([root])
            lazy = (each for each in leaves if root.name.startswith(owned.EVERYWHERE) or _draws(each))
            tracker.sent.first_digests[root] = {place: state_digest(place.value) for place in lazy}


def _draws(place: Place) -> bool:
    return adapter_of(type(place.value)).is_random_generator


def attach(
    dump: Dump,
    within: Extent,
    packages: Iterable[str],
    *,
    alone: bool,
    text: str = "",
    again: Iterable[Difference] = (),
    known: KnownState | None = None,
) -> Outgoing:
    """Gather a job's changes, and add to the `dump` of its values those that must be pickled with them.

    `packages` are those that the job visibly uses. A job that is not `alone` must not repeat others' numbers.
    `text` is its own code. `again` are changes that it will have made already, and that may have been
    undone here since. A resident is sent only what is not `known` there.
    """
    tracker.start()
    warnings = [] if within == extent.PLAIN else earlier.uncover()
    found = observing.since_import(within)
    if not found and within == extent.PLAIN and not (known and known.has_builtins):
        return Outgoing()
    sent = Outgoing(within, reaches_users=within is None and any(map(extent.may_be_users, packages)))
    sent.warnings += warnings
    leaves = _leaves(sent, known.leaves if known else (), alone=alone) if within is None else []
    chosen, refused, sent.kept = selection.choose([*_undone(again, found), *found], dump.pickler.addressed)
    needed = extent.of((package for each in chosen for package in each.packages), (), lambda word: False)
    if within is not None and (wider := extent.joined([within, needed])) != within:
        # As for a library's handler on a standard logger.
        return attach(dump, wider, packages, alone=alone, text=text, again=again, known=known)
    namespace = dump.pickler.namespace
    for each in [each for each in chosen if each.holds_notebook_code]:
        if culprit := next(find_unpicklable.find_with_globals({"it": each.change.value}, namespace), None):
            chosen.remove(each)
            refused[str(each.change)] = f"it needs {culprit}"
    objects = {
        *map(id, namespace.values()),
        *(dump.pickler.memo.copy() if any(e.ids for e in chosen) else ()),
    }
    going, unopened = [*chosen, *leaves], applying.unopened() if within is None else []
    if known:
        sent.ids = {key for each in going for key in each.ids}
        if with_code := [each.change.value for each in going if each.holds_notebook_code]:
            # The resident may have that code already, and still lack its globals.
            dump.pickler.needed |= dict.fromkeys(sorted(_globals_of(with_code, namespace)))
            dump.write_globals()
        going, unopened = known.news(going, found, within), known.new_parcels(unopened)
    together, apart = packing.divide(going, objects, with_users=sent.reaches_users)
    if together:
        sent.attached = [each.change.as_patch() for each in together]
        dump.attach(sent.attached).write_globals()
    sent.parcels = [*packing.parcels(apart), *unopened]
    sent.additions = _adding_modules(within, lambda word: word in text or dump.mentions(word))
    sent.changes = [each.change for each in chosen]
    if not known:
        sent.fingerprint = _fingerprint([each for each in (*chosen, *leaves) if each.is_setting], namespace)
    for label, why in (sent.refused | refused).items():
        if label not in tracker.sent.refused:
            tracker.sent.refused.add(label)
            sent.warnings.append(
                f"{label} was changed in this kernel, but {why}, so jobs have what {package_of(label)} "
                "itself sets. Make that change in a cell that starts with %%everywhere."
            )
    return sent


def _globals_of(values: list[Any], namespace: dict[str, Any]) -> set[str]:
    return {name for name in Reach(namespace, {}).add(values).names if is_sendable(name, namespace)}


def _undone(earlier: Iterable[Difference], found: list[Difference]) -> Iterable[Difference]:
    steps = [(each.place, each.step) for each in found]
    for change in earlier:
        if change.step is not None and (change.place, change.step) not in steps:
            now = owned.entry(owned.contents_of(change.place.value), change.step)
            yield change._replace(value=now, old=change.value)


def all_chosen() -> list[Chosen]:
    return [
        *selection.choose(observing.since_import(None))[0],
        *_leaves(Outgoing(reaches_users=True), (), alone=True),
    ]


def ids_in_modules() -> set[int]:
    """Return the ids of the objects that have been put into modules. Any code may get at those."""
    return {key for each in all_chosen() for key in each.ids}


def _leaves(sent: Outgoing, always: Container[Place], *, alone: bool) -> list[Chosen]:
    """Choose the arrays and the like of the user's modules, which the job's import may make differently.

    A job that does not visibly use those modules gets the small ones, since a pickle may lead it there.
    """
    note_leaves()
    leaves, found = observing.Leaves(), []
    for place in observing.leaves_of(tracker.baselines.users_roots):
        if not sent.reaches_users and not state_digest(place.value, _SMALL_LEAF >> 6):
            sent.unsent[place.root.name] = owned.spell(place.address)
            continue
        first = tracker.sent.first_digests[place.root]
        may_stay = place in first and place not in always and not (alone and _draws(place))
        if may_stay and state_digest(place.value) == first[place]:
            continue
        if change := leaves.as_it_is(place):
            found.append(change)
            if _draws(place) and sent.reaches_users and not alone:
                sent.warnings.append(randomness.copied_generator([str(change)]))
    for change in observing.copies_in(tracker.baselines.users_roots):
        if sent.reaches_users or state_digest(change.value, _SMALL_LEAF >> 6):
            found.append(change)
        else:
            sent.unsent[change.place.root.name] = str(change)
    chosen, refused, _ = selection.choose(found)
    sent.refused |= refused
    return chosen


def _fingerprint(chosen: list[Chosen], namespace: dict[str, Any]) -> str:
    whole = ""
    for change in sorted(
        (each.change for each in chosen), key=lambda each: (str(each).count("["), str(each))
    ):
        value = change.place.value if change.step is None and change.can_be_reset else change.value
        with contextlib.suppress(*FAULTS):  # it holds a lock or a log file
            content = "" if value is ABSENT else Fingerprint(namespace).add(value).digest()
            whole = digest(ascii((whole, str(change), content)).encode())
    return whole


def _adding_modules(within: Extent, mentions: Callable[[str], bool]) -> list[tuple[list[str], str]]:
    """Return the modules that a job must import for what they add to others, as `hvplot.pandas` does.

    Each comes after the modules that it adds to.
    """
    found = []
    for name, effects in list(tracker.imports.effects.items()):
        if name not in tracker.sent.additions or tracker.sent.additions[name][0] is not effects:
            tracker.sent.additions[name] = (
                effects,
                {each for change in effects for each in _additions(change, name)},
            )
        reached = (
            each
            for each in tracker.sent.additions[name][1]
            if within is None or package_of(each[0]) in within
        )
        if name in sys.modules and (
            targets := sorted({target for target, word in reached if mentions(word)})
        ):
            found.append((targets, name))
    if within is not None:
        return found
    for library in LIBRARIES:
        # What a package's modules do to each other in one import is part of their baselines.
        if library in sys.modules and (package := getattr(library_file(library), "SWITCHES", None)):
            found += [([library], name) for name in list(sys.modules) if name.startswith(f"{package}.")]
    return found


def _additions(change: Difference, importer: str) -> Iterator[_Addition]:
    root = change.place.root
    with contextlib.suppress(*FAULTS):
        if root.origin is Origin.USER or extent.may_be_users(package_of(importer)):
            yield from ((root.name, "") for _ in selection.choose([change])[0])
        elif root.origin is Origin.INSTALLED and change.sets and change.old is ABSENT and change.step:
            key = change.step if type(change.step) is str else change.step[0]
            is_public = type(key) is str and key[:1] != "_" and not isinstance(change.value, types.ModuleType)
            access = rule.InLibrary(change)
            if is_public and not rule.is_machinery(change.value) and not access.is_cache_entry:
                # A library may look up the importer's code by a name that the job never gives.
                is_own = (
                    not access.is_never_carried()
                    and type(change.step) is not str
                    and _home(change.value) == package_of(importer)
                )
                yield root.name, "" if is_own and root.package != package_of(importer) else key


def _home(value: Any) -> str:
    return package_of((value if isinstance(value, type | types.FunctionType) else type(value)).__module__)
