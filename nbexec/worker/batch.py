"""Keeps the items of a `map` batch apart, as if each had been sent alone.

They were pickled together, so they share whatever their arguments and the function had in common.
A copy for each item would be slow where that is large and only read. So an item gets one only if an
earlier item has changed what it is about to use.
"""

from __future__ import annotations

import time
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

from nbexec.store import Blobs
from nbexec.transport.calls import Call
from nbexec.transport.digests import state_digest
from nbexec.transport.kinds import ATOMS, Kind, kind_of, type_name
from nbexec.transport.loading import Loader
from nbexec.transport.pickling import Dump, main_namespace

_ALWAYS_CHECKED = 3  # first uses
_FREE_S = 0.5  # of checking; past that, checks may take a fifth of the time


class _Watched:
    def __init__(self, value: Any, uses: int) -> None:
        self.value = value
        self.digest = state_digest(value)
        self.left = uses
        self.used = 0
        self.unchecked = 0
        self.changed = False


class Batch:
    def __init__(
        self, fn: Any, calls: list[Call], reload: Callable[[], tuple[Any, list[Call]]], blobs: Blobs
    ) -> None:
        """`reload` gives the function and the calls again, untouched."""
        self._fn, self._calls, self._reload, self._blobs = fn, calls, reload, blobs
        self._untouched: tuple[Any, list[Call]] | None = None
        self._began, self._spent = time.monotonic(), 0.0
        self.warnings: list[str] = []
        values = [value for call in calls for value in _arguments(call) if type(value) not in ATOMS]
        values += [fn] * len(calls) if _has_state(fn) else []
        uses = Counter(map(id, values))
        self._watched = {
            key: _Watched(value, uses[key])
            for key, value in {id(value): value for value in values if len(calls) > 1}.items()
            if kind_of(type(value)) is not Kind.CONSTANT and (uses[key] > 1 or not _is_flat(value))
        }

    def item(self, position: int) -> tuple[Any, Call]:
        """Call it just before that item runs."""
        call = self._calls[position]
        if self._watched:
            watched = filter(None, (self._watched.get(id(value)) for value in (self._fn, *_arguments(call))))
            if any([self._has_changed(each, first=not position) for each in watched]):
                fn, calls = self._untouched = self._untouched or self._reload()
                dump = Dump(self._blobs, main_namespace(), with_globals=False).write((fn, calls[position]))
                return Loader(self._blobs, main_namespace()).load(dump.finish())
        return self._fn, call

    def _has_changed(self, watched: _Watched, *, first: bool) -> bool:
        watched.used, watched.left = watched.used + 1, watched.left - 1
        if first or watched.changed:
            return watched.changed
        now = time.monotonic()
        affordable = self._spent < _FREE_S + (now - self._began) / 5
        if watched.used > _ALWAYS_CHECKED and watched.left and not affordable:
            watched.unchecked += 1
            return False
        watched.changed = state_digest(watched.value) != watched.digest
        self._spent += time.monotonic() - now
        if watched.changed and watched.unchecked:
            self.warnings.append(
                f"An item of `map` changed a {type_name(watched.value)} that the items share, and up to "
                f"{watched.unchecked} later items of its batch saw that. Pass chunksize=1, or copy it first."
            )
        watched.unchecked = 0
        return watched.changed


def _arguments(call: Call) -> tuple[Any, ...]:
    return (*call[0], *call[1].values())


def _has_state(fn: Any) -> bool:
    """Apart from its globals, which belong to the process, as in any pool."""
    if type(fn) is types.FunctionType:
        return bool(fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__)
    return not isinstance(fn, type)


def _is_flat(value: Any) -> bool:
    """Whether it holds no other object that can change."""
    if type(value) in (list, tuple, dict):
        return set(map(type, value.values() if type(value) is dict else value)) <= ATOMS
    return kind_of(type(value)) is Kind.ARRAY and not value.dtype.hasobject
