"""Imports, in a container, what it has borrowed: nbexec and the packages that it needs.

`worker/lending.py` finds those. Every Python there must find the same, since they exchange pickles.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "NBEXEC_LENT"


class Finder:
    """Finds some modules, and their metadata, in folders of which nothing else may be imported."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None

    def find_distributions(self, context: Any) -> Any:
        """Give only those that are asked for by name, so a list of the image's packages has none of them."""
        wanted = str(context.name).lower().replace("-", "_") + "-"
        path = [folder for name, folder in self._folders.items() if name.lower().startswith(wanted)]
        return PathFinder.find_distributions(type(context)(name=context.name, path=path))


def install() -> None:
    version, first, last = json.loads(os.environ[VARIABLE])
    if version == list(sys.version_info[:2]):
        sys.meta_path[:] = [Finder(first), *sys.meta_path, Finder(last)]
