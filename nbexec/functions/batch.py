"""Keeps the items of a `map` batch apart, as if each had been sent alone.

They were pickled together, so they share whatever their arguments and the function had in common.
A copy for each item would be slow where that is large and only read. So an item gets one only if an
earlier item has changed what it is about to use.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

from nbexec.functions.packing import Call
from nbexec.objects.reach import Reach
from nbexec.serialization.digests import state_digest
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, kind_of, type_name
from nbexec.serialization.loading import Loader
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.store import Blobs

_ALWAYS_CHECKED = 2  # first uses
_FREE_S = 0.1  # of checking; past that, checks may take a fifth of the time
_SLOW_S = 0.5  # of copying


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
        self, fn: Any, calls: list[Call], reload: Callable[[], tuple[Any, list[Call]]] | None, blobs: Blobs
    ) -> None:
        """`reload` gives the function and the calls again, untouched. With None, the items share freely."""
        self._fn, self._calls, self._reload, self._blobs = fn, calls, reload, blobs
        self._untouched: tuple[Any, list[Call]] | None = None
        self._began, self._spent, self._copying = time.monotonic(), 0.0, 0.0
        self.warnings: list[str] = []
        self._shared = _shared_with_earlier(fn, calls) if reload else []
        uses = Counter(key for shared in self._shared for key in shared)
        values = {key: value for shared in self._shared for key, value in shared.items()}
        self._watched = {key: _Watched(value, uses[key]) for key, value in values.items()}

    def item(self, position: int) -> tuple[Any, Call]:
        """Call it just before that item runs."""
        shared = self._shared[position] if self._watched else ()
        if not any([self._has_changed(self._watched[key]) for key in shared]):
            return self._fn, self._calls[position]
        assert self._reload
        fn, calls = self._untouched = self._untouched or self._reload()
        if _carries_arguments(fn):
            return self._copy((fn, calls[position]))
        return self._fn, self._copy(calls[position])

    def keep(self, result: Any) -> Any:
        """A result is packed at the end, and may hold a part of what a later item changes."""
        if self._watched and type(result) not in ATOMS and kind_of(type(result)) is not Kind.CONSTANT:
            with contextlib.suppress(*FAULTS):  # packing it reports that
                return self._copy(result)
        return result

    def _copy(self, value: Any) -> Any:
        began, before = time.monotonic(), self._copying
        dump = Dump(self._blobs, main_namespace(), with_globals=False).write(value)
        copy = Loader(self._blobs, main_namespace()).load(dump.finish())
        self._copying += time.monotonic() - began
        if before <= _SLOW_S < self._copying and self._copying > (time.monotonic() - self._began) / 2:
            self.warnings.append(
                "`map` spent most of its time on copies, since its items change or return an object that "
                "they share. If they may see each other's changes, pass `chunksize`."
            )
        return copy

    def _has_changed(self, watched: _Watched) -> bool:
        watched.used, watched.left = watched.used + 1, watched.left - 1
        if watched.changed:
            return True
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


def _shared_with_earlier(fn: Any, calls: list[Call]) -> list[dict[int, Any]]:
    """For each item, the objects that may change and that an earlier item has too."""
    own = [fn] if _carries_arguments(fn) and _has_state(fn) else []
    arguments = [(*args, *named.values()) for args, named in calls]
    if not own and set(map(type, itertools.chain.from_iterable(arguments))) <= ATOMS:
        return []
    reach = Reach(main_namespace())
    found: list[dict[int, Any]] = []
    for values in arguments:
        reach.again = {}
        reach.add([*own, *values])
        found.append({key: value for key, value in reach.again.items() if _has_state(value)} if found else {})
    return found


def _carries_arguments(fn: Any) -> bool:
    """A method or a callable object keeps its state instead, such as a model that it loads on first use."""
    return isinstance(fn, types.FunctionType | functools.partial)


def _has_state(value: Any) -> bool:
    """Apart from a function's globals, which belong to the process, as in any pool."""
    if type(value) is types.FunctionType:
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    if type(value) is tuple:
        return not set(map(type, value)) <= ATOMS
    return not isinstance(value, type) and value is not main_namespace()
