"""Publishes the outcomes that come over a link, each after all that it refers to is here."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator

from nbexec.carrier.inbox import Inbox
from nbexec.client.downloads import Progress
from nbexec.configuration import secrets
from nbexec.errors import NbexecError
from nbexec.ssh import download
from nbexec.ssh.link import AgentLink
from nbexec.ssh.openssh import LinkDown
from nbexec.states import Cause
from nbexec.store import Blobs, JobFolder, Outcome, Store, job_kinds, requests
from nbexec.store import trace as traces
from nbexec.store.attempt_files import OUTCOME
from nbexec.store.sync import fetch, left, manifest, placing, replicas
from nbexec.store.sync.left import LeftFile
from nbexec.store.trace import Trace
from nbexec.system.threads import start_thread
from nbexec.system.units import first_few

log = logging.getLogger("nbexec")
_REFUSED = re.compile(r"(?i)permission denied|no such device|(can ?not|can't|unable to|failed to) open")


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
        return bool(self._waiting or self._to_download) or self._downloading.locked()

    def add(self, job_id: str, body: bytes) -> None:
        outcome = Outcome.from_json(json.loads(body))
        with self._lock:
            known = self._waiting.setdefault(job_id, [])
            if all(each.attempt != outcome.attempt for each in known):  # a new link sends it again
                known.append(outcome)

    def publish(self, link: AgentLink | None) -> None:
        """Publish the outcomes that are ready, and start any download that is due without waiting for it."""
        published = []
        with self._lock:
            for job_id, outcomes in list(self._waiting.items()):
                folder = self._store.folder(job_id)
                if folder.exists() and not self._is_its_turn(folder, outcomes[-1]):
                    continue
                if any(_due(folder, outcomes[-1])):
                    self._to_download[job_id] = outcomes[-1]
                else:
                    if folder.exists():
                        for outcome in outcomes:
                            self._publish(folder, outcome)
                    del self._waiting[job_id]
                    published.append(folder)
        if published:
            self._on_published(published)
        self._start_downloads(link)

    def bring_wanted(self, folder: JobFolder, link: AgentLink | None) -> None:
        """Download for a job whose outcome is published already."""
        if outcome := folder.outcome():
            self._to_download[folder.id] = outcome
            self._start_downloads(link)

    def explain_wait(self, text: str) -> None:
        """Say why the downloads for published outcomes do not go on. The jobs that wait show it."""
        for job_id, outcome in list(self._to_download.items()):
            if job_id not in self._waiting:
                _say(self._store.folder(job_id), outcome, text)

    def _start_downloads(self, link: AgentLink | None) -> None:
        if self._to_download and link and not link.down and self._downloading.acquire(blocking=False):
            start_thread("nbexec-download", lambda: self._download_all(link))

    def _is_its_turn(self, folder: JobFolder, outcome: Outcome) -> bool:
        """Tell whether the jobs that it may build on have ended: upstream, or before it on its resident."""
        earlier = [*(each.id for each in folder.awaited()), *outcome.notes.follows]
        if carrier := folder.record.options.get("resident"):
            queued = Inbox.of(self._store.folder(carrier)).job_ids()
            before = queued[: queued.index(folder.id)] if folder.id in queued else []
            earlier += [each for each in before if replicas.sent_to(self._store.folder(each))]
        return not folder.scan().started or all(is_over(self._store.folder(each)) for each in earlier)

    def _publish(self, folder: JobFolder, outcome: Outcome) -> None:
        secrets.here().leave_out_of(outcome, folder.record)  # the other machine does not know this one's
        with placing.at_rest(self._store):
            left.note(folder, outcome)
            if not outcome.retry:
                placing.place_arrived(folder)
                fetch.make_folders(folder, outcome.notes.folders)
                outcome.notes.folders = ()
                for remark in _remarks_on_files(folder, outcome):
                    folder.remark(remark)
            folder.publish_outcome(outcome)
            now = time.time_ns()  # a submit compares this with its own time, and the disk's clock lags
            os.utime(folder.file(OUTCOME, outcome.attempt), ns=(now, now))
        if any(_due(folder, outcome)):  # a job elsewhere has asked just now
            self._to_download[folder.id] = outcome
        if carrier := folder.record.options.get("resident"):
            Inbox.of(self._store.folder(carrier)).remove([folder.id])
            if outcome.is_void:
                folder.mark_delivered()

    def _download_all(self, link: AgentLink) -> None:
        try:
            for job_id in list(self._to_download):
                # It leaves the list first, so that a wish which comes meanwhile enters it again.
                folder, outcome = self._store.folder(job_id), self._to_download.pop(job_id)
                try:
                    self._download(link, folder, outcome)
                except (OSError, LinkDown) as error:  # say, a full disk here; the next look tries again
                    self._to_download[job_id] = outcome
                    if isinstance(error, LinkDown):
                        raise
                    _say(folder, outcome, f"its result cannot be stored here: {error}")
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
                if folder.outcome():
                    return left.give_up(folder, str(error))
                folder.remark(f"cannot fetch {each.name}. {error}")
                notes.left = {name: size for name, size in notes.left.items() if name != each.name}
            notes.asked = {name: about for name, about in notes.asked.items() if name != each.name}
        try:
            for name in blobs:
                download.value(link, folder.store.blobs, name, progress.add)
        except LinkDown:
            raise
        except NbexecError as error:
            if folder.outcome():
                return left.give_up(folder, str(error))
            lost = Outcome.stopped(Cause.LOST, f"its result cannot be sent back: {error}")
            vars(outcome).update(vars(lost), attempt=outcome.attempt)
        return None


def _say(folder: JobFolder, outcome: Outcome, text: str) -> None:
    with contextlib.suppress(OSError):
        requests.write_notice(folder, outcome.attempt, requests.Phase.SAVING, text)


# Where the job saw other files, or left other ones, than a plain run would have


def _remarks_on_files(folder: JobFolder, outcome: Outcome) -> Iterator[str]:
    notes, host = outcome.notes, str(folder.record.replica.host)
    yield from notes.problems
    with contextlib.suppress(FileNotFoundError):
        here, trace = fetch.destination_of(folder), traces.read(folder, outcome.attempt) or Trace()
        if path := _own_path_in(outcome, here, trace):
            yield (
                f"The job used {path}, which is a path on this machine. An object that was made here may "
                "hold the notebook's folder as an absolute path: make it in the submitted cell."
            )
        elif missed := sorted(set(_missed(folder, trace, notes.root, here))):
            advice = "Send what it needs with --ship, as in --ship 'data/*.csv'"
            if all(map(os.path.isabs, missed)):
                advice = "Use a path that is relative to the notebook's folder, or one on that machine"
            verb = "exist" if missed[1:] else "exists"
            yield f"The job looked for {first_few(missed)}, which {verb} here but not on {host}. {advice}."
        if not trace.is_whole and not notes.problems and (unsent := _unsent(folder, outcome)):
            yield (
                f"On {host}, compiled code and other programs cannot open a file that was not sent ahead, "
                f"such as {first_few(unsent)}. Send what the job needs with --ship, as in --ship {unsent[0]}."
            )
        elsewhere = left.listed(folder.store)
        paths = {name: os.path.join(here, name) for name in notes.removed}
        if removed := [name for name, path in paths.items() if os.path.lexists(path) or path in elsewhere]:
            yield f"The job removed {first_few(removed)} on {host}. Nothing was removed here."
        yield from _of_left_files(folder, outcome, host)


def _of_left_files(folder: JobFolder, outcome: Outcome, host: str) -> Iterator[str]:
    awaited = [
        each for each in left.files_of(folder, outcome) if os.path.exists(each.target) and each.is_awaited
    ]
    how = f"`nbexec fetch {folder.id} PATTERN`"
    if older := [each.name for each in awaited if left.is_current(each)]:
        yield (
            f"The job's {first_few(older)} stayed on {host}, so what is here is older. A cell that names "
            f"it fetches it, and so does {how}."
        )
    if changed := [each.name for each in awaited if each.name not in older]:
        yield (
            f"{first_few(changed)} was changed here while the job ran, and is kept. The job's version stays "
            f"on {host}, and {how} puts it beside yours."
        )
    new = sorted(outcome.notes.left.keys() - {each.name for each in awaited})
    if new and job_kinds.of(folder.record).owns_its_jobs:  # which has no card to list them
        yield f"The notebook wrote {first_few(new)}, which stayed on {host}. {how} brings what you need."
    if unlisted := outcome.notes.unlisted:
        yield (
            f"The job wrote {unlisted:,} more files than nbexec follows. They stay in "
            f"{outcome.notes.root} on {host}, and {how} brings them."
        )


def _own_path_in(outcome: Outcome, here: str, trace: Trace) -> str | None:
    """Return the path in the job's error that could not be made there, if it leads to or into this folder."""
    if not outcome.error or outcome.error["type"] not in ("PermissionError", "OSError"):
        return None
    paths = (path for path in re.findall(r"'(/[^'\n]+)'", outcome.error["message"]) if path not in trace.read)
    return next((path for path in paths if os.path.commonpath([path, here]) in (path, here)), None)


def _missed(folder: JobFolder, trace: Trace, there: str, here: str) -> Iterator[str]:
    """Yield the files here that the job sought in vain: beside its own folder, or by their paths here."""
    absent = [name for name, found in (trace.looked_for | trace.read).items() if found is None]
    absent += [name for name, (_, digest) in trace.listed.items() if not digest]
    for name in absent:
        if not os.path.isabs(name):
            is_at_stake = bool(folder.record.cwd)  # with no `workdir`, it has them all
        elif name.startswith(f"{here}/"):
            is_at_stake = not name.endswith(".py")  # those come frozen
        else:
            is_at_stake = bool(there) and name.startswith(os.path.normpath(f"{there}/../../.."))
            name = os.path.relpath(name, there) if is_at_stake else name
        path = os.path.join(here, name)
        if not is_at_stake or name in trace.written or not os.path.exists(path):
            continue
        if os.path.isdir(path) or os.path.getmtime(path) < folder.record.created:
            yield name


def _unsent(folder: JobFolder, outcome: Outcome) -> list[str]:
    """Return the files that the job seems to have lacked."""
    # Where system calls are not observed, a program tells only in words that it could not open a file.
    said = (outcome.error or {}).get("message", "") + folder.read_log("stderr", outcome.attempt, 10_000)
    if not _REFUSED.search(said := said + folder.read_log("stdout", outcome.attempt, 10_000)):
        return []
    sent = manifest.Manifest.of(folder)
    unsent = sent.entries.keys() - {each.relative for each in sent.files} - set(manifest.supplied(folder))
    named = [name for name in unsent if os.path.basename(name) in said]
    return sorted(
        named or (unsent if outcome.error else ()), key=lambda name: (manifest.is_hidden(name), name)
    )
