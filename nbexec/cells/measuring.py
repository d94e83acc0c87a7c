"""Measures the part of a value that the kernel lacks, to tell whether it comes back at once or stays."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any

from nbexec.objects.reach import Reach
from nbexec.serialization import code
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.buffers import Counter, Ref
from nbexec.serialization.kinds import ATOMS, FAULTS, Adapter, Kind
from nbexec.serialization.pickling import TooLarge, trial

SMALL = 256 << 10  # a resident keeps what is larger
LARGE = 64 << 20  # the store keeps what would take more of the kernel's memory
_CONTAINERS = (collections.OrderedDict, dict, set, list)
_SAMPLE = 1000  # so many items of a container stand for all
_HEADER = 56  # the bytes that Python adds to a text, or takes for an instance


class Unpaired(Reach):
    """Searches some values, and stops at the objects whose ids are in `known`, which the kernel has too.

    `size` adds up its data, much as a pickle would. `overhead` is what Python's objects take besides.
    """

    def __init__(
        self, namespace: dict[str, Any], known: Container[int], through: Container[int] = ()
    ) -> None:
        """Begin a search, which goes on `through` the known objects with these ids."""
        super().__init__(namespace, {})
        self._known, self._through = known, through
        self.paired: list[Any] = []
        self.size = self.overhead = 0

    def _open(self, value: Any, adapter: Adapter) -> Iterable[Any]:
        if id(value) in self._known and id(value) not in self._through:
            self.paired.append(value)
            return ()
        if type(value) in _CONTAINERS and not value:  # a model's layers have thousands of those
            self.size += sys.getsizeof(value)
            return ()
        if type(value) is types.FrameType and value.f_back is None:  # a generator's, in Python 3.10
            self.names |= code.global_names(value.f_code)[0] if value.f_globals is self._namespace else set()
            return list(value.f_locals.values())
        parts = list(super()._open(value, adapter))
        self.size += (own := adapter.size(value))
        self.overhead += 0 if own else _HEADER
        self._count_constants(parts, len(parts) // _SAMPLE + 1)
        return parts

    def _count_constants(self, parts: list[Any], step: int) -> None:
        """Add the numbers, texts and rows among an object's parts, which a search passes over."""
        texts: dict[int, int] = {}
        for part in parts[::step]:
            cls = type(part)
            if cls is str or cls is bytes:
                texts[id(part)] = len(part)
            elif cls is tuple and step > 1 and set(map(type, part)) <= ATOMS:
                self.overhead += step * sum(map(sys.getsizeof, (part, *part)))
            elif cls is float or (step > 1 and _is_copied_constant(part)):
                self.overhead += step * sys.getsizeof(part)
        self.size += step * sum(texts.values())
        self.overhead += step * len(texts) * _HEADER


def _is_copied_constant(value: Any) -> bool:
    """Tell whether each place that holds it costs an object, as for a date or a large number."""
    if type(value) is int:
        return not -5 <= value <= 256
    return value is not None and type(value) is not bool and kind_of(type(value)) is Kind.CONSTANT


class _Budget(Counter):
    def put(self, buffer: Any) -> Ref:
        name = super().put(buffer)
        if self.size > SMALL:
            raise TooLarge
        return name


def is_small(value: Any, namespace: dict[str, Any], paired: Sequence[Any]) -> bool | None:
    """Tell by pickling whether a value is within `SMALL`. Return None if it cannot be pickled."""
    try:
        trial(value, namespace, _Budget(), paired, SMALL)
    except TooLarge:
        return False
    except FAULTS:
        return None
    return True
