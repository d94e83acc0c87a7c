"""Sends a job on another machine the files that it opens and was not sent ahead."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence

from nbexec.errors import NbexecError
from nbexec.job_context import shipping
from nbexec.observing import copies
from nbexec.ssh.link import AgentLink
from nbexec.store import JobFolder
from nbexec.store.sync import manifest, mirror
from nbexec.system.file_versions import Version
from nbexec.system.threads import start_thread

_REASSURE_S = 1.0

log = logging.getLogger("nbexec")


class Supplier:
    """`sending` is held for any upload, since the agent takes one at a time."""

    def __init__(self, sending: threading.Lock) -> None:
        self._sending = sending
        self._open: set[tuple[AgentLink, str, str]] = set()
        self._reassured = 0.0
        self._listed: tuple[object, dict[str, tuple[Version, int]]] = None, {}

    def take(self, link: AgentLink, folder: JobFolder, token: str, names: Sequence[str]) -> None:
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
            out.send({"do": "begin", "arguments": {"parcel_ids": []}})
            for blob in lacking:
                mirror.send_blob(out, folder.store, blob)
        with contextlib.suppress(OSError):
            manifest.note_supplied(folder, list(sent))
        return answer

    def _store(self, folder: JobFolder, name: str) -> Version | str:
        """The other machine gets only what the job's manifest lists, whatever it asks for."""
        if self._listed[0] != (key := folder.record.meta.files.list):
            self._listed = key, manifest.Manifest.of(folder).entries
        if name not in self._listed[1]:
            return "it is not in the notebook's folder"
        path = os.path.join(folder.record.replica.home, name)
        version = self._listed[1][name][0]
        if (blob := copies.earlier_versions.get((path, version))) and folder.store.blobs.keep(blob):
            return version._replace(digest=blob)  # a cell has changed it since
        try:
            return shipping.store_file(path, folder.store.blobs)
        except FileNotFoundError:
            return "it has been removed from the notebook's folder since the submit"
        except (OSError, NbexecError) as error:
            return str(getattr(error, "strerror", None) or error).rstrip(".")
