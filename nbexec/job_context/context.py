"""What surrounds the code in the kernel, taken at submit and set up again in the job."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbexec import environment
from nbexec.job_context import settings, shipping
from nbexec.job_context.modules import frozen, module_links, module_state, origins, submodules, unimported
from nbexec.job_context.modules.module_changes import ModuleTracker
from nbexec.job_context.on_import import when_imported
from nbexec.serialization.message import Message
from nbexec.store import Blobs, Payload, digest


@dataclass
class JobContext(Message):
    path: list[str]  # sys.path
    foreign: bool  # the job has another interpreter
    remote: bool  # it also has another file system
    imports: str  # the blob that lists the kernel's modules
    switches: list[str]  # modules that are imported only for their effect on a package
    frozen: str | None  # the blob with the source of the user's modules
    shipped: list[tuple[Any, ...]]
    settings: dict[str, bytes]
    python: str  # describes the kernel's interpreter
    changes: tuple[list[tuple[Any, ...]], list[str]] = ([], [])  # to modules; and the user's own modules
    links: Sequence[tuple[str, str, str, bool]] = ()


class Context(NamedTuple):
    payload: Payload
    fingerprint: str  # of the frozen modules and their state, shipped files, and settings that alter values
    warnings: tuple[str, ...] = ()  # for the user to see, with the job


class _Imports:
    """What this process has imported. Sorting that out again is skipped while nothing changes."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self.local: dict[str, Any] = {}
        self._listing: tuple[bytes, list[str]] | None = None

    def refresh(self) -> None:
        # This runs after every cell. An import, and a reload, puts its module last.
        with contextlib.suppress(RuntimeError):  # another thread is importing
            if (
                len(sys.modules) == len(self._modules)
                and next(reversed(sys.modules.values())) is next(reversed(self._modules.values()))
                and all(sys.modules.get(name) is module for name, module in self.local.items())
            ):
                return
        modules = sys.modules.copy()
        self.local = {
            name: module
            for name, module in modules.items()
            if (name in self.local if self._modules.get(name) is module else origins.is_local(name, module))
        }
        self._modules, self._listing = modules, None

    def listing(self) -> tuple[bytes, list[str]]:
        if self._listing is None:
            switches = [name for name in self._modules if ".experimental.enable_" in name]
            self._listing = submodules.listing(self._modules), switches
        return self._listing


_lock = threading.RLock()
_imports = _Imports()
_freezer = frozen.Freezer()
_tracker = ModuleTracker(_freezer.source_of)
_received: JobContext | None = None  # in a job


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def note_imports() -> None:
    """Read newly imported local modules now, so that a later edit cannot hide what was imported."""
    with _lock:
        _imports.refresh()
        _freezer.note(_imports.local)
        _tracker.note(_imports.local)


def capture(
    blobs: Blobs,
    *,
    workdir: str | None = None,
    ship: Sequence[str] = (),
    foreign: bool = False,
    remote: bool = False,
    imports: Iterable[str] = (),
) -> Context:
    """A `foreign` job has another interpreter, and a `remote` one also has another file system.

    `imports` are the dotted names in the job's own import statements.
    """
    shipped = shipping.gather(ship, blobs)
    sources = {file.original: blobs.read(file.blob) for file in shipped if file.original.endswith(".py")}
    with _lock:
        packed, problems, bearing = settings.capture()
        note_imports()
        later = [name for each in _freezer.sources(_imports.local) for name in unimported.imports_in(*each)]
        sources.update(unimported.sources([*imports, *later], _imports.local))
        archive = _freezer.freeze(_imports.local, sources)
        fingerprint, warnings = _freezer.fingerprint, (*_freezer.warnings, *problems)
        listing, switches = _imports.listing()
        local = _imports.local
        state = module_state.pack(_tracker, local, blobs)
        unseen = [state.fingerprint, environment.values_of(_freezer.variables), bearing]
    sent = JobContext(
        path=_search_path(moved=bool(workdir or remote), foreign=foreign or remote),
        foreign=foreign or remote,
        remote=remote,
        imports=blobs.put(listing),
        switches=switches,
        frozen=blobs.put(archive) if archive else None,
        shipped=[tuple(file) for file in shipped],
        settings=packed,
        python=_this_python(),
        changes=(state.changes, list(local)),
        links=module_links.find(_tracker),
    )
    if shipped:
        fingerprint = digest(repr((fingerprint, sorted(file[1:3] for file in shipped))).encode())
    if any(unseen):
        fingerprint = digest(ascii((fingerprint, unseen)).encode())
    needed = [sent.imports, sent.frozen, *state.blobs, *(file.blob for file in shipped)]
    payload = Payload(sent.dumps(), tuple(dict.fromkeys(filter(None, needed))))
    return Context(payload, fingerprint, (*warnings, *state.warnings))


def _this_python() -> str:
    return f"{sys.executable}, Python {sys.version.split()[0]}, on {os.uname().nodename}"


def _search_path(*, moved: bool, foreign: bool) -> list[str]:
    entries = []
    for entry in (os.fspath(e) for e in sys.path if isinstance(e, str | os.PathLike)):
        if foreign and (origins.installed(os.path.abspath(entry)) or entry.startswith("__editable__")):
            continue
        if moved and not os.path.isabs(entry):
            entries.append(os.path.abspath(entry))
        entries.append(entry)
    return entries


def warm() -> None:
    """Have a fork server do before each fork what every job would otherwise repeat."""
    os.register_at_fork(before=submodules.prepare_loaded)


def apply(payload_data: bytes, blobs: Blobs) -> None:
    global _received
    sent = _received = JobContext.loads(payload_data)
    # The job's own entries stay, since `setup` may have added some, and so may its interpreter.
    own = [entry for entry in sys.path if entry not in sent.path and os.path.isabs(entry)]
    sys.path[:] = [*sent.path, *own]
    # A warm process has listed folders that may have changed since.
    for entry in sys.path:
        finder = sys.path_importer_cache.get(entry)
        if finder is None or not os.path.isabs(entry):
            sys.path_importer_cache.pop(entry, None)
        elif hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()
    if sent.shipped:
        files = [shipping.Shipped(*file) for file in sent.shipped]
        shipping.unpack(files, blobs, remote=sent.remote)
    frozen.thaw(sent.frozen, blobs)
    submodules.follow(functools.partial(blobs.read, sent.imports))
    for name in sent.switches:
        when_imported(name.partition(".")[0], functools.partial(_import_if_there, name))
    settings.apply(sent.settings)
    module_state.apply(*sent.changes, _tracker, blobs)


def link(values: dict[str, Any]) -> None:
    module_links.make(_received.links if _received else (), values)


def _import_if_there(name: str, _package: Any) -> None:
    try:
        importlib.import_module(name)
    except ImportError:
        return


def why_missing(module: str) -> str:
    """Describe both sides of a job's failed import of something that the kernel has."""
    top = module.partition(".")[0]
    versions = submodules.kernel_versions()
    if top not in versions or not _received:
        if _received and _received.remote:
            return (
                f"The job runs in {_this_python()}. Install {top} there, or send your own code with `ship`."
            )
        return ""
    theirs = f"{top} {versions[top]}".strip()
    if top in sys.modules:
        ours = f"{top} {origins.attributes(sys.modules[top]).get('__version__', '')}".strip()
        if ours == theirs:
            return ""
    else:
        ours = f"no {top}"
    return (
        f"The kernel ({_received.python}) has {theirs}, but the job ({_this_python()}) has {ours}. "
        "Install the same there, or choose an environment that has it with `python` or `setup`."
    )
