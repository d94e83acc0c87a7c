"""Finds what this process has changed in the user's own modules, which a job imports afresh.

What the notebook visibly wrote goes to the job, and so does a constant that is no longer as in the source.
The rest is left to the job, where `DEVICE = pick()` may rightly come out otherwise, and where a flag must
not arrive without the connection that it stands for. If that has changed here, a warning says so.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.transport.digests import state_digest
from nbexec.transport.kinds import FAULTS, Kind, kind_of
from nbexec.transport.surroundings import edits, literals
from nbexec.transport.surroundings.edits import Edits, Path
from nbexec.transport.surroundings.origins import attributes

_UNWATCHED = (Kind.CONSTANT, Kind.CLASS, Kind.FUNCTION, Kind.HOLDER)
_MOST_BYTES = 1 << 20  # of pickles to compare at each submit, in all
ABSENT = object()


class Place(NamedTuple):
    module: str
    path: Path

    def __str__(self) -> str:
        return self.module + "".join(f".{s}" if isinstance(s, str) else f"[{s[0]!r}]" for s in self.path)

    def owner(self) -> Any:
        return functools.reduce(edits.take, self.path[:-1], sys.modules[self.module])

    def value(self) -> Any:
        """ABSENT if its owner is there, and it is not."""
        owner = self.owner()
        try:
            return edits.take(owner, self.path[-1])
        except (AttributeError, LookupError):
            return ABSENT


class Change(NamedTuple):
    place: Place
    value: Any
    in_place: bool = False  # the object there was changed, not replaced
    after: tuple[str, ...] = ()  # the modules whose imports write to it too


class _Space:
    """The names of a module or of one of its classes, as they were last seen."""

    def __init__(self, module: str, path: Path, names: Mapping[str, Any]) -> None:
        self.module, self.path, self.names = module, path, names
        self.seen = dict(names)
        self.digests: dict[str, int | None] = {}

    def place(self, name: str) -> Place:
        return Place(self.module, (*self.path, name))

    def news(self) -> list[Place]:
        """The public names that have changed since the last call. A private one is the module's cache."""
        seen, names, found = self.seen, dict(self.names), []
        if len(seen) != len(names) or not all(map(operator.is_, seen.values(), names.values())):
            found += [name for name, value in names.items() if seen.get(name, ABSENT) is not value]
        for name, before in self.digests.items():
            now = self.digests[name] = (state_digest(names.get(name), _MOST_BYTES) or [None])[0]
            found += [name] * (now != before)
        self.seen = names
        return [self.place(n) for n in found if n[:1] != "_" and type(names.get(n)) is not types.ModuleType]


class Tracker:
    def __init__(self, source_of: Callable[[str], bytes]) -> None:
        self._source_of = source_of
        self._specs: dict[str, Any] = {}  # a reload makes a new one
        self._spaces: dict[str, list[_Space]] = {}
        self._room = _MOST_BYTES
        self.holders: dict[int, tuple[Any, list[Place]]] = {}  # of each object; the first place made it
        self.received: dict[Place, bool] = {}  # in a job: the changes that came with it, and `in_place`

    def note(self, local: Mapping[str, Any]) -> None:
        """Take the state of the modules that are new."""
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
            self._spaces[name] = [_Space(name, (), names)]
            self._spaces[name] += [_Space(name, (key,), attributes(cls)) for key, cls in classes.items()]
            for space in self._spaces[name]:
                self._watch(space)

    def _forget(self, module: str) -> None:
        del self._spaces[module], self._specs[module]
        for key, (_, places) in list(self.holders.items()):
            places[:] = [place for place in places if place.module != module]
            if not places:
                del self.holders[key]

    def _watch(self, space: _Space) -> None:
        for name, value in space.seen.items():
            cls = type(value)
            if name[:2] == "__" or kind_of(cls) in _UNWATCHED or hasattr(cls, "__get__"):
                continue
            places = self.holders.setdefault(id(value), (value, []))[1]
            places.append(space.place(name))
            if len(places) == 1 and name[:1] != "_" and (found := state_digest(value, self._room // 4)):
                space.digests[name] = found[0]
                self._room -= found[1]

    def changes(self) -> tuple[list[Change], list[Place]]:
        """Those that go to the job, and the places of the others that are new."""
        wanted = {
            **dict(self._constants()),
            **dict(self._asked(edits.of_main().that_may_have_run())),
            **self.received,
        }
        found = []
        for place, in_place in sorted(wanted.items(), key=lambda item: (len(item[0].path), str(item[0]))):
            try:
                change = Change(place, place.value(), in_place, self._importers_that_write(place) * in_place)
            except FAULTS:
                continue  # a store that never ran
            if not is_own_code(change):
                found.append(change)
        covered = {Place(place.module, place.path[:length]) for place in wanted for length in (1, 2)}
        news = {place for spaces in self._spaces.values() for space in spaces for place in space.news()}
        owners = {id(change.value if change.in_place else change.place.owner()) for change in found}
        others = [Change(place, place.value()) for place in sorted(news - covered)]
        return found, [
            each.place for each in others if id(each.value) not in owners and not is_own_code(each)
        ]

    def _asked(self, main: Edits) -> Iterator[tuple[Place, bool]]:
        """What the notebook writes to, itself or by a statement that gives arguments to a function."""
        namespace = vars(sys.modules["__main__"])
        yield from self._places(main, namespace, None)
        for module, (space, *_) in self._spaces.items():
            for name in main.calls & space.names.keys():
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
        """By the last thing on the path that is a module of the user's, or belongs to one."""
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
                if space.names[name] is not changed[name] and literals.is_plain(space.names[name]):
                    yield space.place(name), False

    def _is_the_modules_doing(self, place: Place, live: Any) -> bool:
        """At import; or it is a flag that a function sets along with something private."""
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


def _is_handle(name: str, value: Any) -> bool:
    """Such as a connection. A function that sets one up has to do so in the job, flags and all."""
    return name[:1] == "_" and kind_of(type(value)) is Kind.OBJECT and not state_digest(value, _MOST_BYTES)


def _is_class_of(value: Any, module: str) -> bool:
    return issubclass(type(value), type) and attributes(value).get("__module__") == module


def is_own_code(change: Change) -> bool:
    """The module's own function or class, as autoreload puts in place. The job has it from the source."""
    code = change.value
    if type(code) in (property, classmethod, staticmethod):
        code = code.fget if type(code) is property else code.__func__
    if not callable(code) or getattr(code, "__name__", None) != change.place.path[-1]:
        return False
    home = getattr(code, "__module__", None) or change.place.module
    return home.partition(".")[0] == change.place.module.partition(".")[0]
