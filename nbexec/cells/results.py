"""A cell job's `result()`: the dict of its outputs, apart from any notebook's variables."""

from __future__ import annotations

from typing import Any

from nbexec.cells import job_namespace
from nbexec.errors import warn
from nbexec.serialization.pickling import main_namespace
from nbexec.serialization.results import load_error
from nbexec.store import JobFolder


def load_outputs(folder: JobFolder, lend: dict[str, Any] | None = None) -> dict[str, Any]:
    """Raises the cell's exception if it had one. `lend` gets the globals that its functions need."""
    result = job_namespace.detached([folder], main_namespace(), sweep=False, adopt=True, lend=lend)
    if result.error:
        raise load_error(result.error, folder.store.blobs)
    for name, why in result.missing.items():
        warn(f"`{name}` could not come back from job {folder.id}: {why}.")
    return result.values
