"""Sends jobs to the other machine, and later the files that they ask for."""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
import threading
import time
from collections.abc import Sequence

from nbexec.client.downloads import Progress, to_stderr
from nbexec.errors import NbexecError
from nbexec.job_context import shipping
from nbexec.observing import ledger
from nbexec.ssh.link import AgentLink
from nbexec.states import JobState
from nbexec.store import Blobs, JobFolder, files
from nbexec.store.sync import manifest, mirror, replicas
from nbexec.system.file_versions import Version
from nbexec.system.threads import start_thread

_REASSURE_S = 1.0

log = logging.getLogger("nbexec")


def _checkpoint_blob(folder: JobFolder) -> str | None:
    if (path := folder.last_checkpoint(0)) is None:
        return None
    with open(files.open_private(path), "rb") as file:
        return folder.store.blobs.put(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def send(link: AgentLink, folders: Sequence[JobFolder], *, waiting: bool) -> None:
    """Send new jobs, with what they need and the other store lacks. With `waiting`, a user looks on."""
    store = folders[0].store
    upstream = replicas.upstream_copies(folders, lambda ids: link.ask("lacking_jobs", ids=ids))
    checkpoints = {folder.id: _checkpoint_blob(folder) for folder in folders}
    needed = replicas.blobs_for(folders, upstream).union(filter(None, checkpoints.values()))
    lacking = link.ask("lacking_blobs", names=sorted(needed))
    for name in lacking:
        store.blobs.bring(name)  # a job on a third machine may have left it there

    def as_reason(text: str) -> None:
        folders[0].note_status(1, {"state": JobState.WAITING, "reason": text})

    total = sum(map(Blobs.size, lacking))
    progress = Progress(f"sending {{}} to {link.host}", total, to_stderr if waiting else as_reason)
    with link.writing() as out:
        out.send({"do": "begin", "arguments": {"copy_ids": [each.folder.id for each in upstream]}})
        for name in lacking:
            mirror.send_blob(out, store, name, progress.add)
        for each in upstream:
            for name in each.names:
                mirror.send_file(out, each.folder, name)
        for folder in folders:
            record = {**vars(folder.record), "after": _still_needed(folder)}
            header = {"do": "draft", "record": record, "checkpoint": checkpoints[folder.id]}
            out.send(header | {"waived": sorted(folder.waived())}, folder.read_input().data)


def _still_needed(folder: JobFolder) -> list[str]:
    record = folder.record
    return [i for i in record.after if i in record.needs or not folder.store.folder(i).outcome()]


class Supplier:
    """Sends a running job the files that it opens and was not sent ahead.

    `sending` is locked for any upload, since the agent takes one at a time.
    """

    def __init__(self, sending: threading.Lock) -> None:
        self._sending = sending
        self._open: set[tuple[AgentLink, str, str]] = set()
        self._reassured = 0.0
        self._listed: tuple[object, dict[str, tuple[Version, int]]] = None, {}

    def answer(self, link: AgentLink, folder: JobFolder, token: str, names: Sequence[str]) -> None:
        self._open.add(request := (link, folder.id, token))
        link.tell("supplied", job_id=folder.id, token=token, answer=None)

        def serve() -> None:
            try:
                with self._sending:
                    link.ask(
                        "supplied", job_id=folder.id, token=token, answer=self._send(link, folder, names)
                    )
            except (NbexecError, OSError) as error:  # the next link is asked again
                log.debug("Files for job %s were not sent: %s", folder.id, error)
            finally:
                self._open.discard(request)

        start_thread("nbexec-supply", serve)

    def reassure(self) -> None:
        if self._open and time.monotonic() - self._reassured > _REASSURE_S:
            self._reassured = time.monotonic()
            for link, job_id, token in list(self._open):
                link.tell("supplied", job_id=job_id, token=token, answer=None)

    def _send(self, link: AgentLink, folder: JobFolder, names: Sequence[str]) -> dict[str, Version | str]:
        answer = {name: self._store(folder, name) for name in names}
        sent = {name: each.digest for name, each in answer.items() if not isinstance(each, str)}
        lacking = link.ask("lacking_blobs", names=sorted(set(sent.values())))
        with link.writing() as out:
            out.send({"do": "begin", "arguments": {"copy_ids": []}})
            for blob in lacking:
                mirror.send_blob(out, folder.store, blob)
        with contextlib.suppress(OSError):
            manifest.note_supplied(folder, list(sent))
        return answer

    def _store(self, folder: JobFolder, name: str) -> Version | str:
        """Put a file in a blob. The other machine gets only what the manifest lists, whatever it asks for."""
        if self._listed[0] != (key := folder.record.meta.files.list):
            self._listed = key, manifest.Manifest.of(folder).entries
        if name not in self._listed[1]:
            return "it is not in the notebook's folder"
        path = os.path.join(folder.record.replica.home, name)
        version = self._listed[1][name][0]
        if (blob := ledger.earlier_versions.get((path, version))) and folder.store.blobs.keep(blob):
            return version._replace(digest=blob)  # a cell has changed it since
        try:
            return shipping.store_file(path, folder.store.blobs)
        except FileNotFoundError:
            return "it has been removed from the notebook's folder since the submit"
        except (OSError, NbexecError) as error:
            return str(getattr(error, "strerror", None) or error).rstrip(".")
