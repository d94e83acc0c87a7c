"""What a kernel and Jupyter's server tell each other, so that a page can fill a cell with no kernel.

They meet in Jupyter's runtime folder, which only the user can write. A notebook's file is never believed
about where a store is.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from nbexec.store import files
from nbexec.store.blobs import digest
from nbexec.store.folder import JobFolder, Store
from nbexec.system import processes

Output = dict[str, Any]  # as in a notebook's file

_CARD = re.compile(r"card-([0-9a-f]{16})\.json")
_SESSION = re.compile(r"[\w-]{1,100}")
_PAGES_LAST_S = 30 * 86400
_MOST_RUNS = 20  # of one code that are searched for a cell's card


class Runtime:
    """Lists the servers and the pages that have the extension, and the stores that kernels have named."""

    def __init__(self, jupyters_folder: str) -> None:
        self._folder = f"{jupyters_folder}/nbexec"

    def _add(self, name: str, data: bytes = b"") -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        files.append(f"{self._folder}/{name}", data)

    def add_server(self) -> None:
        """Say that this process serves the extension, and forget the pages and servers of long ago."""
        for name in files.names_in(self._folder):
            path, kind = f"{self._folder}/{name}", name.partition("-")[0]
            with contextlib.suppress(OSError):
                is_old = kind == "page" and time.time() - os.stat(path).st_mtime > _PAGES_LAST_S
                if is_old or (kind == "server" and processes.alive(files.read_note(path) or {}) is False):
                    files.remove(path)
        self._add(name := f"server-{processes.HOST}-{os.getpid()}")
        files.publish_note(f"{self._folder}/{name}", processes.identity())

    def has_server(self, pid: int) -> bool:
        return bool(processes.alive(files.read_note(f"{self._folder}/server-{processes.HOST}-{pid}") or {}))

    def add_page(self, session: str) -> None:
        if _SESSION.fullmatch(session):
            self._add(f"page-{session}")
            os.utime(self._folder)

    def last_page(self) -> int:
        """Return a number that changes whenever a page connects to any kernel."""
        try:
            return os.stat(self._folder).st_mtime_ns
        except OSError:
            return 0

    def has_page(self, session: str) -> bool:
        """Tell whether the page that sends requests under this session has the extension."""
        return bool(_SESSION.fullmatch(session)) and os.path.exists(f"{self._folder}/page-{session}")

    def add_store(self, notebooks_folder: str, root: str) -> None:
        if (notebooks_folder, root) not in self.stores():
            self._add("stores", files.encode([notebooks_folder, root]) + b"\n")

    def stores(self) -> list[tuple[str, str]]:
        """Return each store that a kernel has named, after the folder of that kernel's notebook."""
        found = []
        for line in files.read_text(f"{self._folder}/stores").splitlines():
            with contextlib.suppress(ValueError, TypeError):  # torn by a crash
                folder, root = json.loads(line)
                found.append((str(folder), str(root)))
        return found


@dataclass
class CardNote:
    """`card-NAME.json` has what only the kernel knows of a card. It stays with the card's first job."""

    name: str
    first: str  # the id of that job
    kernel: str = ""  # Jupyter's id for it, which outlasts a restart
    process: dict[str, Any] = field(default_factory=dict)
    made: float = 0.0
    notebook: str = ""
    cell: str = ""
    code: str = ""  # the digest of that cell's
    number: int | None = None  # the 3 of In[3]
    jobs: list[str] = field(default_factory=list)  # that it shows now, as after Run again
    sweep: str = ""  # its id, if those are a sweep
    notes: list[str] = field(default_factory=list)
    remarks_html: str = ""
    remarks: list[str] = field(default_factory=list)
    is_streamed: bool = False  # the kernel gives the outputs to the cell, which waits
    has_ended: bool = False
    above: list[Output] = field(default_factory=list)  # the widget, or else the heading and any controls
    below: list[Output] = field(default_factory=list)  # the job's outputs go between the two

    @property
    def live_body(self) -> str:
        return f"widget of {self.jobs[0]}"

    def marked(self, outputs: list[Output], body: str, **more: Any) -> list[Output]:
        """Mark outputs as the card's own. `body` names what stands between the first and the last."""
        mark = {"card": self.name, "job": self.first, "body": body, **more}
        return [{**each, "metadata": {**each["metadata"], "nbexec": mark}} for each in outputs]

    def write(self, store: Store) -> None:
        files.publish_note(store.folder(self.first).file(f"card-{self.name}.json"), vars(self))

    def index(self, store: Store) -> None:
        """Let a notebook that was last saved before its cell ran find this card, by the cell's code."""
        store.index.add(f"card:{self.code}", self.first)


def digest_of(code: str) -> str:
    return digest(code.strip().encode(errors="replace"))


def read_card(folder: JobFolder, name: str) -> CardNote | None:
    file = f"card-{name}.json"
    data = files.read_note(folder.file(file)) if _CARD.fullmatch(file) else None
    if not data or (data.get("name"), data.get("first")) != (name, folder.id) or not data.get("jobs"):
        return None
    return CardNote(**{each.name: data[each.name] for each in fields(CardNote) if each.name in data})


def cards_of(store: Store, code: str) -> Iterator[CardNote]:
    """Yield the cards that the latest runs of a cell with this code have shown."""
    code = digest_of(code)
    for folder in map(store.folder, list(dict.fromkeys(store.index.find(f"card:{code}")))[:_MOST_RUNS]):
        for found in filter(None, map(_CARD.fullmatch, files.names_in(folder.path))):
            if (note := read_card(folder, found[1])) and note.code == code:
                yield note
