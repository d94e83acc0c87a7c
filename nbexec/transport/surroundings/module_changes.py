"""Finds what this process has changed in the user's own modules, which a job imports afresh.

A value that nothing changed is left to the job, where `DEVICE = pick()` may rightly come out otherwise.
"""

from __future__ import annotations

import ast
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.transport.digests import state_digest
from nbexec.transport.kinds import ATOMS, Kind, kind_of
from nbexec.transport.surroundings import edits
from nbexec.transport.surroundings.origins import attributes

_ASSIGNMENT = re.compile(r"^([A-Za-z]\w*) *(?::[^=\n]+)?=(?!=) *(.*(?:\n[ \t)\]}].*|\n(?=\n[ \t]))*)", re.M)
_UNWATCHED = (Kind.CONSTANT, Kind.CLASS, Kind.FUNCTION, Kind.HOLDER)
_MOST_BYTES = 1 << 20  # of pickles to compare at each submit, in all
_MOST_ITEMS = 100_000
_ABSENT = object()


class Place(NamedTuple):
    module: str
    owner: str  # a class of that module, or empty
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Change(NamedTuple):
    place: Place
    value: Any
    rebound: bool  # else it is the object that the import made
    asked: bool  # the notebook visibly did it


class _Space:
    """The names of a module or of a class, as they were first seen."""

    def __init__(self, module: str, owner: str, names: Mapping[str, Any]) -> None:
        self.place = functools.partial(Place, module, owner)
        self.names = names
        self.first = dict(names)
        self.digests: dict[str, int] = {}
        self.literals: dict[str, Any] = {}

    def rebound(self) -> Iterator[str]:
        first, names = self.first, self.names
        if len(first) != len(names) or not all(map(operator.is_, first.values(), list(names.values()))):
            for name, value in list(names.items()):
                if first.get(name, _ABSENT) is not value and type(value) is not types.ModuleType:
                    yield name
        for name, literal in self.literals.items():
            live = names.get(name, literal)
            if _is_plain(live):
                if type(live) is not type(literal) or live != literal:
                    yield name
            elif type(live) is not type(literal) and literal is not None:
                yield name


class Tracker:
    def __init__(self) -> None:
        self._spaces: dict[
            str, tuple[Any, list[_Space]]
        ] = {}  # by module, with the spec that a reload renews
        self.holders: dict[int, list[Place]] = {}  # of each mutable object; the first made it
        self._room = _MOST_BYTES
        self.received: set[Place] = set()  # in a job: the changes that came with it

    def note(self, local: Mapping[str, Any], source_of: Callable[[str], bytes]) -> None:
        """Take the state of the modules that are new."""
        for name, module in local.items():
            names = attributes(module)
            if name not in self._spaces or self._spaces[name][0] is not names.get("__spec__"):
                own = [(k, v) for k, v in names.items() if _is_class_of(v, name)]
                spaces = [_Space(name, "", names), *(_Space(name, key, attributes(cls)) for key, cls in own)]
                spaces[0].literals = _literals(source_of(name))
                if name in self._spaces:
                    self._forget(name)
                self._spaces[name] = names.get("__spec__"), spaces
                for space in spaces:
                    self._watch(space)

    def _forget(self, module: str) -> None:
        others = {key: [p for p in places if p.module != module] for key, places in self.holders.items()}
        self.holders = {key: places for key, places in others.items() if places}

    def _watch(self, space: _Space) -> None:
        for name, value in space.first.items():
            if _is_dunder(name) or not _is_mutable(value):
                continue
            holders = self.holders.setdefault(id(value), [])
            holders.append(space.place(name))
            if len(holders) == 1 and name[0] != "_" and (found := state_digest(value, self._room // 4)):
                space.digests[name] = found[0]
                self._room -= found[1]

    def changes(self, local: Mapping[str, Any], source_of: Callable[[str], bytes]) -> list[Change]:
        spaces = {(m, s.place("").owner): s for m in local if m in self._spaces for s in self._spaces[m][1]}
        asked = {*self._asked(spaces, source_of), *self.received} if spaces else set()
        places = set(asked)
        for space in spaces.values():
            # A private name is taken for the module's own cache, which the job fills for itself.
            places.update(space.place(name) for name in space.rebound() if name[0] != "_")
            for name, digest in space.digests.items():
                if (state_digest(space.first[name], _MOST_BYTES) or [None])[0] != digest:
                    places.add(space.place(name))
        found = []
        for place in sorted(places | set(self._taken_earlier(places, spaces))):
            space = spaces.get(place[:2])  # type: ignore[assignment]
            if space and (value := space.names.get(place.name, _ABSENT)) is not _ABSENT:
                rebound = space.first.get(place.name, _ABSENT) is not value
                found.append(Change(place, value, rebound, place in asked))
        return [change for change in found if not is_own_code(change)]

    def _asked(self, spaces: dict[Any, _Space], source_of: Callable[[str], bytes]) -> Iterator[Place]:
        """These may have changed before their module was first seen, or be too large to compare."""
        main, namespace = edits.of_main(), vars(sys.modules["__main__"])
        for path in (*main.stores, *main.changed):
            objects = list(edits.along(path[:-1] if path in main.stores else path, namespace))
            yield from (self.holders[id(each)][0] for each in objects if id(each) in self.holders)
            if path in main.stores and len(objects) == len(path) - 1:
                owner = attributes(objects[-1])
                key = (owner.get("__name__"), "")
                if issubclass(type(objects[-1]), type):
                    key = (objects[-1].__module__, objects[-1].__name__)
                if isinstance(key[0], str) and key in spaces:
                    yield spaces[key].place(path[-1])
        for (module, owner_name), space in spaces.items():
            if not owner_name and (called := main.calls & space.first.keys()):
                written = edits.of_functions(source_of(module))
                for name in {name for each in called for name in written.get(each, ())} & space.names.keys():
                    if kind_of(type(space.names[name])) is not Kind.CLASS:
                        yield self.holders.get(id(space.names[name]), [space.place(name)])[0]

    def _taken_earlier(self, places: set[Place], spaces: dict[Any, _Space]) -> Iterator[Place]:
        """A module that ran `from config import LR` before LR was changed keeps the value that it took."""
        latest = {p.name: spaces[p[:2]].names.get(p.name) for p in places if not p.owner and p[:2] in spaces}
        for (_, owner), space in spaces.items():
            for name in () if owner else latest.keys() & space.names.keys():
                if space.names[name] is not latest[name] and _is_plain(space.names[name]):
                    yield space.place(name)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_class_of(value: Any, module: str) -> bool:
    return issubclass(type(value), type) and attributes(value).get("__module__") == module


def _is_mutable(value: Any) -> bool:
    return kind_of(type(value)) not in _UNWATCHED and not hasattr(type(value), "__get__")


def is_own_code(change: Change) -> bool:
    """The module's own function or class, as autoreload puts in place. The job has it from the source."""
    code = change.value
    if type(code) in (property, classmethod, staticmethod):
        code = code.fget if type(code) is property else code.__func__
    if not callable(code) or getattr(code, "__name__", None) != change.place.name:
        return False
    home = getattr(code, "__module__", None) or change.place.module
    return home.partition(".")[0] == change.place.module.partition(".")[0]


@functools.lru_cache(maxsize=256)
def _literals(source: bytes) -> dict[str, Any]:
    """Public names that the module's top level sets to one literal. Their first value is known for sure."""
    text = source.decode(errors="replace").replace("\r\n", "\n")
    literals = {}
    for name, literal in _ASSIGNMENT.findall(text):
        try:
            value = ast.literal_eval(literal)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            continue
        stores = re.findall(
            rf"^[ \t]*(?:(?:else|try|except.*|if.*): *)?{name} *(?::[^=\n]+)?\S?=(?!=)", text, re.M
        )
        if len(stores) == 1 or re.search(rf"^[ \t]+global .*\b{name}\b", text, re.M):
            literals[name] = value
    return literals


def _is_plain(value: Any) -> bool:
    pending = [value]
    for _ in range(_MOST_ITEMS):
        if not pending:
            return True
        item = pending.pop()
        if type(item) is dict:
            pending += [*item, *item.values()]
        elif type(item) in (list, tuple, set, frozenset):
            pending += item
        elif type(item) not in ATOMS:
            return False
    return False
