from __future__ import annotations

import contextlib
import mmap
import sys
import time
from collections.abc import Sequence

from nbexec.ssh.link import AgentLink
from nbexec.states import JobState
from nbexec.store import Blobs, JobFolder, files
from nbexec.store.sync import mirror, parcels
from nbexec.units import format_size

_SHOWN_FROM = 8 << 20
_REDRAW_S = 0.25


class _Progress:
    """Shows on stderr while a submit waits for the upload, and else as the first job's reason."""

    def __init__(self, folder: JobFolder, total: int, *, waiting: bool) -> None:
        self._folder, self._total, self._waiting = folder, total, waiting
        self._sent = 0
        self._next = time.monotonic() + (0.0 if total >= _SHOWN_FROM else 1.0)
        self._shown = False

    def add(self, size: int) -> None:
        self._sent += size
        if time.monotonic() < self._next and not (self._shown and self._sent >= self._total):
            return
        self._next, self._shown = time.monotonic() + _REDRAW_S, True
        host = self._folder.record.options["host"]
        text = f"sending {format_size(self._total)} to {host}: {self._sent / max(1, self._total):.0%}"
        with contextlib.suppress(OSError, ValueError):
            if self._waiting:
                end = "\n" if self._sent >= self._total else ""
                print(f"\rnbexec: {text}", end=end, file=sys.stderr, flush=True)
            else:
                self._folder.note_status(1, {"state": JobState.WAITING, "reason": text})


def _checkpoint_blob(folder: JobFolder) -> str | None:
    if (path := folder.last_checkpoint(0)) is None:
        return None
    with open(files.open_private(path), "rb") as file:
        return folder.store.blobs.put(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def send(link: AgentLink, folders: Sequence[JobFolder], *, waiting: bool) -> None:
    store = folders[0].store
    upstream = parcels.upstream_parcels(folders, lambda ids: link.ask("lacking_jobs", ids=ids))
    checkpoints = {folder.id: _checkpoint_blob(folder) for folder in folders}
    needed = {name for folder in folders for name in (*folder.record.blobs, folder.record.environment)}
    needed.update(filter(None, checkpoints.values()), *(parcel.blobs for parcel in upstream))
    lacking = link.ask("lacking_blobs", names=sorted(needed))
    progress = _Progress(folders[0], sum(map(Blobs.size, lacking)), waiting=waiting)
    with link.writing() as out:
        out.send({"do": "begin", "arguments": {"parcel_ids": [parcel.folder.id for parcel in upstream]}})
        for name in lacking:
            mirror.send_blob(out, store, name, progress.add)
        for parcel in upstream:
            for name in parcel.names:
                mirror.send_file(out, parcel.folder, name)
        for folder in folders:
            record = {**vars(folder.record), "after": _still_needed(folder)}
            header = {"do": "draft", "record": record, "checkpoint": checkpoints[folder.id]}
            out.send(header, folder.read_input().data)


def _still_needed(folder: JobFolder) -> list[str]:
    record = folder.record
    return [i for i in record.after if i in record.needs or not folder.store.folder(i).outcome()]
