"""Finds what was changed in libraries before nbexec was loaded, by importing them again in another process.

That takes seconds, so it is done once, and only for packages that an earlier cell looks to have changed.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from nbexec import boot
from nbexec.job_context.tracking.constants import outline_of
from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization import owned
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.owned import ABSENT, Origin, Place

_TIME_LIMIT_S = 120
_SET_APART = {"logging", "os", "sys"}  # their settings travel in other ways


def main(argv: Sequence[str]) -> int:
    sys.path[:], names = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # an import may print
        tracker.imports.compares = False
        tracker.start()
        for name in names:
            with contextlib.suppress(*FAULTS):
                importlib.import_module(name)
        tracker.imports.add_unseen()
        tracker.imports.absorb_all()
        places = (
            each
            for each in list(owned.places.values())
            if each.root.name in names or each.root.origin is Origin.INSTALLED
        )
        pickle.dump({each.address: outline_of(each) for each in places if not each.is_leaf}, output)
    os._exit(0)


def uncover() -> list[str]:
    """Put the baselines of those libraries back to what their imports give. Return any warning."""
    if not (suspects := tracker.sent.suspects):
        return []
    roots = [root for root in owned.roots.values() if root.predates_us and root.origin is not Origin.USER]
    names = [
        root.name
        for root in roots
        if owned.package_of(root.name) in suspects - _SET_APART and "__main__" not in root.name
    ]
    suspects.clear()
    if not names:
        return []
    request, command = pickle.dumps((sys.path, names)), boot.command(__name__)
    try:
        ran = subprocess.run(command, input=request, capture_output=True, timeout=_TIME_LIMIT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        packages = ", ".join(sorted(set(map(owned.package_of, names))))
        return [f"Jobs may lack what was changed in {packages} before nbexec was loaded. Load nbexec first."]
    pristine = pickle.loads(ran.stdout)
    for root in roots:
        for place in root.places:
            if place.parent and id(place.parent.value) not in owned.places:
                tracker.baselines.disown(place)
            elif id(place.value) in owned.places and (found := pristine.get(place.address)):
                _put_back(place, *found)
    return []


def _put_back(place: Place, entries: dict[Any, Any], items: list[Any] | None) -> None:
    own_entries, own_items = outline_of(place)
    for step in own_entries.keys() | entries.keys():
        was, now = entries.get(step, ABSENT), own_entries.get(step, ABSENT)
        if was != now and now == now:  # NaN is no change
            if (child := owned.places.get(id(owned.entry(place.baseline, step)))) and child.parent is place:
                tracker.baselines.disown(child)  # the user has made it, so no job has it
            tracker.baselines.absorb(place, step, was)
            tracker.baselines.poll(place)
    if items is not None and own_items not in (None, items):
        is_longer = own_items[: len(items)] == items  # type: ignore[index]
        for each in place.baseline[1][len(items) if is_longer else 0 :]:
            if (child := owned.places.get(id(each))) and child.parent is place:
                tracker.baselines.disown(child)
        tracker.baselines.absorb(place, None, place.baseline[1][: len(items)] if is_longer else items)
        tracker.baselines.poll(place)
