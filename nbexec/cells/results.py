"""A cell job's `result()`: the dict of its outputs, apart from any notebook's variables."""

from __future__ import annotations

from typing import Any

from nbexec.cells import scene
from nbexec.errors import warn
from nbexec.store import JobFolder
from nbexec.transport.pickling import main_namespace
from nbexec.transport.results import load_error


def load_outputs(folder: JobFolder, lend: dict[str, Any] | None = None) -> dict[str, Any]:
    """Raises the cell's exception if it had one. `lend` gets the globals that its functions need."""
    result = scene.detached([folder], main_namespace(), sweep=False, adopt=True, lend=lend)
    if result.error:
        raise load_error(result.error, folder.store.blobs)
    for name, why in result.missing.items():
        warn(f"`{name}` could not come back from job {folder.id}: {why}.")
    return result.values
