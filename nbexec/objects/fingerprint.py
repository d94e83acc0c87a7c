"""Digests of content that hold across kernels, which pickles do not.

A pickle varies with hash seeds, with which equal strings are one object, and with where code was
written. Here sets are sorted, text goes by value, and code goes by what it does.
"""

from __future__ import annotations

import enum
import io
import itertools
import pickle
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from nbexec.migrations import renames
from nbexec.serialization import classes, code
from nbexec.serialization.adapters import kind_of, reduce_wrapper
from nbexec.serialization.buffers import Hasher
from nbexec.serialization.kinds import ATOMS, Kind
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.pickling import Pickler


class Fingerprint:
    """Hashes values by their content.

    `objects` lists all that was met but scalars and text. Equal digests mean lists that correspond.

    The globals of notebook functions, those that have `namespace`, are looked up in `values`.
    `stand_in` may give the parts to take for an object's own.
    """

    def __init__(
        self,
        namespace: dict[str, Any],
        values: dict[str, Any] | None = None,
        stand_in: Callable[[Any], Iterable[Any] | None] = lambda value: None,
    ) -> None:
        self._stand_in = stand_in
        self._namespace = namespace
        self._values = namespace if values is None else values
        self._reducer = Pickler(io.BytesIO(), Hasher(), namespace, with_globals=False)
        self._hash = xxhash.xxh3_128()
        self._positions: dict[int, int] = {}
        self._sorting: set[int] = set()
        self.objects: list[Any] = []

    def digest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> Fingerprint:
        # A stack of iterators, since a value may be nested deeper than Python's calls can be.
        stack = [iter((value,))]
        while stack:
            for item in stack[-1]:
                if type(item) in ATOMS:
                    self._hash.update(pickle.dumps(item, 5))
                elif (parts := self._open(item)) is not None:
                    stack.append(iter(parts))
                    break
            else:
                stack.pop()
                self._hash.update(b")")
        return self

    def _open(self, value: Any) -> Iterable[Any] | None:
        cls = type(value)
        kind = kind_of(cls)
        if id(value) in self._positions:
            self._hash.update(b"@%d;" % self._positions[id(value)])
            return None
        if kind is not Kind.CONSTANT and kind is not Kind.HOLDER:
            self._positions[id(value)] = len(self.objects)
        self.objects.append(value)
        self._hash.update(b"(")
        if cls is list or cls is tuple:
            return self._sequence(cls.__name__, value)
        if cls is dict:
            return self._sequence("dict", [*value, *value.values()])
        if isinstance(value, set | frozenset):
            return (cls, *self._sorted(value), getattr(value, "__dict__", None))
        if cls is bytearray or cls is pickle.PickleBuffer:
            return ("bytes", Hasher().put(value if cls is bytearray else value.raw()))
        if cls is types.CodeType:
            return (code.code_digest(value),)
        if kind is Kind.FUNCTION and code.by_value(value):
            return reduce_wrapper(value) or self._function(value)
        if kind is Kind.CLASS:
            return self._class(value) if code.by_value(value) else (value.__module__, value.__qualname__)
        if isinstance(value, enum.Enum):
            return (cls, value._name_, value._value_)
        if cls is typing.TypeVar:
            return ("TypeVar", value.__name__)
        if parts := self._stand_in(value):
            return parts
        reduced = self._reducer.reduce(value)
        if isinstance(reduced, str):
            return renames.key_name(getattr(value, "__module__", None), reduced)
        make, args, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:  # whether it is the object's own or a copy is no part of the content
            state = dict(state)
        return (make, args, state, tuple(items or ()), tuple(pairs or ()))

    def _sequence(self, tag: str, items: Any) -> Iterable[Any]:
        if len(items) > 16:
            found = set(map(type, items))
            if found == {tuple}:
                found = set(map(type, itertools.chain.from_iterable(items)))
            if found <= ATOMS:
                file = io.BytesIO()
                pickler = pickle.Pickler(file, 5)
                pickler.fast = True
                pickler.dump(items)
                return (tag, "atoms", xxhash.xxh3_128_hexdigest(file.getbuffer()))
        return itertools.chain((tag, len(items)), items)

    def _sorted(self, items: Any) -> list[Any]:
        if set(map(type, items)) <= ATOMS:
            return sorted(items, key=ascii)
        if id(items) in self._sorting:  # an item leads back to the set
            return [len(items)]

        def alone(item: Any) -> str:
            inner = Fingerprint(self._namespace, self._values, self._stand_in)
            inner._sorting = self._sorting | {id(items)}
            inner._positions = dict(self._positions) if len(self._positions) < 1000 else {}
            return inner.add(item).digest()

        return sorted(items, key=alone)

    def _function(self, function: Any) -> Iterable[Any]:
        home = self._values if function.__globals__ is self._namespace else function.__globals__
        names = sorted(name for name in code.global_names(function.__code__)[0] if is_sendable(name, home))
        return (
            function.__name__,
            function.__code__,
            function.__defaults__,
            tuple((function.__kwdefaults__ or {}).items()),
            function.__closure__,
            tuple(vars(function).items()),
            tuple((name, home[name]) for name in names),
        )

    def _class(self, cls: type) -> Iterable[Any]:
        members = {k: v for k, v in classes.members_of(cls).items() if k not in classes.INCIDENTAL}
        values = tuple((m.name, m.value) for m in cls) if issubclass(cls, enum.Enum) else ()
        if sys.version_info >= (3, 11) and issubclass(cls, enum.Flag):
            members = {k: v for k, v in members.items() if not k.startswith("_")}
        return (cls.__qualname__, type(cls), cls.__bases__, values, tuple(sorted(members.items())))
