"""tqdm: a bar that has finished travels as a closed one, with its count."""

from __future__ import annotations

import pickle
import types
from collections.abc import Iterator
from typing import Any

from nbexec.serialization.instances import ByOwnPickling

# Its display, and its place in an `async for`.
_LEFT_OUT = ("fp", "sp", "disp", "container", "iterable_iterator", "iterable_next")


def _reduce(bar: Any) -> tuple[Any, ...]:
    is_full = bool(bar.total) and bar.n >= bar.total
    if not (bar.disable or is_full):
        raise pickle.PicklingError(
            "a progress bar that has not finished belongs to the process that draws it"
        )
    state = {name: value for name, value in vars(bar).items() if name not in _LEFT_OUT}
    items = bar.iterable
    is_used_up = items.gi_frame is None if isinstance(items, types.GeneratorType) else is_full
    if isinstance(items, Iterator) and is_used_up:
        state["iterable"] = iter(())
    # The class's own `__new__` would enter it among the bars on the screen.
    return rebuild_bar, (type(bar),), state | {"disable": True, "dynamic_ncols": False}


def rebuild_bar(cls: type) -> Any:
    return object.__new__(cls)


ADAPTERS = {"tqdm.std.tqdm": ByOwnPickling(reducer=_reduce)}
