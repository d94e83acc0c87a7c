"""Run notebook cells and functions as jobs, here or on a cluster."""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nbexec.client.executor import Executor, submit
    from nbexec.client.group import JobGroup
    from nbexec.client.history import history
    from nbexec.client.job import Job
    from nbexec.client.lookup import get_group, get_job, jobs
    from nbexec.configuration.config import configure
    from nbexec.errors import JobFailed, JobLost, JobTimeout, NbexecError, SubmitError
    from nbexec.notebook.launcher import launcher
    from nbexec.pilot.pilot import Pilot, get_pilot, pilots
    from nbexec.resident.resident import get_resident, residents
    from nbexec.states import JobState
    from nbexec.worker.job_api import checkpoint, progress, restore

__version__ = "0.1.0"
_ENVIRON_AT_IMPORT = dict(os.environ)
# Each name is imported on first use, so that `import nbexec` costs next to nothing.
_HOMES = {
    "configuration.config": "configure",
    "errors": "JobFailed JobLost JobTimeout NbexecError SubmitError",
    "client.executor": "Executor submit",
    "client.group": "JobGroup",
    "client.history": "history",
    "client.job": "Job",
    "client.lookup": "get_group get_job jobs",
    "pilot.pilot": "Pilot get_pilot pilots",
    "resident.resident": "get_resident residents",
    "notebook.launcher": "launcher",
    "states": "JobState",
    "worker.job_api": "checkpoint progress restore",
}
__all__ = sorted(" ".join(_HOMES.values()).split())


def _module(name: str) -> Any:
    if sys.platform == "win32" and name not in ("errors", "states"):
        raise _module("errors").NbexecError(
            "nbexec needs Linux or macOS. On Windows, run the kernel inside WSL."
        )
    return importlib.import_module(f"nbexec.{name}")


def __getattr__(name: str) -> Any:
    if name in ("backends", "testing"):
        return _module(name)
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = value = getattr(_module(home), name)
            return value
    raise AttributeError(f"module 'nbexec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _offer_magics() -> None:
    """Have the first `%%submit` after a plain import load the extension."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell:
        for magic in ("submit", "jobs", "everywhere", "nowait"):
            shell.magics_manager.register_lazy(magic, "nbexec")


def _watch_imports() -> None:
    """Note how each module is when its import ends, which is what its changes are found against."""
    server = getattr(sys.modules.get("jupyter_server.serverapp"), "ServerApp", None)
    if server and server.initialized():  # it is loading `nbexec.lab`
        return
    if sys.platform != "win32" and "_IS_OUR_OWN_PROCESS" not in globals():  # `boot` sets that
        _module("job_context.tracking.tracker").tracker.start()


_offer_magics()
_watch_imports()


def load_ipython_extension(shell: Any) -> None:
    _module("notebook.extension").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    _module("notebook.extension").unload(shell)
