"""Writes a value, and the globals that its functions need, in the form that `loading.py` reads."""

from __future__ import annotations

import functools
import io
import pickle
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nbexec.serialization import clean_up, owned, references
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import BufferWriter, MemoryBlobs
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader, Packed
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.object_pairs import ObjectPairs, collector_paused
from nbexec.serialization.pickling import Pickler, ThoroughPickler
from nbexec.serialization.references import Refer
from nbexec.store import Blobs

#: From this position on, a pickle refers to an object by five bytes, which its data hardly ever spells.
PADDING = 256
_REFERENCE = re.compile(pickle.LONG_BINGET + rb"(?=(...\0))", re.S)
_SMALL_STREAM = 1 << 20
_NAN = pickle.BINFLOAT + struct.pack(">d", float("nan"))


class Dump:
    """Pickles one value, with the globals that its functions need."""

    def __init__(
        self,
        blobs: Blobs,
        namespace: dict[str, Any],
        *,
        with_globals: bool,
        paired: Sequence[Any] = (),
        bases: Memory | None = None,
        refer: Refer = Refer.TO_SINGLETONS,
    ) -> None:
        """Begin a pickle in which each of `paired`, which are distinct objects, goes as its position."""
        self._blobs = blobs
        self._seeds = paired
        self._first = len(paired)
        self._written: list[tuple[Any, Refer, bool]] = []
        self.refer = refer
        self._parts = 0
        self._bound: set[str] = set()  # the globals that have been written, or are not to be
        self.globals: dict[str, Any] = {}
        self.table = ObjectPairs({})
        self._begin(Pickler, namespace, with_globals, bases)

    def _begin(
        self, cls: type[Pickler], namespace: dict[str, Any], with_globals: bool, bases: Memory | None
    ) -> None:
        self._file, self._writer = io.BytesIO(), BufferWriter(self._blobs)
        self.pickler = cls(self._file, self._writer, namespace, with_globals=with_globals)
        self.pickler.bases = bases
        if self._seeds:
            with collector_paused():
                self.pickler.memo = {id(seed): (key, seed) for key, seed in enumerate(self._seeds)}

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(self._writer.names)

    @property
    def size(self) -> int:
        """Return the bytes of the pickle and its buffers so far."""
        return self._file.tell() + self._writer.size

    @property
    def is_long(self) -> bool:
        return self._file.tell() > _SMALL_STREAM

    def referred(self) -> set[int]:
        """Return the positions of the paired objects that it refers to, but for the first `PADDING`.

        Data that looks like a reference may add some, but none is ever missed.
        """
        if self._first <= PADDING:
            return set()
        with self._file.getbuffer() as view:
            found = {int.from_bytes(each, "little") for each in set(_REFERENCE.findall(view))}
        return {position for position in found if PADDING <= position < self._first}

    def new_objects(self) -> dict[int, Any]:
        """Return by key the objects that it has copied, and that a later pickle may refer to."""
        return ObjectPairs.of_large_dump(self.pickler, self._first, with_tuples=not self.is_long).objects

    def write(self, value: Any, *, reopens: bool = False) -> Dump:
        first, start = self.pickler, self._file.tell()
        self._written.append((value, self.refer, reopens))
        first.refer, first.reopens = self.refer, reopens
        try:
            first.dump(value)
            again = type(first) is Pickler and (self._holds_nan(start) or self._holds_owned(value))
        except FAULTS:
            if not (again := type(first) is Pickler and self._holds_owned(value, failed=True)):
                raise
        if again:
            self._begin(ThoroughPickler, first.namespace, first.with_globals, first.bases)
            self.pickler.needed, self.pickler.imports = first.needed, first.imports
            for each, *mode in self._written:
                self.pickler.refer, self.pickler.reopens = mode  # type: ignore[assignment]
                self.pickler.dump(each)
        return self

    def _holds_nan(self, start: int) -> bool:
        return self._file.getvalue().find(_NAN, start) >= 0

    def _holds_owned(self, value: Any, *, failed: bool = False) -> bool:
        """Tell whether a module's container went as a copy.

        Of large plain data only the outer parts count, since listing all would cost as much as pickling.
        """
        if self.refer < Refer.TO_NAMED or not owned.places:
            return False
        if failed or self._file.tell() <= _SMALL_STREAM or not self.pickler.only_data:
            met = owned.places.keys() & self.pickler.memo.copy().keys()
        else:
            met = owned.places.keys() & map(id, _outer_parts(value))
        containers = (
            place for place in map(owned.places.__getitem__, met) if type(place.value) in (dict, list, set)
        )
        return any(references.goes_as_address(place, self.refer, bool) for place in containers)

    def mentions(self, word: str) -> bool:
        """Tell whether this text is in what has been written. Of a large pickle, only the ends count."""
        with self._file.getbuffer() as view:
            return word.encode() in bytes(view[:_SMALL_STREAM]) + bytes(view[_SMALL_STREAM:][-_SMALL_STREAM:])

    def attach(self, value: Any) -> Dump:
        """Add a value that the Loader gives as `attached`. It may share objects with the rest."""
        self._parts += 1
        return self.write([value], reopens=True)

    def hand_over(self) -> Dump:
        """Keep what is in a job's result from cleaning up, since it must outlive the job."""
        if self.pickler.types:
            clean_up.hand_over(self.pickler.cleaners, functools.cache(self.pickler.memo.copy))
        return self

    def write_globals(self, skip: Iterable[str] = ()) -> Dump:
        """Add what the functions met so far need, and what the functions in that need, and so on."""
        done, namespace = self._bound, self.pickler.namespace
        done.update(skip)
        while part := {name: namespace[name] for name in self.pickler.needed if name not in done}:
            done.update(part)
            self.globals.update(part)
            self._parts += 1
            self.write(part)
        return self

    def finish(self, tracking: Iterable[Any] | None = None) -> tuple[Any, ...]:
        """Return the stored form. With `tracking`, the named values in it, `table` is made as well."""
        self._written, self._seeds = [], ()
        tracked: list[int] | None = []
        if tracking is not None and self.is_long:
            self.table, tracked = ObjectPairs.of_large_dump(self.pickler, self._first), None
        elif tracking is not None:
            self.table = ObjectPairs.of_dump(self.pickler, self._first, tracking)
            tracked = sorted(self.table.objects)
        with self._file.getbuffer() as view:
            stream = self._writer.store(view)
        self._file.close()
        pickler = self.pickler
        return tuple(
            Packed(stream, self._parts, self._writer.bundles(), pickler.buffers, pickler.sources, tracked)
        )


def _outer_parts(value: Any, depth: int = 5) -> Iterator[Any]:
    yield value
    if depth and type(value) in (dict, list, tuple) and len(value) <= 200:
        parts = value.values() if type(value) is dict else value
        for part in parts:
            yield from _outer_parts(part, depth - 1)


def copy_of(value: Any, kept: Sequence[Any] = (), twins: Sequence[Any] = ()) -> Any:
    """Copy a value as a trip to a job would. Each of `kept` is not copied, but replaced by its twin."""
    blobs, namespace = MemoryBlobs([]), main_namespace()
    dump = Dump(blobs, namespace, with_globals=False, paired=kept).write(value)
    return Loader(blobs, namespace).load(dump.finish(), twins)


def in_memory(value: Any, refer: Refer, *, reopens: bool = False) -> tuple[Dump, list[Any]]:
    """Write a value apart from any store. The list has all its blobs once the dump is finished."""
    blobs = MemoryBlobs([])
    dump = Dump(blobs, main_namespace(), with_globals=False, refer=refer)
    return dump.write(value, reopens=reopens), blobs.pieces


def to_bytes(value: Any, refer: Refer = Refer.TO_SINGLETONS, *, reopens: bool = False) -> bytes:
    """Pickle a value with all its buffers."""
    dump, pieces = in_memory(value, refer, reopens=reopens)
    return pickle.dumps((dump.finish(), pieces), 5)


def from_bytes(data: bytes) -> Any:
    stored, pieces = pickle.loads(data)
    return Loader(MemoryBlobs(pieces), main_namespace()).load(stored)
