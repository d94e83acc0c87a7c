"""Clean-up follows no links, and spares what is in use, what is pinned and what nobody has collected."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nbexec.errors import StoreError
from nbexec.states import JobState
from nbexec.store import files, job_kinds, journal, ranks
from nbexec.store.attempt_files import CHECKPOINT, DELIVERED, DROPPED, HOLD, PINNED
from nbexec.store.blobs import BLOB_NAME, Blobs
from nbexec.store.folder import INPUT, RECORD, RESULT, JobFolder, Store
from nbexec.store.records import FORMAT, JobRecord, Outcome
from nbexec.store.resident_files import HOLDINGS, ResidentFiles
from nbexec.store.sync import left
from nbexec.system.units import first_few

_STRAY_S = 3600.0  # a file that no job names may belong to a submit or a result under way
_ENVIRONMENT_START = b'{"kernel": {'  # as the blob of every Environment begins
_STRAY_ENVIRONMENT_S = 1.0  # it may hold secrets. A fork server has read it by then
JUST_DELIVERED_S = 10.0
_LARGE_LOG = 1 << 20
_WARNED = "warned"
_ROWS = "listing"


@dataclass
class Report:
    jobs: int = 0
    freed_bytes: int = 0
    unfinished: int = 0
    uncollected: int = 0
    uncollected_bytes: int = 0
    needed: int = 0
    pinned: int = 0
    recent: int = 0
    unreadable: int = 0
    damaged: list[str] = field(default_factory=list)
    only_copies: list[str] = field(default_factory=list)  # the jobs that were kept for their files
    resumable: list[str] = field(
        default_factory=list
    )  # the names of those that went, which a notebook wanted


@dataclass
class _Finished:
    folder: JobFolder
    blobs: set[str]
    used: float  # when it ended or was delivered
    is_resumable: bool = False


def _read_by(record: JobRecord) -> list[str]:
    """Return the jobs that a job's result may refer to, and the resident that keeps its large values."""
    resident = record.options.get("resident") if job_kinds.of(record).has_variables else None
    return [*record.needs, *filter(None, [record.meta.restores, resident])]


def _awaited_by(record: JobRecord) -> list[str]:
    """Return the jobs that one which has not ended may yet need."""
    return [*record.after, *record.needs, record.meta.restores, *record.meta.remote.inherits]


def with_all_they_read(folders: Iterable[JobFolder]) -> set[str]:
    """Return the ids of these jobs, and of all that they need in order to load."""
    waiting = list(folders)
    found = {folder.id for folder in waiting}
    for folder in waiting:  # grows as it goes
        with contextlib.suppress(StoreError):
            new = set(_read_by(folder.record)) - found
            found |= new
            waiting += map(folder.store.folder, new)
    return found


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
        self.blobs_of: dict[str, set[str]] = {}
        self._code_in_use: set[str] = set()
        self._far_jobs: list[JobFolder] = []
        self._in_reach: set[str | None] = set()  # those whose machine may yet be asked for something
        unread = set(store.ids())
        removable: list[_Finished] = []
        needed: set[str] = set()
        uncollected: set[str] = set()
        pinned: list[JobFolder] = []
        self.pinned_blobs: set[str] = set()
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
                if (
                    outcome is None
                    or DELIVERED not in names
                    or PINNED in names
                    or left.has_only_copies(folder)
                ):
                    self._in_reach.update([folder.id, options.get("resident"), options.get("pilot")])
            if DROPPED in names and outcome:  # a kernel may have had some of its blobs mapped until now
                self._release(folder.blobs(), _last_use(folder, outcome))
            self.references.update(blobs)
            self.blobs_of[folder.id] = blobs
            if PINNED in names:
                pinned.append(folder)
            if outcome is None:
                self.report.unfinished += 1
                self._code_in_use.add(folder.record.code)
                needed.update(_awaited_by(folder.record))
            elif PINNED in names:
                self.report.pinned += 1
                self.pinned_blobs |= blobs
            elif DELIVERED in names:
                removable.append(_Finished(folder, blobs, _last_use(folder, outcome)))
            elif uncollected_too or _has_nothing_to_collect(folder, outcome):
                removable.append(_Finished(folder, blobs, outcome.ended))
            else:
                self.report.uncollected += 1
                self.report.uncollected_bytes += size_of_folder(folder.path)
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
        for_pins, resumable = with_all_they_read(pinned), journal.resumable(store)
        needed |= for_pins
        self.report.needed = sum(job.folder.id in needed for job in removable)
        for job in removable:
            sweep = (job.folder.record.group or {}).get("id")
            job.is_resumable = (job.folder.id in resumable or sweep in resumable) and not job.folder.dropped
            if job.folder.id in for_pins:
                self.pinned_blobs |= job.blobs
        #: In the order in which they are to go.
        self.removable = sorted(
            (job for job in removable if job.folder.id not in needed),
            key=lambda job: (job.is_resumable, job.used),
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
        if job.is_resumable:
            record = job.folder.record
            self.report.resumable.append(record.group["name"] if record.group else record.name)
        return freed + sum(Blobs.size(blob) for blob in job.blobs if self.references[blob] <= 0)

    def discard(self, job: _Finished) -> None:
        left.release(job.folder)
        self.count_removed(job, size_of_folder(job.folder.path))
        self.store.discard(job.folder)

    def tidy_after_discards(self) -> None:
        self.remove_unused(eager=True)
        self.store.index.prune(set(self.store.ids()))
        for path in glob.glob(f"{glob.escape(self.store.run_path)}/{_ROWS}*") if self.report.jobs else ():
            files.remove(path)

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
    """Drop the values of delivered jobs, by age and then to fit. Records stay.

    To fit, the oldest go first, but those that a notebook could still resume go after all others.
    """
    survey = _Survey(store)
    jobs = [job for job in survey.removable if not job.folder.dropped]
    size = sum(map(Blobs.size, survey.references.keys() - survey.pinned_blobs))
    size += sum(size_of_folder(job.folder.path) for job in jobs)
    for job in (job for job in jobs if survey.began - job.used > keep_for and not job.folder.pinned):
        size -= survey.count_removed(job, _drop_values(job.folder))
    soon = Counter[str]()  # the blobs of those that go at the next clean-up
    for job in (job for job in jobs if survey.began - job.used <= keep_for):
        if size <= keep_size:
            break
        if survey.began - job.used <= JUST_DELIVERED_S:
            survey.report.recent += 1
            soon.update(job.blobs)
            size -= size_of_folder(job.folder.path)
            size -= sum(Blobs.size(blob) for blob in job.blobs if soon[blob] == survey.references[blob])
        elif not job.folder.pinned:  # a pin may have come just now
            size -= survey.count_removed(job, _drop_values(job.folder))
    survey.remove_unused()
    if survey.report.resumable:
        with contextlib.suppress(OSError):
            files.append(
                _losses_path(store), b"".join(files.encode(e) + b"\n" for e in survey.report.resumable)
            )
    return survey.report


def take_losses(store: Store) -> list[str]:
    """Return the names of the resumable jobs that `trim` has dropped. Each is returned only once."""
    path = _losses_path(store)
    try:
        os.rename(path, taken := f"{path}.{os.urandom(6).hex()}{files.TEMPORARY_SUFFIX}")
        lines = files.read_text(taken).split("\n")[:-1]
        files.remove(taken)
        return list(dict.fromkeys(map(json.loads, lines)))
    except (OSError, ValueError):
        return []


def _losses_path(store: Store) -> str:
    return f"{store.run_path}/dropped-resumable"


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
        elif not folder.pinned:
            survey.discard(job)
    survey.tidy_after_discards()
    return survey.report


# Removing the jobs that the user names


def objections(store: Store, folders: Sequence[JobFolder]) -> Iterator[tuple[JobFolder, str]]:
    """Yield each of these ended jobs whose removal would lose something, with why."""
    going, readers = {folder.id for folder in folders}, dict[str, JobRecord]()
    for other in (each for each in store.folders() if each.id not in going):
        if not other.outcome():
            needed: Iterable[str] = _awaited_by(other.record)
        elif other.pinned:
            needed = with_all_they_read([other])
        else:  # only a cell's result refers to others
            needed = (
                other.record.needs if job_kinds.of(other.record).has_variables and not other.dropped else ()
            )
        readers |= dict.fromkeys(going.intersection(needed), other.record)
    for folder in folders:
        if folder.pinned:
            yield folder, "it is pinned"
        elif reader := readers.get(folder.id):
            yield folder, f"job {reader.name!r} ({reader.id}) needs it"
        elif what := _only_copy(folder):
            yield folder, f"it has the only copy of {what}"


def _only_copy(folder: JobFolder) -> str:
    outcome, kind = folder.outcome(), job_kinds.of(folder.record)
    if left.has_only_copies(folder):
        names = [each.name for each in left.files_of(folder) if each.is_awaited]
        return f"{first_few(names) or 'some files'}, which `nbexec fetch` brings"
    if not (outcome and outcome.result) or folder.delivered or folder.dropped:
        return ""
    if kind.is_service:
        return f"the variables {first_few(list(outcome.notes.saved))}" if outcome.notes.saved else ""
    has_value = outcome.state is JobState.DONE and outcome.notes.outputs != {"result": None}
    was_stopped = kind.has_variables and outcome.stopped_job
    return "its result, which nobody has collected" if has_value or was_stopped else ""


def remove(store: Store, folders: Sequence[JobFolder]) -> Report:
    """Remove these ended jobs whole, with the blobs that no other job has."""
    survey = _Survey(store)
    for folder in folders:
        if (outcome := folder.outcome()) and folder.id in survey.blobs_of:
            survey.discard(_Finished(folder, survey.blobs_of[folder.id], _last_use(folder, outcome)))
    survey.tidy_after_discards()
    return survey.report


def rows_path(store: Store, name: str) -> str:
    """Name the file in which a listing keeps its rows. It goes when any job does."""
    return f"{store.run_path}/{_ROWS}{name}-{store.origin}.json"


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


def size_of_folder(path: str) -> int:
    total = 0
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for each in entries:
            try:
                is_folder = each.is_dir(follow_symlinks=False)
                total += size_of_folder(each.path) if is_folder else each.stat(follow_symlinks=False).st_size
            except OSError:  # it has just gone
                continue
    return total
