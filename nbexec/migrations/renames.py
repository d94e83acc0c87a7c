"""Where to find today what pickles, queued jobs and messages of earlier releases name.

`tests/upgrade/pickled_names.txt` lists the names that may be stored. Moving one of them takes a row here,
and its arguments may only be added to.
"""

from __future__ import annotations

import importlib
from typing import Any

# The module as it is stored, the module that has the code now, and the names. Oldest first.
# "*" stands for all of them, and "a>b" for a name that has changed too.
_MOVES = (
    # Stored by b9d5af0, 4b74432 and d620c92
    ("transport.arrays", "libraries.numpy", "rebuild_array rebuild_atoms rebuild_view fill_objects"),
    ("transport.arrays", "libraries.numpy", "rebuild_subclass rebuild_memmap fill_hard_masked"),
    ("transport.arrays", "libraries.torch.tensors", "rebuild_tensor fill_tensor _refuse_backward"),
    ("libraries.torch", "libraries.torch.tensors", "rebuild_tensor fill_tensor _refuse_backward"),
    ("libraries.torch", "libraries.torch.distributed", "fill_distributed"),
    ("transport.arrays", "serialization.instances", "fill_attributes"),
    ("transport.calls", "worker.call", "rebuild_result"),
    ("transport.code", "serialization.code", "rebuild_attribute rebuild_code rebuild_lru_cache"),
    ("transport.code", "serialization.code", "rebuild_function fill_function rebuild_cell fill_cell"),
    ("transport.code", "serialization.classes", "rebuild_class fill_class"),
    ("transport.failures", "serialization.exceptions", "RemoteTraceback"),
    ("transport.frames", "libraries.pandas", "rebuild_frame"),
    ("transport.instances", "serialization.instances", "rebuild_container fill_container rebuild_exception"),
    ("transport.reducers", "serialization.standard_types", "rebuild_dead_weakref rebuild_shell"),
    ("transport.reducers", "serialization.standard_types", "rebuild_typed_dict"),
    ("transport.pickling", "serialization.standard_types", "rebuild_dead_weakref rebuild_shell"),
    ("serialization.standard_types", "serialization.context_variables", "rebuild_context_variable"),
    ("execution.executor", "client.executor", "Executor submit _StrayOption"),
    ("execution.group", "client.group", "JobGroup open_group _Counts"),
    ("execution.job", "client.job", "Job _reopen"),
    ("execution.lookup", "client.lookup", "get_group get_job jobs"),
    ("execution.pilot", "pilot.pilot", "Pilot get_pilot pilots"),
    ("execution.pilot", "client.carriers", "_reopen>reopen"),
    ("resident.resident", "client.carriers", "reopen_resident>reopen"),
    ("execution.submission", "client.submission", "_UnknownUpstream"),
    ("notebook.widgets.launcher", "notebook.launcher", "launcher"),
    ("worker.inside", "worker.job_api", "checkpoint progress restore"),
    ("stored_names", "migrations.renames", "find"),  # d620c92 stored each of our classes as a call of it
    ("config", "configuration.config", "*"),
    ("options", "configuration.options", "*"),
    ("job_kinds", "store.job_kinds", "*"),
    ("layout", "store.layout", "*"),
)
MOVED = {
    (f"nbexec.{old}", name.partition(">")[0]): (f"nbexec.{new}", name.rpartition(">")[2])
    for old, new, names in _MOVES
    for name in names.split()
}
_MOVED_FROM = {now: stored for stored, now in reversed(MOVED.items())}  # the first row counts

#: By class of `Message` and by field, the key that it was stored under.
EARLIER_KEYS = {
    "UpstreamJob": {"superseded": "dropped"},
    "CellInput": {"only_deleted": "doomed", "context_key": "modules"},
    "CellResult": {"paired": "seeds"},
    **{name: {"remote": "held"} for name in ("Update", "Holdings", "Saved")},
}


def locate(module: str, name: str) -> tuple[str, str]:
    """Return the module and the name that this stored name's code has now."""
    if whole := MOVED.get((module, "*")):
        module = whole[0]
    return MOVED.get((module, name), (module, name))


def key_name(module: Any, name: str) -> tuple[Any, str]:
    """Return a function's module and full name as a cache key has them: as they were before any move."""
    if stored := _MOVED_FROM.get((module, name.removeprefix(f"{module}."))):
        return stored[0], ".".join(stored)
    return module, name


def find(module: str, name: str) -> Any:
    """Import the function or class that is stored under this name."""
    module, name = locate(module, name)
    return getattr(importlib.import_module(module), name)
