from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

from nbexec.store import JobFolder, Store, files


def pilots_named(store: Store, name: str) -> list[JobFolder]:
    """The newest comes first."""
    return [folder for folder in map(store.folder, store.index.find(f"pilot:{name}")) if folder.exists()]


class PilotFiles:
    def __init__(self, carrier: JobFolder) -> None:
        self.carrier = carrier
        self.sandbox = carrier.file("sandbox")
        self.key = carrier.file("tls.pem")  # whoever can read it can run code in the pilot
        self.scratch = carrier.file("engine")
        self._inbox = carrier.file("inbox")
        self._contact = carrier.file("contact.json")
        self._nodes = carrier.file("nodes.json")
        self._log = carrier.file("pilot.log")

    def prepare(self) -> None:
        for folder in (self.sandbox, self.scratch, self._inbox):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)

    def take_name(self) -> None:
        self.carrier.store.index.add(f"pilot:{self.carrier.record.name}", self.carrier.id)

    # From clients to the pilot. Each message is a file: appending from several hosts is not safe on NFS.

    def post(self, message: dict[str, Any]) -> None:
        name = f"{time.time_ns():020d}-{os.urandom(4).hex()}.json"
        files.publish(f"{self._inbox}/{name}", [files.encode(message)])

    def collect(self) -> list[dict[str, Any]]:
        names = sorted(name for name in files.names_in(self._inbox) if name.endswith(".json"))
        paths = [f"{self._inbox}/{name}" for name in names]
        messages = [message for path in paths if (message := files.read_note(path))]
        for path in paths:
            with contextlib.suppress(OSError):  # to hear a message twice does no harm
                files.remove(path)
        return messages

    # From the pilot to clients

    def write_key(self, pem: bytes) -> None:
        files.publish(self.key, [pem])

    def write_contact(self, host: str, port: int) -> None:
        files.publish(self._contact, [files.encode({"host": host, "port": port})])

    def contact(self) -> tuple[str, int] | None:
        note = files.read_note(self._contact)
        return (note["host"], note["port"]) if note else None

    def withdraw_contact(self) -> None:
        files.remove(self._contact)
        files.remove(self.key)

    def write_nodes(self, nodes: dict[str, dict[str, int]]) -> None:
        files.publish(self._nodes, [files.encode(nodes)])

    def nodes(self) -> dict[str, dict[str, int]] | None:
        """Return what each node offers, by its name, or None until the pilot takes jobs."""
        return files.read_note(self._nodes)

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):
            files.append(self._log, files.encode([time.time(), text]) + b"\n")

    def log(self) -> list[tuple[float, str]]:
        entries = []
        for line in files.read_text(self._log).splitlines():
            with contextlib.suppress(ValueError, TypeError):  # torn, or still being written
                moment, text = json.loads(line)
                entries.append((float(moment), str(text)))
        return entries
