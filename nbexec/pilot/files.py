"""Names, reads and writes the files in a pilot's folder."""

from __future__ import annotations

import contextlib
import json
import os
import time

from nbexec.store import JobFolder, Store, files


def pilots_named(store: Store, name: str) -> list[JobFolder]:
    """List the pilots that have had this name, newest first."""
    return [folder for folder in map(store.folder, store.index.find(f"pilot:{name}")) if folder.exists()]


class PilotFiles:
    def __init__(self, carrier: JobFolder) -> None:
        self.carrier = carrier
        self.sandbox = carrier.file("sandbox")
        self.key = carrier.file("tls.pem")  # whoever can read it can run code in the pilot
        self.scratch = carrier.file("engine")
        self._nodes = carrier.file("nodes.json")
        self._log = carrier.file("pilot.log")

    def prepare(self) -> None:
        for folder in (self.sandbox, self.scratch):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)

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
