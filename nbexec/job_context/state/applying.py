"""Makes the other side's changes here, each as soon as its module has been imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nbexec.job_context.state import rule, setters
from nbexec.job_context.state.packing import Parcel
from nbexec.job_context.tracking import baseline, differences
from nbexec.job_context.tracking.differences import CLASS, EXTEND, RESET, Difference, sketch
from nbexec.job_context.tracking.tracker import tracker
from nbexec.migrations import module_changes
from nbexec.objects import patches
from nbexec.objects.clock import Clock
from nbexec.objects.patches import Patch
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.instances import has_only_attributes
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.owned import ABSENT, ENTRY, ITEMS, Place, Step, package_of

_LARGEST_FOLLOWED = 16 << 20
_CACHED = type(functools.cache(len))
#: For a job's change: the clock that it goes by, and the time of its submit. The kernel's changes have none.
When = tuple[Clock, int] | None


class _Waiting(NamedTuple):
    modules: Sequence[str]
    action: Callable[[], object]
    parcel: Parcel | None
    is_a_change: bool


def say(text: str) -> None:
    print(f"nbexec: {text}", file=sys.stderr, flush=True)


def once_imported(
    modules: Sequence[str],
    action: Callable[[], object],
    parcel: Parcel | None = None,
    *,
    is_a_change: bool = True,
) -> None:
    """Run an action once one of the modules is imported, and no import that it may need is under way."""
    if _is_there(modules):
        action()
        return
    tracker.received.waiting.append(_Waiting(modules, action, parcel, is_a_change))
    tracker.imports.awaited.update(modules)
    if _after_import not in tracker.imports.listeners:
        tracker.imports.listeners.insert(0, _after_import)


def _is_there(modules: Sequence[str]) -> bool:
    return any(name in sys.modules or name.startswith(owned.EVERYWHERE) for name in modules)


def _is_due(waiting: _Waiting, importing: set[str]) -> bool:
    """Tell whether it can run now. An old library may need a patch, such as `np.float`, to be imported."""
    if not importing:
        return _is_there(waiting.modules)
    is_whole = all(name in owned.roots and package_of(name) not in importing for name in waiting.modules)
    needs_them = waiting.parcel and any(name.encode() in waiting.parcel.data for name in importing)
    return waiting.is_a_change and is_whole and not needs_them


def _after_import(importer: str | None) -> None:
    waiting, importing = tracker.received.waiting, tracker.imports.under_way()
    while due := next((each for each in waiting if _is_due(each, importing)), None):
        waiting[:] = [each for each in waiting if each is not due]
        due.action()


def _make_again(importer: str | None) -> None:
    """Make again those of the kernel's changes that an import here has undone, as of a logger's level."""
    if not importer:
        undone = [
            tracker.received.made.get((each.place, each.step)) for each in tracker.imports.last_absorbed
        ]
        tracker.imports.last_absorbed.clear()
        for patch in filter(None, undone):
            _make(patch, None, is_setting=False)


def unopened() -> list[tuple[Any, ...]]:
    """Return the parcels for modules that this process has not imported. Its own jobs need them too."""
    return [tuple(each.parcel) for each in tracker.received.waiting if each.parcel]


def import_with(package: Sequence[str], module: str) -> None:
    """Have the import of any of these be followed by that of a module which adds to them."""

    def load() -> None:
        with contextlib.suppress(*FAULTS):  # whatever needs it will say so
            importlib.import_module(module)

    once_imported(package, load, is_a_change=False)


def as_patch(stored: Sequence[Any]) -> Patch:
    return Patch(*module_changes.upgrade(stored))


def _step_of(patch: Patch) -> Step | None:
    return patch.content[0] if patch.how in (ENTRY, RESET) else None


def label_of(patch: Patch) -> str:
    return differences.label(patch.target, _step_of(patch))


def apply(changes: Iterable[Sequence[Any]], parcels: Iterable[Sequence[Any]], when: When = None) -> None:
    """Make changes, and open parcels, each once its module is imported."""
    for parcel in map(Parcel._make, parcels):
        once_imported(parcel.modules, functools.partial(_open, parcel, when), parcel)
    for patch in map(as_patch, changes):
        once_imported([patch.target[0]], functools.partial(_make_paired, patch, when))


def _make_paired(patch: Patch, when: When) -> None:
    """Make a change whose objects are paired. One that takes no patch must go back to its module anew."""
    if (place := _make(patch, when, is_setting=True)) and patch.how == ENTRY:
        step, *values = patch.content
        for value in values:
            if kind_of(type(value)) is Kind.OBJECT and not has_only_attributes(type(value)):
                follow(Difference(place, ENTRY, step, value, value))


def apply_attached(attached: Iterable[Iterable[Sequence[Any]]]) -> None:
    """Make the kernel's changes that were pickled with a job's values."""
    apply([change for part in attached for change in part], ())


def undo(others: Iterable[Difference]) -> set[str]:
    """Undo the kernel's changes and these `others`, and drop those that wait. Return the modules' names."""
    received = tracker.received
    changes = [Difference(place, each.how, step, None) for (place, step), each in received.made.items()]
    undone = set()
    for each in (*changes, *others):
        place = each.place
        is_current = owned.places.get(id(place.value)) is place  # else its module has been reloaded since
        if each.can_be_reset and is_current and not rule.adder_of(place.address):
            with contextlib.suppress(*FAULTS):
                _reset(place, each.step)
            undone.add(place.root.name)
    for known in (received.made, received.waiting, received.brought or {}):
        known.clear()
    return undone


def _open(parcel: Parcel, when: When) -> None:
    stored, pieces = pickle.loads(parcel.data)
    loader = Loader(MemoryBlobs(pieces), main_namespace())
    refused: dict[str, list[str]] = {}
    for patch in map(as_patch, loader.load(stored, tolerant=True)):
        step = _step_of(patch)
        if patch.target[0] == "copyreg" and loader.broken.inside(step, 8):
            continue  # it says how to pickle a class that does not exist here
        is_whole = not loader.broken.inside(step, 8)
        is_setting = label_of(patch) in parcel.settings if is_whole else bool(parcel.settings)
        if why := loader.broken.inside(patch.content, 8):
            refused.setdefault(why, []).extend([label_of(patch)] * is_setting)
        elif (place := _make(patch, when, is_setting=is_setting)) and is_setting and patch.how == ENTRY:
            for value in patch.content[1:]:
                follow(Difference(place, ENTRY, step, value, value))
    for why, labels in refused.items():
        _refuse(labels, why)


def follow(change: Difference) -> None:
    """Watch for changes within the object that this change has put into a module."""
    brought = tracker.received.brought
    if brought is not None and type(change.value) not in ATOMS and id(change.value) not in owned.places:
        adapter: Any = adapter_of(type(change.value))
        position = adapter.state(change.value) if adapter.is_random_generator else None
        brought[change.place, change.step] = change, state_digest(change.value, _LARGEST_FOLLOWED), position


def rewind_generators() -> None:
    """Put the generators that changes have brought back as they came, since loading an input may draw."""
    for change, digest, position in (tracker.received.brought or {}).values():
        if position is not None and state_digest(change.value) != digest:
            adapter_of(type(change.value)).set_state(change.value, position)  # type: ignore[attr-defined]


def _refuse(labels: Sequence[str], why: str) -> None:
    if labels:
        more = f", and {len(labels) - 1} more like it," if labels[1:] else ""
        say(f"The change to {labels[0]}{more} cannot be made here ({why}). Make it under %%everywhere.")


def _make(patch: Patch, when: When, *, is_setting: bool) -> Place | None:
    if patch.target[0] in owned.failed_roots:
        return None
    try:
        if (target := owned.find(patch.target)) is None and not owned.is_users(patch.target[0]):
            return None  # the library makes that object on first use
        tracker.baselines.add_loggers(lambda name: False)  # finding one may have made it
        if when and not _stands(patch, target, *when):
            return None
        place = owned.places.get(id(target))
        starts = _starts_of(place) if place and not place.is_leaf else []
        before = baseline.read(place) if place and starts else None
        _write(patch, target, place, onto_baseline=not when)
    except FAULTS as error:
        _refuse([label_of(patch)] * is_setting, f"{type(error).__name__}: {error}")
        return None
    if place and not place.parent and type(step := _step_of(patch)) is str and is_setting:
        _clear_caches(place, step)
    if place and not when:
        tracker.received.made[place, _step_of(patch)] = patch
        if _make_again not in tracker.imports.listeners:
            tracker.imports.listeners.insert(0, _make_again)
    if place and before:
        made = list(differences.between(place, before, now := baseline.read(place)))
        for start in starts:
            _add_to_start(start, made, now)
    return place


def _clear_caches(module: Place, name: str) -> None:
    """Empty those of a module's `functools` caches that the setters of this name empty."""
    names = owned.namespace_of(module.value)
    if caches := {key for key, each in list(names.items()) if type(each) is _CACHED}:
        for key in caches & setters.set_together(module, name):
            names[key].cache_clear()


def _starts_of(place: Place) -> list[owned.Contents]:
    """Return what it held before the cell and the import that are under way. A patch is not their doing."""
    starts = []
    if tracker.received.is_watched:
        place.start = place.start or baseline.copy(place.baseline)
        starts.append(place.start)
    if (before := tracker.imports.before_this_import()) is not None:
        starts.append(before.setdefault(place, baseline.copy(place.baseline)))
    return starts


def _stands(patch: Patch, target: Any, clock: Clock, time: int) -> bool:
    if (step := _step_of(patch)) is None or step == CLASS:
        return True
    now, after = owned.entry(owned.contents_of(target), step), (*patch.content, ABSENT)[1]
    return clock.admit(f"<{label_of(patch)}>", time, patch.before, sketch(now), sketch(after))


def _add_to_start(start: owned.Contents, changes: Iterable[Difference], now: owned.Contents) -> None:
    for each in changes:
        if each.step == CLASS:
            each.place.cls = each.value
        elif each.step is None:
            start[1].clear()
            (start[1].extend if type(start[1]) is list else start[1].update)(now[1])
        else:
            owned.set_entry(start, each.step, each.value)


def _write(patch: Patch, target: Any, place: Place | None, *, onto_baseline: bool) -> None:
    """Apply a patch. With `onto_baseline`, a list's new items replace others that it gained since import."""
    how, content = patch.how, patch.content
    if how == RESET:
        if place:
            _reset(place, content[0])
    elif how == EXTEND:
        middle = place.baseline[1] if place and onto_baseline else owned.contents_of(target)[1]
        known = {id(each) for each in middle if isinstance(each, type)}
        front, back = ([each for each in part if id(each) not in known] for part in content)
        patches.apply_one(target, ITEMS, (*front, *middle, *back))
    elif how == ENTRY and content[1:] and (add := rule.adder_of(patch.target)):
        add(content[0][0], content[1])
    elif refused := patches.apply([patch._replace(target=target)]):
        if not (place and place.parent and place.is_leaf and type(content) is type(target)):
            raise refused[0][1]
        patches.set_entry(place.parent.value, place.step, content)  # an array of another shape


def _reset(place: Place, step: Step | None) -> None:
    if step is None:
        items = place.baseline[1]
        patches.apply_one(
            place.value, ITEMS, tuple(items.items() if isinstance(place.value, dict) else items)
        )
    elif step != CLASS:
        patches.set_entry(place.value, step, owned.entry(place.baseline, step))
