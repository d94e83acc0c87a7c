"""Finds what this process has changed in the user's own modules, which a job imports afresh.

What the notebook visibly wrote goes to the job, and so does a constant that is no longer as in the source.
The rest is left to the job, where `DEVICE = pick()` may rightly come out otherwise, and where a flag must
not arrive without the connection that it stands for. If that has changed here, a warning says so.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.job_context.modules import edits, literals
from nbexec.job_context.modules.edits import Edits, Path
from nbexec.job_context.modules.module_spaces import ABSENT, MOST_BYTES, Place, Space, is_public
from nbexec.job_context.modules.origins import attributes
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import instances
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.kinds import FAULTS, Kind, shared_objects

_UNWATCHED = (Kind.CONSTANT, Kind.CLASS, Kind.FUNCTION, Kind.HOLDER)


class ModuleChange(NamedTuple):
    place: Place
    value: Any
    in_place: bool = False  # the object there was changed, not replaced
    after: tuple[str, ...] = ()  # the modules whose imports write to it too


class ModuleTracker:
    def __init__(self, source_of: Callable[[str], bytes]) -> None:
        self._source_of = source_of
        self._specs: dict[str, Any] = {}  # a reload makes a new one
        self._spaces: dict[str, list[Space]] = {}
        self._room = MOST_BYTES
        self._moved: set[Place] = set()  # all that were ever seen to change
        self.holders: dict[int, tuple[Any, list[Place]]] = {}  # of each object; the first place made it
        self.received: dict[Place, bool] = {}  # in a job: the changes that came with it, and `in_place`

    def note(self, local: Mapping[str, Any]) -> None:
        specs = {name: attributes(module).get("__spec__") for name, module in local.items()}
        for name in [name for name, spec in self._specs.items() if specs.get(name, ABSENT) is not spec]:
            self._forget(name)
        if not (new := [name for name in specs if name not in self._specs]):
            return
        for spaces in self._spaces.values():
            for space in spaces:
                space.news()  # what those imports did is no change
        for name in new:
            names, self._specs[name] = attributes(local[name]), specs[name]
            classes = {key: value for key, value in names.items() if _is_class_of(value, name)}
            self._spaces[name] = [Space(name, (), names)]
            self._spaces[name] += [Space(name, (key,), attributes(cls)) for key, cls in classes.items()]
            for space in self._spaces[name]:
                self._watch(space, local)

    def _forget(self, module: str) -> None:
        del self._spaces[module], self._specs[module]
        self._moved = {place for place in self._moved if place.module != module}
        for key, (_, places) in list(self.holders.items()):
            places[:] = [place for place in places if place.module != module]
            if not places:
                del self.holders[key]

    def _watch(self, space: Space, local: Mapping[str, Any]) -> None:
        of_the_process = {*shared_objects(), *map(id, (os.environ, sys.path, sys.argv, sys.modules))}
        for name, value in space.seen.items():
            with contextlib.suppress(*FAULTS):  # a metaclass can do anything
                cls = type(value)
                if name[:2] == "__" or kind_of(cls) in _UNWATCHED or id(value) in of_the_process:
                    continue
                if any("__get__" in vars(base) for base in cls.__mro__):
                    continue
                places = self.holders.setdefault(id(value), (value, []))[1]
                places.append(space.place(name))
                if len(places) == 1 and is_public(name) and not _may_be_lazy(cls, local):
                    self._room -= space.watch(name, self._room // 4)

    def changes(self) -> tuple[list[ModuleChange], list[Place]]:
        if not self._spaces and not self.received:
            return [], []
        news = {place for spaces in self._spaces.values() for space in spaces for place in space.news()}
        self._moved |= news
        main = edits.of_main()
        wanted = {**dict(self._constants()), **dict(self._asked(main.that_have_run)), **self.received}
        # What may have run only in jobs counts if it is the one explanation of a change here.
        if unexplained := [place for place in self._moved if not any(map(place.overlaps, wanted))]:
            maybe = self._asked(main.that_may_have_run())
            wanted.update(each for each in maybe if any(map(each[0].overlaps, unexplained)))
        found = sorted(self._read(dict(map(_replayable, wanted.items()))), key=_order)
        others = self._read({place: False for place in news if not any(map(place.overlaps, wanted))})
        return found, sorted((each.place for each in others if not _is_among(each, found)), key=str)

    def _read(self, places: Mapping[Place, bool]) -> Iterator[ModuleChange]:
        for place, in_place in places.items():
            with contextlib.suppress(*FAULTS):  # such as a store that never ran
                after = self._importers_that_write(place) if in_place else ()
                change = ModuleChange(place, place.value(), in_place, after)
                if not is_own_code(change, place.module):
                    yield change

    def named(self, changes: Iterable[ModuleChange]) -> dict[int, Place]:
        """Return, by id, the objects that a job finds in its own modules, since no change puts them there."""
        replaced = {change.place for change in changes if not change.in_place}
        found = {}
        for key, (value, places) in self.holders.items() if changes else ():
            for place in reversed(places):
                with contextlib.suppress(*FAULTS):
                    if place not in replaced and place.value() is value:
                        found[key] = place
        return found

    def _asked(self, main: Edits) -> Iterator[tuple[Place, bool]]:
        """Return what the notebook writes to, itself or by a statement that gives arguments to a function."""
        namespace = vars(sys.modules["__main__"])
        yield from self._places(main, namespace, None)
        for module, (space, *_) in self._spaces.items():
            for name in {path[-1] for path in main.calls if _may_be(path, namespace, space.names)}:
                function = edits.of_module(self._source_of(module))[1].get(name)
                if function and not any(_is_handle(each, space.names.get(each)) for each in function.names):
                    yield from self._places(function, space.names, module)
        for *path, method in main.methods:
            if found := self._locate(tuple(path), namespace):
                home = type(next(edits.along(tuple(path), namespace))).__module__ if len(path) == 1 else ""
                for module in {found.module, home} & self._spaces.keys() if found.path else ():
                    function = edits.of_module(self._source_of(module))[1].get(method) or Edits()
                    for written, in_place in _written(function):
                        if written[0] in ("self", "cls"):
                            yield Place(found.module, (*found.path, *written[1:])), in_place

    def _places(
        self, edited: Edits, names: Mapping[str, Any], module: str | None
    ) -> Iterator[tuple[Place, bool]]:
        for path, in_place in _written(edited):
            if len(path) == 1 and not in_place:  # declared global
                found = module and Place(module, ())
            else:
                found = self._locate(path if in_place else path[:-1], names)
            if found and (found.path or not in_place):
                yield Place(found.module, found.path if in_place else (*found.path, path[-1])), in_place

    def _locate(self, path: Path, names: Mapping[str, Any]) -> Place | None:
        found = None
        for length, at in enumerate(edits.along(path, names), 1):
            home = at.__module__ if issubclass(type(at), type) else attributes(at).get("__name__")
            if id(at) in self.holders:
                start = self.holders[id(at)][1][0]
            elif type(at) is types.ModuleType and home in self._spaces:
                start = Place(str(home), ())
            elif issubclass(type(at), type) and home in self._spaces:
                start = Place(str(home), tuple(at.__qualname__.split(".")))
            else:
                if issubclass(type(at), types.ModuleType):  # a library, reached through the user's module
                    found = None
                continue
            found = Place(start.module, (*start.path, *path[length:]))
        return found

    def _constants(self) -> Iterator[tuple[Place, bool]]:
        changed = {}
        for module, (space, *_) in self._spaces.items():
            for name, literal in literals.of(self._source_of(module)).items():
                live, place = space.names.get(name, literal), space.place(name)
                if literals.differs(live, literal) and not self._is_the_modules_doing(place, live):
                    changed[name] = live
                    yield place, False
        # A module that took the constant with `from config import LR` keeps the value that it took.
        for space, *_ in self._spaces.values():
            for name in changed.keys() & space.names.keys():
                own = re.search(rf"^{name} *[:=]".encode(), self._source_of(space.module), re.M)
                if (
                    not own
                    and space.names[name] is not changed[name]
                    and literals.is_literal(space.names[name])
                ):
                    yield space.place(name), False

    def _is_the_modules_doing(self, place: Place, live: Any) -> bool:
        """That is so if an import sets it, or if it is a flag that a function sets with something private."""
        writers = [f.names for f in edits.of_module(self._source_of(place.module))[1].values()]
        guards = live is True and any(place.path[0] in w and any(n[:1] == "_" for n in w) for w in writers)
        return guards or bool(self._importers_that_write(place))

    def _importers_that_write(self, place: Place) -> tuple[str, ...]:
        name, functions = place.path[0], edits.of_module(self._source_of(place.module))[1]
        writers = {each for each, function in functions.items() if name in function.names}
        words = [each.encode() for each in (name, *writers)]
        sources = {module: self._source_of(module) for module in self._spaces}
        at_import = {m: edits.of_module(s)[0] for m, s in sources.items() if any(word in s for word in words)}
        return tuple(m for m, top in at_import.items() if name in top.names or top.called & writers)


def _written(edited: Edits) -> Iterator[tuple[Path, bool]]:
    yield from ((path, False) for path in edited.stores)
    yield from ((path, True) for path in edited.changed)


def _may_be_lazy(cls: type, local: Mapping[str, Any]) -> bool:
    """Pickling may wake an object that loads on first use, such as a proxy."""
    homes = {getattr(getattr(cls, name, None), "__module__", None) for name in instances.PICKLING}
    return not local.keys().isdisjoint(homes) or any("__class__" in vars(base) for base in cls.__mro__[:-1])


def _may_be(path: Path, namespace: Mapping[str, Any], names: Mapping[str, Any]) -> bool:
    """A call may be of a function among `names` even with no such global, if a function imports it."""
    return path[-1] in names and [names[path[-1]], *edits.along(path, namespace)][-1] is names[path[-1]]


def _replayable(wanted: tuple[Place, bool]) -> tuple[Place, bool]:
    """A list's items move, and a property's setter must not run twice: their owner goes whole."""
    place, in_place = wanted
    with contextlib.suppress(*FAULTS):
        cls, step = type(place.owner()), place.path[-1]
        is_computed = isinstance(step, str) and type(getattr(cls, step, None)) is property
        if place.path[1:] and not in_place and (is_computed or issubclass(cls, list)):
            return Place(place.module, place.path[:-1]), True
    return wanted


def _order(change: ModuleChange) -> tuple[Any, ...]:
    """Owners come before their parts, and new items in the order that they have here."""
    path, position = change.place.path, 0
    if not isinstance(path[-1], str):
        with contextlib.suppress(*FAULTS):
            position = list(change.place.owner().keys()).index(path[-1][0])
    return len(path), position, str(change.place)


def _is_among(other: ModuleChange, changes: Iterable[ModuleChange]) -> bool:
    owner = other.place.owner()
    for change in changes:
        changed = change.value if change.in_place else change.place.owner()
        same_step = change.in_place or change.place.path[-1] == other.place.path[-1]
        if changed is other.value or (changed is owner and same_step):
            return True
    return False


def _is_handle(name: str, value: Any) -> bool:
    """A function that sets up a connection or the like has to do so in the job, flags and all."""
    return name[:1] == "_" and kind_of(type(value)) is Kind.OBJECT and not state_digest(value, MOST_BYTES)


def _is_class_of(value: Any, module: str) -> bool:
    return issubclass(type(value), type) and attributes(value).get("__module__") == module


def is_own_code(change: ModuleChange, home: str) -> bool:
    """Autoreload puts the module's own functions and classes in place. The job has those from the source."""
    code = change.value
    if type(code) in (property, classmethod, staticmethod):
        code = code.fget if type(code) is property else code.__func__
    with contextlib.suppress(*FAULTS):
        if callable(code) and code.__name__ == change.place.path[-1] and not is_of_the_notebook(code):
            return f"{getattr(code, '__module__', None) or home}.".startswith(f"{home}.")
    return False


def is_of_the_notebook(value: Any) -> bool:
    """`functools.wraps` gives a function another module's name."""
    if type(value) is types.FunctionType and value.__globals__ is vars(sys.modules["__main__"]):
        return True
    return kind_of(type(value)) in (Kind.FUNCTION, Kind.CLASS) and value.__module__ == "__main__"
