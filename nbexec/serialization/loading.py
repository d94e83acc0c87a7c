"""Loads values. The `rebuild_*` functions ask the load that is under way for buffers and classes."""

from __future__ import annotations

import contextvars
import io
import pickle
import struct
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from nbexec.migrations import renames
from nbexec.serialization import cell_sources, owned
from nbexec.serialization.buffers import BufferReader, Ref, Stored
from nbexec.serialization.kinds import FAULTS, FOLLOWS, nan_of
from nbexec.serialization.object_pairs import ObjectPairs, collector_paused
from nbexec.store import Blobs
from nbexec.system import private_names

_current: contextvars.ContextVar[Loader] = contextvars.ContextVar("nbexec_loader")


class Packed(NamedTuple):
    """A value as it is stored. Keep it as a plain tuple; `Packed(*stored)` gives it back."""

    stream: Stored  # a pickle of the value, then `parts` pickles of the globals that its functions need
    parts: int
    bundles: list[Stored]
    buffers: list[Ref]  # the pickles' own out-of-band buffers
    sources: dict[str, str]  # of the cells that its functions came from
    tracked: list[int] | None  # see ObjectPairs


class ClassRegistry:
    """Gives each class that travels by value a token, so that it is one class on each side."""

    def __init__(self) -> None:
        self.by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self.tokens: weakref.WeakKeyDictionary[type, tuple[str, int]]  # with the pid that defined it, or 0
        self.tokens = weakref.WeakKeyDictionary()


process_classes = ClassRegistry()


def current() -> Loader:
    return _current.get()


class LoadAgain(BaseException):
    """Has a load start over, with its argument in `Loader.avoided`. A GPU that is full does that."""


class _Unpickler(pickle.Unpickler):
    paired: Iterator[Any]
    file: io.BytesIO

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*renames.locate(module, name))

    def persistent_load(self, pid: Any) -> Any:
        return next(self.paired) if pid is None else _persistent(pid)


class Loader:
    """Loads one packed value.

    Notebook functions get `namespace` as their globals. The globals that came with them go into
    `bind`; with none given, they are only lent to the namespace while loading, where it lacks them.
    With `adopt`, a class from another kernel stands for an equal one that this notebook has defined.
    With `classes`, every class is made anew and noted there, even if this process has it.
    With `takes_over`, the objects are no mere copies: they clean up for their originals.
    """

    def __init__(
        self,
        blobs: Blobs,
        namespace: dict[str, Any],
        *,
        bind: dict[str, Any] | None = None,
        adopt: bool = False,
        classes: ClassRegistry | None = None,
        takes_over: bool = False,
    ) -> None:
        self.takes_over = takes_over
        #: Given a class that this process has already and the outline of the one sent, says to fill it anew.
        self.refills: Callable[[type, str], bool] = lambda cls, outline: False
        self.blobs = blobs
        self.namespace = namespace
        self.adopt = adopt
        self.classes = classes
        self.warnings: list[str] = []
        self.avoided: set[str] = set()
        self.broken = Damage()
        self.new_classes: dict[int, tuple[type, Any]] = {}  # those that this load made and has yet to fill
        self.found_here: set[int] = set()  # see `left_out.rebuild_noting`
        self.table = ObjectPairs({})
        self.attached: list[Any] = []  # see `Dump.attach`
        self._bind = bind
        self._lent: dict[str, Any] = {}
        self.reader = BufferReader(blobs, [])

    def another(self) -> Loader:
        """Return one like it, for another value of the same message."""
        kept = {"adopt": self.adopt, "classes": self.classes, "takes_over": self.takes_over}
        return Loader(self.blobs, self.namespace, bind=self._bind, **kept)  # type: ignore[arg-type]

    def offer(self, values: dict[str, Any]) -> None:
        if self._bind is not None:
            self._bind.update(values)
        if self._bind is not self.namespace:
            absent = {name: value for name, value in values.items() if name not in self.namespace}
            self._lent.update(absent)
            self.namespace.update(absent)

    def load(self, stored: Sequence[Any], paired: Sequence[Any] = (), *, tolerant: bool = False) -> Any:
        """Load a value. `paired` are the objects that the dump was told to refer to, in the same order.

        With `tolerant`, what cannot be loaded becomes a placeholder, noted in `broken`.
        """
        packed = Packed(*stored)
        cell_sources.install(packed.sources)
        self.reader = BufferReader(self.blobs, packed.bundles)
        stream = self.reader.read(packed.stream)
        token = _current.set(self)
        try:
            with collector_paused():
                if not self.broken.note_paired(paired):
                    try:
                        return self._read(self._strict(packed, stream, paired), packed, len(paired))
                    except FAULTS:
                        if not tolerant:
                            raise
                        self.new_classes.clear()
                unpickler = _PartialUnpickler(io.BytesIO(stream), self._buffers(packed), paired, self.broken)
                return self._read(unpickler, packed, len(paired))
        except LoadAgain as again:
            self.avoided.update(again.args)
            self.new_classes.clear()
        finally:
            _current.reset(token)
            self.reader = BufferReader(self.blobs, [])
            for name, value in self._lent.items():
                if name in self.namespace and self.namespace[name] is value:
                    del self.namespace[name]
            self._lent = {}
        return self.load(stored, paired, tolerant=tolerant)

    def load_inputs(
        self,
        stored: Sequence[Any],
        apply: Callable[[list[Any]], object],
        paired: Sequence[Any] = (),
        *,
        tolerant: bool = False,
    ) -> Any:
        """Load a value and `apply` what is attached. It may need that first, as Keras needs its registry."""
        try:
            value = self.load(stored, paired, tolerant=tolerant)
            if not (self.broken and self.attached):
                apply(self.attached)
                return value
        except FAULTS:
            self.new_classes.clear()
            self.load(stored, paired, tolerant=True)
            if not self.attached:
                raise
        apply(self.attached)
        self.attached, self.broken = [], Damage()
        value = self.load(stored, paired, tolerant=tolerant)
        apply(self.attached)
        return value

    def _buffers(self, packed: Packed) -> Iterator[Any]:
        return map(self.reader.get, packed.buffers)

    def _strict(self, packed: Packed, stream: bytes, paired: Sequence[Any]) -> pickle.Unpickler:
        if not paired:
            unpickler = _Unpickler(file := io.BytesIO(stream), buffers=self._buffers(packed))
            unpickler.file = file
            return unpickler
        # Setting an unpickler's memo has no effect, so a pickle of its own fills it.
        step = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
        body = step * len(paired) + pickle.NONE + pickle.STOP
        prefix = pickle.PROTO + b"\5" + pickle.FRAME + struct.pack("<Q", len(body)) + body
        unpickler = _Unpickler(file := io.BytesIO(prefix + stream), buffers=self._buffers(packed))
        unpickler.file, unpickler.paired = file, iter(paired)
        unpickler.load()
        return unpickler

    def _read(self, unpickler: Any, packed: Packed, first: int) -> Any:
        # Some objects look for names in their caller's frame as they load, as those of a model formula do.
        value = types.FunctionType((lambda load: load()).__code__, self.namespace)(unpickler.load)
        self._complete(unpickler)
        if self._bind is not None:
            for _ in range(packed.parts):
                if type(part := unpickler.load()) is list:
                    self.attached += part
                else:
                    self.offer(part)
                self._complete(unpickler)
        self.table = ObjectPairs.of_load(unpickler, first, packed.tracked)
        return value

    def _complete(self, unpickler: Any) -> None:
        """Load what the objects' own pickling has left out, if anything follows."""
        while (mark := unpickler.file.read(1)) == FOLLOWS:
            if why := self.broken.inside(unpickler.load()):
                self.warnings.append(f"An object lacks a part that its own pickling leaves out ({why}).")
        unpickler.file.seek(-len(mark), io.SEEK_CUR)


# Loading in part


class Broken:
    """Stands where a value could not be loaded, and takes whatever the pickle would put into that."""

    def __init__(self, why: str) -> None:
        self.why = why

    def _ignore(self, *args: Any) -> None:
        pass

    append = extend = add = __setitem__ = _ignore


class Damage:
    def __init__(self) -> None:
        self._objects: dict[int, tuple[Any, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    def note(self, value: Any, why: str) -> None:
        self._objects.setdefault(id(value), (value, why))

    def note_paired(self, paired: Sequence[Any]) -> bool:
        if Broken not in set(map(type, paired)):
            return False
        for seed in paired:
            if type(seed) is Broken:
                self.note(seed, seed.why)
        return True

    def among(self, ids: Iterable[int]) -> str | None:
        return next((self._objects[i][1] for i in ids if i in self._objects), None)

    def inside(self, value: Any, depth: int = 4) -> str | None:
        """Say why a value, or one in its plain containers, is broken. Other objects are noted when built."""
        if not self._objects:
            return None
        if id(value) in self._objects:
            return self._objects[id(value)][1]
        if depth and type(value) in (tuple, list, dict, set, frozenset):
            items = (*value, *value.values()) if type(value) is dict else value
            return next(filter(None, (self.inside(item, depth - 1) for item in items)), None)
        return None


def _persistent(pid: Any) -> Any:
    """Return the object for a persistent id: the position of a library's `nan`, or a container's address."""
    return nan_of(pid) if type(pid) is int else owned.find(pid)


def _why(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _guarded(count: int, build: Callable[..., Any]) -> Callable[[_PartialUnpickler], None]:
    def load(self: _PartialUnpickler) -> None:
        parts = self.stack[-count:]
        del self.stack[-count:]
        why = self.damage.inside(parts, 5)
        if why is None:
            try:
                self.stack.append(build(self, *parts))
                return
            except FAULTS as error:
                why = _why(error)
        # A state setter is called with its object and the state, and its result is thrown away.
        if getattr(parts[0], "__name__", "").startswith(("fill_", "_function_setstate")):
            self.damage.note(parts[1][0], why)
        self.stack.append(Broken(why))
        self.damage.note(self.stack[-1], why)

    return load


class _PartialUnpickler(private_names.PythonUnpickler):
    """Loads what can be loaded from a pickle that fails as a whole."""

    stack: list[Any]
    memo: dict[int, Any]
    dispatch: ClassVar[dict[int, Any]] = dict(private_names.PythonUnpickler.dispatch)

    def __init__(self, file: Any, buffers: Iterator[Any], paired: Sequence[Any], damage: Damage) -> None:
        super().__init__(file, buffers=buffers)
        self.memo.update(enumerate(paired))
        self.file, self.damage = file, damage

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*renames.locate(module, name))

    def persistent_load(self, pid: Any) -> Any:
        try:
            return _persistent(pid)
        except FAULTS as error:
            self.damage.note(broken := Broken(_why(error)), broken.why)
            return broken

    def _load_build(self) -> None:
        below = len(self.stack) - 1
        target, why = self.stack[-2], self.damage.inside(self.stack[-2:], 5)
        if why is None:
            try:
                self.load_build()  # type: ignore[attr-defined]
            except FAULTS as error:
                why = _why(error)
        del self.stack[below:]
        if why is not None:
            self.damage.note(target, why)

    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.STACK_GLOBAL[0]] = _guarded(2, lambda self, module, name: self.find_class(module, name))
    dispatch[pickle.REDUCE[0]] = _guarded(2, lambda _, make, args: make(*args))
    dispatch[pickle.NEWOBJ[0]] = _guarded(2, lambda _, cls, args: cls.__new__(cls, *args))
    dispatch[pickle.NEWOBJ_EX[0]] = _guarded(3, lambda _, cls, args, named: cls.__new__(cls, *args, **named))
