"""Isolates the items of a `map` batch, as if each had been sent alone.

They were pickled together, so they share whatever their arguments and the function had in common.
A copy for each item would be slow where that is large and only read. So what an item shares is compared
just before it runs, and it gets a copy if an earlier item has changed any of that.
"""

from __future__ import annotations

import contextlib
import functools
import time
import types
from collections.abc import Callable
from typing import Any

from nbexec.functions.packing import Call, arguments_of
from nbexec.objects.reach import Reach
from nbexec.objects.snapshot import state_digest
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.dumping import copy_of
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind
from nbexec.serialization.namespace import main_namespace

_SLOW_S = 0.5  # this decides only whether to give advice


class Batch:
    def __init__(
        self, fn: Any, calls: list[Call], reload: Callable[[], tuple[Any, list[Call]]] | None
    ) -> None:
        """Note the state of what the items share.

        `reload` gives the function and the calls again, untouched. With None, the items share freely.
        """
        self._fn, self._calls, self._is_isolated = fn, calls, reload is not None
        self._untouched = functools.cache(reload or tuple)
        self._began, self._spent = time.monotonic(), 0.0
        self._shared = _shared_with_earlier(fn, calls) if reload else []
        values = {key: value for shared in self._shared for key, value in shared.items()}
        self._digests = {key: state_digest(value) for key, value in values.items()}
        self._changed: set[int] = set()
        self.lost_change = ""  # the warning, if an item has changed an argument

    @property
    def warnings(self) -> list[str]:
        slow = self._spent > max(_SLOW_S, (time.monotonic() - self._began) / 2)
        advice = (
            "`map` spent most of its time on comparing and copying an object that its items share. "
            "If they only read it, or may see each other's changes, pass `chunksize`."
        )
        return [each for each in (advice * slow, self.lost_change) if each]

    def item(self, position: int) -> tuple[Any, Call]:
        """Return an item's function and arguments, just before it runs."""
        if not (self._digests and any(map(self._has_changed, self._shared[position].values()))):
            return self._fn, self._calls[position]
        fn, calls = self._untouched()
        if _carries_arguments(fn):
            return self._timed(copy_of, (fn, calls[position]))
        return self._fn, self._timed(copy_of, calls[position])

    def shared_on_purpose(self) -> list[Any]:
        """Return the arguments that the first two items both have, if they may see each other's changes."""
        if self._is_isolated or len(self._calls) < 2:
            return []
        first = set(map(id, arguments_of(self._calls[:1])))
        return [each for each in arguments_of(self._calls[1:2]) if id(each) in first]

    def keep(self, result: Any) -> Any:
        """Copy a result, which is packed at the end and may hold a part of what a later item changes."""
        if self._digests and kind_of(type(result)) is not Kind.CONSTANT:
            with contextlib.suppress(*FAULTS):  # packing it reports that
                return self._timed(copy_of, result)
        return result

    def _has_changed(self, value: Any) -> bool:
        if id(value) not in self._changed and self._timed(state_digest, value) != self._digests[id(value)]:
            self._changed.add(id(value))
        return id(value) in self._changed

    def _timed(self, step: Callable[[Any], Any], value: Any) -> Any:
        began, result = time.monotonic(), step(value)
        self._spent += time.monotonic() - began
        return result


def _shared_with_earlier(fn: Any, calls: list[Call]) -> list[dict[int, Any]]:
    """Find, for each item, the objects that may change and that an earlier item has too."""
    own = [fn] if _carries_arguments(fn) and _has_state(fn) else []
    if not own and set(map(type, arguments_of(calls))) <= ATOMS:
        return []
    reach = Reach(main_namespace())
    found: list[dict[int, Any]] = []
    for args, named in calls:
        reach.met_again = {}
        reach.add([*own, *args, *named.values()])
        met_again = reach.met_again if found else {}
        found.append({key: value for key, value in met_again.items() if _has_state(value)})
    return found


def _carries_arguments(fn: Any) -> bool:
    """Tell whether what the function holds counts among each item's arguments.

    A method or a callable object keeps its state instead, such as a model that it loads on first use.
    """
    return isinstance(fn, types.FunctionType | functools.partial)


def _has_state(value: Any) -> bool:
    """Tell whether an item can change it. A function's globals belong to the process, as in any pool."""
    if type(value) is types.FunctionType:
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    if type(value) is tuple:
        return not set(map(type, value)) <= ATOMS
    return not isinstance(value, type) and value is not main_namespace()
