"""Makes a resident's process like a new kernel's: what the last one had set is taken back.

Each job brings only what its own kernel has changed. So the first job of another kernel first resets the
settings and the environment, and undoes the last kernel's changes to modules. The user's modules are then
imported again where the new kernel's import would give something else. What jobs left in the others stays.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from nbexec.configuration import environment
from nbexec.job_context import context, everywhere, settings
from nbexec.job_context.context import JobContext
from nbexec.job_context.modules import imported_source, renewing, unimported
from nbexec.job_context.state import applying, selection
from nbexec.job_context.tracking import constants, differences
from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.message import read_shared
from nbexec.serialization.owned import Root
from nbexec.store import Blobs
from nbexec.system import private_names
from nbexec.worker.attempt import Attempt

_SURROUNDINGS = ("environment", "working folder")


class _State:
    began = 0.0
    settings: settings.SettingsWatch
    kernel: str | None = None
    unchecked: frozenset[str] = frozenset()  # the user's modules that this kernel has yet to use
    altered: frozenset[str] = frozenset()  # those in which an earlier kernel had set something
    checked_with: tuple[str | None, bool] | None = None


def start() -> None:
    """Note the settings as they are before any job."""
    _State.began, _State.settings = time.time(), settings.SettingsWatch(None)


@contextlib.contextmanager
def following_kernel(attempt: Attempt, read_context: Callable[[], bytes]) -> Iterator[None]:
    """Apply the job's context inside the block."""
    last, _State.kernel = _State.kernel, attempt.record.meta.kernel
    if last not in (None, _State.kernel):
        _take_back()
    stale = []
    if _State.unchecked:
        stale = _set_aside_stale(JobContext.loads(read_context()), attempt.store.blobs)
    try:
        yield
    finally:
        for name in stale:
            try:
                importlib.import_module(name)
            except FAULTS as error:
                applying.say(
                    f"The module {name} has changed, and cannot be imported again ({type(error).__name__}: "
                    f"{error}). The resident's values that were made from it keep the old code."
                )


def _take_back() -> None:
    made = [change for each in everywhere.ran for change in each.made]
    chosen = [each.change for each in selection.choose(made)[0]]
    for each in everywhere.ran[::-1]:
        everywhere.drop(each)
    _State.altered |= applying.undo(chosen)
    _State.settings.undo(spared=("working folder", "sys.path"))
    context.forget_kernel()
    _State.unchecked, _State.checked_with = (
        frozenset(root.name for root in tracker.baselines.users_roots),
        None,
    )


def _set_aside_stale(sent: JobContext, blobs: Blobs) -> list[str]:
    """Return the modules that must be imported again. The others get the kernel's constants."""
    if _State.checked_with == (key := (sent.frozen, sent.extent is None)):
        return []
    _State.checked_with = key
    settings.apply(
        {name: data for name, data in (sent.library_settings or {}).items() if name in _SURROUNDINGS}
    )
    kernels = _KernelsModules(sent, blobs)
    roots = {
        root.name: root
        for root in tracker.baselines.users_roots
        if root.name in _State.unchecked and _file_of(root)
    }
    imports = {name: _imports_of(root) & roots.keys() for name, root in roots.items()}
    importers = {name: {other for other in roots if name in imports[other]} for name in roots}
    used = {name for name, root in roots.items() if kernels.uses(root)}
    doubtful = {name for name in used if name in _State.altered or kernels.may_differ(roots[name])}
    stale = {name for name, root in roots.items() if kernels.has_other_source(root)}
    stale |= {name for name in used if kernels.has_other_variables(roots[name])}
    stale |= doubtful - _closure(_changed_by_jobs() & roots.keys(), imports)
    stale = _closure(stale, importers)
    for name in stale:
        tracker.baselines.forget(roots[name])
        renewing.set_aside(name)
    for name in (used - stale) & kernels.constants.keys():
        tracker.constants.received[name] = functools.partial(bytes, kernels.constants[name])
        tracker.constants.note_at_import(roots[name])
    _State.unchecked = frozenset(roots.keys() - used)
    _State.altered -= used
    return [name for name in roots if name in stale]


class _KernelsModules:
    """Reads what a job's context tells of the user's modules in its kernel."""

    def __init__(self, sent: JobContext, blobs: Blobs) -> None:
        self._sent = sent
        archive = pickle.loads(blobs.read(sent.frozen)) if sent.frozen else {}
        self._modules, self._files = archive.get("modules", {}), archive.get("files", {})
        self._imported = archive.get("imported", {})
        self._variables = pickle.loads(blobs.read(sent.variables)) if sent.variables else {}
        self.constants = {name: read_shared(data, blobs) for name, data in (sent.constants or {}).items()}

    def uses(self, root: Root) -> bool:
        """Tell whether the job can reach a module that the kernel has imported, or will import it itself."""
        return self._sent.extent is None and (root.name in self._modules or _file_of(root) in self._files)

    def has_other_source(self, root: Root) -> bool:
        path, own = _file_of(root), _frozen_source(root)
        if root.name in self._modules and self._modules[root.name][0] != path:
            return True
        if own is None:
            return not os.path.exists(path) or os.path.getmtime(path) > _State.began
        if (source := self._imported.get(root.name, self._files.get(path))) is not None:
            return bool(source != own)
        return not self._sent.remote and imported_source.read(path) != own

    def has_other_variables(self, root: Root) -> bool:
        """Tell whether a variable that the module names had another value at its import in the kernel."""
        here = constants.environment_at_import(root, dict(private_names.raw_environment()))
        there = self._variables.get(root.name, {})
        for name in environment.named_in(_source_of(root).decode("latin-1")):
            now = (os.environ.get(name),)
            if here.get(name, now)[0] != there.get(name, now)[0]:
                return True
        return False

    def may_differ(self, root: Root) -> bool:
        """Tell whether its import in the kernel gave other constants, or has not been seen there."""
        if root.name not in self._modules:
            return True
        return root.name in self.constants and tracker.constants.differ(root, self.constants[root.name])


def _file_of(root: Root) -> str:
    """Return the source file of a module that can be imported again, and else nothing."""
    module = sys.modules.get(root.name)
    path = str(vars(module).get("__file__")) if module is root.places[0].value else ""
    return path if path.endswith(".py") else ""


def _frozen_source(root: Root) -> Any:
    return getattr(vars(sys.modules[root.name]).get("__loader__"), "nbexec_frozen", None)


def _source_of(root: Root) -> bytes:
    frozen = _frozen_source(root)
    return frozen if isinstance(frozen, bytes) else imported_source.read(_file_of(root)) or b""


def _imports_of(root: Root) -> set[str]:
    """Return the modules that its text imports, and those whose functions and classes it has."""
    names = vars(sys.modules[root.name])
    found = {each.__module__ for each in names.values() if issubclass(type(each), type | types.FunctionType)}
    for dotted in unimported.imports_in(_source_of(root), names.get("__package__") or ""):
        found.update(dotted.rsplit(".", depth)[0] for depth in range(dotted.count(".") + 1))
    return found


def _changed_by_jobs() -> set[str]:
    """Return the modules that are not as their imports left them."""
    found = set()
    for place, now in tracker.baselines.changed().items():
        with contextlib.suppress(*FAULTS):
            if not list(differences.between(place, place.baseline, now)):
                continue
        found.add(place.root.name)
    return found


def _closure(names: set[str], links: dict[str, set[str]]) -> set[str]:
    found = list(names)
    for name in found:  # it grows as it goes
        found += links[name].difference(found)
    return set(found)
