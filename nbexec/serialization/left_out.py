"""An adapter for classes whose `__getstate__` leaves attributes out, as they must to be saved in a file.

A job is no file: the object should go on as it would have. So what is left out travels after all if it is the
notebook's variable or code, or if the class is the user's. The rest stays, and survives an update in place.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbexec.serialization import owned
from nbexec.serialization.buffers import Sink
from nbexec.serialization.instances import ByOwnPickling, set_state
from nbexec.serialization.kinds import ATOMS, FAULTS, Comparison

_LARGEST = 64 << 20
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_thread = threading.local()
#: Set by `pickling`. It raises if a value cannot be pickled, and else gives its size.
measure: Callable[[Any, Any], int] = lambda value, owner: 0  # noqa: E731


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (dict, list, set, tuple) and not value)


def _is_blank_in(state: Any, name: str) -> bool:
    return type(state) is dict and state.get(name, True) is None


def _left_out(value: Any, state: Any) -> dict[str, Any]:
    state = state[0] if type(state) is tuple and len(state) == 2 and type(state[1]) is dict else state
    if type(state) is not dict:
        return {}
    own = vars(value).items()
    return {name: each for name, each in own if not _is_blank(each) and _is_blank(state.get(name))}


def _has_users_getstate(cls: type) -> bool:
    return owned.is_users(getattr(getattr(cls, "__getstate__", None), "__module__", ""))


def _is_given(value: Any, variables: set[int]) -> bool:
    """Tell whether it is, or directly holds, a variable or the notebook's code, such as a callback."""
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple, set) else ()
    homes = (
        getattr(e if callable(e) else type(e), "__module__", None)
        for e in (value, *itertools.islice(parts, 100))
    )
    return id(value) in variables or "__main__" in homes


def _travelling(value: Any, left_out: dict[str, Any]) -> dict[str, Any]:
    # A number or a flag may describe a handle, which is not there on the other side.
    wanted = {name: each for name, each in left_out.items() if type(each) not in (int, bool)}
    if wanted and not _has_users_getstate(type(value)):
        variables = {id(each) for name, each in vars(sys.modules["__main__"]).items() if name[:1] != "_"}
        wanted = {
            n: each for n, each in wanted.items() if type(each) not in ATOMS and _is_given(each, variables)
        }
    trying = vars(_thread).setdefault("trying", set())
    if not wanted or id(value) in trying:
        return {}
    trying.add(id(value))
    try:
        return {name: each for name, each in wanted.items() if _fits(each, value)}
    finally:
        trying.remove(id(value))


def _fits(part: Any, owner: Any) -> bool:
    try:
        return measure(part, owner) < _LARGEST or not _has_users_getstate(type(owner))
    except FAULTS:
        return False


class FiltersItsState(ByOwnPickling):
    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        if special := super().reduce(value, sink, bases):
            return special
        reduced = value.__reduce_ex__(5)
        more = len(reduced) > 2 and _travelling(value, _left_out(value, reduced[2]))
        return (
            (*reduced[:2], (reduced[2], tuple(more.items())), None, None, fill_left_out) if more else reduced
        )

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        try:
            reduced = change.reduce(value)
        except FAULTS:
            return None
        state, more = reduced[2] if reduced[-1] is fill_left_out else ((*reduced, None)[2], ())
        if state is None or not change.same_arguments or super().reduce(value, Sink(), None):
            return super().patch(value, change)
        return "filtered", (dict(state) if type(state) is dict else state, more, change.removed)

    def apply(self, target: Any, how: str, content: Any) -> None:
        if how != "filtered":
            super().apply(target, how, content)
            return
        state, more, removed = content
        left_out = _left_out(target, target.__getstate__())
        sent = _travelling(target, left_out)
        for name in sent:
            vars(target)[name] = None if _is_blank_in(state, name) else vars(target)[name]
        set_state(
            target, state, [*removed, *(name for name in sent if type(state) is dict and name not in state)]
        )
        names = vars(target)
        names.update(more)
        for name, old in left_out.items():
            wiped = _is_blank(names.get(name)) or type(old) in _LOCKS
            if wiped and name not in sent and name not in removed:
                names[name] = old


def fill_left_out(value: Any, state: tuple[Any, tuple[tuple[str, Any], ...]]) -> None:
    set_state(value, state[0], ())
    vars(value).update((name, each) for name, each in state[1] if _is_blank(vars(value).get(name)))
