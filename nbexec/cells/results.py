"""A cell job's `result()`: the dict of its outputs, apart from any notebook's variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbexec.cells.job_namespace import load_detached
from nbexec.cells.messages import CellItem
from nbexec.cells.stored_result import StoredResult
from nbexec.errors import warn
from nbexec.serialization.exceptions import load_error
from nbexec.serialization.kinds import quoted
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace
from nbexec.store import JobFolder


def load_outputs(folder: JobFolder, bind: dict[str, Any] | None = None) -> dict[str, Any]:
    result = load_detached(StoredResult([folder]), main_namespace(), whole=True)
    if result.error:
        raise load_error(result.error, folder.store.blobs)
    for name, why in result.missing.items():
        warn(f"`{name}` could not come back from job {folder.id}: {why}.")
    if stayed := (result.holdings or {}).get("stayed"):
        warn(f"{quoted(stayed)} stayed on the resident of job {folder.id}. Read it in a plain cell.")
    if bind is not None:
        bind.update(result.borrowed)
    return result.values


def load_items(folders: Sequence[JobFolder]) -> list[dict[str, Any]]:
    """Return the values of the swept names in each job."""
    items = (CellItem.loads(folder.read_input().data).item for folder in folders)
    blobs, namespace = folders[0].store.blobs, main_namespace()
    return [{name: Loader(blobs, namespace).load(stored) for name, stored in item.items()} for item in items]
