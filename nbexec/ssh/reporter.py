from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbexec.client import views
from nbexec.client.handle import handle_of
from nbexec.client.job import Job
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.ssh.link import HEARTBEAT_S
from nbexec.states import Cause, JobState
from nbexec.store import Blobs, JobFolder, Notes, Outcome, job_kinds, requests
from nbexec.store.sync import mirror, needs, outputs
from nbexec.store.sync.mirror import Sender, may_resume
from nbexec.system.threads import start_thread

_TICK_S, _EAGER_TICK_S, _EAGER_FOR_S = 0.2, 0.005, 1.0
_SMALL_BYTES = 1 << 18  # to send this much costs less than to ask whether the client has it


class _Followed:
    def __init__(self, job: Job, sender: Sender) -> None:
        self.job = job
        self.handle = handle_of(job)
        self.sender = sender
        self.last_told: object = None
        self.retries_told = 0
        self.needs_told: set[str] = set()
        self.ending = False
        self.outcome: Outcome | None = None  # as the client gets it


def _deferring(folder: JobFolder, outcome: Outcome, blobs: list[str]) -> Outcome:
    """Note the blobs that the client is to come for: at once, or when something reads them."""
    kind, is_large = job_kinds.of(folder.record), sum(map(Blobs.size, blobs)) > outputs.LARGE
    is_value = not kind.has_variables and (outcome.state is JobState.DONE or kind.keeps_variables)
    may_wait = blobs if is_value and is_large and not folder.record.cache_key else outcome.notes.later or ()
    later = [name for name in blobs if name in may_wait]
    due = [name for name in blobs if name not in may_wait]
    due = due if sum(map(Blobs.size, due)) > outputs.LARGE else []
    return dataclasses.replace(outcome, notes=outcome.notes | Notes(deferred=later + due, due=due).trimmed())


class Reporter:
    def __init__(self, out: mirror.Writer) -> None:
        self._out = out
        self._followed: dict[str, _Followed] = {}
        self._reporting = threading.Lock()
        self._eager_until = 0.0  # a job that has asked for one file is likely to ask for another soon
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self._large: queue.SimpleQueue[tuple[_Followed, Sequence[str]]] = queue.SimpleQueue()
        start_thread("nbexec-report", self._serve)
        start_thread("nbexec-results", self._send_large)
        start_thread("nbexec-heartbeat", self._beat)

    def add(self, job: Job, logs: Mapping[str, int]) -> None:
        if job.id not in self._followed:
            self._followed[job.id] = _Followed(job, Sender(handle_of(job).folder, self._out, logs))
            job.add_state_callback(lambda *_: self._wake.set())
            self._wake.set()

    def relay(self, job_id: str, questions: Mapping[str, dict[str, Any]]) -> None:
        """Put a client's questions in the job's folder, once each. Their answers go back to it."""
        if (followed := self._followed.get(job_id)) is None:
            return
        for token, question in questions.items():
            if token not in followed.sender.relayed:
                followed.sender.relayed.add(token)
                requests.ask(followed.handle.folder, question, token)

    def drop(self, job_id: str) -> None:
        self._followed.pop(job_id, None)

    def jobs(self) -> list[Job]:
        return [followed.job for followed in list(self._followed.values())]

    def collect(self, job_id: str, blobs: Sequence[str]) -> None:
        if followed := self._followed.get(job_id):
            self._large.put((followed, blobs))

    def stop(self) -> None:
        self._stopped.set()

    def report(self) -> None:
        with self._reporting:
            for followed in list(self._followed.values()):
                if not followed.ending:
                    with self._reading(followed):
                        self._report(followed)

    @contextlib.contextmanager
    def _reading(self, followed: _Followed) -> Iterator[None]:
        """End a job whose files turn out to be gone, so that it does not stop the reports on the others."""
        try:
            yield
        except (FileNotFoundError, PermissionError, NbexecError) as error:
            if outcome := followed.handle.outcome:
                lost = Outcome.stopped(Cause.LOST, f"its result cannot be sent back: {error}")
                lost.attempt = outcome.attempt
                followed.ending = True
                followed.sender.send_outcome(lost)

    def _report(self, followed: _Followed) -> None:
        handle, folder = followed.handle, followed.handle.folder
        with watcher.lock:
            scan, state, heard, native_id = handle.scan, handle.state, handle.status, handle.native_id
            stuck = bool(heard and heard.stuck)
            status = {"state": state, "reason": heard.reason if heard and stuck else handle.reason}
        news = (scan.attempt, native_id, status, stuck)
        if news == followed.last_told and not scan.started:
            return
        followed.sender.send_updates()
        self._pass_on_needs(followed)
        while followed.retries_told < scan.attempt - 1:
            followed.sender.send_updates(whole=True)
            if earlier := folder.outcome_of(followed.retries_told + 1):
                followed.sender.send_outcome(earlier)
            followed.retries_told += 1
        if news != followed.last_told:
            header = {"do": "status", "job": folder.id, "attempt": scan.attempt}
            native_id = native_id or views.native_id_of(folder)
            told = None if state.final else {**status, "stuck": stuck}
            self._out.send({**header, "native_id": native_id, "status": told})
            followed.last_told = news
        if scan.outcome:
            self._end(followed, scan.outcome)

    def _pass_on_needs(self, followed: _Followed) -> None:
        folder = followed.handle.folder
        unmet = needs.unmet(folder)
        for token in unmet.keys() - followed.needs_told:
            self._out.send({"do": "need", "job": folder.id, "token": token, "names": unmet[token]})
        followed.needs_told = set(unmet)
        if unmet:
            self._eager_until = time.monotonic() + _EAGER_FOR_S

    def _end(self, followed: _Followed, outcome: Outcome) -> None:
        folder = followed.handle.folder
        followed.outcome = outcome = _deferring(folder, outcome, followed.sender.new_blobs(outcome))
        blobs = followed.sender.new_blobs(outcome)
        has_files = folder.record.options.get("fetch") or not folder.record.cwd
        if sum(map(Blobs.size, blobs)) > _SMALL_BYTES:
            self._out.send({"do": "offer", "job": folder.id, "blobs": blobs})
        elif has_files or may_resume(outcome):
            self._large.put((followed, blobs))
        else:
            followed.sender.send_end(outcome, blobs)
        followed.ending = True

    def _send_large(self) -> None:
        while True:
            followed, blobs = self._large.get()
            outcome = followed.outcome
            assert outcome
            try:
                with self._reading(followed):
                    followed.sender.send_end(outcome, blobs)
            except OSError:  # a passing fault of the disk, or the end of the link
                if self._stopped.wait(1.0):
                    return
                self._large.put((followed, blobs))

    def _serve(self) -> None:
        while not self._stopped.is_set():
            self._wake.clear()
            began = time.monotonic()
            with contextlib.suppress(OSError):
                self.report()
            time.sleep(time.monotonic() - began)  # a large sweep must not take a whole core
            tick = _EAGER_TICK_S if time.monotonic() < self._eager_until else _TICK_S
            self._wake.wait(tick if self._followed else HEARTBEAT_S)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while not self._stopped.wait(HEARTBEAT_S):
                self._out.send({"do": "heartbeat"})
