"""The step of `nbexec doctor` that looks for the extension in Jupyter's servers."""

from __future__ import annotations

import contextlib
import glob
import importlib.metadata
import json
import os
import shlex
import sys
from collections.abc import Iterator

import psutil
from jupyter_core.paths import jupyter_path, jupyter_runtime_dir

from nbexec.store import files
from nbexec.store.pages import Runtime

_WITHOUT = "Until then, a job's outputs reach its cell only while its tab and its kernel stay."


def checks() -> Iterator[tuple[bool, str]]:
    """Yield whether each of this user's servers on this machine has the extension, and what to do if not."""
    runtime, servers = Runtime(jupyter_runtime_dir()), dict(_servers())
    for pid, python in servers.items():
        if runtime.has_server(pid):
            yield True, f"the server with the process id {pid} has the extension"
        elif os.path.dirname(python) == os.path.dirname(sys.executable) and _is_installed_here():
            turn_on = "Restart it. If that does not help, run `jupyter server extension enable nbexec.lab`."
            yield False, f"the server with the process id {pid} has not loaded the extension. {turn_on}"
        else:
            yield (
                False,
                (
                    f"the server with the process id {pid} runs on {python}, without nbexec's extension. "
                    f"Run `{_install(python)}`, or ask the hub's administrator to, and restart the server. "
                    f"{_WITHOUT}"
                ),
            )
    if not servers:
        yield True, "no server runs here. JupyterLab needs nbexec in its own environment, too"


def _servers() -> Iterator[tuple[int, str]]:
    """Yield the process id and the interpreter of each. A server that was killed leaves its file."""
    for path in sorted(glob.glob(f"{glob.escape(jupyter_runtime_dir())}/jpserver-*.json")):
        with contextlib.suppress(psutil.Error, OSError, KeyError, TypeError, ValueError, IndexError):
            process = psutil.Process((files.read_note(path) or {})["pid"])
            if process.create_time() <= os.stat(path).st_mtime + 1:  # else another has its id now
                program = process.cmdline()[0]  # `exe` would follow a virtual environment's link
                yield process.pid, program if os.path.isabs(program) else process.exe()


def _is_installed_here() -> bool:
    return any(map(os.path.isdir, jupyter_path("labextensions", "nbexec")))


def _install(python: str) -> str:
    """Return the command that installs nbexec from where this one came."""
    source = "PATH_OR_GIT_URL_OF_NBEXEC"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(importlib.metadata.distribution("nbexec").read_text("direct_url.json") or "")
        source = f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
    return shlex.join([python, "-m", "pip", "install", source])
