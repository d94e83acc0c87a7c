"""Pairs each object that was sent with its copy, so that one side can name an object of the other.

A pickler and an unpickler number objects alike in their memos. The number is the object's key.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

_TEXT = (str, bytes)
_UNTRACKED_IN_BULK = frozenset({str, bytes, tuple})
_MOST_PASSES = 12


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector. Making a million objects would set off full collections that free nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class ObjectPairs:
    """The objects of one pickle, by key. A very large one's memo is read on demand, and without tuples."""

    def __init__(self, objects: dict[int, Any] | Callable[[], dict[int, Any]]) -> None:
        self._objects = objects

    @property
    def objects(self) -> dict[int, Any]:
        if not isinstance(self._objects, dict):
            with collector_paused():
                self._objects = self._objects()
        return self._objects

    @classmethod
    def of_dump(cls, pickler: Any, first: int, roots: Iterable[Any]) -> ObjectPairs:
        """Number a dump's objects, but for text that is not one of `roots`, and pickling's temporaries."""
        kept = {id(root) for root in roots}
        objects = {
            key: value
            for key, value in pickler.memo.copy().values()
            if key >= first and (type(value) not in _TEXT or id(value) in kept)
        }
        pickler.clear_memo()
        _drop_temporaries(objects)
        return cls(objects)

    @classmethod
    def of_large_dump(cls, pickler: Any, first: int, *, with_tuples: bool = False) -> ObjectPairs:
        left_out = _TEXT if with_tuples else _UNTRACKED_IN_BULK
        return cls(lambda: _without(left_out, pickler.memo.copy().values(), first))

    @classmethod
    def of_load(cls, unpickler: Any, first: int, tracked: list[int] | None) -> ObjectPairs:
        if tracked is None:
            return cls(lambda: _without(_UNTRACKED_IN_BULK, unpickler.memo.copy().items(), first))
        memo = unpickler.memo.copy() if tracked else {}
        return cls({key: memo[key] for key in tracked})


def _without(types: Container[type], entries: Iterable[tuple[int, Any]], first: int) -> dict[int, Any]:
    return {key: value for key, value in entries if type(value) not in types and key >= first}


def _drop_temporaries(objects: dict[int, Any]) -> None:
    probe = {0: object()}
    alone = sys.getrefcount(probe[0])
    # A tuple is numbered after its items and a list before them, so passes take turns in direction.
    keys = sorted(objects)
    for _ in range(_MOST_PASSES):
        before = len(objects)
        for key in keys:
            if sys.getrefcount(objects[key]) <= alone:
                del objects[key]
        if len(objects) == before:
            return
        keys = [key for key in reversed(keys) if key in objects]
