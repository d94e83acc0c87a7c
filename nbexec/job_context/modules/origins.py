"""Which modules are the user's own, and which an installer put there."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
from typing import Any

from nbexec.serialization import owned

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
    top = name.partition(".")[0]
    names = attributes(module)
    if top in _NEVER or getattr(names.get("__spec__"), "name", None) != name:
        return False
    file = names.get("__file__")
    if file is None:
        try:
            folders = list(names.get("__path__", ()))
        except Exception:
            return False
        return bool(folders) and not any(installed(folder) or "__editable__" in folder for folder in folders)
    if not isinstance(file, str) or not file.endswith(".py") or installed(os.path.dirname(file)):
        return False
    root = file.rsplit(os.sep, name.count(".") + 1 + ("__path__" in names))[0]
    return top not in installed_beside(root)
