"""What a resident is sent with each cell, and what it says in each result of the values that stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbexec.serialization.message import Message

PAIRS = "pairs"  # the name of the table that a resident's results refer to


class HeldValue(NamedTuple):
    """It is stored as a plain tuple."""

    type: str = ""
    size: int = 0
    why: str = ""  # it cannot be pickled, if that is known
    keys: Sequence[int] = ()  # of the paired objects that it holds
    reads: Sequence[str] = ()  # the globals of the functions in it
    writes: Sequence[str] = ()


@dataclass
class Update(Message):
    """All that has changed in the kernel since the last one, as far as this cell can reach."""

    pairing: str  # a new kernel starts a new one
    number: int
    follows: int  # the number of the last one
    seeds: list[int]  # the keys of the pairs that the cell can reach, in the order that `packed` has them
    packed: Sequence[Any]  # values by name, patches and replacements
    unbound: list[str]  # these have another value in the kernel now, or none
    forgotten: list[int]  # the keys of pairs that the kernel has no use for
    held: list[str]  # the names that the kernel takes to be held here
    # By the number of each cell that the kernel has not merged: the names that were written after it.
    unmerged: dict[int, list[str]]
    reaches_all: bool  # it uses values that the kernel cannot look into, so it may change any pair
    # A fetch asks for these names, and for the changes to these pairs.
    wanted: Sequence[str] = ()
    wanted_keys: Sequence[int] = ()
    only_small: bool = False
    for_job: bool = False  # that cannot ask again, so also for the changes to all that those lead to

    @property
    def is_fetch(self) -> bool:
        return bool(self.wanted or self.wanted_keys or self.for_job)


@dataclass
class Holdings(Message):
    pairing: str
    applied: int  # the number of the last update that it has
    refused: bool = False  # it could not take this job's update
    unpaired: Sequence[int] = ()  # keys that it lacks
    held: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # a HeldValue by name
    stayed: Sequence[str] = ()  # those among them that this cell has set
    fetched: Sequence[str] = ()  # these are among the result's values or deleted names, but were not set
    # The pairs whose changes stay, so that the kernel's objects are stale. Each has why it cannot be sent.
    stale: dict[int, str] = field(default_factory=dict)
    stale_names: Sequence[str] = ()  # the inputs that hold them
    deeper: Sequence[int] = ()  # other pairs that lead to more here than in the kernel, as through a graph
    within: tuple[Any, ...] = ()  # a HeldValue of all that the stale and the deeper ones hold here
    saved: dict[str, Any] | None = None  # a Saved, in the result of the resident itself


@dataclass
class Saved(Message):
    packed: Sequence[Any]  # the values by name, and the paired objects by key
    held: list[str]
    of_functions: list[str]
    states: dict[int, tuple[Any, ...]]  # of the stale pairs: see `Twins.describe_state`
