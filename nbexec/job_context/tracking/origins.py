"""Which modules are the user's own, and which an installer put there."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import sys
from typing import Any

from nbexec.serialization import owned

#: These run the kernel or nbexec itself. Nothing of theirs is watched or carried.
MACHINERY = frozenset(
    """
    nbexec nbexec_frozen __main__ __mp_main__ cloudpickle psutil xxhash threadpoolctl IPython IPKernelApp
    ipykernel ipywidgets comm Comm traitlets jupyter_client jupyter_core zmq tornado nest_asyncio
    debugpy pydevd _pydevd_bundle _pydev_bundle _pydevd_frame_eval pydev_ipython pydevd_file_utils jedi parso
    _pydevd_sys_monitoring _pydev_runfiles
    prompt_toolkit pygments stack_data executing matplotlib_inline pytest _pytest pluggy xdist execnet
    hypothesis coverage distributed setuptools nest_asyncio2 pkg_resources _distutils_hack
    """.split()  # noqa: SIM905
)
_NEVER = {"nbexec", "nbexec_frozen", "__main__", "__mp_main__", "sitecustomize", "usercustomize"}


@functools.cache
def installed(folder: str) -> bool:
    if {"site-packages", "dist-packages"} & set(folder.split(os.sep)) or folder.endswith(".egg"):
        return True
    library = os.path.dirname(os.__file__)  # `sysconfig` would import a module, and this runs in imports
    real = os.path.realpath(folder) + os.sep
    return real.startswith(os.path.realpath(library) + os.sep) or bool(re.search(r"python\d+\.zip$", folder))


@functools.cache
def installed_beside(folder: str) -> frozenset[str]:
    names: set[str] = set()
    for entry in glob.glob("*.dist-info", root_dir=folder):  # a job's trace then has only this pattern
        with contextlib.suppress(OSError, ValueError), open(f"{folder}/{entry}/RECORD") as record:
            names.update(re.split(r"[/.,]", line, maxsplit=1)[0] for line in record)
    return frozenset(names)


def attributes(module: Any) -> dict[str, Any]:
    """Return the namespace of a module or any object, without waking a lazy one."""
    return {} if (names := owned.namespace_of(module)) is None else names


def is_local(name: str, module: Any) -> bool:
    """Tell whether the user wrote a module, by where it was loaded from."""
    names = attributes(module)
    if getattr(names.get("__spec__"), "name", None) != name:
        return False
    try:
        return _is_at_home(name, names.get("__file__"), names.get("__path__"))
    except Exception:  # its path is something else
        return False


def will_be_local(spec: Any) -> bool:
    """Tell the same of a module that is about to run."""
    return _is_at_home(spec.name, spec.origin, spec.submodule_search_locations)


def _is_at_home(name: str, file: Any, folders: Any) -> bool:
    if (top := owned.package_of(name)) in _NEVER:
        return False
    if file is None:
        folders = list(folders or ())
        return bool(folders) and not any(installed(folder) or "__editable__" in folder for folder in folders)
    if not isinstance(file, str) or not file.endswith(".py") or installed(os.path.dirname(file)):
        return False
    root = file.rsplit(os.sep, name.count(".") + 1 + (folders is not None))[0]
    return top not in installed_beside(root)


def is_users(package: str) -> bool:
    return is_local(package, sys.modules.get(package))


def is_machinery(module: Any) -> bool:
    """Tell whether this names a module of `MACHINERY`, and not the user's own of that name."""
    package = owned.package_of(module)
    return package in MACHINERY and not is_users(package)
