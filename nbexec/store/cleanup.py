"""Clean-up follows no links, and spares what is in use and what nobody has collected."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections import Counter
from dataclasses import dataclass, field

from nbexec.errors import StoreError
from nbexec.store import files, job_kinds, ranks
from nbexec.store.attempt_files import CHECKPOINT, DELIVERED, DROPPED, HOLD
from nbexec.store.blobs import BLOB_NAME, Blobs
from nbexec.store.folder import INPUT, RECORD, RESULT, JobFolder, Store
from nbexec.store.records import FORMAT, JobRecord, Outcome
from nbexec.store.resident_files import HOLDINGS, ResidentFiles
from nbexec.store.sync import left

_STRAY_S = 3600.0  # a file that no job names may belong to a submit or a result under way
_ENVIRONMENT_START = b'{"kernel": {'  # as the blob of every Environment begins
_STRAY_ENVIRONMENT_S = 1.0  # it may hold secrets. A fork server has read it by then
JUST_DELIVERED_S = 10.0
_LARGE_LOG = 1 << 20
_WARNED = "warned"


@dataclass
class Report:
    jobs: int = 0
    freed_bytes: int = 0
    unfinished: int = 0
    uncollected: int = 0
    uncollected_bytes: int = 0
    needed: int = 0
    recent: int = 0
    unreadable: int = 0
    damaged: list[str] = field(default_factory=list)
    only_copies: list[str] = field(default_factory=list)  # the jobs that were kept for their files


@dataclass
class _Finished:
    folder: JobFolder
    blobs: set[str]
    used: float  # when it ended or was delivered


def _has_nothing_to_collect(folder: JobFolder, outcome: Outcome) -> bool:
    if job_kinds.of(folder.record).is_service:
        return not outcome.notes.saved
    # A resident reads the input of a cancelled job too, and then marks that job as delivered.
    return outcome.is_void and "resident" not in folder.record.options


def _last_use(folder: JobFolder, outcome: Outcome) -> float:
    return max(outcome.ended, _mtime(folder.file(DELIVERED))) if folder.delivered else outcome.ended


def _is_damaged(folder: JobFolder) -> bool:
    """Tell that from a record in a newer format, from a new one, and from one that the disk withholds."""
    try:
        JobRecord.from_json(data := files.read_json(folder.file(RECORD)))
        return data["id"] != folder.id
    except OSError:
        return False
    except (ValueError, TypeError, AttributeError):
        version = (files.read_note(folder.file(RECORD)) or {}).get("format")
        return not (type(version) is int and version > FORMAT)


def _blobs_named_in(folder: JobFolder) -> set[str]:
    """Return the blobs that a damaged job names. Its outcome and result may still be of use."""
    names = (name for name in files.names_in(folder.path) if name.endswith(".json"))
    return {blob for name in names for blob in BLOB_NAME.findall(str(files.read_note(folder.file(name))))}


class _Survey:
    def __init__(self, store: Store, *, uncollected_too: bool = False) -> None:
        self.store = store
        self.report = Report()
        self.began = time.time()
        self.references: Counter[str] = Counter()
        self.released: dict[str, float] = {}  # blob -> the last use of it by a job that was removed
        self._code_in_use: set[str] = set()
        self._far_jobs: list[JobFolder] = []
        self._in_reach: set[str | None] = set()  # those whose machine may yet be asked for something
        unread = set(store.ids())
        removable: list[_Finished] = []
        needed: set[str] = set()
        uncollected: set[str] = set()
        for folder in store.folders():
            unread.discard(folder.id)
            if os.path.islink(folder.path):
                continue
            outcome, names = folder.outcome(), files.names_in(folder.path)
            blobs = set() if DROPPED in names else folder.blobs()
            if outcome is None and HOLDINGS in names:  # what a resident has mapped
                blobs.update((ResidentFiles(folder).holdings() or {}).get("blobs", ()))
            if outcome is None:
                blobs.update(ranks.blobs(folder, folder.scan().attempt))
            if folder.record.replica.host:
                options = folder.record.options
                self._far_jobs.append(folder)
                if outcome is None or DELIVERED not in names or left.has_only_copies(folder):
                    self._in_reach.update([folder.id, options.get("resident"), options.get("pilot")])
            if DROPPED in names and outcome:  # a kernel may have had some of its blobs mapped until now
                self._release(folder.blobs(), _last_use(folder, outcome))
            self.references.update(blobs)
            if outcome is None:
                self.report.unfinished += 1
                self._code_in_use.add(folder.record.code)
                meta = folder.record.meta
                needed.update(folder.record.after, folder.record.needs, [meta.restores], meta.remote.inherits)
            elif DELIVERED in names:
                removable.append(_Finished(folder, blobs, _last_use(folder, outcome)))
            elif uncollected_too or _has_nothing_to_collect(folder, outcome):
                removable.append(_Finished(folder, blobs, outcome.ended))
            else:
                self.report.uncollected += 1
                self.report.uncollected_bytes += _size(folder.path)
                uncollected |= blobs
                needed.update(folder.record.needs)  # its result may refer to theirs
        self.report.uncollected_bytes += sum(map(Blobs.size, uncollected))
        for folder in filter(JobFolder.exists, map(store.folder, sorted(unread))):
            if not _is_damaged(folder):
                self.report.unreadable += 1
            elif uncollected_too:
                store.discard(folder)
                self.report.jobs += 1
            else:
                self.report.damaged.append(folder.id)
                self.references.update(_blobs_named_in(folder))
        self.report.needed = sum(job.folder.id in needed for job in removable)
        self.removable = sorted(
            (job for job in removable if job.folder.id not in needed), key=lambda job: job.used
        )

    def _release(self, blobs: set[str], used: float) -> None:
        for blob in blobs:
            self.released[blob] = max(self.released.get(blob, 0.0), used)

    def count_removed(self, job: _Finished, freed: int) -> int:
        """Count a job's files as gone, and return the bytes that this frees, including its blobs."""
        self.report.jobs += 1
        self.report.freed_bytes += freed
        self.references.subtract(job.blobs)
        self._release(job.blobs, job.used)
        return freed + sum(Blobs.size(blob) for blob in job.blobs if self.references[blob] <= 0)

    def _keep_logins(self) -> None:
        """Keep a job's `setup` and `env`, which tell how to reach its machine, while it has files there."""
        for folder in (each for each in self._far_jobs if each.record.custom_environment and each.dropped):
            with contextlib.suppress(OSError, StoreError):
                if folder.id in self._in_reach:
                    folder.keep_login()
                else:
                    folder.drop_login()

    def remove_unused(self, *, eager: bool = False) -> None:
        """Remove the blobs that no job needs any more, and what crashed writers left."""
        self._keep_logins()
        pinned = self.store.clients.sweep()
        if not self.report.unreadable:
            self.store.code.remove_unused(self._code_in_use, pinned)
        quiet = eager and not self.report.unfinished and not self.store.clients.others_alive()
        stray_before = self.began - (0.0 if quiet else _STRAY_S)
        if not os.path.islink(self.store.blobs.folder):
            for name in files.names_in(self.store.blobs.folder):
                if BLOB_NAME.fullmatch(name):
                    # A job that cannot be read, such as a newer nbexec's, may need any blob.
                    if self.references[name] > 0 or name in pinned or self.report.unreadable:
                        continue
                elif not name.endswith(files.TEMPORARY_SUFFIX):
                    continue
                path = f"{self.store.blobs.folder}/{name}"
                # A submit that takes up a blob touches it, and so saves it from this.
                is_due = _mtime(path) <= self.began - _STRAY_ENVIRONMENT_S and _is_environment(path)
                if is_due or _mtime(path) <= max(self.released.get(name, 0.0), stray_before):
                    self.report.freed_bytes += _unlink(path)
        for folder in map(self.store.folder, self.store.ids()):
            others = set(files.names_in(folder.path)) - {INPUT, HOLD}
            unsubmitted = all(name.endswith(files.TEMPORARY_SUFFIX) for name in others)
            if unsubmitted and _mtime(folder.path) <= stray_before:
                self.store.discard(folder)  # its submitter died
        with contextlib.suppress(OSError):
            files.publish(_stamp(self.store), [])


def trim(store: Store, keep_for: float, keep_size: int) -> Report:
    """Drop the values of delivered jobs, oldest first, by age and then to fit. Records stay."""
    survey = _Survey(store)
    jobs = {job.folder.id: job for job in survey.removable if not job.folder.dropped}
    size = sum(map(Blobs.size, survey.references)) + sum(_size(job.folder.path) for job in jobs.values())
    for job in jobs.values():
        age = survey.began - job.used
        if age > keep_for or (size > keep_size and age > JUST_DELIVERED_S):
            size -= survey.count_removed(job, _drop_values(job.folder))
        elif size > keep_size:
            survey.report.recent += 1
    survey.remove_unused()
    return survey.report


def collect(store: Store, older_than: float, *, uncollected_too: bool = False) -> Report:
    survey = _Survey(store, uncollected_too=uncollected_too)
    if not store.check():
        return survey.report
    for job in survey.removable:
        folder = job.folder
        if survey.began - job.used < older_than:
            survey.report.recent += 1
        elif left.has_only_copies(folder) and not (uncollected_too and os.path.exists(folder.file(_WARNED))):
            survey.report.only_copies.append(folder.id)
            if uncollected_too:
                files.append(folder.file(_WARNED))
        else:
            left.release(folder)
            survey.count_removed(job, _size(folder.path))
            store.discard(folder)
    survey.remove_unused(eager=True)
    store.index.prune(set(store.ids()))
    return survey.report


def since_last(store: Store) -> float:
    """Return the seconds since the store was last cleaned. The first call starts the clock."""
    try:
        return time.time() - os.stat(_stamp(store)).st_mtime
    except OSError:
        with contextlib.suppress(OSError):
            files.append(_stamp(store))
        return 0.0


def _stamp(store: Store) -> str:
    return f"{store.run_path}/cleaned"


def _drop_values(folder: JobFolder) -> int:
    files.append(folder.file(DROPPED))
    freed = 0
    of_ranks = glob.glob(f"{glob.escape(folder.path)}/[0-9]*.ranks/*/*")
    for path in (*map(folder.file, files.names_in(folder.path)), *of_ranks):
        kind = os.path.basename(path).rpartition(".")[2]
        value = kind in (INPUT, RESULT, CHECKPOINT) or path.endswith(files.TEMPORARY_SUFFIX)
        if value or (kind in ("stdout", "stderr", "events") and os.lstat(path).st_size > _LARGE_LOG):
            freed += _unlink(path)
    return freed


def _is_environment(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_ENVIRONMENT_START)) == _ENVIRONMENT_START
    except OSError:
        return False


def _mtime(path: str) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return float("inf")


def _unlink(path: str) -> int:
    try:
        size = os.lstat(path).st_size
        os.unlink(path)
    except OSError:
        return 0
    return size


def _size(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total
