"""Attributes of installed libraries that the notebook sets, as in `Image.MAX_IMAGE_PIXELS = None`."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from nbexec.job_context.modules import edits
from nbexec.job_context.modules.module_changes import ModuleChange, is_own_code
from nbexec.job_context.modules.module_spaces import ABSENT, Place
from nbexec.serialization import code
from nbexec.serialization.kinds import FAULTS

# A job has its own of these, or gets them as settings.
_NOT_PATCHES = re.compile(
    r"(__main__|IPython|ipykernel|nbexec|os\.environ|pandas\.options|warnings\.filters"
    r"|sys\.(path|meta_path|modules|std(in|out|err)|excepthook|displayhook|dont_write_bytecode))\b"
)

received: set[Place] = set()  # in a job: those that came with it


def changes(local: Container[str]) -> Iterator[ModuleChange]:
    """Yield their present values, so a store that never ran leaves the library's own."""
    namespace = vars(sys.modules["__main__"])
    stores = edits.of_main().that_have_run.stores
    attributes = (path for path in stores if all(isinstance(step, str) for step in path))
    places = {place for path in attributes if path[1:] and (place := _place(path, namespace))}
    for place in sorted(places | received):
        if place.module in local or _NOT_PATCHES.match(str(place)):
            continue
        try:
            change = ModuleChange(place, place.value())
        except FAULTS:
            continue
        if change.value is not ABSENT and not is_own_code(change, place.module.partition(".")[0]):
            yield change


def _place(path: edits.Path, namespace: dict[str, Any]) -> Place | None:
    found = None
    for length, at in enumerate(edits.along(path[:-1], namespace), 1):
        if issubclass(type(at), types.ModuleType):
            found = Place(at.__name__, path[length:])
        elif length == 1 and issubclass(type(at), type) and not code.by_value(at):
            found = Place(at.__module__, (*at.__qualname__.split("."), *path[1:]))
    return found
