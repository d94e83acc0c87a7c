"""A store, and the folder of each job in it.

A job's folder is the truth about that job. Objects, cards and schedulers' states are views of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import re
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import xxhash

from nbexec.errors import StoreError, warn
from nbexec.states import Cause, JobState
from nbexec.store import files, gpus, job_kinds, steps
from nbexec.store.attempt_files import (
    CANCEL,
    HOLD,
    INTERRUPTED,
    NOTICE,
    OUTCOME,
    RELEASED,
    REPLACED,
    RETURNED,
    START,
    STOP,
    TRACE,
    WAIVED,
    JobFiles,
)
from nbexec.store.blobs import Blobs, digest
from nbexec.store.clients import Clients
from nbexec.store.code_copies import CodeCopies
from nbexec.store.records import FORMAT, JOB_ID, Environment, JobRecord, Outcome, Payload, sound
from nbexec.store.sections import Notes
from nbexec.system import processes

RECORD = "job.json"
INPUT = "input"
RESULT = "result"
_STATUS = "status.json"
_LOGIN = "login.json"
_SUBMIT = "submit.json"
_LATE = "late.json"
_VERDICT = "verdict.json"
_KEY = re.compile(r"[0-9a-f]{32}")
_PARTS = ("jobs", "blobs", "index", "clients", "run")


class Scan(NamedTuple):
    attempt: int = 1  # the attempt that is next, under way, or the last
    started: bool = False
    submitted: bool = False
    held: bool = False
    cancelling: bool = False
    interrupted: bool = False  # a worker left without an outcome: the backend knows why
    noted: bool = False  # there is a status note
    returned: tuple[str, ...] = ()  # tokens of the launches that found the job not ready
    outcome: Outcome | None = None  # only a final one
    empty: bool = False
    stop_asked: bool = False
    noticed: bool = False  # there is a notice
    waived: bool = False  # it need not wait for all that is in `after`

    @property
    def attempts(self) -> int:
        return self.attempt - (not self.started)


class JobFolder(JobFiles):
    rank: int | None = None  # see `ranks.RankFolder`

    def __init__(self, store: Store, job_id: str, record: JobRecord | None = None) -> None:
        super().__init__(job_id, f"{store.jobs_path}/{job_id}")
        self.store = store
        self._record = record
        self._final: Scan | None = None
        self._retried = 0

    def __repr__(self) -> str:
        return f"JobFolder({self.path!r})"

    # What was submitted

    @property
    def record(self) -> JobRecord:
        if self._record is None:
            self._record = self._read_record()
        return self._record

    def _read_record(self) -> JobRecord:
        path = self.file(RECORD)
        try:
            if (data := files.read_json(path)) is None:
                raise StoreError(f"Job {self.id} is not in the store at {self.store.root}.")
            if data["format"] > FORMAT:
                raise StoreError(
                    f"Job {self.id} is in format {data['format']}, written by a newer nbexec; this one "
                    f"reads up to format {FORMAT}. Upgrade nbexec to use it. The job was left as it is."
                )
            record = JobRecord.from_json(data)
            if record.id != self.id or not all(map(JOB_ID.fullmatch, record.after)):
                raise ValueError("an id in it is wrong")
            return record
        except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
            raise StoreError(f"Job {self.id} is damaged: cannot read {path} ({error}).") from None

    @property
    def workdir(self) -> str:
        return self.record.cwd or self.file("work")

    def exists(self) -> bool:
        return os.path.exists(self.file(RECORD))

    def read_input(self) -> Payload:
        data = self._read_value(INPUT, "inputs")
        if self.record.input not in (None, digest(data)):
            raise StoreError(f"The input of job {self.id} in {self.path} is damaged. Run its code again.")
        return Payload(data, tuple(self.record.blobs))

    def read_environment(self) -> Environment:
        return self.store.read_environment(self.record.environment)

    def read_login(self) -> Environment:
        """Return the `setup` and `env` with which the job's machine is reached, also after clean-up."""
        if not self.record.custom_environment:
            return Environment({}, [], {})
        kept = files.read_note(self.file(_LOGIN))
        return Environment(**kept) if kept else self.read_environment()._replace(kernel={}, notify=())

    def keep_login(self) -> None:
        files.publish(self.file(_LOGIN), [_encoded(self.read_login())])

    def drop_login(self) -> None:
        files.remove(self.file(_LOGIN))

    def _read_value(self, name: str, what: str) -> bytes:
        try:
            return files.read_private(self.file(name))
        except FileNotFoundError:
            how = "were dropped by clean-up after delivery" if self.dropped else "are missing"
            raise StoreError(f"The {what} of job {self.id} {how}. Run its code again.") from None

    # Where it stands

    def scan(self) -> Scan:
        if self._final:
            return self._final
        # Listing a folder makes an NFS client look again; a stat may be answered from its cache.
        names = files.names_in(self.path)
        attempt, outcome = self._retried + 1, None
        while f"{attempt}.{OUTCOME}" in names:
            outcome = self.outcome_of(attempt)
            if outcome is None or not outcome.retry:
                break
            self._retried, attempt, outcome = attempt, attempt + 1, None
        scan = Scan(
            attempt,
            f"{attempt}.{START}" in names or bool(outcome and outcome.started),
            f"{attempt}.{_SUBMIT}" in names,
            HOLD in names,
            CANCEL in names,
            INTERRUPTED in names,
            f"{attempt}.{_STATUS}" in names,
            tuple(name.removeprefix(RETURNED) for name in names if name.startswith(RETURNED)),
            outcome,
            not names,
            STOP in names,
            f"{attempt}.{NOTICE}" in names,
            WAIVED in names,
        )
        if outcome:
            self._final = scan
        return scan

    def waived(self) -> set[str]:
        """Return the jobs in `after` that it need not wait for. Once it has started, those it did not."""
        if not self.record.after or not (scan := self.scan()).waived:
            return set()
        if scan.started:
            return set((self.start_of(scan.attempt) or {}).get("waived", ()))
        return set(files.read_text(self.file(WAIVED)).split())

    def awaited(self) -> list[JobFolder]:
        """Return the jobs that must succeed before this one starts."""
        waived = self.waived()
        return [self.store.folder(job_id) for job_id in self.record.after if job_id not in waived]

    def outcome(self) -> Outcome | None:
        return self.scan().outcome

    @property
    def is_gap(self) -> bool:
        """Tell whether it has failed, and None stands for it. Nothing may reuse that as a result."""
        outcome = self.outcome()
        with contextlib.suppress(StoreError):  # its record is damaged, or gone
            return bool(outcome and outcome.state is JobState.FAILED and self.record.keeps_going)
        return False

    @property
    def lets_others_go(self) -> bool:
        """Tell whether it has ended so that what waits for it goes on."""
        return bool((outcome := self.outcome()) and outcome.state is JobState.DONE) or self.is_gap

    def outcome_of(self, attempt: int, name: str = OUTCOME) -> Outcome | None:
        path = self.file(name, attempt)
        try:
            data = files.read_json(path)
            return None if data is None else Outcome.from_json(data)
        except (ValueError, TypeError, AttributeError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EISDIR, errno.ELOOP):
                raise  # a passing fault of the disk is no damage
            return Outcome(JobState.FAILED, Cause.LOST, f"{path} is damaged ({error})", attempt=attempt)

    def ended_here_at(self) -> float:
        """Return when its outcome came into this store. Its own time may be by another clock."""
        return os.stat(self.file(OUTCOME, self.scan().attempt)).st_mtime

    def late_outcome(self) -> Outcome | None:
        """Return the success, if any, of an attempt that had been given up as lost."""
        return self.outcome_of(self.scan().attempt, _LATE)

    def leave_verdict(self, attempt: int, outcome: Outcome) -> None:
        """Tell this process's monitor why the attempt is ending, for it to conclude."""
        files.publish(self.file(_VERDICT, attempt), [files.encode(vars(outcome))])

    def verdict(self, attempt: int) -> Outcome | None:
        return self.outcome_of(attempt, _VERDICT)

    def mark_started(self, attempt: int, token: str = "", waived: Collection[str] = ()) -> bool:
        """Start an attempt in this process. Of all who try, one gets True."""
        start = {**processes.identity(), "time": time.time(), "token": token}
        start["reachable"] = self.record.replica.has_link
        if waived:
            start["waived"] = sorted(waived)
        return files.publish_once(self.file(START, attempt), files.encode(start))

    def withdraw_start(self, attempt: int) -> None:
        """Take back this process's start, before it has run any code."""
        files.remove(self.file(START, attempt))

    def start_of(self, attempt: int) -> dict[str, Any] | None:
        """Return the host, pid, birth, time and token of the process that started the attempt."""
        return sound(files.read_note(self.file(START, attempt)))

    def when_and_where(self, scan: Scan) -> tuple[float | None, str | None]:
        """Return when the scan's attempt started, and on which host."""
        if scan.outcome:
            return scan.outcome.started, scan.outcome.host
        start = self.start_of(scan.attempt) if scan.started else None
        return (start.get("time"), start.get("host")) if start else (None, None)

    def conclude(self, attempt: int, outcome: Outcome, result: Payload | None = None) -> bool:
        """End an attempt. The first outcome wins, and its writer gets True.

        This is the one place that grants a retry or a step.
        """
        outcome.attempt = attempt
        if outcome.started is None and (start := self.start_of(attempt)):
            outcome.started, outcome.host = start.get("time"), start.get("host")
        if usage := self.read_usage(attempt):  # it has the sum over all the job's processes
            outcome.peak_memory = max(outcome.peak_memory or 0, usage.get("peak_memory", 0)) or None
            outcome.cpu_seconds = max(outcome.cpu_seconds or 0, usage.get("cpu_seconds", 0)) or None
            if used := gpus.for_outcome(usage):
                outcome.notes = outcome.notes | Notes(gpus=used)
        if outcome.cause and outcome.cause.retryable:
            outcome.retry = self.may_retry(attempt, outcome.cause)
        if outcome.cause is Cause.MEMORY and self.rank is None:
            self._note_memory_limit(outcome, (usage or {}).get("memory_limit"))
        if result is not None:
            # Result first, outcome second: readers treat the outcome as the commit.
            files.publish(self.file(RESULT, attempt), [result.data])
            outcome.result, outcome.blobs = digest(result.data), list(result.blobs)
        return self.publish_outcome(outcome)

    def _note_memory_limit(self, outcome: Outcome, default_limit: int | None) -> None:
        """Have the outcome of a kill for memory tell the truth of its peak, and offer a size."""
        # The kill came between two samples, so the last of those may be far too low.
        limit = self.allowance(outcome.attempt).options.get("mem") or default_limit
        outcome.peak_memory = max(outcome.peak_memory or 0, limit) if limit else None
        if not outcome.retry and outcome.reason.endswith("`mem`.") and (size := self.memory_to_try(outcome)):
            outcome.reason += f" Try {size}."

    def memory_to_try(self, outcome: Outcome | None) -> str:
        """Return a `mem` to offer, if this is the outcome of a kill for memory."""
        if not (outcome and outcome.cause is Cause.MEMORY and outcome.peak_memory):
            return ""
        asked = self.allowance(outcome.attempt).options
        return steps.memory_to_try(max(outcome.peak_memory // asked.get("nodes", 1), asked.get("mem", 0)))

    def allowance(self, attempt: int | None = None) -> steps.Allowance:
        """Return the limits of an attempt, by default the latest, with its remaining steps and retries."""
        if not self.record.retries:
            return steps.Allowance(self.record.options)
        earlier = map(self.outcome_of, range(1, attempt or self.scan().attempt))
        return steps.Allowance.after(self.record.options, (each.cause if each else None for each in earlier))

    def may_retry(self, attempt: int, cause: Cause | None = Cause.LOST) -> bool:
        """Tell whether another attempt follows if this one ends so. The default is a cause with no steps."""
        return self.allowance(attempt).grants(cause) and not (
            self.cancelling or files.reveal(self.file(STOP))
        )

    def publish_outcome(self, outcome: Outcome) -> bool:
        """Write an outcome as it is. A success that comes after a failure is kept as the late outcome."""
        data, attempt = files.encode(vars(outcome)), int(outcome.attempt)
        if files.publish_once(self.file(OUTCOME, attempt), data):
            return True
        first = self.outcome_of(attempt)
        if outcome.state is JobState.DONE and not (first and first.state is JobState.DONE):
            files.publish(self.file(_LATE, attempt), [data])
        return False

    def copy_outcome(self, other: JobFolder, outcome: Outcome) -> None:
        """End a new job with another's result and output, in place of running it."""
        for name in ("stdout", "stderr", "events", TRACE):
            with contextlib.suppress(FileNotFoundError):
                files.copy(other.file(name, outcome.attempt), self.file(name, 1))
        copied = dataclasses.replace(outcome, started=None, ended=time.time(), peak_memory=None)
        self.conclude(1, copied, other.read_result(outcome))

    def read_result(self, outcome: Outcome | None = None) -> Payload | None:
        outcome = outcome or self.outcome()
        if outcome is None or outcome.result is None:
            return None
        data = self._read_value(f"{outcome.attempt}.{RESULT}", "results")
        if digest(data) != outcome.result:
            raise StoreError(f"The result of job {self.id} in {self.path} is damaged. Run it again.")
        return Payload(data, tuple(outcome.blobs))

    def completed_process(self) -> subprocess.CompletedProcess[str]:
        scan = self.scan()
        return subprocess.CompletedProcess(
            json.loads(self.read_input().data),
            (scan.outcome.exit_code or 0) if scan.outcome else 0,
            self.read_log("stdout", scan.attempt),
            self.read_log("stderr", scan.attempt),
        )

    # Its place in a backend

    def intend(self, attempt: int, token: str) -> bool:
        """Say that this process is about to hand the attempt to a backend. One process gets True."""
        intent = {**processes.identity(), "time": time.time(), "token": token, "native_id": None}
        return files.publish_once(self.file(_SUBMIT, attempt), files.encode(intent))

    def withdraw(self, attempt: int) -> None:
        files.remove(self.file(_SUBMIT, attempt))

    def note_submitted(self, attempt: int, native_id: str, **facts: Any) -> None:
        submission = {**facts, "time": time.time(), "native_id": native_id}
        files.publish(self.file(_SUBMIT, attempt), [files.encode(submission)])

    def submission(self, attempt: int) -> dict[str, Any] | None:
        return sound(files.read_note(self.file(_SUBMIT, attempt)))

    def note_script(self, blob: str) -> None:
        files.append(self.file("scripts"), f"{blob}\n".encode())

    def blobs(self) -> set[str]:
        scan = self.scan()
        outcomes = [scan.outcome, self.outcome_of(scan.attempt, _LATE)] if scan.outcome else []
        return {
            *self.record.blobs,
            *filter(None, [self.record.environment]),
            *files.read_text(self.file("scripts")).split(),
            *(blob for outcome in outcomes if outcome for blob in outcome.blobs),
        }

    def note_status(self, attempt: int, status: dict[str, Any]) -> None:
        """Keep the backend's last word, for those who list jobs without asking it."""
        files.publish_note(self.file(_STATUS, attempt), status)

    def read_status(self, attempt: int) -> dict[str, Any] | None:
        return sound(files.read_note(self.file(_STATUS, attempt)))

    # Outcomes that others write for it

    def _plain_cancel(self) -> str:
        with contextlib.suppress(StoreError):  # it has been removed
            if job_kinds.of(self.record).keeps_variables:
                return RELEASED
        return super()._plain_cancel()

    def broken_dependency(self) -> Outcome:
        """Return the outcome for a job that waited for this one, which did not succeed."""
        outcome = self.outcome()
        name = f"{self.record.name!r} ({self.id})" if self.exists() else self.id
        if outcome is None:
            return Outcome.stopped(Cause.UPSTREAM, f"it waited for job {name}, which is gone from the store")
        if outcome.cause is Cause.UPSTREAM:  # name the first failure too, but not every link since
            first = outcome.notes.first or outcome.reason
            reason = f"it waited for job {name}, which was cancelled because {first}"
        else:
            cancelled = outcome.state is JobState.CANCELLED
            how = "was cancelled" if cancelled else f"failed: {outcome.reason[:300]}"
            how = "was stopped" if outcome.stopped_job else how
            first, reason = f"job {name} {how}", f"it waited for job {name}, which {how}"
        notes = Notes(first=first)
        return Outcome(
            JobState.CANCELLED, Cause.UPSTREAM, reason, notes=notes, stopped_job=outcome.stopped_job
        )

    def failed_launch(self, exit_code: int | None, said: str = "") -> Outcome:
        """Return the outcome for a command line that ended before the job's code began."""
        script = rf"(?m)^{re.escape(self.store.blobs.folder)}/\S+ (?:eval: )?line \d+: "  # as bash names it
        logged = re.sub(f"{script}(.*)", self._without_secrets, self.read_launch_log(2000)).strip()
        why = logged or said or f"its command line exited with code {exit_code}"
        return Outcome.stopped(Cause.SETUP, f"it could not start: {why}", exit_code)

    def _without_secrets(self, complaint: re.Match[str]) -> str:
        """bash quotes the words that it stumbles over, and what a `setup` line assigns may be a secret."""
        assigned = " ".join(line.partition("=")[2] for line in self.read_environment().setup)
        return re.sub(
            r"[^\s`'\":=]{2,}", lambda word: "..." if word[0] in assigned else word[0], complaint[1]
        )

    def replacement(self) -> JobFolder | None:
        job_id = files.read_text(self.file(REPLACED))
        return other if JOB_ID.fullmatch(job_id) and (other := self.store.folder(job_id)).exists() else None

    # How far it has got

    def read_progress(self, attempt: int | None = None) -> dict[str, Any] | None:
        """Return done, total, text and time, and whatever else the writer gave."""
        return sound(files.read_note(self.file("progress.json", attempt or self.scan().attempt)))

    def read_usage(self, attempt: int | None = None) -> dict[str, Any] | None:
        """Return cpu (in cores), cpu_seconds, memory and peak_memory (in bytes), and time."""
        return sound(files.read_note(self.file("usage.json", attempt or self.scan().attempt)))

    def last_checkpoint(self, attempt: int) -> str | None:
        """Attempt 0 holds one that was inherited from the job that this one resubmits."""
        found, names = None, files.names_in(self.path)
        for number in range(attempt + 1):
            path, of_ranks = self.checkpoint_path(number), self.file("ranks", number)
            if os.path.basename(path) in names:
                found = path
            elif os.path.basename(of_ranks) in names and self.outcome_of(number):
                from nbexec.store import rank_checkpoints

                found = path if rank_checkpoints.bundle(of_ranks, path, found) else found
        return found


def _encoded(environment: Environment) -> bytes:
    kept = environment._asdict()
    if not environment.notify:
        del kept["notify"]
    return files.encode(kept)


class Index:
    """Finds job ids by key. An answer is only a hint, so check the job that it names."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, key: str) -> str:
        return f"{self.folder}/{xxhash.xxh3_128_hexdigest(key.encode(errors='replace'))}"

    def add(self, key: str, job_id: str) -> None:
        files.append(self._path(key), f"{job_id}\n".encode())

    def find(self, key: str) -> list[str]:
        """Return the ids that were added under this key, newest first."""
        path = self._path(key)
        text = files.read_text(path) if os.path.exists(path) else ""  # a read would list the whole folder
        return [word for word in text.split() if JOB_ID.fullmatch(word)][::-1]

    def prune(self, existing: set[str]) -> None:
        """Remove the keys whose jobs are all gone."""
        if os.path.islink(self.folder):
            return
        for name in files.names_in(self.folder):
            path = f"{self.folder}/{name}"
            with contextlib.suppress(OSError):
                if _KEY.fullmatch(name) and not existing & set(files.read_text(path).split()):
                    files.remove(path)


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.realpath(root)
        self.jobs_path = f"{self.root}/jobs"
        self.run_path = f"{self.root}/run"  # backends' own state, which no later release need read
        self.clients = Clients(f"{self.root}/clients")
        self.blobs = Blobs(f"{self.root}/blobs", self.prepare, self.clients.pin_while)
        self.index = Index(f"{self.root}/index")
        self.code = CodeCopies(f"{self.root}/code", self.clients.pin)
        self.origin = 0
        self._own_code = (0, "")  # the origin at which this process has left a copy here, and its name

    def __repr__(self) -> str:
        return f"Store({self.root!r})"

    @property
    def client_id(self) -> str:
        return self.clients.own_id

    def client_alive(self, client_id: str) -> bool:
        return self.clients.alive(client_id)

    def check(self) -> bool:
        """Tell whether the store exists. One that others can write is refused."""
        try:
            files.check_private(self.root, os.stat(self.root))
            jobs = os.stat(self.jobs_path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        files.check_private(self.jobs_path, jobs)
        self.origin = jobs.st_ino
        return True

    def prepare(self) -> None:
        try:
            if not (self.check() and os.path.isdir(self.run_path)):
                self._create()
            if self.clients.pinning:
                self.clients.announce()
        except OSError as error:
            raise StoreError(
                f"Cannot create the job store at {self.root}: {error.strerror}. "
                "Set NBEXEC_HOME to a folder that you can write."
            ) from None

    def _create(self) -> None:
        os.makedirs(self.root, 0o700, exist_ok=True)
        self._own_code = (0, "")
        # NBEXEC_HOME may name a folder with other things in it: leave its mode, and its git status, alone.
        only_ours = {*os.listdir(self.root)} <= {*_PARTS, ".gitignore"}
        if only_ours and not files.trusted():
            # Where quota goes by group, its files must get the group of the project's folder.
            os.chmod(self.root, 0o700 | os.stat(self.root).st_mode & stat.S_ISGID)
        for part in _PARTS:
            os.makedirs(f"{self.root}/{part}", 0o700, exist_ok=True)
        for folder in [self.root] if only_ours else [f"{self.root}/{part}" for part in _PARTS]:
            with contextlib.suppress(FileExistsError):
                files.write_new(f"{folder}/.gitignore", [b"*\n"])
        self.check()
        self._warn_of_open_parents()

    def _warn_of_open_parents(self) -> None:
        parent = self.root
        while parent != (parent := os.path.dirname(parent)):
            mode = os.stat(parent).st_mode
            if mode & stat.S_IWOTH and not mode & stat.S_ISVTX and not files.trusted():
                warn(
                    f"Any user can rename things in {parent}, and so take away the job store at "
                    f"{self.root}. Run `chmod +t` on that folder, or set NBEXEC_HOME."
                )
                return

    @staticmethod
    def new_id() -> str:
        return os.urandom(6).hex()

    def folder(self, job_id: str) -> JobFolder:
        if not JOB_ID.fullmatch(job_id):
            raise StoreError(f"{job_id!r} is not a job id.")
        return JobFolder(self, job_id)

    def ids(self) -> list[str]:
        return [name for name in files.names_in(self.jobs_path) if JOB_ID.fullmatch(name)]

    def folders(self, problems: list[str] | None = None, ids: list[str] | None = None) -> Iterator[JobFolder]:
        """Yield every readable job, in no order. What is wrong with the others goes into `problems`."""
        if not self.check():
            return
        for job_id in self.ids() if ids is None else ids:
            folder = JobFolder(self, job_id)
            try:
                folder.record  # noqa: B018
            except StoreError as error:
                if problems is not None and folder.exists():  # else it is being created or removed
                    problems.append(str(error))
            else:
                yield folder

    def put_environment(self, environment: Environment) -> str:
        return self.blobs.put(_encoded(environment))

    def read_environment(self, blob: str) -> Environment:
        return Environment(**json.loads(self.blobs.read(blob)))

    def create(
        self, record: JobRecord, payload: Payload, fill: Callable[[JobFolder], None] | None = None
    ) -> JobFolder:
        """Add a job; call `prepare` first. It exists for others once its record does."""
        record.blobs, record.input, record.origin = list(payload.blobs), digest(payload.data), self.origin
        if self._own_code[0] != self.origin:
            self._own_code = self.origin, self.code.keep_own()
        record.code = self._own_code[1]
        folder = JobFolder(self, record.id, record)
        os.mkdir(folder.path, 0o700)
        try:
            files.write_new(folder.file(INPUT), [payload.data])
            if fill:
                fill(folder)
            files.publish(folder.file(RECORD), [files.encode(vars(record))])
        except BaseException:
            self.discard(folder)
            raise
        return folder

    def discard(self, folder: JobFolder) -> None:
        if not os.path.islink(folder.path):
            files.remove(folder.file(RECORD))
            shutil.rmtree(folder.path, ignore_errors=True)


_stores: dict[str, Store] = {}
_default_root: str | None = None


def open_store(root: str) -> Store:
    """Return this process's one Store for that folder, however the path is spelt."""
    if root not in _stores:
        store = Store(root)
        _stores[root] = _stores.setdefault(store.root, store)
    return _stores[root]


def set_default_root(root: str) -> None:
    global _default_root
    _default_root = root


def current_store() -> Store:
    """Return the store at `NBEXEC_HOME`, or else `.nbexec` in the folder where this was first called."""
    if home := os.environ.get("NBEXEC_HOME"):
        return open_store(os.path.expanduser(home))
    if _default_root is None:
        set_default_root(os.path.abspath(".nbexec"))
    return open_store(str(_default_root))
