"""Divides a cell's result into a first part, which the kernel merges at once, and parts that can wait.

A part is made for each name whose value is over the limit, for each input whose changes are, and for
whatever builds on an earlier job's part, since the kernel may not have that. Say the cell is

    big = load(); cfg = {"k": 1}; box = {"big": big, "cfg": cfg}; count = len(big)

    first   cfg, count
    +big    big
    +box    box, which refers to the objects `big` and `cfg`, and so needs +big

The parts are pickled in turn, and each pickler is told of the objects that came before it. So an object
is in one part only, and a part refers only to earlier ones. Its pickle then shows which those are.
"""

from __future__ import annotations

import collections
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.cells.loaded_result import LoadedResult
from nbexec.cells.measuring import Unpaired
from nbexec.cells.messages import OWN, Addresses, CellResult, PackedPart, Pickled
from nbexec.objects.patches import may_change_hash
from nbexec.objects.reach import Reach
from nbexec.serialization import code, owned
from nbexec.serialization.adapters import adapter_of, kind_of
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.dumping import PADDING, Dump
from nbexec.serialization.kinds import ATOMS, Kind, type_name
from nbexec.store import Blobs

#: It pickles some contents, and is given the objects that those may refer to.
MakeDump = Callable[[tuple[Any, ...], list[Any], Blobs], Dump]


class Contents(NamedTuple):
    """What the pickle of a part holds. A place is a position among the paired objects."""

    values: dict[str, Any]
    changed: dict[str, Any]
    patches: list[tuple[Any, ...]]  # each begins with its target's place
    replaced: dict[int, Any]

    @property
    def places(self) -> set[int]:
        return {*(patch[0] for patch in self.patches), *self.replaced}

    def only(self, values: Iterable[str], changed: Iterable[str], places: set[int]) -> Contents:
        return Contents(
            {name: self.values[name] for name in values},
            {name: self.changed[name] for name in changed},
            [patch for patch in self.patches if patch[0] in places] if places else [],
            {place: self.replaced[place] for place in places & self.replaced.keys()},
        )

    def without(self, others: Iterable[Contents]) -> Contents:
        values, changed, places = dict(self.values), dict(self.changed), self.places
        for other in others:
            values = {name: value for name, value in values.items() if name not in other.values}
            changed = {name: value for name, value in changed.items() if name not in other.changed}
            places -= other.places
        return self.only(values, changed, places)


class _Written(NamedTuple):
    message: Pickled
    dump: Dump
    roots: list[Any]  # its named values, and the objects that it refers to


def _goes_by_name(value: Any) -> bool:
    if kind_of(type(value)) in (Kind.FUNCTION, Kind.CLASS):
        return not code.by_value(value)
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or _goes_by_name(value.__self__)
    return type(value) is types.ModuleType and sys.modules.get(vars(value).get("__name__", "")) is value


def _has_no_identity(value: Any) -> bool:
    """Tell whether it can be pickled again, and nobody could tell."""
    return kind_of(type(value)) is Kind.CONSTANT or id(value) in owned.places or _goes_by_name(value)


def _blanked(values: list[Any], is_blank: Callable[[Any], bool]) -> list[Any]:
    """Put a blank in the place of each object that a pickle is to copy or name, and not to refer to."""
    return [object() if is_blank(each) else each for each in values]


class Divider:
    """Writes one result. Call `write`, let go of the patches, and call `finish`."""

    def __init__(
        self,
        namespace: dict[str, Any],
        paired: list[Any],
        seeds: list[Any],
        addresses: Addresses,
        earlier: Mapping[str, LoadedResult],
        make_dump: MakeDump,
        limit: float,
    ) -> None:
        """Get ready to write a result.

        `seeds` are the paired objects, with blanks for those that travel whole.

        `earlier` has the parts of upstream jobs that this one has loaded, by id.
        """
        self._namespace, self._paired, self._make_dump, self._limit = namespace, paired, make_dump, limit
        self._owners = {table: part for part, result in earlier.items() for table in result.tables}
        self._patched = {part: [each.target for each in result.patches] for part, result in earlier.items()}
        self._addresses: Addresses = []
        self._seeds: list[Any] = []
        self._tables: list[str] = []  # of each seed
        self._known = set(map(id, seeds))
        self._written: list[_Written] = []
        self._in_place: set[int] = set()
        objects = iter(seeds)
        for table, keys in addresses:
            is_blank = _has_no_identity if table in self._owners else _goes_by_name
            self._offer(table, keys, _blanked(list(itertools.islice(objects, len(keys))), is_blank))

    def _offer(self, table: str, keys: Sequence[int], objects: list[Any]) -> None:
        """Let the pickles that follow refer to these objects."""
        self._addresses = [*self._addresses, (table, keys)]
        self._seeds += objects
        self._tables += [table] * len(keys)

    def write(
        self, result: CellResult, whole: Contents, more: tuple[Any, ...], blobs: Blobs, *, by_name: bool
    ) -> list[Dump]:
        """Pickle all parts, and return their dumps. `more` goes in the first part.

        With `by_name`, each name stands alone, and they go in order, so that a sweep's items agree.
        """
        pieces: dict[str, Contents] = {}
        if self._patched or self._is_heavy(whole):
            pieces = self._pieces(whole, result, by_name)
        apart = {key: each for key, each in pieces.items() if self._is_heavy(each) or self._follows(each)}
        first = self._pickle(result, whole.without(apart.values()), more, blobs)
        if result.needs or self._is_large(first.dump, whole):
            # A search sees neither into compiled objects, nor the base that a view takes along.
            pieces = pieces or self._pieces(whole, result, by_name)
            if found := {k: each for k, each in pieces.items() if k not in apart and self._fails_trial(each)}:
                apart |= found
                first = self._pickle(result, whole.without(apart.values()), more, blobs)
        self._written = [first]
        if apart:
            self._offer_from(OWN, first.dump, _goes_by_name)
            self._write_parts(apart, blobs, by_name)
        return [each.dump for each in self._written]

    def finish(self, result: CellResult) -> tuple[Sequence[str], Sequence[str]]:
        """Complete the result's message. Return the blobs of the first part, and the others."""
        # Whatever holds the objects of an earlier part would keep those from counting as temporary.
        self._seeds = []
        for message, dump, roots in reversed(self._written):
            message.packed = dump.finish(roots)
            if isinstance(message, PackedPart):
                message.blobs = dump.blobs
        first, *parts = self._written
        result.parts = [each.message.to_dict() for each in parts]
        later = dict.fromkeys(name for each in parts for name in each.dump.blobs)
        return first.dump.blobs, [name for name in later if name not in first.dump.blobs]

    # What goes apart

    def spare_in_place(self, whole: Contents) -> None:
        """Have the arrays and frames of the kernel's own patched at once, which takes no new memory."""
        adapters = ((patch[0], adapter_of(type(self._paired[patch[0]]))) for patch in whole.patches)
        places = {place for place, adapter in adapters if adapter.has_memory or adapter.holds_only_data}
        self._in_place = {place for place in places if not self._parts_behind({place})}

    def _pieces(self, whole: Contents, result: CellResult, by_name: bool) -> dict[str, Contents]:
        """Return all that could be a part of its own, by the key that it would have."""
        aliases = collections.defaultdict(list)
        for name, value in whole.values.items():
            aliases[name if by_name else id(value)].append(name)
        pieces = {f"+{names[0]}": whole.only(names, (), set()) for names in aliases.values()}
        if result.kept:  # which changes stand is decided over all of them, as they are loaded
            return pieces
        # The kernel could not tell that a cell needs a change to what its search passes over.
        free = {place for place in whole.places - self._in_place if _can_be_found(self._paired[place])}
        free -= {place for place, how, *_ in whole.patches if may_change_hash(self._paired[place], how)}
        places = {id(self._paired[place]): place for place in free}
        own = {}
        for name, value in whole.changed.items():
            own[name] = {places[key] for key in Reach(self._namespace).add([value]).seen.keys() & places}
        for name in sorted(own, key=lambda name: len(own[name])):  # a model before its optimizer
            pieces[f"*{name}"] = whole.only((), [name], own[name] & free)
            free -= own[name]
        return pieces | {"*": whole.only((), (), free)} if free else pieces

    def _search(self, contents: Contents) -> Unpaired:
        patched = [self._paired[each[0]] for each in contents.patches if each[0] not in self._in_place]
        found = Unpaired(self._namespace, self._known, set(map(id, patched)))
        return found.add([[*contents.values.values(), *patched, *contents.replaced.values()]])

    def _is_heavy(self, contents: Contents) -> bool:
        found = self._search(contents)
        return found.size + found.overhead > self._limit

    def _is_large(self, dump: Dump, contents: Contents) -> bool:
        spared = (self._paired[place] for place in self._in_place & contents.places)
        return dump.size > self._limit + sum(adapter_of(type(each)).size(each) for each in spared)

    def _follows(self, contents: Contents) -> bool:
        return bool(self._parts_behind(contents.places))

    def _fails_trial(self, contents: Contents) -> bool:
        if not any(contents[1:]) and set(map(type, contents.values.values())) <= ATOMS - {str, bytes}:
            return False
        trial = self._pickle(PackedPart(), contents, (), MemoryBlobs([]))
        return bool(trial.message.needs) or self._is_large(trial.dump, contents)

    def _parts_behind(self, places: set[int]) -> set[str]:
        """Return the earlier parts that have brought these objects, or changed them or their memory."""
        parts = {self._owners[table] for place in places if (table := self._tables[place]) in self._owners}
        targets = [self._paired[place] for place in places]
        for part, patched in self._patched.items():
            if targets and patched:
                is_shared = not set(map(id, patched)).isdisjoint(map(id, targets))
                if is_shared or any(map(Memory(patched).sharing, targets)):
                    parts.add(part)
        return parts

    # Pickling

    def _pickle(self, message: Pickled, contents: Contents, more: tuple[Any, ...], blobs: Blobs) -> _Written:
        """Pickle some contents, and note in their message what they refer to."""
        padding = PADDING if self._seeds else 0
        seeds = [*(object() for _ in range(padding)), *self._seeds]
        dump = self._make_dump((*contents, *more), seeds, blobs)
        referred = {position - padding for position in dump.referred()} | contents.places
        message.paired, message.padding, message.referred = self._addresses, padding, sorted(referred)
        tables = {self._tables[position] for position in referred}
        needs = {self._owners[table] for table in tables & self._owners.keys()}
        message.needs = sorted(needs | self._parts_behind(contents.places))
        message.reads = sorted(dump.pickler.needed)
        return _Written(message, dump, [*contents.values.values(), *(self._seeds[at] for at in referred)])

    def _write_parts(self, apart: dict[str, Contents], blobs: Blobs, by_name: bool) -> None:
        found = {key: self._search(contents) for key, contents in apart.items()}
        order = sorted(apart, key=lambda key: (0 if by_name else found[key].size, key))
        for position, key in enumerate(order):
            contents, own = apart[key], found.pop(key)
            if position and not self._known.isdisjoint(own.seen.keys() - map(id, own.paired)):
                own = self._search(contents)  # an earlier part has taken some of its objects
            part = PackedPart(key=key, names=[*contents.values], changed=[*contents.changed])
            self._written.append(written := self._pickle(part, contents, (), blobs))
            pickler = written.dump.pickler
            part.targets = sorted(contents.places)
            part.size = written.dump.size + own.overhead
            part.type = next(map(type_name, contents.values.values()), "")
            part.types = sorted(f"{cls.__module__}.{cls.__qualname__}" for cls, *_ in pickler.types.values())
            part.is_data = own.only_data and not pickler.definitions
            part.reads, part.writes = sorted(own.names.union(part.reads)), sorted(own.writes)
            # Listing the objects of a long pickle costs more than making it.
            if any(not written.dump.is_long or _may_share(own, later) for later in found.values()):
                self._offer_from(f"{OWN}/{key}", written.dump, _has_no_identity)

    def _offer_from(self, table: str, dump: Dump, is_blank: Callable[[Any], bool]) -> None:
        objects = dump.new_objects()
        self._known.update(map(id, objects.values()))
        self._offer(table, list(objects), _blanked(list(objects.values()), is_blank))


def _can_be_found(value: Any) -> bool:
    return kind_of(type(value)) in (Kind.DATA, Kind.OBJECT) and adapter_of(type(value)).can_change


def _may_share(first: Unpaired, second: Unpaired) -> bool:
    shared = first.seen.keys() & second.seen.keys() - set(map(id, first.paired))
    return len(shared) > 1 or bool(first.arrays and second.arrays)  # each search has seen the namespace
