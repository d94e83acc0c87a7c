"""Every process that nbexec starts enters here: `python boot.py MODULE [--expect VERSION] ARGS...`.

Jobs that wait in a scheduler's queue name this file, `nbexec.worker.shepherd` and their arguments.
It is run by path, so that it works under an interpreter that has no nbexec installed, and so that
no file in the user's folder can stand in for a standard module. Until it has checked the version,
it must run on any Python 3.7 or later.
"""

from __future__ import annotations

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PATH = os.path.abspath(__file__)
FOLDER = os.path.dirname(PATH) + os.sep
CANNOT_START = 78
VERSION = ".".join(map(str, sys.version_info[:3]))
#: The packages that a job imports.
NEEDED = ["IPython", "cloudpickle", "psutil", "threadpoolctl", "xxhash"]
NEEDED += ["tomli"] if sys.version_info < (3, 11) else []


def command(module: str, *args: str, python: str | None = None) -> list[str]:
    """Return the command line that calls `main(args)` in one of our modules."""
    return [python or sys.executable, PATH, module, *args]


def load(module: str) -> Any:
    """Import one of our modules at the start of a process, where every millisecond is the job's."""
    if module not in sys.modules:
        # Our own bytecode is worth keeping, whatever the user has chosen for theirs.
        chosen, sys.dont_write_bytecode = sys.dont_write_bytecode, False
        gc.disable()
        try:
            __import__(module)
        finally:
            sys.dont_write_bytecode = chosen
            gc.freeze()
            gc.enable()
    return sys.modules[module]


def _refuse(problem: str, folder: str) -> None:
    sys.stderr.write(f"nbexec: {problem}\n")
    if os.path.exists(os.path.join(folder, "job.json")):
        os.close(os.open(os.path.join(folder, "interrupted"), os.O_WRONLY | os.O_CREAT, 0o600))
    sys.exit(CANNOT_START)


def _main(module: str, args: list[str]) -> int:
    import importlib.util

    here = os.path.dirname(PATH)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    there = f"Python {VERSION} at {sys.executable} on {os.uname().nodename}"
    submitter = ""
    if args[:1] == ["--expect"]:
        expected, args = args[1], args[2:]
        submitter = f" It was submitted from Python {expected}."
        minor = expected.split(".")[:2]
        if minor != VERSION.split(".")[:2]:
            fix = f"Point the `python` option at a Python {'.'.join(minor)}, or load one with `setup`."
            problem = f"The job got {there}.{submitter} Code cannot travel between minor versions. {fix}"
            _refuse(problem, args[0])
    spec = importlib.util.spec_from_file_location("nbexec", os.path.join(here, "__init__.py"))
    assert spec and spec.loader
    sys.modules["nbexec"] = package = importlib.util.module_from_spec(spec)
    vars(package)["_IS_OUR_OWN_PROCESS"] = True
    try:
        for name in ("psutil", "xxhash"):
            if importlib.util.find_spec(name) is None:
                raise ImportError(f"No module named {name!r}")
        spec.loader.exec_module(package)
        entry = load(module)
    except ImportError as error:
        fix = "Install nbexec into that Python, from its folder or git URL."
        _refuse(f"{there} cannot run jobs: {error}.{submitter} {fix}", args[0] if args else "")
    return int(entry.main(args) or 0)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2:]))
