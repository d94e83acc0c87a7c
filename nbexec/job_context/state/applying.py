"""Makes the other side's changes here, each as soon as its module has been imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbexec.job_context.state import baseline, differences, imports, writing
from nbexec.job_context.state.differences import CLASS, DELETE, PATCH, REGISTER, RESET, SET, Difference
from nbexec.job_context.state.packing import Change, Parcel
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import owned
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace

_LARGEST_FOLLOWED = 16 << 20
_waiting: list[tuple[Sequence[str], Callable[[], object], Parcel | None]] = []
_made: dict[tuple[owned.Place, owned.Step | None], Change] = {}  # the kernel's
_last_set: dict[str, tuple[int, str]] = {}  # the time of the job that set each last, and a sketch
#: In a job whose cell has begun: what is written is no change of the cell's.
is_watched = False
#: In a job: the objects that parcels brought, with a digest. The cell may change them in place.
brought: dict[tuple[owned.Place, owned.Step | None], tuple[Difference, Any]] | None = None


def say(text: str) -> None:
    print(f"nbexec: {text}", file=sys.stderr, flush=True)


def once_imported(modules: Sequence[str], action: Callable[[], object], parcel: Parcel | None = None) -> None:
    """Run an action once one of the modules is imported and no import is under way, so it can import any."""
    if _is_there(modules):
        action()
        return
    _waiting.append((modules, action, parcel))
    if _after_import not in imports.listeners:
        imports.listeners.insert(0, _after_import)


def _is_there(modules: Sequence[str]) -> bool:
    return any(name in sys.modules or name.startswith(owned.EVERYWHERE) for name in modules)


def _after_import(importer: str | None) -> None:
    while not importer and (due := next((each for each in _waiting if _is_there(each[0])), None)):
        _waiting[:] = [each for each in _waiting if each is not due]
        due[1]()


def _make_again(importer: str | None) -> None:
    """Make again those of the kernel's changes that an import here has undone, as of a logger's level."""
    if not importer:
        undone = [_made.get((each.place, each.step)) for each in imports.last_absorbed]
        imports.last_absorbed.clear()
        for change in filter(None, undone):
            _make(change, None)


def unopened() -> list[tuple[Any, ...]]:
    """Return the parcels for modules that this process has not imported. Its own jobs need them too."""
    return [tuple(parcel) for _, _, parcel in _waiting if parcel]


def import_with(package: Sequence[str], module: str) -> None:
    """Have the import of any of these be followed by that of a module which adds to them."""

    def load() -> None:
        with contextlib.suppress(*FAULTS):  # whatever needs it will say so
            importlib.import_module(module)

    once_imported(package, load)


def apply(
    changes: Iterable[Sequence[Any]], parcels: Iterable[Sequence[Any]], time: int | None = None
) -> None:
    """Make changes, and open parcels, each once its module is imported.

    With no `time`, they are the kernel's, and hold. A job's give way to what was set after its submit.
    """
    for parcel in map(Parcel._make, parcels):
        once_imported(parcel.modules, functools.partial(_open, parcel, time), parcel)
    for change in map(Change._make, changes):
        once_imported([change.module], functools.partial(_make, change, time))


def apply_attached(attached: Iterable[Iterable[Sequence[Any]]]) -> None:
    """Make the kernel's changes that were pickled with a job's values."""
    apply([change for part in attached for change in part], ())


def undo(others: Iterable[Difference]) -> set[str]:
    """Undo the kernel's changes and these `others`, and drop those that wait. Return the modules' names."""
    changes = [Difference(place, each.how, step, None) for (place, step), each in _made.items()]
    undone = set()
    for each in (*changes, *others):
        place = each.place
        if each.how in (PATCH, REGISTER, RESET) or writing.adder_of(place.address):
            continue
        if owned.places.get(id(place.value)) is place:  # else its module has been reloaded since
            with contextlib.suppress(*FAULTS):
                writing.reset(place, each.step)
            undone.add(place.root.name)
    for known in (_made, _waiting, brought or {}):
        known.clear()
    return undone


def _open(parcel: Parcel, time: int | None) -> None:
    stored, pieces = pickle.loads(parcel.data)
    loader = Loader(MemoryBlobs(pieces), main_namespace())
    refused: dict[str, list[Change]] = {}
    for change in map(Change._make, loader.load(stored, tolerant=True)):
        if change.module == "copyreg" and loader.broken.inside(change.step, 8):
            continue  # it says how to pickle a class that does not exist here
        if why := loader.broken.inside((change.step, change.value), 8):
            refused.setdefault(why, []).append(change)
        elif (place := _make(change, time)) and change.how == SET and change.is_setting:
            follow(Difference(place, SET, change.step, change.value, change.value))
    for why, changes in refused.items():
        _refuse(changes, why)


def follow(change: Difference) -> None:
    """Watch for changes within the object that this change has put into a module."""
    if brought is not None and type(change.value) not in ATOMS and id(change.value) not in owned.places:
        brought[change.place, change.step] = change, state_digest(change.value, _LARGEST_FOLLOWED)


def label_of(change: Change) -> str:
    return owned.spell((change.module, change.path if change.step is None else (*change.path, change.step)))


def _refuse(changes: Iterable[Change], why: str) -> None:
    if labels := [label_of(change) for change in changes if change.is_setting]:
        more = f", and {len(labels) - 1} more like it," if labels[1:] else ""
        say(f"The change to {labels[0]}{more} cannot be made here ({why}). Make it under %%everywhere.")


def _make(change: Change, time: int | None) -> owned.Place | None:
    try:
        target = owned.find((change.module, change.path))
        baseline.add_loggers(lambda name: False)  # finding one may have made it
        if time is not None and not _stands(change, target, time):
            return None
        place = owned.places.get(id(target))
        before = baseline.read(place) if place and is_watched else None
        _write(change, target, place, onto_baseline=time is None)
    except FAULTS as error:
        _refuse([change], f"{type(error).__name__}: {error}")
        return None
    if place and time is None:
        _made[place, change.step] = change
        if _make_again not in imports.listeners:
            imports.listeners.insert(0, _make_again)
    if place and before and not place.is_leaf:
        start = place.start = place.start or baseline.copy(place.baseline)
        _follow(start, differences.between(place, before, now := baseline.read(place)), now)
    return place


def _follow(start: owned.Contents, changes: Iterable[Difference], now: owned.Contents) -> None:
    for each in list(changes):
        if each.step == CLASS:
            each.place.cls = each.value
        elif each.step is None:
            start[1].clear()
            (start[1].extend if type(start[1]) is list else start[1].update)(now[1])
        else:
            owned.set_entry(start, each.step, each.value)


def _write(change: Change, target: Any, place: owned.Place | None, *, onto_baseline: bool) -> None:
    if change.how == RESET:
        if place:
            writing.reset(place, change.step)
        return
    if change.how == SET and change.step and (add := writing.adder_of((change.module, change.path))):
        add(change.step[0], change.value)
        return
    try:
        writing.write(target, change.how, change.step, change.value, onto_baseline=onto_baseline)
    except FAULTS:
        whole = change.how == PATCH and type(change.value[1]) is type(target)  # an array of another shape
        if not (whole and place and place.parent):
            raise
        writing.write(place.parent.value, SET, place.step, change.value[1])


def _stands(change: Change, target: Any, time: int) -> bool:
    """Tell whether a job's change is to be made. A later write wins, as it does for a variable."""
    if change.step in (None, CLASS):
        return True
    assert change.step
    label, now = label_of(change), writing.sketch(owned.entry(owned.contents_of(target), change.step))
    last_time, last = _last_set.get(label, (0, None))
    if last_time > time if last == now else now != change.old:
        return False
    _last_set[label] = time, writing.sketch(owned.ABSENT if change.how == DELETE else change.value)
    return True
