"""Notes what the objects of each module hold once it is imported, and finds those that hold something else.

With PyTorch and Transformers there are some 44,000 such objects. So they are compared in batches: one call
lists all that a batch holds, and the list's bytes are compared. Only a batch that differs is looked into.
"""

from __future__ import annotations

import contextvars
import itertools
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from nbexec.job_context.tracking import origins, walking
from nbexec.serialization import owned
from nbexec.serialization.object_pairs import collector_paused
from nbexec.serialization.owned import Contents, Origin, Place, Root, Step
from nbexec.system import private_names

_BATCH = 400
#: The packages to look at, as in `Root.package`. None means all.
Extent = frozenset[str] | None


def _holders(place: Place) -> list[Any]:
    value = place.value
    if type(value) is types.FunctionType and value.__code__ is owned.DISPATCHER:
        return private_names.referents(vars(value)["registry"])
    names = None if place.baseline[0] is None else owned.namespace_of(value)
    if issubclass(type(value), type):
        return private_names.referents(names)
    return [value] if names is None else [value, names]


class _Batch:
    def __init__(self, places: list[Place]) -> None:
        self.package = places[0].root.package
        self.places: list[Place] = []
        self._holders: list[Any] = []
        self.add(places)

    def add(self, places: list[Place]) -> None:
        self.places += places
        self._holders += [holder for place in places for holder in _holders(place)]
        self._addresses = self._read()

    def _read(self) -> bytes:
        return private_names.addresses_in(private_names.referents(*self._holders))

    def differs(self) -> bool:
        return self._read() != self._addresses


def _identical(old: Any, new: Any) -> bool:
    if old is None or new is None:
        return old is new
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return type(old) is list or all(map(operator.is_, old.values(), new.values()))


def same(old: Contents, new: Contents) -> bool:
    return _identical(old[0], new[0]) and _identical(old[1], new[1])


def copy(contents: Contents) -> Contents:
    attributes, items = contents
    return None if attributes is None else attributes.copy(), None if items is None else items.copy()


def read(place: Place) -> Contents:
    try:
        return owned.contents_of(place.value)
    except Exception:  # another thread is changing it, or a key no longer hashes
        return place.baseline


class Baselines:
    """Fills the tables of `owned`, and compares each place there with its baseline."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clock = itertools.count(1)
        #: The user's own modules, and their `%%everywhere` cells.
        self.users_roots: list[Root] = []
        self.libraries_leaves: list[Place] = []  # such as random generators
        self._batches: list[_Batch] = []
        self._polled: dict[int, Place] = {}  # those that have changed, and those that a batch would not show
        self._loggers: set[str] = set()
        self._placeholders: set[str] = set()  # names that only stand above other loggers so far

    def changed(self, extent: Extent = None) -> dict[Place, Contents]:
        """Return what each object holds now, if that differs from its baseline or from a job's start."""
        with self.lock, collector_paused():
            self._add_loggers(lambda name: False)
            now = next(self.clock)
            for batch in [each for each in self._batches if extent is None or each.package in extent]:
                self._look_at(batch)
            found = {}
            context = contextvars.copy_context()
            for place in self._polled.values():
                if type(place.value) is contextvars.ContextVar and not (
                    place.value in context or place.baseline[0] or place.start or place.changed_at
                ):
                    continue  # a library may have a thousand that are never set
                if extent is None or place.root.package in extent:
                    contents = read(place)
                    if place.start or place.changed_at or not same(place.baseline, contents):
                        found[place], place.changed_at = contents, place.changed_at or now
            return found

    def touch(self, interrupted: Callable[[], object]) -> None:
        """Look at every batch while a fork is idle, since its first look copies every page that it sees."""
        for batch in itertools.takewhile(lambda _: not interrupted(), self._batches[:]):
            self._look_at(batch)

    def _look_at(self, batch: _Batch) -> None:
        """Have those of its objects that have changed polled from now on."""
        if batch.differs():
            self._batches.remove(batch)
            self._watch(batch.places)

    def _watch(self, places: Iterable[Place], *, fresh: bool = False) -> None:
        quiet: dict[str, list[Place]] = {}
        for place in places:
            if place.is_leaf or type(place.value) is tuple or owned.places.get(id(place.value)) is not place:
                continue
            per_thread = issubclass(type(place.value), walking.PER_THREAD)
            if (
                per_thread
                or place.root.origin is Origin.USER
                or not (fresh or same(place.baseline, read(place)))
            ):
                self._polled[id(place.value)] = place
            else:
                quiet.setdefault(place.root.package, []).append(place)
        for package, group in quiet.items():
            # Most modules are small, and each batch costs a few calls.
            last = next((each for each in reversed(self._batches[-20:]) if each.package == package), None)
            if last and len(last.places) < _BATCH // 2 and not last.differs():
                last.add(group[: _BATCH // 2])
                del group[: _BATCH // 2]
            self._batches.extend(_Batch(group[at : at + _BATCH]) for at in range(0, len(group), _BATCH))

    def forget(self, root: Root) -> None:
        """Stop watching a root and sending its objects as addresses. Those can still be followed."""
        with self.lock:
            self.users_roots[:] = [each for each in self.users_roots if each is not root]
            for place in root.places:
                self.disown(place)

    def disown(self, place: Place) -> None:
        with self.lock:
            if owned.places.get(id(place.value)) is place:
                del owned.places[id(place.value)]
                self._polled.pop(id(place.value), None)

    def add(self, modules: Iterable[tuple[Root, Any]]) -> None:
        """Take the baseline of these. They are walked side by side, so each object gets its shortest path."""
        with self.lock, collector_paused():
            level = []
            for root, module in modules:
                if old := owned.roots.get(root.name):
                    self.forget(old)
                if id(module) not in owned.places and owned.namespace_of(module) is not None:
                    owned.roots[root.name] = root
                    if root.origin is Origin.USER:
                        self.users_roots.append(root)
                    level.append(self._place(module, root, None, "", owned.contents_of(module)))
            self._grow(level)

    def _place(self, value: Any, root: Root, parent: Place | None, step: Step, contents: Contents) -> Place:
        place = owned.places[id(value)] = Place(value, root, parent, step, contents)
        root.places.append(place)
        if place.is_leaf and place.is_named and root.origin is Origin.INSTALLED:
            self.libraries_leaves.append(place)
        return place

    def _grow(self, level: list[Place]) -> None:
        new = []
        while level:
            new += level
            level = [child for place in level for child in self._children(place)]
        self._watch(new, fresh=True)

    def _children(self, parent: Place) -> list[Place]:
        root, found = parent.root, []
        for step, value, held in walking.children(parent):
            if held is not None:
                found.append(self._place(value, root, parent, step, held))
            elif not any(
                each.value is value and each.parent is parent for each in root.copied if each.step == step
            ):
                root.copied.append(Place(value, root, parent, step, (None, None)))
        return found

    def add_loggers(self, is_an_imports: Callable[[str], bool]) -> None:
        """Take the baseline of new loggers: as they are now if an import has set them up, and else blank."""
        with self.lock:
            self._add_loggers(is_an_imports)

    def _add_loggers(self, is_an_imports: Callable[[str], bool]) -> None:
        if not (root := owned.roots.get("logging")):
            return
        top = root.places[0].value.root
        named = top.manager.loggerDict
        if len(named) + 1 == len(self._loggers) and not any(
            owned.is_logger(named.get(n)) for n in self._placeholders
        ):
            return
        for name, logger in [("root", top), *named.items()]:
            self._loggers.add(name)
            (self._placeholders.discard if owned.is_logger(logger) else self._placeholders.add)(name)
            if id(logger) in owned.places or name in self._placeholders or origins.is_machinery(name):
                continue
            place = self._place(logger, root, None, ("logger", name), owned.contents_of(logger))
            lists = self._children(place)
            if is_as_imported := logger is not top and is_an_imports(name):
                self._grow(lists)
            else:
                place.baseline[0].update(level=30 * (logger is top), propagate=True, disabled=False)  # type: ignore[union-attr]
                for each in lists:
                    each.baseline = None, []
            self._watch([place] if is_as_imported else [place, *lists])

    def absorb(self, place: Place, step: Step | None, value: Any) -> None:
        """Make one entry part of the baseline, or with no step all of a list's items."""
        if step == "__class__":
            place.cls = value
            return
        with self.lock:
            for contents in filter(None, (place.baseline, place.start)):
                if step is None:
                    contents[1][:] = value
                else:
                    owned.set_entry(contents, step, value)

    def poll(self, place: Place) -> None:
        """Have each look read this object, whose baseline has been edited to differ from what it holds."""
        with self.lock:
            if owned.places.get(id(place.value)) is place:
                self._polled[id(place.value)] = place

    def watch_again(self, places: Iterable[Place]) -> None:
        """Watch the objects that these hold after `absorb`, and stop polling those that are as at import."""
        with self.lock, collector_paused():
            for place in places:
                children = self._children(place)
                for child in children:
                    child.is_named = False  # a job that lacks the later import lacks this
                self._grow(children)
            calm = [
                p for p in places if not p.start and id(p.value) in self._polled and same(p.baseline, read(p))
            ]
            for place in calm:
                place.changed_at = 0
                del self._polled[id(place.value)]
            self._watch(calm, fresh=True)
