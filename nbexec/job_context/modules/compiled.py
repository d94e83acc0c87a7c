"""Sends the extension modules that were compiled in the notebook, as by `%%cython`. No path has those."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from nbexec.job_context.tracking import origins
from nbexec.store import Blobs


def find(modules: Mapping[str, Any]) -> dict[str, str]:
    """Return the file of each."""
    files = (
        (name, origins.attributes(each).get("__file__")) for name, each in modules.items() if "." not in name
    )
    return {
        name: file
        for name, file in files
        if type(file) is str
        and file.endswith(tuple(EXTENSION_SUFFIXES))
        and not origins.installed(os.path.dirname(file))
        and os.path.isfile(file)
        and not PathFinder.find_spec(name)
    }


def pack(files: Mapping[str, str], blobs: Blobs) -> dict[str, tuple[str, str]]:
    there = {name: Path(file) for name, file in files.items() if os.path.isfile(file)}
    return {name: (blobs.put(file.read_bytes()), sysconfig.get_platform()) for name, file in there.items()}


class Finder:
    def __init__(self, packed: Mapping[str, tuple[str, str]], blobs: Blobs) -> None:
        self._packed, self._blobs = packed, blobs
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._packed:
            return None
        blob, platform = self._packed[name]
        if platform != sysconfig.get_platform():
            raise ImportError(
                f"{name} was compiled for {platform}, and this is {sysconfig.get_platform()}. "
                "Put %%everywhere above the cell that compiles it."
            )
        file = self._blobs.path(blob)
        return spec_from_file_location(name, file, loader=ExtensionFileLoader(name, file))
