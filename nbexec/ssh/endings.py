"""Publishes the outcomes that come over a link, each after all that it refers to is here."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Collection

from nbexec.client.downloads import Progress
from nbexec.errors import NbexecError
from nbexec.ssh import download, file_remarks
from nbexec.ssh.link import AgentLink
from nbexec.ssh.openssh import LinkDown
from nbexec.states import Cause
from nbexec.store import Blobs, JobFolder, Outcome, Store, requests
from nbexec.store.attempt_files import OUTCOME
from nbexec.store.resident_files import ResidentFiles
from nbexec.store.sync import fetch, left, parcels, placing
from nbexec.store.sync.left import LeftFile
from nbexec.system.threads import start_thread

log = logging.getLogger("nbexec")


def is_over(folder: JobFolder) -> bool:
    return folder.outcome() is not None or not folder.exists()


def _due(folder: JobFolder, outcome: Outcome) -> tuple[list[str], list[LeftFile]]:
    if not ((outcome.notes.deferred or outcome.notes.left or outcome.notes.asked) and folder.exists()):
        return [], []
    blobs, files = left.wanted(folder, outcome)
    blobs += set(outcome.notes.due).intersection(left.values_of(folder, outcome)) - set(blobs)
    asked = (LeftFile(folder, name, *each) for name, each in outcome.notes.asked.items())
    return blobs, [*files, *asked]


class Endings:
    def __init__(self, store: Store, on_published: Callable[[Collection[JobFolder]], None]) -> None:
        self._store, self._on_published = store, on_published
        self._waiting: dict[str, list[Outcome]] = {}  # a job that was retried has one for each attempt
        self._lock = threading.Lock()
        self._downloading = threading.Lock()
        self._to_download: dict[str, Outcome] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._to_download)

    def add(self, job_id: str, body: bytes) -> None:
        outcome = Outcome.from_json(json.loads(body))
        with self._lock:
            known = self._waiting.setdefault(job_id, [])
            if all(each.attempt != outcome.attempt for each in known):  # a new link sends it again
                known.append(outcome)

    def publish(self, link: AgentLink | None) -> None:
        """This starts any download that is due, and does not wait for it."""
        published = []
        with self._lock:
            for job_id, outcomes in list(self._waiting.items()):
                folder = self._store.folder(job_id)
                if folder.exists() and not self._is_its_turn(folder, outcomes[-1]):
                    continue
                if any(_due(folder, outcomes[-1])):
                    self._to_download[job_id] = outcomes[-1]
                else:
                    for outcome in outcomes if folder.exists() else ():
                        self._publish(folder, outcome)
                    del self._waiting[job_id]
                    published.append(folder)
        if published:
            self._on_published(published)
        if self._to_download and link and not link.down and self._downloading.acquire(blocking=False):
            start_thread("nbexec-download", lambda: self._download_all(link))

    def _is_its_turn(self, folder: JobFolder, outcome: Outcome) -> bool:
        """Its result and its files may build on those of the jobs before it: upstream, or on its resident."""
        earlier = [*folder.record.after, *outcome.notes.follows]
        if carrier := folder.record.options.get("resident"):
            queued = list(ResidentFiles(self._store.folder(carrier)).queued())
            before = queued[: queued.index(folder.id)] if folder.id in queued else []
            earlier += [each for each in before if parcels.sent_to(self._store.folder(each))]
        return not folder.scan().started or all(is_over(self._store.folder(each)) for each in earlier)

    def _publish(self, folder: JobFolder, outcome: Outcome) -> None:
        with placing.at_rest(self._store):
            left.note(folder, outcome)
            if not outcome.retry:
                placing.place_arrived(folder)
                fetch.make_folders(folder, outcome.notes.folders)
                outcome.notes.folders = ()
                for remark in file_remarks.of(folder, outcome):
                    folder.remark(remark)
            folder.publish_outcome(outcome)
            now = time.time_ns()  # a submit compares this with its own time, and the disk's clock lags
            os.utime(folder.file(OUTCOME, outcome.attempt), ns=(now, now))
        if any(_due(folder, outcome)):  # a job elsewhere has asked just now
            self._to_download[folder.id] = outcome
        if carrier := folder.record.options.get("resident"):
            queue = ResidentFiles(self._store.folder(carrier))
            if entry := queue.queued().get(folder.id):
                queue.dequeue(entry)
            if outcome.is_void:
                folder.mark_delivered()

    def _download_all(self, link: AgentLink) -> None:
        try:
            for job_id, outcome in list(self._to_download.items()):
                folder = self._store.folder(job_id)
                try:
                    self._download(link, folder, outcome)
                except OSError as error:  # say, a full disk here; the next look tries again
                    _say(folder, outcome, f"its result cannot be stored here: {error}")
                    continue
                del self._to_download[job_id]
        except LinkDown as error:
            log.debug("A download was cut: %s", error)
        finally:
            self._downloading.release()

    def _download(self, link: AgentLink, folder: JobFolder, outcome: Outcome) -> None:
        blobs, files = _due(folder, outcome)
        notes = outcome.notes
        total = sum(map(Blobs.size, blobs)) + sum(each.size for each in files)
        progress = Progress(
            f"fetching {{}} from {link.host}", total, lambda text: _say(folder, outcome, text)
        )
        for each in files:
            try:
                download.file(link, each, progress.add)
            except LinkDown:
                raise
            except NbexecError as error:
                folder.remark(f"cannot fetch {each.name}. {error}")
                notes.left = {name: size for name, size in notes.left.items() if name != each.name}
            notes.asked = {name: about for name, about in notes.asked.items() if name != each.name}
        try:
            for name in blobs:
                download.value(link, folder.store.blobs, name, progress.add)
        except LinkDown:
            raise
        except NbexecError as error:
            lost = Outcome.stopped(Cause.LOST, f"its result cannot be sent back: {error}")
            vars(outcome).update(vars(lost), attempt=outcome.attempt)


def _say(folder: JobFolder, outcome: Outcome, text: str) -> None:
    with contextlib.suppress(OSError):
        requests.write_notice(folder, outcome.attempt, requests.Phase.SAVING, text)
