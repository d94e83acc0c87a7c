"""An agent's reports to its client: each job's state and output as they change, and at last its outcome."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from nbexec.client import describe
from nbexec.client.handle import handle_of
from nbexec.client.job import Job
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.ssh.link import HEARTBEAT_S
from nbexec.states import Cause, JobState
from nbexec.store import Blobs, Outcome
from nbexec.store.sync import framing
from nbexec.store.sync.mirror import Feed
from nbexec.threads import start_thread

_TICK_S = 0.2
_SMALL = 1 << 18  # to send this much costs less than to ask whether the client has it


class _Reported:
    def __init__(self, job: Job, feed: Feed) -> None:
        self.job = job
        self.feed = feed
        self.said: object = None
        self.retries_told = 0
        self.ending = False


class Reporter:
    def __init__(self, out: framing.Writer) -> None:
        self._out = out
        self._entries: dict[str, _Reported] = {}
        self._reporting = threading.Lock()
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self._large: queue.SimpleQueue[tuple[_Reported, Sequence[str]]] = queue.SimpleQueue()
        start_thread("nbexec-report", self._serve)
        start_thread("nbexec-results", self._send_large)
        start_thread("nbexec-heartbeat", self._beat)

    def add(self, job: Job, logs: Mapping[str, int]) -> None:
        if job.id not in self._entries:
            self._entries[job.id] = _Reported(job, Feed(handle_of(job).folder, self._out, logs))
            job.add_state_callback(lambda *_: self._wake.set())
            self._wake.set()

    def drop(self, job_id: str) -> None:
        self._entries.pop(job_id, None)

    def jobs(self) -> list[Job]:
        return [entry.job for entry in list(self._entries.values())]

    def collect(self, job_id: str, blobs: Sequence[str]) -> None:
        if entry := self._entries.get(job_id):
            self._large.put((entry, blobs))

    def stop(self) -> None:
        self._stopped.set()

    def report(self) -> None:
        with self._reporting:
            for entry in list(self._entries.values()):
                if not entry.ending:
                    with self._reading(entry):
                        self._report(entry)

    @contextlib.contextmanager
    def _reading(self, entry: _Reported) -> Iterator[None]:
        """A job whose files are gone must end, and must not stop the reports on the others."""
        try:
            yield
        except (FileNotFoundError, PermissionError, NbexecError) as error:
            if tracked := handle_of(entry.job).outcome:
                lost = Outcome.stopped(Cause.LOST, f"its result cannot be sent back: {error}")
                lost.attempt = tracked.attempt
                entry.ending = True
                entry.feed.conclude(lost)

    def _report(self, entry: _Reported) -> None:
        tracked, folder = handle_of(entry.job), handle_of(entry.job).folder
        with watcher.lock:
            scan, state, heard, native_id = tracked.scan, tracked.state, tracked.status, tracked.native_id
            stuck = bool(heard and heard.stuck)
            status = {"state": state, "reason": heard.reason if heard and stuck else tracked.reason}
        news = (scan.attempt, native_id, status, stuck)
        if news == entry.said and not scan.started:
            return
        entry.feed.live()
        while entry.retries_told < scan.attempt - 1:
            entry.feed.live(whole=True)
            if earlier := folder.outcome_of(entry.retries_told + 1):
                entry.feed.conclude(earlier)
            entry.retries_told += 1
        if news != entry.said:
            header = {"do": "status", "job": folder.id, "attempt": scan.attempt}
            native_id = native_id or describe.native_id(folder)
            told = None if state.final else {**status, "stuck": stuck}
            self._out.send({**header, "native_id": native_id, "status": told})
            entry.said = news
        if scan.outcome:
            self._end(entry, scan.outcome)

    def _end(self, entry: _Reported, outcome: Outcome) -> None:
        folder, blobs = handle_of(entry.job).folder, entry.feed.new_blobs(outcome)
        if sum(map(Blobs.size, blobs)) > _SMALL:
            self._out.send({"do": "offer", "job": folder.id, "blobs": blobs})
        elif folder.record.options.get("fetch") or outcome.state is JobState.FAILED:
            self._large.put((entry, blobs))
        else:
            entry.feed.finish(outcome, blobs)
        entry.ending = True

    def _send_large(self) -> None:
        while True:
            entry, blobs = self._large.get()
            outcome = handle_of(entry.job).outcome
            assert outcome
            try:
                with self._reading(entry):
                    if outcome.state is JobState.FAILED:
                        entry.feed.checkpoint(outcome.attempt)  # for `resubmit`
                    entry.feed.finish(outcome, blobs)
            except OSError:  # a passing fault of the disk, or the end of the link
                if self._stopped.wait(1.0):
                    return
                self._large.put((entry, blobs))

    def _serve(self) -> None:
        while not self._stopped.is_set():
            self._wake.clear()
            began = time.monotonic()
            with contextlib.suppress(OSError):
                self.report()
            time.sleep(time.monotonic() - began)  # a large sweep must not take a whole core
            self._wake.wait(_TICK_S if self._entries else HEARTBEAT_S)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while not self._stopped.wait(HEARTBEAT_S):
                self._out.send({"do": "heartbeat"})
