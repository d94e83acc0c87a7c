"""What surrounds the code in the kernel, taken at submit and set up again in the job."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbexec.configuration import environment, images
from nbexec.job_context import everywhere, seeded, settings, shipping
from nbexec.job_context.modules import compiled, frozen, submodules, unimported
from nbexec.job_context.state import applying, extent, hidden, observing, of_the_machine, outgoing
from nbexec.job_context.state.known import KnownState
from nbexec.job_context.state.outgoing import Outgoing
from nbexec.job_context.tracking import constants, imports, origins
from nbexec.job_context.tracking.baseline import Extent
from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization import owned
from nbexec.serialization.dumping import Dump
from nbexec.serialization.message import Message, read_shared
from nbexec.store import Blobs, Meta, Payload, digest
from nbexec.system import file_versions, private_names

_LARGEST_INLINE = 1 << 14


@dataclass
class JobContext(Message):
    path: list[str]  # sys.path
    foreign: bool  # the job has another interpreter
    remote: bool  # it also has another file system
    imports: str  # the blob that lists the kernel's modules
    frozen: str | None  # the blob with the source of the user's modules
    python: str  # describes the kernel's interpreter
    library_settings: dict[str, bytes] | None = None  # None up to 4b74432
    extent: list[str] | None = None  # the packages whose changes are sent; None for all
    parcels: Sequence[tuple[Any, ...]] = ()  # each has its data, or the blob with that
    additions: Sequence[tuple[list[str], str]] = ()  # see `applying.import_with`
    constants: dict[str, bytes | str] | None = None  # by module of the user's
    variables: str | None = None  # a blob, since they may be secret: see `constants.environment_at_import`
    compiled: dict[str, tuple[str, str]] | None = None
    everywhere: Sequence[dict[str, Any]] = ()
    pid: int = 0  # of the kernel
    packages: list[str] | None = None  # see `Outgoing`, for this and the next
    unsent: dict[str, str] | None = None


class Context(NamedTuple):
    payload: Payload
    fingerprint: str  # of the frozen modules and their state, shipped files, and settings that alter values
    warnings: tuple[str, ...]  # for the user to see, with the job
    meta: Meta  # for the job's record
    without_modules: str = ""  # the fingerprint of all that but the frozen modules


class _Imports:
    """Knows what this process has imported, and sorts that out again only when it has changed."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self._awaited: set[str] = set()
        self.local: dict[str, Any] = {}
        self.freezer = frozen.Freezer()
        self._listing: tuple[bytes, dict[str, str]] | None = None

    def refresh(self) -> None:
        # This runs after every cell. An import, and a reload, puts its module last.
        with contextlib.suppress(RuntimeError):  # another thread is importing
            if (
                len(sys.modules) == len(self._modules)
                and submodules.awaited() == self._awaited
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
        self._modules, self._awaited, self._listing = modules, submodules.awaited(), None

    def sources(self) -> Iterator[tuple[bytes, str]]:
        return self.freezer.sources(self.local)

    def listing(self) -> tuple[bytes, dict[str, str]]:
        if self._listing is None:
            self._listing = submodules.listing(self._modules), compiled.find(self._modules)
        return self._listing


def _modules() -> _Imports:
    tracker.sent.modules = tracker.sent.modules or _Imports()
    return tracker.sent.modules


def note_imports() -> _Imports:
    """Read newly imported local modules now, so that a later edit cannot hide what was imported."""
    with tracker.lock:
        (modules := _modules()).refresh()
        tracker.hook.install()
        modules.freezer.note(modules.local)
        if modules.local:
            if modules.local.keys() - owned.roots.keys():  # one has been loaded by hand
                tracker.imports.add_unseen()
            outgoing.note_leaves()
        return modules


def add_state(
    dump: Dump,
    packages: Iterable[str],
    names: Iterable[str] = (),
    *,
    alone: bool,
    text: str = "",
    upstream: Extent = extent.PLAIN,
    known: KnownState | None = None,
) -> Outgoing:
    """Add the kernel's changes to modules to a `dump` of a job's values. Give the result to `capture`.

    The job's own text imports `packages` and reads the globals `names`. See also `outgoing.attach`.
    """
    visible = {*packages, *extent.packages_in(dump.pickler)}
    packages = {*visible, *(each.cell.name for each in everywhere.ran)}
    within = extent.joined(
        [extent.of(packages, names, lambda word: word in text or dump.mentions(word)), upstream]
    )
    again = [change for each in everywhere.ran for change in each.sent]
    with tracker.lock:
        sent = outgoing.attach(dump, within, packages, alone=alone, text=text, again=again, known=known)
    sent.packages = sorted(visible) if upstream == extent.PLAIN else None
    sent.warnings += hidden.warnings_for(packages)
    return sent


def mentions(word: str) -> bool:
    """Tell whether the source of any of the user's modules has this word."""
    with tracker.lock:
        return any(word.encode() in source for source, _ in _modules().sources())


def capture(
    blobs: Blobs,
    *,
    workdir: str | None = None,
    ship: Sequence[str] = (),
    foreign: bool = False,
    host: str | None = None,
    named: shipping.Named | None = None,
    imports: Iterable[str] = (),
    state: Outgoing | None = None,
    known: KnownState | None = None,
) -> Context:
    """Pack what surrounds a job's code: modules, settings, shipped files and `%%everywhere` cells.

    A `foreign` job has another interpreter. One with a `host` is also sent the files that are `named`.
    `imports` are the dotted names in the job's own import statements.
    """
    remote, state = bool(host), state or Outgoing(None)
    shipment = shipping.pack(blobs, ship, named, host, workdir)
    sources = {
        file.original: blobs.read(file.blob) for file in shipment.files if file.original.endswith(".py")
    }
    with tracker.lock:
        packed, problems, bearing = settings.capture(state.extent)
        modules = note_imports()
        later = [name for each in modules.sources() for name in unimported.imports_in(*each)]
        sources.update(unimported.sources([*imports, *later], modules.local))
        archive = modules.freezer.freeze(modules.local, sources)
        fingerprint, warnings = modules.freezer.fingerprint, (*modules.freezer.warnings, *problems)
        listing, extensions = modules.listing()
        cells = [each.cell for each in everywhere.ran]
        unseen = [
            state.fingerprint,
            [],  # the variables of the environment stood here, and the keys of stored jobs have its place
            bearing,
            *(c.key for c in cells),
        ]
        sent = JobContext(
            path=_search_path(moved=bool(workdir or remote), foreign=foreign or remote),
            foreign=foreign or remote,
            remote=remote,
            imports=blobs.put(listing),
            frozen=blobs.put(archive) if archive else None,
            python=_this_python(),
            library_settings=known.new_settings(packed) if known else packed,
            extent=None if state.extent is None else sorted(state.extent),
            parcels=[(*parcel[:2], _inline_or_blob(parcel[2], blobs)) for parcel in state.parcels],
            additions=state.additions,
            everywhere=everywhere.pack(blobs),
            pid=os.getpid(),
            packages=state.packages if cells else None,
            unsent=state.unsent or None,
        )
        if state.extent is None:
            _add_constants(sent, modules, blobs)
            sent.compiled = compiled.pack(extensions, blobs)
    if shipment.key:
        fingerprint = digest(repr((fingerprint, shipment.key)).encode())
    if any(unseen):
        fingerprint = digest(ascii((fingerprint, unseen)).encode())
    needed = [sent.imports, sent.frozen, sent.variables, *shipment.blobs]
    needed += [*(parcel[2] for parcel in sent.parcels), *(sent.constants or {}).values()]  # type: ignore[list-item]
    needed += [*(blob for blob, _ in (sent.compiled or {}).values()), *(b for c in cells for b in c.blobs)]
    payload = Payload(sent.dumps(), tuple(dict.fromkeys(each for each in needed if type(each) is str)))
    return Context(
        payload,
        fingerprint,
        (*warnings, *state.warnings, *shipment.warnings),
        shipment.meta | _extent_for_record(state.extent),
        digest(ascii((shipment.key, unseen)).encode()),
    )


def _extent_for_record(within: Extent) -> Meta:
    """Say so if a job uses nothing but builtins, or besides them only the standard library and NumPy."""
    if within is None:
        return Meta()
    return Meta(plain=True) if within == extent.PLAIN else Meta(standard=True)


def _inline_or_blob(data: bytes, blobs: Blobs) -> bytes | str:
    return data if len(data) <= _LARGEST_INLINE else blobs.put(data)


def _add_constants(sent: JobContext, modules: _Imports, blobs: Blobs) -> None:
    roots = [root for root in tracker.baselines.users_roots if root.name in modules.local]
    tops = (root for name, root in list(owned.roots.items()) if name == root.package and not sent.foreign)
    libraries = [root for root in tops if root.origin is owned.Origin.INSTALLED]
    left_out = functools.partial(of_the_machine.names_in, source_of=modules.freezer.source_of)
    packed = {root.name: tracker.constants.pack(root, left_out) for root in (*roots, *libraries)}
    sent.constants = {name: _inline_or_blob(data, blobs) for name, data in packed.items() if data}
    now = dict(private_names.raw_environment())
    changed = {
        root.name: variables
        for root in roots
        if not root.predates_us and (variables := constants.environment_at_import(root, now))
    }
    sent.variables = blobs.put(pickle.dumps(changed, 5)) if changed else None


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
    os.register_at_fork(after_in_child=seeded.renew_owned)
    tracker.imports.compares = False
    tracker.start()
    seeded.start(maybe_seeded=False)


def absorb_imports() -> None:
    """Make all that a fork server has imported part of the baseline."""
    submodules.prepare_loaded()
    tracker.imports.add_unseen()
    tracker.imports.absorb_all()
    observing.registrations()
    seeded.note_owned()


def apply(payload_data: bytes, blobs: Blobs) -> None:
    """Set this process up as the kernel was. A resident redoes only what differs from its last job's."""
    stored = pickle.loads(payload_data)
    last, sent = tracker.received.context, JobContext.from_dict(stored)
    tracker.received.context = sent
    if not last or last.path != sent.path:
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
    if stored.get("shipped"):
        _migration().unpack_shipped(stored, blobs)
    if not last:
        frozen.thaw(sent.frozen, blobs)
        tracker.imports.compares, tracker.received.brought = True, {}
        settings.prepare_libraries()
    if not last or last.imports != sent.imports:
        submodules.follow(functools.partial(blobs.read, sent.imports))
    if sent.library_settings is None:
        _migration().apply_state(stored, blobs)
        tracker.received.link = functools.partial(_migration().link, stored)
        return
    if job_extent() != extent.PLAIN or sent.parcels:
        tracker.start()
    if sent.extent is not None or sent.unsent:
        tracker.hook.surround(_unforeseen)
    if sent.compiled and not (last and last.compiled == sent.compiled):
        compiled.Finder(sent.compiled, blobs)
    if sent.variables and not (last and last.variables == sent.variables):
        changed = pickle.loads(blobs.read(sent.variables))
        tracker.hook.around.insert(0, functools.partial(_environment_at_import, changed))
    for name, data in (sent.constants or {}).items():
        tracker.constants.received[name] = functools.partial(read_shared, data, blobs)
    if last and last.frozen != sent.frozen:
        frozen.refresh(sent.frozen, blobs, upgrades=submodules.kernel_has("IPython.extensions.autoreload"))
    if not sent.everywhere:
        _apply_state(sent, blobs)


def _migration() -> Any:
    """Import what sets up an earlier release's job. It builds on this package, and few jobs need it."""
    return importlib.import_module("nbexec.migrations.job_contexts")


def forget_kernel() -> None:
    """Have `apply` keep none of the last kernel's modules, since another takes this resident over."""
    tracker.hook.around[:] = [
        e for e in tracker.hook.around if getattr(e, "func", 0) is not _environment_at_import
    ]
    tracker.constants.received.clear()
    if tracker.received.context:
        tracker.received.context.frozen = tracker.received.context.variables = ""


def _apply_state(sent: JobContext, blobs: Blobs) -> None:
    for package, module in sent.additions:
        applying.import_with(package, module)
    settings.apply(sent.library_settings or {})
    applying.apply((), [(*parcel[:2], read_shared(parcel[2], blobs)) for parcel in sent.parcels])


def run_everywhere(blobs: Blobs, namespace: dict[str, Any], need_shell: Callable[[], object]) -> None:
    """Run the `%%everywhere` cells. That comes after `apply`, and before the job's values are loaded."""
    if (sent := tracker.received.context) and (sent.everywhere or everywhere.ran):
        try:
            everywhere.run_all(sent.everywhere, sent.packages, blobs, namespace, need_shell)
        finally:  # a resident is sent each change only once
            if sent.everywhere:
                _apply_state(sent, blobs)


def link(values: dict[str, Any]) -> None:
    """Tie the job's loaded `values` to the modules that share them, which only an old job needs."""
    if tracker.received.link:
        tracker.received.link(values)


def job_extent() -> Extent:
    """Return the packages whose changes this job brings back, or None for all."""
    if not (sent := tracker.received.context) or sent.library_settings is None:
        return extent.PLAIN
    return None if sent.extent is None else frozenset(sent.extent)


def is_elsewhere() -> bool:
    return bool(tracker.received.context and tracker.received.context.foreign)


@contextlib.contextmanager
def _environment_at_import(by_module: dict[str, dict[str, Any]], spec: Any) -> Iterator[None]:
    """Give an import the variables that it had in the kernel, but for those that `--env` has changed."""
    changed = by_module.get(spec.name, {})
    with environment.having({n: then for n, (then, now) in changed.items() if os.environ.get(n) == now}):
        yield


@contextlib.contextmanager
def _unforeseen(spec: Any) -> Iterator[None]:
    """Warn of the import of a package whose changes the job was not sent."""
    name, within, unsent = spec.name, job_extent(), tracker.received.context.unsent or {}
    is_users = origins.will_be_local(spec)
    is_other = "." not in name and (
        is_users or not (name in sys.stdlib_module_names or name in origins.MACHINERY)
    )
    if name in unsent:
        lacks = f"{unsent[name]} is as the job's own import makes it"
    elif is_other and within is not None and name not in within and (is_users or imports.is_asked_for()):
        lacks = "it lacks any change that the kernel has made there" * (name in submodules.kernel_versions())
    else:
        lacks = ""
    if lacks:
        applying.say(
            f"Nothing in the job's code showed that it uses {name}, so {lacks}. Add `import {name}` there."
        )
    yield


def why_locked(message: str) -> str:
    """Say so if an error about a lock may come from one that the kernel holds."""
    sent = tracker.received.context
    if not (sent and sent.pid and re.search(r"\b(un)?lock(ed|ing)?\b", message, re.I)):
        return ""
    advice = "Close it there first, or open it for reading only on both sides."
    if not sent.python.endswith(f" on {os.uname().nodename}"):
        return f"If the notebook's kernel has this file open, it holds the lock. {advice}"
    paths = _locked_by(sent.pid)
    named = [path for path in paths if os.path.basename(path) in message] or paths
    return f"The notebook's kernel has {', '.join(named)} open, and holds its lock. {advice}" if named else ""


def _locked_by(pid: int) -> list[str]:
    """Return the files that this process has open and that someone has locked."""
    import psutil

    with contextlib.suppress(psutil.Error):
        paths = {each.path for each in psutil.Process(pid).open_files() if "/." not in each.path}
        return sorted(filter(file_versions.is_locked, paths))
    return []


def why_missing(module: str) -> str:
    """Describe both sides of a job's failed import of something that the kernel has."""
    top = module.partition(".")[0]
    versions, sent = submodules.kernel_versions(), tracker.received.context
    image = os.environ.get(images.VARIABLE, "").partition("\n")[0]
    if top not in versions or not sent:
        if image:
            return f"The job runs in the image {image}. Install {top} in that."
        if sent and sent.remote:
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
    both = f"The kernel ({sent.python}) has {theirs}, but the job ({_this_python()}) has {ours}."
    if image:
        return f"{both} Install the same in the image {image}, or choose one that has it."
    return (
        f"{both} {'Add --sync, or install' if sent.remote else 'Install'} the same there, or choose an "
        f"environment that has it with `python` or `setup`."
    )
