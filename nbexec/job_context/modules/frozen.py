"""The user's own modules, frozen at submit as this process imported them."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbexec.job_context.modules.imported_source import Imported, look
from nbexec.job_context.modules.startup import nbexec_frozen
from nbexec.job_context.tracking.origins import attributes
from nbexec.job_context.tracking.tracker import tracker
from nbexec.store import Blobs, digest


class Freezer:
    """Remembers what it has read, so that an unchanged module costs one stat."""

    def __init__(self) -> None:
        self._seen: dict[str, Imported] = {}
        self._content: dict[str, Any] | None = None
        self._archive = b""
        self.fingerprint = ""
        self.warnings: list[str] = []

    def note(self, local: Mapping[str, Any]) -> None:
        for name, module in local.items():
            names = attributes(module)
            known = self._seen.get(name)
            if names.get("__file__") and (known is None or known.spec is not names["__spec__"]):
                self._seen[name] = look(name, names, None)

    def sources(self, local: Mapping[str, Any]) -> Iterator[tuple[bytes, str]]:
        for name in local:
            if (known := self._seen.get(name)) and isinstance(known.imported, bytes):
                yield known.imported, getattr(known.spec, "parent", "")

    def source_of(self, name: str) -> bytes:
        """Return it as it was imported if that is known, else as it is on disk."""
        known = self._seen.get(name)
        if known is None:
            return b""
        return known.imported if isinstance(known.imported, bytes) else known.on_disk or b""

    def freeze(self, local: Mapping[str, Any], more: Mapping[str, bytes]) -> bytes:
        content: dict[str, Any] = {"files": dict(more), "modules": {}, "imported": {}, "settled": []}
        self.warnings = []
        for name, module in local.items():
            names = attributes(module)
            package = [os.path.abspath(p) for p in names["__path__"]] if "__path__" in names else None
            if not names.get("__file__"):
                content["modules"][name] = (None, package)
                continue
            found = self._seen[name] = look(name, names, self._seen.get(name))
            if found.imported is None:
                continue  # from a zip file, say
            content["modules"][name] = (found.path, package)
            if found.on_disk is not None:
                content["files"][found.path] = found.on_disk
            if found.imported != found.on_disk:
                content["imported"][name] = found.imported
            if found.settled:
                content["settled"].append(found.path)
            if found.warning and not found.told:
                self.warnings.append(found.warning)
                found.told = found.imported != found.on_disk
        if content != self._content:
            self._archive = pickle.dumps(content, protocol=4) if content["modules"] or more else b""
            self._content = pickle.loads(self._archive) if self._archive else content
            self.fingerprint = _fingerprint(content) if self._archive else ""
        return self._archive


def _fingerprint(content: dict[str, Any]) -> str:
    named = {path for path, _ in content["modules"].values()}
    parts = sorted(digest(source) for path, source in content["files"].items() if path not in named)
    for name, (path, _) in sorted(content["modules"].items()):
        version = content["imported"].get(name, content["files"].get(path, b""))
        parts.append(f"{name} {digest(version if isinstance(version, bytes) else version[0])} []")
    return digest("\n".join(parts).encode(errors="replace"))


def thaw(archive: str | None, blobs: Blobs) -> None:
    """Import the frozen modules from now on, in this job and in its Python subprocesses."""
    for name in _install(archive, blobs):
        sys.modules.pop(name, None)


def refresh(archive: str | None, blobs: Blobs, *, upgrades: bool) -> None:
    """Reload in a resident the modules that the kernel has reloaded since the last job.

    With `upgrades`, old objects get the new code, as `%autoreload` has done for the kernel's.
    """
    before = dict(tracker.received.versions)
    for name in _install(archive, blobs):
        if (
            name in sys.modules
            and before.get(name, tracker.received.versions[name]) != tracker.received.versions[name]
        ):
            reload = (
                importlib.import_module("IPython.extensions.autoreload").superreload
                if upgrades
                else importlib.reload
            )
            reload(sys.modules[name])


@functools.cache
def startup_folder() -> str:
    """Return a path to `startup/` that PYTHONPATH can hold. It is in the store, whose path may have a `:`."""
    folder = os.path.dirname(nbexec_frozen.__file__)
    if os.pathsep not in folder:
        return folder
    import atexit
    import shutil
    import tempfile

    home = tempfile.mkdtemp(prefix="nbexec-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.symlink(folder, f"{home}/startup")
    return f"{home}/startup"


def start_subprocesses_with_ours() -> None:
    """Have each Python that the job starts run `startup/sitecustomize.py`."""
    startup = startup_folder()
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != startup]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, *others)))


def _install(archive: str | None, blobs: Blobs) -> list[str]:
    """Return the names of the modules that the kernel had imported."""
    startup = startup_folder()
    if os.environ.pop(nbexec_frozen.VARIABLE, None):  # from the job that submitted this one
        others = [p for p in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if p and p != startup]
        if others:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not hasattr(finder, "nbexec_finder")]
    if archive is None:
        return []
    finder = nbexec_frozen.Finder(blobs.read(archive), in_job=True)
    finder.install()
    os.environ[nbexec_frozen.VARIABLE] = blobs.path(archive)
    start_subprocesses_with_ours()
    tracker.received.versions.update((name, finder.version_of(name)) for name in finder.names)
    return finder.names
