"""The one table through which pickles, records and launch scripts name nbexec's own code.

A stored name never changes, so every release can read what any other has written, and equal values
keep equal cache keys. Each is the module path that the code had when it was first stored. When code moves,
only its row changes.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any, TypeVar

F = TypeVar("F")

# The stored module, the module that has the code now, and the names. Their arguments may only be added to.
_TABLE = (
    # These rebuild values.
    ("transport.arrays", "libraries.numpy", "rebuild_array rebuild_atoms rebuild_view fill_objects"),
    ("transport.arrays", "libraries.numpy", "rebuild_subclass rebuild_memmap fill_hard_masked"),
    ("transport.arrays", "libraries.torch", "rebuild_tensor fill_tensor _refuse_backward"),
    ("transport.arrays", "serialization.instances", "fill_attributes"),
    ("transport.calls", "worker.call", "rebuild_result"),
    ("transport.code", "serialization.code", "rebuild_attribute rebuild_code rebuild_lru_cache"),
    ("transport.code", "serialization.code", "rebuild_function fill_function rebuild_cell fill_cell"),
    ("transport.code", "serialization.classes", "rebuild_class fill_class"),
    ("serialization.classes", "serialization.classes", "make_class make_enum fill_enum rebuild_member"),
    ("serialization.clean_up", "serialization.clean_up", "rebuild_with_destructor fill_temporary_directory"),
    ("serialization.files", "serialization.files", "rebuild_closed_file rebuild_log_file rebuild_path"),
    ("libraries.h5py", "libraries.h5py", "rebuild_hdf5 rebuild_closed_hdf5"),
    ("libraries.torch", "libraries.torch", "fill_distributed"),
    ("libraries.numba", "libraries.numba", "rebuild_jitclass"),
    ("libraries.statsmodels", "libraries.statsmodels", "fill_model_data"),
    ("libraries.logging", "libraries.logging", "fill_handler"),
    ("serialization.standard_types", "serialization.standard_types", "rebuild_context_variable"),
    ("serialization.left_out", "serialization.left_out", "fill_left_out"),
    ("serialization.references", "serialization.references", "rebuild_owned fill_shared_namespace"),
    ("transport.failures", "serialization.exceptions", "RemoteTraceback"),
    ("transport.frames", "libraries.pandas", "rebuild_frame"),
    ("transport.instances", "serialization.instances", "rebuild_container fill_container"),
    ("transport.instances", "serialization.instances", "rebuild_exception"),
    ("transport.pickling", "serialization.standard_types", "rebuild_dead_weakref rebuild_shell"),
    (
        "transport.reducers",
        "serialization.standard_types",
        "rebuild_dead_weakref rebuild_shell rebuild_typed_dict",
    ),
    # Users' code and values may refer to these.
    ("config", "configuration.config", "configure"),
    ("execution.executor", "client.executor", "Executor submit _StrayOption"),
    ("execution.group", "client.group", "JobGroup open_group _Counts"),
    ("execution.job", "client.job", "Job _reopen"),
    ("execution.lookup", "client.lookup", "get_group get_job jobs"),
    ("execution.pilot", "pilot.pilot", "Pilot get_pilot pilots _reopen"),
    ("resident.resident", "resident.resident", "Resident get_resident residents reopen_resident"),
    ("execution.submission", "client.submission", "_UnknownUpstream"),
    ("notebook.widgets.launcher", "notebook.launcher", "launcher"),
    ("worker.inside", "worker.job_api", "checkpoint progress restore"),
    # A queued job's script, or a live process of an earlier release, starts these.
    ("backends.dask.hooks", "backends.dask.hooks", "NodeHooks"),
    ("backends.local.supervisor", "supervisor.daemon", "main"),
    ("backends.pilot.dask_worker", "pilot.dask_worker", "main"),
    ("backends.psij.broker", "backends.psij.broker", "main"),
    ("backends.psij.lsf", "backends.psij.lsf", "NodeHooks"),
    ("backends.psij.pbs", "backends.psij.pbs", "NodeHooks"),
    ("backends.sge.node", "backends.sge.node", "NodeHooks"),
    ("backends.slurm.node", "backends.slurm.node", "NodeHooks"),
    ("worker.shepherd", "worker.shepherd", "main"),
    ("worker.template", "supervisor.fork_server", "main"),
)
HOMES = {(f"nbexec.{old}", name): f"nbexec.{new}" for old, new, names in _TABLE for name in names.split()}
_STORED_MODULES = {(home, name): module for (module, name), home in HOMES.items()}


def home(module: str, name: str) -> str:
    """Return the module that has this stored name's code now."""
    return HOMES.get((module, name), module)


def find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(home(module, name)), name)


def stored(function: F) -> F:
    """Have every pickler write this function under its stored name."""
    function.__module__ = _STORED_MODULES[function.__module__, function.__name__]  # type: ignore[attr-defined]
    return function


def reduce(thing: Any) -> tuple[Any, ...] | None:
    """Name a function or class of the table that pickle would misname, or could not look up.

    Classes keep their true `__module__`. And in a job that was running during an upgrade, the stored
    names still lead to the older release's functions.
    """
    module, name = thing.__module__, thing.__qualname__
    key = (_STORED_MODULES.get((module, name), module), name)
    if key not in HOMES or (key[0] == module and getattr(sys.modules.get(module), name, None) is thing):
        return None
    return (find, key) if find(*key) is thing else None


@functools.cache
def _renew_options() -> None:
    """A job that was running during an upgrade submits with today's client, which needs today's options."""
    if "execution.job" not in vars(sys.modules["nbexec"])["_HOMES"]:  # only the first release has that
        return
    for name in ("processes", "environment", "options"):
        if module := sys.modules.get(f"nbexec.{name}"):
            importlib.reload(module)
    if config := sys.modules.get("nbexec.config"):
        configured = vars(config)["_configured"]
        vars(importlib.reload(config))["_configured"].update(configured)


def _attribute(module: str, name: str) -> Any:
    if (module, name) not in HOMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if module.startswith("nbexec.execution."):
        _renew_options()
    return find(module, name)


# pickle imports the modules that it names, so each one that is gone gets a stand-in.
for _module in {module for module, _ in HOMES} - {*HOMES.values(), *sys.modules}:
    sys.modules[_module] = types.ModuleType(_module)
    vars(sys.modules[_module])["__getattr__"] = functools.partial(_attribute, _module)
