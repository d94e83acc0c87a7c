"""The states that a name of the notebook can be in. Only `NameTable` changes one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbexec.cells.kernel.submissions import Submission
from nbexec.errors import NbexecError
from nbexec.objects.reach import Reach, StandIn


@dataclass(frozen=True)
class Present:
    """The namespace has the name's latest value, or rightly has none."""


@dataclass(frozen=True)
class Pending:
    """A job that has not been merged may set the name."""

    submission: Submission


@dataclass(frozen=True)
class Failed:
    """A job that had claimed the name did not succeed, and no cell has written it since."""

    warning: str
    never_set: bool = False  # so any value that it has is an older one
    is_said_once: bool = False  # the warning is all that is wrong with it


@dataclass(frozen=True)
class Lost:
    """The job's value could not come back, so the name is unbound, and reading it raises."""

    error: str


class Place(Protocol):
    """A resident, or a part of a result in a store. It has values and changes that the kernel lacks."""

    @property
    def where(self) -> str:
        """Say where it is, as in "in the store"."""

    def stand_in(self, name: str) -> StandIn:
        """Return what a search finds in place of this name's value."""

    def stale_in(self, reach: Reach) -> list[Any]:
        """Return the objects there that it has a newer state of."""

    def describe(self, name: str) -> tuple[str, int]:
        """Return the type and the size of this name's value."""


@dataclass(frozen=True)
class Remote:
    """The value is elsewhere, so the name is unbound, and reading it brings that."""

    holder: Any  # a Place
    why: str = ""  # the kernel cannot have it, if that is known
    failed: Failed | None = None  # what it will be once it has been brought


class MissingVariable(NbexecError, NameError):
    """A job could not bring this variable back."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mNameError\x1b[0m: {self}"]


#: What a merge can leave a name in, besides Present.
Trouble = Failed | Lost | Remote


class Wanted(NamedTuple):
    """What some code needs of one holder."""

    holder: Any
    names: list[str]
    stale: list[Any]
