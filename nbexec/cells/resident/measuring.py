"""Tells whether a value is small enough to come back at once, and what one that stays leads to."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any

from nbexec.cells.resident.messages import HeldValue
from nbexec.objects.reach import Reach
from nbexec.serialization import code
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Counter, Ref
from nbexec.serialization.kinds import FAULTS, Adapter, type_name
from nbexec.serialization.pickling import TooLarge, trial

SMALL = 256 << 10
_CONTAINERS = (collections.OrderedDict, dict, set, list)


class Unpaired(Reach):
    """It finds the part of some values that only the resident has, and stops at what the kernel has too."""

    def __init__(self, namespace: dict[str, Any], keys: dict[int, int], through: Container[int] = ()) -> None:
        """It goes on `through` the paired objects with these ids."""
        super().__init__(namespace, {})
        self._keys, self._through = keys, through
        self.paired: list[Any] = []
        self.size = 0

    def _open(self, value: Any, adapter: Adapter) -> Iterable[Any]:
        if id(value) in self._keys and id(value) not in self._through:
            self.paired.append(value)
            return ()
        if type(value) in _CONTAINERS and not value:  # a model's layers have thousands of those
            self.size += sys.getsizeof(value)
            return ()
        if type(value) is types.FrameType and value.f_back is None:  # a generator's, in Python 3.10
            self.names |= code.global_names(value.f_code)[0] if value.f_globals is self._namespace else set()
            return list(value.f_locals.values())
        parts = list(super()._open(value, adapter))
        self.size += adapter.size(value) + sum(
            [len(each) for each in parts if type(each) is str or type(each) is bytes]
        )
        return parts

    def describe(self, value: Any, paired_arrays: Memory, why: str = "") -> HeldValue:
        size = self.size or sys.getsizeof(value)
        views = (
            [view for array in self.arrays for view in paired_arrays.sharing(array)] if paired_arrays else []
        )
        keys = sorted({self._keys[id(each)] for each in (*self.paired, *views)})
        return HeldValue(type_name(value), size, why, keys, sorted(self.names), sorted(self.writes))


class _Budget(Counter):
    def put(self, buffer: Any) -> Ref:
        name = super().put(buffer)
        if self.size > SMALL:
            raise TooLarge
        return name


def is_small(value: Any, namespace: dict[str, Any], paired: Sequence[Any]) -> bool | None:
    """Tell it by pickling the value, which stops at the limit. Return None if it cannot be pickled."""
    try:
        trial(value, namespace, _Budget(), paired, SMALL)
    except TooLarge:
        return False
    except FAULTS:
        return None
    return True
