"""What code may use and change outside its variables: files, global generators, and the state of packages."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

ENVIRONMENT, FOLDER = "<os.environ>", "<os.getcwd()>"


def of_package(module: object) -> str:
    return f"<{str(module).partition('.')[0]}>"


def of_generator(name: str) -> str:
    """Name a global generator. One that a library's module owns is part of that package's state."""
    return of_package(name.partition(":")[0]) if ":" in name else f"<{name}.random>"


def of_variable(name: str) -> str:
    return f"<os.environ[{name!r}]>"


@dataclass
class Footprint:
    """The files and the state outside its variables that some code may use.

    Each piece of state has a name in angle brackets, which no variable can have.

    A path is absolute, and `*` stands for a part that the text does not tell.
    """

    uses: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    resets: set[str] = field(default_factory=set)  # it surely sets these before it uses them
    draws: set[str] = field(default_factory=set)  # the generators that it may draw from
    reads: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)  # the patterns among them that the code itself expands
    writes: set[str] = field(default_factory=set)
    makes: set[str] = field(default_factory=set)  # folders, which several cells may make side by side
    hidden: set[str] = field(default_factory=set)  # the calls that may set state in compiled code
    assigns: set[tuple[int, str]] = field(default_factory=set)  # libraries' attributes, after the owner's id

    def __bool__(self) -> bool:
        return bool(self.changes or self.reads or self.writes or self.makes)

    def add(self, other: Footprint) -> None:
        for name, own in vars(self).items():
            own |= getattr(other, name)

    def state_in(self, changes: set[str]) -> set[str]:
        """Return those of `changes` that this code may use."""
        every = ENVIRONMENT in self.uses or ENVIRONMENT in changes
        others = ENVIRONMENT[:-1]
        is_used = every and any(name.startswith(others) for name in self.uses)
        return (changes & self.uses) | {name for name in changes if is_used and name.startswith(others)}

    def files_in(self, earlier: Footprint) -> Iterator[str]:
        """Yield the paths over which this code must come after the earlier."""
        yield from among(self.reads | self.writes, earlier.writes)
        made = (path for path in earlier.makes - self.makes if not os.path.isdir(path))
        yield from among(self.reads | self.writes, made)
        # The earlier job reads a file as it is when it gets there, not as it was at its submit.
        read = (path for path in self.writes if any(_is_within(path, other) for other in earlier.reads))
        yield from sorted(read)
        yield from filter(os.path.exists, among(self.writes, earlier.reads - earlier.listed))


def among(named: Iterable[str], paths: Iterable[str]) -> Iterator[str]:
    """Yield each of `paths` that may be one of `named`, or lie in one, or hold one."""
    if not (named := list(named)):
        return
    for path in sorted(paths):
        if any(_is_within(path, other) or _is_within(other, path) for other in named):
            yield path


def _is_within(path: str, pattern: str) -> bool:
    if "*" not in pattern:
        return path == pattern or path.startswith(pattern + os.sep)
    parts, wanted = path.split(os.sep), pattern.replace("[", "[[]").split(os.sep)
    if "**" in wanted:
        return fnmatch.fnmatchcase(path, os.sep.join(wanted).replace("**/", "*"))
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def shown(name: str) -> str:
    """Return a path or a piece of state as a message should give it."""
    if name.startswith("<"):
        return name[1:-1]
    return name.removeprefix(os.path.join(os.getcwd(), ""))
