"""Loads what can be loaded from a pickle that fails as a whole."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from nbexec.migrations import renames
from nbexec.serialization import owned
from nbexec.serialization.kinds import FAULTS, nan_of
from nbexec.system import private_names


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


def persistent(pid: Any) -> Any:
    """Return the object for a persistent id: the position of a library's `nan`, or a container's address."""
    return nan_of(pid) if type(pid) is int else owned.find(pid)


def _why(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _guarded(count: int, build: Callable[..., Any]) -> Callable[[Unpickler], None]:
    def load(self: Unpickler) -> None:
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


class Unpickler(private_names.PythonUnpickler):
    stack: list[Any]
    memo: dict[int, Any]
    dispatch: ClassVar[dict[int, Any]] = dict(private_names.PythonUnpickler.dispatch)

    def __init__(self, file: Any, buffers: Iterator[Any], paired: Sequence[Any], damage: Damage) -> None:
        super().__init__(file, buffers=buffers)
        self.memo.update(enumerate(paired))
        self.damage = damage

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*renames.locate(module, name))

    def persistent_load(self, pid: Any) -> Any:
        try:
            return persistent(pid)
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
