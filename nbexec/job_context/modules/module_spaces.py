"""Places in a module, and which of them have changed since they were last seen."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbexec.job_context.modules import edits
from nbexec.job_context.modules.edits import Path, Step
from nbexec.job_context.modules.origins import attributes
from nbexec.objects.snapshot import state_digest
from nbexec.serialization import instances
from nbexec.serialization.kinds import ATOMS

MOST_BYTES = 1 << 20  # of pickles to compare at each submit, in all
_MOST_PARTS = 200
ABSENT = object()


class Place(NamedTuple):
    module: str
    path: Path

    def __str__(self) -> str:
        return self.module + "".join(f".{s}" if isinstance(s, str) else f"[{s[0]!r}]" for s in self.path)

    def owner(self) -> Any:
        return functools.reduce(edits.take, self.path[:-1], sys.modules[self.module])

    def value(self) -> Any:
        """Return ABSENT if its owner is there and it is not."""
        owner = self.owner()
        try:
            return edits.take(owner, self.path[-1])
        except (AttributeError, LookupError):
            return ABSENT

    def overlaps(self, other: Place) -> bool:
        """Tell whether one lies within the other. `cfg.lr` may be `cfg["lr"]`."""
        pairs = zip(self.path, other.path, strict=False)
        return self.module == other.module and all(a == b or a == (b,) or b == (a,) for a, b in pairs)


class Space:
    def __init__(self, module: str, path: Path, names: Mapping[str, Any]) -> None:
        self.module, self.path, self.names = module, path, names
        self.seen = dict(names)
        self._digests: dict[str, tuple[int | None, dict[Step, Any]]] = {}

    def place(self, *path: Step) -> Place:
        return Place(self.module, (*self.path, *path))

    def watch(self, name: str, most: int) -> int:
        """Compare that object's content too from now on, and return the cost in bytes."""
        if not (found := state_digest(self.seen[name], most)):
            return 0
        self._digests[name] = found[0], _parts(self.seen[name])
        return found[1]

    def news(self) -> list[Place]:
        """Return the public places that changed since the last call. A private one is taken for a cache."""
        seen, names, rebound = self.seen, dict(self.names), []
        if len(seen) != len(names) or not all(map(operator.is_, seen.values(), names.values())):
            rebound = [name for name, value in names.items() if seen.get(name, ABSENT) is not value]
        found = [self.place(n) for n in rebound if is_public(n) and type(names[n]) is not types.ModuleType]
        for name, (before, old) in self._digests.items():
            now = (state_digest(names.get(name), MOST_BYTES) or [None])[0]
            if now != before:
                new = _parts(names.get(name))
                self._digests[name] = now, new
                steps = [step for step in {**old, **new} if old.get(step) != new.get(step)]
                if name not in rebound:
                    found += [self.place(name, step) for step in steps] or [self.place(name)]
        self.seen = names
        return found


def is_public(name: Any) -> bool:
    return isinstance(name, str) and name[:1] != "_"


def _parts(value: Any) -> dict[Step, Any]:
    is_dict = issubclass(type(value), dict)
    items = dict.items(value) if is_dict else attributes(value).items()
    if len(items) > _MOST_PARTS or not instances.pickles_as_items_or_attributes(type(value)):
        return {}
    return {
        (key,) if is_dict else key: repr(item) if type(item) in ATOMS else state_digest(item, MOST_BYTES)
        for key, item in items
    }
