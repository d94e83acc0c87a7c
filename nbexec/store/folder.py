"""A job's folder is the truth about that job. Objects, cards and schedulers' states are views of it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import re
import subprocess
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from nbexec.errors import StoreError
from nbexec.states import Cause, JobState
from nbexec.store import files
from nbexec.store.attempt_files import OUTCOME, START, STOPPING, TRACE
from nbexec.store.blobs import digest
from nbexec.store.records import FORMAT, JOB_ID, Environment, JobRecord, Outcome, Payload, sound
from nbexec.store.sections import Notes
from nbexec.system import processes

if TYPE_CHECKING:
    from nbexec.store.root import Store

RECORD = "job.json"
INPUT = "input"
RESULT = "result"
CHECKPOINT = "checkpoint"
DELIVERED = "delivered"
DROPPED = "dropped"
INTERRUPTED = "interrupted"
_RETURNED = "returned-"
_STATUS = "status.json"
HOLD = "hold"
STOP = "stop"
NOTICE = "notice.json"
STOPPED = "stopped by the user"
_LOGIN = "login.json"
_CANCEL = "cancel"
_REPLACED = "replaced"
_SUBMIT = "submit.json"
_LATE = "late.json"
_LISTING_S = 1.0
_VERDICT = "verdict.json"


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

    @property
    def attempts(self) -> int:
        return self.attempt - (not self.started)


class JobFolder:
    rank: int | None = None  # see `ranks.RankFolder`

    def __init__(self, store: Store, job_id: str, record: JobRecord | None = None) -> None:
        self.store = store
        self.id = job_id
        self.path = f"{store.jobs_path}/{job_id}"
        self._record = record
        self._final: Scan | None = None
        self._retried = 0
        self._next_listing = time.monotonic() + _LISTING_S

    def __repr__(self) -> str:
        return f"JobFolder({self.path!r})"

    def file(self, name: str, attempt: int | None = None) -> str:
        return f"{self.path}/{name}" if attempt is None else f"{self.path}/{attempt}.{name}"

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
        return Environment(**kept) if kept else self.read_environment()._replace(kernel={})

    def keep_login(self) -> None:
        files.publish(self.file(_LOGIN), [files.encode(self.read_login()._asdict())])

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
            _CANCEL in names,
            INTERRUPTED in names,
            f"{attempt}.{_STATUS}" in names,
            tuple(name.removeprefix(_RETURNED) for name in names if name.startswith(_RETURNED)),
            outcome,
            not names,
            STOP in names,
            f"{attempt}.{NOTICE}" in names,
        )
        if outcome:
            self._final = scan
        return scan

    def outcome(self) -> Outcome | None:
        return self.scan().outcome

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

    def mark_started(self, attempt: int, token: str = "") -> bool:
        """Start an attempt in this process. Of all who try, one gets True."""
        start = {**processes.identity(), "time": time.time(), "token": token}
        start["reachable"] = self.record.replica.has_link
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

        This is the one place that grants a retry.
        """
        outcome.attempt = attempt
        if outcome.started is None and (start := self.start_of(attempt)):
            outcome.started, outcome.host = start.get("time"), start.get("host")
        if usage := self.read_usage(attempt):  # it has the sum over all the job's processes
            outcome.peak_memory = max(outcome.peak_memory or 0, usage.get("peak_memory", 0)) or None
            outcome.cpu_seconds = max(outcome.cpu_seconds or 0, usage.get("cpu_seconds", 0)) or None
        if outcome.cause and outcome.cause.retryable:
            outcome.retry = self.may_retry(attempt)
        if result is not None:
            # Result first, outcome second: readers treat the outcome as the commit.
            files.publish(self.file(RESULT, attempt), [result.data])
            outcome.result, outcome.blobs = digest(result.data), list(result.blobs)
        return self.publish_outcome(outcome)

    def may_retry(self, attempt: int) -> bool:
        return attempt <= self.record.retries and not (self.cancelling or files.reveal(self.file(STOP)))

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

    # Markers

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

    def set_held(self, held: bool) -> None:
        (files.append if held else files.remove)(self.file(HOLD))

    def request_cancel(self, reason: str = "") -> None:
        """Ask for the job's end. Look for a start only afterwards: a worker starts, and then looks here."""
        files.publish_once(self.file(_CANCEL), reason.encode(errors="replace"))

    def withdraw_cancel(self) -> None:
        """Take back the request. Only a resident may turn one down."""
        files.remove(self.file(_CANCEL))

    def cancellation(self) -> Outcome:
        reason = files.read_text(self.file(_CANCEL)) or "cancelled by the user"
        stopped_job = self.id if reason == STOPPED else None
        return Outcome(JobState.CANCELLED, Cause.CANCELLED, reason, stopped_job=stopped_job)

    @property
    def cancelling(self) -> bool:
        path = self.file(_CANCEL)
        if time.monotonic() > self._next_listing:  # a monitor asks often, and its host may cache the answer
            self._next_listing = time.monotonic() + _LISTING_S
            return files.reveal(path)
        return os.path.exists(path)

    def set_interrupted(self, interrupted: bool) -> None:
        (files.append if interrupted else files.remove)(self.file(INTERRUPTED))

    def mark_returned(self, token: str) -> None:
        """This launch found the job held or waiting, and left it for another."""
        files.append(self.file(_RETURNED + token))

    def mark_stopping(self, attempt: int) -> None:
        """The attempt is being ended. What it returns from now on is no result."""
        files.append(self.file(STOPPING, attempt))

    def stopping(self, attempt: int) -> bool:
        return os.path.exists(self.file(STOPPING, attempt))

    def mark_delivered(self) -> None:
        """The result has reached the user, so clean-up may drop it in time."""
        with contextlib.suppress(OSError):  # a read-only or full store only keeps the result longer
            files.append(self.file(DELIVERED))

    def mark_replaced(self, job_id: str) -> None:
        """That job has taken this one's place in its sweep."""
        with contextlib.suppress(OSError):
            files.publish(self.file(_REPLACED), [job_id.encode()])

    def replacement(self) -> JobFolder | None:
        job_id = files.read_text(self.file(_REPLACED))
        return other if JOB_ID.fullmatch(job_id) and (other := self.store.folder(job_id)).exists() else None

    @property
    def delivered(self) -> bool:
        return os.path.exists(self.file(DELIVERED))

    @property
    def dropped(self) -> bool:
        return os.path.exists(self.file(DROPPED))

    # What it says while it runs

    def log_path(self, stream: str, attempt: int) -> str:
        return self.file(stream, attempt)

    def shown_error(self, attempt: int) -> str | None:
        """Return the last traceback that an attempt has shown, with its colours."""
        for line in reversed(files.read_text(self.events_path(attempt), 400_000).splitlines()):
            if line.startswith('{"type": "error"'):
                with contextlib.suppress(ValueError):  # it is still being written
                    return str(json.loads(line)["traceback"])
        return None

    def events_path(self, attempt: int) -> str:
        return self.file("events", attempt)

    @property
    def launch_log(self) -> str:
        """This file gets what `setup`, the interpreter and the scheduler print outside the job's code."""
        return self.file("launch.log")

    def read_log(self, stream: str, attempt: int, tail: int | None = None) -> str:
        return files.read_text(self.log_path(stream, attempt), tail)

    def read_launch_log(self, tail: int | None = None) -> str:
        return files.read_text(self.launch_log, tail)

    def remark(self, text: str) -> None:
        """Tell the user something that came up outside the job's code. It is in `stderr` too."""
        if text not in self.remarks():
            files.append(self.file("remarks"), files.encode(text) + b"\n")
            files.append(self.launch_log, os.fsencode(f"nbexec: {text}\n"))

    def remarks(self) -> list[str]:
        return [json.loads(line) for line in files.read_text(self.file("remarks")).split("\n")[:-1]]

    def write_progress(self, attempt: int, progress: dict[str, Any]) -> None:
        files.publish_note(self.file("progress.json", attempt), progress)

    def read_progress(self, attempt: int | None = None) -> dict[str, Any] | None:
        """The keys are done, total, text and time, and whatever else the writer gave."""
        return sound(files.read_note(self.file("progress.json", attempt or self.scan().attempt)))

    def write_usage(self, attempt: int, usage: dict[str, Any]) -> None:
        files.publish_note(self.file("usage.json", attempt), usage)

    def read_usage(self, attempt: int | None = None) -> dict[str, Any] | None:
        """The keys are cpu (in cores), cpu_seconds, memory and peak_memory (in bytes), and time."""
        return sound(files.read_note(self.file("usage.json", attempt or self.scan().attempt)))

    def checkpoint_path(self, attempt: int) -> str:
        return self.file(CHECKPOINT, attempt)

    def inherit_checkpoint(self, path: str) -> None:
        files.copy(path, self.checkpoint_path(0))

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
