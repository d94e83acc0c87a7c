"""Makes `package.child` work in a job wherever it worked in the kernel, importing the child on first use.

The kernel's list of modules is long, and is read only by a job that imports something or misses an attribute.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nbexec.job_context.tracking.origins import attributes
from nbexec.job_context.tracking.tracker import tracker, when_imported


def awaited() -> set[str]:
    """Return what `lazy import` statements have named, and nothing has used yet."""
    return set(getattr(sys, "lazy_modules", ()))


def listing(modules: Mapping[str, Any]) -> bytes:
    children: dict[str, list[str]] = {}
    versions = {}
    paths = (itertools.accumulate(name.split("."), "{}.{}".format) for name in sorted(awaited()))
    to_come = {name: True for path in paths for name in path if "." in name}
    for name, module in {**to_come, **modules}.items():
        parent, _, child = name.rpartition(".")
        if not parent:
            version = attributes(module).get("__version__")
            versions[name] = str(version) if isinstance(version, str) else ""
        elif module is not None and not name.startswith("nbexec."):
            children.setdefault(parent, []).append(child)
    return pickle.dumps((children, versions), 4)


@functools.cache
def _kernel() -> tuple[dict[str, list[str]], dict[str, str]]:
    return pickle.loads(read()) if (read := tracker.received.read_modules) else ({}, {})


def kernel_versions() -> dict[str, str]:
    return _kernel()[1]


def kernel_has(name: str) -> bool:
    parent, _, child = name.rpartition(".")
    return child in _kernel()[0].get(parent, ()) if parent else name in kernel_versions()


def follow(read: Callable[[], bytes]) -> None:
    tracker.received.read_modules = read
    _kernel.cache_clear()
    prepare_loaded()
    tracker.hook.install()
    tracker.hook.before_next.append(_await_the_rest)


def prepare_loaded() -> None:
    """Have the loaded packages offer their children. A fork server does it so that its jobs need not."""
    if len(sys.modules) != tracker.received.modules_seen:
        new = max(len(sys.modules) - tracker.received.modules_seen, 0)
        for name, module in list(itertools.islice(reversed(sys.modules.items()), new)):
            if name.partition(".")[0] != "nbexec":
                _offer(module)
        tracker.received.modules_seen = len(sys.modules)


def _await_the_rest() -> None:
    for parent, children in _kernel()[0].items():
        if parent not in sys.modules:
            when_imported(parent, functools.partial(_offer, children=children))


def _offer(package: Any, children: list[str] | None = None) -> None:
    names = attributes(package)
    own = names.get("__getattr__")
    if "__path__" not in names or getattr(own, "__module__", None) == __name__:
        return
    if children is not None and all(child in names for child in children):
        return

    def __getattr__(name: str) -> Any:
        parent = names["__name__"]
        try:
            if own:
                return own(name)
            raise AttributeError(f"module {parent!r} has no attribute {name!r}")
        except AttributeError:
            full = f"{parent}.{name}"
            if name.startswith("__") or full in tracker.received.tried_modules or not kernel_has(full):
                raise
        tracker.received.tried_modules.add(full)  # the child may ask its parent for itself as it loads
        try:
            return importlib.import_module(full)
        except ModuleNotFoundError as error:
            if error.name != full:
                raise
        raise AttributeError(f"module {parent!r} has no attribute {name!r}")

    names["__getattr__"] = __getattr__
