"""Observes a job's code from its start to its end, and keeps its trace in its folder."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

import nbexec
from nbexec import boot
from nbexec.configuration import secrets
from nbexec.errors import StoreError
from nbexec.job_context.modules import frozen
from nbexec.job_context.tracking.origins import attributes
from nbexec.observing import python_events, system_calls
from nbexec.observing.crowds import Crowds
from nbexec.observing.ledger import Copies, Ledger, is_library
from nbexec.observing.notices import Notices
from nbexec.observing.python_events import Recorder
from nbexec.observing.system_calls import Observer
from nbexec.store import JobFolder, JobRecord, Store, job_kinds, open_store, requests
from nbexec.store import trace as traces
from nbexec.store.attempt_files import START
from nbexec.store.trace import Trace
from nbexec.system import file_versions, mounts, private_names
from nbexec.system.file_versions import Version
from nbexec.worker.attempt import Attempt

# The time that hashing may take: some seconds at first, and then a share of the job's. Unhashed, a file that
# is written anew with the same content counts as changed.
_HASHING, _HASHING_FOR_CACHE = (0.001, 0.003), (1.0, 0.1)
_SAVING_SHARE = 0.003
_ON_DEMAND = "nbexec.worker.on_demand"

_modules: dict[str, tuple[str, str, Version | None]] = {}
_modules_seen: set[str] = set()
_modules_counted = 0
_observer: Observer | None = None
_notices: Notices | None = None  # it lasts from job to job on a resident
_watch: Watch | None = None

image = ""  # the identity of the one that the code runs in
outside_pid = 0  # if this process is in that container: of one that is not


def modules() -> dict[str, tuple[str, str, Version | None]]:
    """Return the version and the file of each library so far. Each call looks only at the new modules."""
    global _modules_counted
    if len(sys.modules) != _modules_counted:
        loaded = sys.modules.copy()
        new = loaded.keys() - _modules_seen
        new -= {
            name for name in new if private_names.is_being_imported(attributes(loaded[name]).get("__spec__"))
        }
        for name in new:
            top = name.partition(".")[0]
            if top[:1] != "_" and top not in sys.stdlib_module_names and top != "nbexec":
                _note_module(name, name.rpartition(".")[0])
        _modules_seen.update(new)
        _modules_counted = len(loaded) if _modules_seen.issuperset(loaded) else 0
    return _modules


def _note_module(name: str, parent: str) -> None:
    """Note a module, unless its package stands for it. A namespace does not, nor one of the user's own."""
    above = attributes(sys.modules.get(parent)).get("__file__") if parent else None
    if isinstance(above, str) and is_library(os.path.dirname(above)):
        return
    names = attributes(sys.modules.get(name))
    version, file = names.get("__version__"), names.get("__file__")
    if isinstance(file, str):
        is_frozen = hasattr(names.get("__loader__"), "nbexec_frozen")  # then its source is an input
        stamp = None if is_frozen else file_versions.look(file)
        _modules[name] = str(version) if isinstance(version, str) else "", file, stamp


def versions() -> dict[str, str]:
    found = {name: version for name, (version, *_) in modules().copy().items() if version and "." not in name}
    return {"python": boot.VERSION, "nbexec": nbexec.__version__, **found}


def start_observer(record: JobRecord) -> None:
    """Have every system call observed, if the job needs that. Call it once, early in the job's process."""
    global _observer
    is_cached = bool(record.options.get("cache"))
    may_lack_files = Attempt.current and _laid_out_by(record, Attempt.current.store)
    if is_cached or may_lack_files:
        if may_lack_files:
            boot.load(_ON_DEMAND)
        _observer = Observer.start(_begin_observing, with_looks=is_cached)


def _laid_out_by(record: JobRecord, store: Store) -> JobRecord | None:
    """Return the job behind `host` whose own folder this one works in: itself, or its notebook's run."""
    with contextlib.suppress(StoreError):  # the run has been cleaned up
        while record.meta.run and record.parent and not record.replica.home:
            record = store.folder(record.parent).record
    return record if record.replica.has_own_folder else None


def _lacking_files(job: JobFolder, root: str) -> Any:
    if (owner := _laid_out_by(job.record, job.store)) is None:
        return None
    folder = job.store.folder(owner.id)
    return boot.load(_ON_DEMAND).LackingFiles(folder, root if owner.id == job.id else folder.workdir)


def _begin_observing(job: Any) -> tuple[Ledger, system_calls.Guard | None]:
    store, job_id, root, began = job
    folder = open_store(store).folder(job_id)
    return _new_ledger(folder, root, began), _lacking_files(folder, root)


def _new_ledger(job: JobFolder, root: str, began: int) -> Ledger:
    record = job.record
    is_cell_here = job_kinds.of(record).has_variables and not record.replica.home and not record.group
    copies = Copies(job.store.blobs, runs_beside=record.meta.beside) if is_cell_here else None
    return Ledger(root, job.store.root, began, copies)


def _paths_named_by(words: list[str]) -> set[str]:
    """Return the paths that a command may name. A word that is a secret must not enter the trace as one."""
    harmless = python_events.paths_in(map(secrets.here().in_word, words))
    return {path for path in python_events.paths_in(words) if path in harmless or file_versions.look(path)}


def is_exact() -> bool:
    return _observer is not None


def observer_sessions() -> list[int]:
    return [_observer.session] if _observer else []


def begin(attempt: Attempt, root: str) -> None:
    global _watch
    _watch = Watch(attempt, root)


def note_command(words: list[str]) -> None:
    """Note a program that is about to run, where no subprocess's own command line will name it."""
    if watch := _watch:
        watch.on_subprocess(words)


def tick() -> None:
    """Bring the trace up to date. One thread calls it now and then, beside the job's code."""
    if watch := _watch:
        watch.tick()


def tick_from_a_thread(folder: JobFolder) -> None:
    def serve(pause: float) -> None:
        while True:
            time.sleep(pause)
            with contextlib.suppress(OSError):
                tick()

    _thread.start_new_thread(serve, (requests.look_interval(folder),))


@contextlib.contextmanager
def looking_aside() -> Iterator[None]:
    """Keep out of the trace what this thread does meanwhile, which is nbexec's own doing."""
    with python_events.unseen():
        if _observer:
            _observer.ignore_this_thread(True)
        try:
            yield
        finally:
            if _observer:
                _observer.ignore_this_thread(False)


def save() -> None:
    """Write the trace as it stands, for whoever goes on from a checkpoint."""
    if watch := _watch:
        watch.save()


def end(in_its_place: Trace | None = None) -> None:
    """Write the final trace. A job that takes an earlier one's result takes its trace too."""
    global _watch
    watch, _watch = _watch, None
    if watch:
        with contextlib.suppress(OSError):  # with no trace, nothing of this job is reused
            watch.end(in_its_place)


class Watch:
    def __init__(self, attempt: Attempt, root: str) -> None:
        global _notices
        self._folder, self._number, self._root = attempt.folder, attempt.number, root
        record, store = attempt.record, attempt.store.root
        self._lock, self._pid, self._is_over = threading.Lock(), os.getpid(), False
        self._is_cached = bool(record.options.get("cache"))
        self._is_plain = record.meta.plain  # its code can do nothing that Python does not tell of
        self._has_subprocess = not job_kinds.of(record).holds_code
        self._lacking = _lacking_files(attempt.folder, root)
        # The next run of its notebook has copies of the files, which only their content can show to be equal.
        needs_content = self._is_cached or (self._lacking and not record.replica.has_own_folder)
        self._seconds, self._share = _HASHING_FOR_CACHE if needs_content else _HASHING
        self._counted = self._next_save = time.monotonic()
        self._is_saved, self._variables_saved = False, 0
        self._last = Trace()
        began = os.stat(attempt.folder.file(START, attempt.number)).st_ctime_ns
        self._ledger = _new_ledger(attempt.folder, root, began)
        if _notices:
            _notices.drain()
        elif not self._is_plain and not (_observer and record.replica.has_own_folder):
            _notices = Notices(root, store)
        if self._lacking:
            python_events.listen(_ON_DEMAND, self._lacking.listener(is_observed=is_exact()))
        if _observer:
            _observer.begin((store, record.id, root, began))
            if self._is_cached:
                frozen.start_subprocesses_with_ours()
                os.environ["NBEXEC_OBSERVED"] = "1"
        else:
            for path in record.meta.elsewhere:  # no notice comes from there
                if os.path.isdir(path):
                    self._ledger.note_unseen(path)
                else:
                    self._ledger.note_past_read(path)
        python_events.wrap_functions()
        python_events.variables_read.clear()
        self._crowds = Crowds(None if _observer else self._ledger, self._catch_up)
        self._queued = 0
        python_events.crowds = None if self._lacking else self._crowds
        python_events.on_subprocess = self.on_subprocess
        python_events.listen(__name__, Recorder(_observer or self._ledger))

    def on_subprocess(self, words: list[str]) -> None:
        if not self._has_subprocess and self._pid == os.getpid():
            with looking_aside(), self._lock:
                self._hear()  # whatever other processes have done so far, none of them was the job's
                self._has_subprocess = True
        if self._lacking and not _observer:
            self._lacking.bring_named(words)
        elif not _observer:
            with self._lock if self._pid == os.getpid() else contextlib.nullcontext():
                self._ledger.note_command(named := _paths_named_by(words))
                if self._pid == os.getpid():
                    self._hear(copied=named)

    def _hear(self, copied: Collection[str] = ()) -> None:
        """Enter the notices, but for reads of the files that the ledger itself has just `copied`."""
        notices = _notices.drain() if _notices else []
        self._crowds.hand_over()
        if copied:
            notices = [n for n in notices if n.is_write or n.is_ours is False or n.path not in copied]
        if not _observer:
            self._ledger.hear(notices, has_subprocess=self._has_subprocess)
            return
        for path in {each.path for each in notices if each.is_write and each.is_ours}:
            _observer.note_own_write(path)

    def _catch_up(self) -> None:
        """Enter the queued reads, on the job's own thread. Another would take turns with it at each file."""
        if self._pid != os.getpid():
            return self._crowds.hand_over()
        with looking_aside(), self._lock:
            return self._hear()

    def tick(self) -> None:
        """Touch the trace if it is up to date, so that a reader can tell."""
        with looking_aside(), self._lock:
            if self._is_over:
                return
            queued, self._queued = self._queued, len(self._crowds.read)
            if not (is_asked := traces.is_asked_for(self._folder)) and self._queued not in (0, queued):
                return  # the job is about to catch up itself
            if not is_asked and time.monotonic() < self._next_save:
                self._hear()
            elif not self._save():
                os.utime(traces.path_of(self._folder, self._number))

    def save(self) -> None:
        if self._pid == os.getpid():
            with looking_aside(), self._lock:
                self._save()

    def _save(self) -> bool:
        began = time.monotonic()
        self._hear()
        trace = self._report(is_final=False)
        variables = len(python_events.variables_read) + self._has_subprocess + len(modules())
        if self._is_saved and not trace and variables == self._variables_saved:
            return False
        self._is_saved, self._variables_saved, self._last = False, variables, trace or self._last
        self._write(self._last)
        self._is_saved = True
        self._next_save = began + max(time.monotonic() - began - 0.003, 0) / _SAVING_SHARE
        return True

    def _report(self, *, is_final: bool) -> Trace | None:
        now = time.monotonic()
        self._seconds, self._counted = self._seconds + (now - self._counted) * self._share, now
        trace = (_observer or self._ledger).report(self._seconds, is_final=is_final)
        self._seconds -= min(time.monotonic() - now, self._seconds)
        return trace

    def end(self, in_its_place: Trace | None) -> None:
        python_events.stop(__name__)
        python_events.stop(_ON_DEMAND)
        python_events.crowds = None
        with looking_aside(), self._lock:
            self._is_over = True
            self._hear()
            trace = self._report(is_final=True)
        if in_its_place:
            traces.write(self._folder, self._number, in_its_place)
        elif trace:
            self._write(trace)

    def _write(self, seen: Trace) -> None:
        trace = Trace(**vars(seen))
        trace.is_whole = bool(_observer) and not trace.unseen
        if not _observer and (self._has_subprocess or not self._is_plain):
            # A notice does not tell of a file that was looked for in vain, which the cache must know of.
            hidden = _notices.unwatched if _notices and not self._is_cached else [self._root]
            trace.unseen = sorted({*trace.unseen, *(traces.relative(each, self._root) for each in hidden)})
        variables = python_events.variables_read.copy()
        trace.variables = sorted(variables - {python_events.EVERY_VARIABLE})
        # A library reads its variables as it is imported, and compiled code reads them unseen.
        is_opaque = self._has_subprocess or not (self._is_plain or self._folder.record.meta.standard)
        trace.all_variables = is_opaque or python_events.EVERY_VARIABLE in variables
        trace.is_one_process = not self._has_subprocess
        trace.modules = {} if self._is_plain else dict(modules())
        if self._lacking and self._folder.record.replica.has_own_folder:
            self._lacking.use_versions_at_home(trace)
        elif self._lacking:
            self._lacking.add_digests(trace, self._root)
        trace.image = image
        if outside_pid:
            trace.translate(mounts.Outside(outside_pid).path_of)
        if self._number > 1:
            trace = traces.joined([self._earlier_attempts(), trace])
        traces.write(self._folder, self._number, trace)

    def _earlier_attempts(self) -> Trace:
        """Return their trace, since this attempt may have gone on from their checkpoints and files."""
        job = self._folder.store.folder(self._folder.id)
        return traces.of(job, self._number - 1) or Trace(unseen=["."], began=int(job.record.created * 1e9))
