"""Finds the user's modules that a job will import and the kernel has not, so that they are frozen too."""

from __future__ import annotations

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterable

from nbexec.job_context.modules import imported_source
from nbexec.job_context.tracking import origins


@functools.lru_cache(maxsize=4096)
def imports_in(source: bytes, package: str) -> tuple[str, ...]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pending: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):
        return ()
    names = []
    for node in pending:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            names += [f"{base}.{alias.name}" for alias in node.names]
        else:
            pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return tuple(dict.fromkeys(names))


def sources(names: Iterable[str], local: Iterable[str]) -> dict[str, bytes]:
    """Return, by path, the files behind these dotted names and behind all that those import."""
    pending = list(dict.fromkeys(names))
    if not pending:
        return {}
    entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    found: dict[str, bytes] = {}
    folders = {"": [entry for entry in entries if not origins.installed(entry)]}  # where children may be
    for name in local:
        folders[name] = list(origins.attributes(sys.modules.get(name)).get("__path__", ()))
    for dotted in pending:
        name = ""
        for part in dotted.split("."):
            parent, name = name, f"{name}.{part}".lstrip(".")
            if name not in folders:
                foreign = name in sys.modules or name == "nbexec"
                file, folders[name] = (None, []) if foreign else _locate(part, folders[parent])
                if file and (source := imported_source.read(file)) is not None:
                    found[file] = source
                    pending += imports_in(source, name if folders[name] else parent)
            if not folders[name]:
                break
    return found


def _locate(name: str, folders: list[str]) -> tuple[str | None, list[str]]:
    portions = []
    for folder in folders:
        if name in origins.installed_beside(folder):
            break
        base = os.path.join(folder, name)
        if os.path.isfile(f"{base}/__init__.py"):
            return f"{base}/__init__.py", [base]
        if os.path.isfile(f"{base}.py"):
            return f"{base}.py", []
        if os.path.isdir(base):
            portions.append(base)
    return None, portions
