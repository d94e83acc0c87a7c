"""Mirrors a job's folder into another store, as messages on a byte stream.

A message is a line of JSON, followed by a body of as many bytes as it names. Both ends always run the same
code, so this format need not last. A job's output goes over as it appears. Its outcome goes last, after all
that the outcome refers to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import xxhash

from nbexec.errors import StoreError
from nbexec.states import JobState
from nbexec.store import files, job_kinds, logs, requests
from nbexec.store import trace as traces
from nbexec.store.attempt_files import TRACE
from nbexec.store.folder import RESULT, JobFolder, Store
from nbexec.store.records import Outcome
from nbexec.store.sections import Notes
from nbexec.store.sync import fetch, outputs, placing
from nbexec.store.sync.outputs import Written

Header = dict[str, Any]
PIECE = 1 << 20  # other threads' messages pass between the pieces of a large file
_LOG = re.compile(r"(launch|pilot)\.log|(\d+\.ranks/\d+/)?\d+\.(stdout|stderr|events)")
_NOTE = re.compile(r"(\d+\.(start|progress|usage|notice)|nodes|holdings|activity)\.json")
_FILE = re.compile(
    r"(job|changes)\.json|input|\d+\.(result|checkpoint|stdout|stderr|(outcome|trace)\.json)|"
    + requests.ANSWER.pattern
)
_MOST_NOTED = 2000
_LOG_PER_LOOK = 8 * PIECE  # so that one loud job does not hold up the others


class Writer:
    """Any number of threads may send."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()

    def send(self, header: Header, body: bytes = b"") -> None:
        data = files.encode({**header, "size": len(body)}) + b"\n" + body
        with self._lock:
            files.write_all(self._fd, data)

    def send_file(
        self, header: Header, fd: int, on_piece: Callable[[int], None] | None = None, most: int | None = None
    ) -> None:
        """Send all that `fd` holds from its position on, or at `most` so many bytes, and close it."""
        room = sys.maxsize if most is None else most
        with open(fd, "rb") as file:
            position, piece = 0, file.read(min(PIECE, room))
            while True:
                following = file.read(min(PIECE, room - position - len(piece)))
                self.send({**header, "at": position, "more": bool(following)}, piece)
                if on_piece:
                    on_piece(len(piece))
                if not following:
                    return
                position, piece = position + len(piece), following

    def detach(self) -> None:
        """Stop using the descriptor before it is closed, since its number may be used again."""
        with self._lock:
            self._fd = -1


def read_message(stream: IO[bytes]) -> tuple[Header, bytes] | None:
    """Return None if the stream ends before the whole of the next message."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        return None
    header = json.loads(line)
    body = stream.read(header["size"])
    return (header, body) if len(body) == header["size"] else None


def log_sizes(folder: JobFolder) -> dict[str, int]:
    """Events are measured first and come last, since they point into the streams."""
    names = files.names_in(folder.path)
    for parent in [name for name in names if name.endswith(".ranks")]:
        each = (f"{parent}/{rank}" for rank in files.names_in(folder.file(parent)))
        names += [f"{rank}/{name}" for rank in each for name in files.names_in(folder.file(rank))]
    names = sorted(filter(_LOG.fullmatch, names), key=lambda n: "events" not in n)
    return dict(reversed([(name, logs.size(folder.file(name))) for name in names]))


def send_blob(out: Writer, store: Store, name: str, on_piece: Callable[[int], None] | None = None) -> None:
    try:
        store.blobs.bring(name)
        fd = files.open_private(store.blobs.path(name))
    except FileNotFoundError:
        raise StoreError(f"The stored value {store.blobs.path(name)} is gone. Run the job again.") from None
    out.send_file({"do": "blob", "name": name}, fd, on_piece)


def send_file(out: Writer, folder: JobFolder, name: str) -> None:
    out.send_file({"do": "file", "job": folder.id, "name": name}, files.open_private(folder.file(name)))


def may_resume(outcome: Outcome) -> bool:
    """Tell whether a retry or a resubmit would go on from the job's checkpoint."""
    return outcome.state is JobState.FAILED or bool(outcome.stopped_job and outcome.started)


class Sender:
    """Sends one job's files. `sizes` says how much of each log the other side has."""

    def __init__(self, folder: JobFolder, out: Writer, sizes: Mapping[str, int] | None = None) -> None:
        self.folder = folder
        self.out = out
        self._logs = dict(sizes or {})
        self._notes: dict[str, bytes] = {}
        self.relayed: set[str] = set()  # the tokens of the questions that came from the other side

    def send_updates(self, *, whole: bool = False) -> None:
        for name, size in log_sizes(self.folder).items():
            end = size if whole else min(size, self._logs.get(name, 0) + _LOG_PER_LOOK)
            self._send_log(name, end)
            if end < size:
                break
        notes, names = {}, files.names_in(self.folder.path)
        for name in filter(_NOTE.fullmatch, names):
            with contextlib.suppress(FileNotFoundError):
                notes[name] = files.read_private(self.folder.file(name))
        for name in sorted(notes.keys() | self._notes.keys()):
            if notes.get(name) != self._notes.get(name):
                self.out.send({"do": "note", "job": self.folder.id, "name": name}, notes.get(name, b""))
        self._notes = notes
        for name in filter(requests.ANSWER.fullmatch, names):
            if name.removeprefix("answer-") in self.relayed:
                send_file(self.out, self.folder, name)
                files.remove(self.folder.file(name))

    def _send_log(self, name: str, end: int) -> None:
        if self._logs.get(name, -1) >= end:
            return
        while True:
            position = self._logs.get(name, 0)
            first, piece = logs.read(self.folder.file(name), position, min(end, position + PIECE))
            self.out.send({"do": "log", "job": self.folder.id, "name": name, "at": first}, piece)
            self._logs[name] = first + len(piece)
            if self._logs[name] >= end or self._logs[name] == position:
                return

    def new_blobs(self, outcome: Outcome) -> list[str]:
        inputs = {*self.folder.record.blobs, *outcome.notes.deferred}
        return [name for name in dict.fromkeys(outcome.blobs) if name not in inputs]

    def send_checkpoint(self, attempt: int) -> None:
        if path := self.folder.last_checkpoint(attempt):
            send_file(self.out, self.folder, os.path.basename(path))

    def send_end(self, outcome: Outcome, blobs: Iterable[str]) -> None:
        """Send the end of an attempt, with those of its result's blobs that the other side lacks."""
        if may_resume(outcome):
            self.send_checkpoint(outcome.attempt)
        if outcome.started and not outcome.retry:
            outcome = self._send_files(outcome)
        self.send_updates(whole=True)
        if trace := traces.of(self.folder, outcome.attempt):
            header = {"do": "file", "job": self.folder.id, "name": f"{outcome.attempt}.{TRACE}"}
            self.out.send(header | {"at": 0, "more": False}, files.encode(trace.to_json()))
        for name in blobs:
            send_blob(self.out, self.folder.store, name)
        if outcome.result:
            send_file(self.out, self.folder, f"{outcome.attempt}.{RESULT}")
        self.send_outcome(outcome)

    def send_outcome(self, outcome: Outcome) -> None:
        self.out.send({"do": "outcome", "job": self.folder.id}, files.encode(vars(outcome)))

    def _send_files(self, outcome: Outcome) -> Outcome:
        """Return the outcome with what it has to say of files."""
        folder, found = self.folder, outputs.changes(self.folder)
        replica = folder.record.replica
        now, due, left, unlisted = outputs.divide(found, may_leave=replica.has_link)
        paths = {name: outputs.source_of(folder, name) for name in (*now, *due)}
        written = {name: found.written[name] for name in paths}
        wanted, output = folder.record.options.get("fetch", ()), folder.record.meta.output_name
        asked, missing = fetch.find(folder, filter(None, [output]) if outcome.is_void else wanted)
        for name in asked.keys() - paths.keys():
            left.pop(name, None)
            paths[name], written[name] = asked[name], outputs.describe(folder, name, asked[name])
            (due if replica.has_link and written[name].size > outputs.LARGE else now).append(name)
        if left:
            files.append(folder.file(outputs.ONLY_COPIES))
        notes = [f"nothing to fetch at {pattern} in {folder.workdir}" for pattern in missing]
        is_passed_on = (
            replica.home and not replica.has_link
        )  # by HTCondor to an agent, and by that to the client
        if is_passed_on and os.path.exists(folder.file(outputs.CHANGES)):
            send_file(self.out, folder, outputs.CHANGES)
        for name in now:
            change = Written(*written[name][:2]) if is_passed_on else written[name]
            try:
                fd = os.open(paths[name], os.O_RDONLY)
            except OSError as error:
                notes.append(f"cannot fetch {paths[name]}: {error.strerror}")
                continue
            skipped = os.lseek(fd, change.added_from or 0, os.SEEK_SET)
            header = {"do": "fetched", "job": folder.id, "name": name, "change": change, "skipped": skipped}
            self.out.send_file(header, fd, most=None if change.added_from is None else change.size - skipped)
        text = "".join(f"nbexec: {note}.\n" for note in notes)
        if text not in folder.read_log("stderr", outcome.attempt, 4 * len(text)):
            files.append(folder.log_path("stderr", outcome.attempt), os.fsencode(text))
        facts = Notes(
            root=outputs.root_of(folder),
            left=left,
            unlisted=unlisted,
            asked={name: (paths[name], written[name].size) for name in due},
            folders=found.folders[:_MOST_NOTED],
            removed=found.removed[:_MOST_NOTED],
            problems=found.problems[:10],
            follows=[each.id for each in outputs.inherited(folder)[-1:]],
        )
        return dataclasses.replace(outcome, notes=outcome.notes | facts.trimmed())


class _PartialFile:
    def __init__(self, path: str) -> None:
        self.temporary = f"{path}.{os.urandom(6).hex()}{files.TEMPORARY_SUFFIX}"
        self.hash = xxhash.xxh3_128()
        self.size = 0

    def add(self, piece: bytes) -> None:
        files.append(self.temporary, piece)
        self.hash.update(piece)
        self.size += len(piece)


class Receiver:
    """A message that comes twice, as from two readers, does no harm."""

    KINDS = ("blob", "file", "log", "note", "fetched", "outcome")

    def __init__(self, store: Store) -> None:
        self.store = store
        self._partial: dict[str, _PartialFile] = {}

    def apply(self, header: Header, body: bytes) -> None:
        kind, name = header["do"], header.get("name", "")
        if kind == "blob":
            self._add(self.store.blobs.path(name), header, body)
            return
        folder = self.store.folder(header["job"])
        if not os.path.isdir(folder.path):
            return
        if kind == "log" and _LOG.fullmatch(name):
            is_result = job_kinds.of(folder.record).result_is_output
            for parent in itertools.accumulate(name.split("/")[:-1], os.path.join):
                os.makedirs(folder.file(parent), 0o700, exist_ok=True)
            logs.write(folder.file(name), header["at"], body, None if is_result else logs.MOST)
        elif kind == "note" and _NOTE.fullmatch(name):
            if body:
                files.publish(folder.file(name), [body])
            else:
                files.remove(folder.file(name))
        elif kind == "file" and _FILE.fullmatch(name):
            self._add(folder.file(name), header, body)
        elif kind == "fetched":
            if self._add(fetch.staging_path(folder, name), header, body):
                placing.note_arrival(folder, name, Written.from_json(header["change"]), header["skipped"])
        elif kind == "outcome":
            placing.place_arrived(folder)
            folder.publish_outcome(Outcome.from_json(json.loads(body)))
        else:
            raise StoreError(f"Job {folder.id} sent {name!r}, which is no file of a job.")

    def _add(self, path: str, header: Header, piece: bytes) -> bool:
        """Return True once the last piece has come and the file is in place."""
        if header["at"] == 0:
            if abandoned := self._partial.get(path):
                files.remove(abandoned.temporary)
            self._partial[path] = _PartialFile(path)
        partial = self._partial.get(path)
        if partial is None or partial.size != header["at"]:
            raise StoreError(f"A piece of {path} was lost on its way.")
        partial.add(piece)
        if header["more"]:
            return False
        if header["do"] == "blob" and header["name"] != f"{partial.hash.hexdigest()}-{partial.size}":
            raise StoreError(f"{path} was damaged before it arrived.")
        os.replace(partial.temporary, path)
        del self._partial[path]
        return True

    def close(self) -> None:
        while self._partial:
            files.remove(self._partial.popitem()[1].temporary)
