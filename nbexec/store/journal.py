"""A notebook's journal lists, in order, the job that each submitted cell took, and what plain cells set.

It is a file of JSON lines that only grows. Like the index it is a hint: the jobs' folders are the truth, and
a cell takes an earlier job only after comparing. A notebook under the store's parent folder is filed by its
relative path, so the two can move together.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.attempt_files import DELIVERED
from nbexec.store.blobs import digest
from nbexec.store.folder import JobFolder, Store
from nbexec.store.notebooks import Notebook
from nbexec.store.records import JOB_ID

_SUFFIX = ".jsonl"


@dataclass(eq=False)
class Entry:
    """One run of a submitted cell. An entry with no `job` has what plain cells set, changed and deleted."""

    job: str = ""  # of a sweep, its first item
    sweep: str = ""  # the sweep's id
    cell: str = ""  # the front end's id for the cell
    turn: str = ""  # shared by the jobs of one run of one cell
    code: str = ""  # the digest of its code, without comments
    sets: Sequence[str] = ()  # the names that it may set
    changes: Sequence[str] = ()  # the inputs that it may change in place
    deletes: Sequence[str] = ()
    statements: Mapping[str, str] = field(default_factory=dict)  # digests of the definitions among `sets`
    reads: Sequence[str] = ()
    basis: Mapping[str, str] = field(default_factory=dict)  # digests of what else its job was given
    resident: str = ""  # the name of the one that it ran on
    imports: Mapping[str, Sequence[str]] = field(default_factory=dict)  # module, attribute, submodules
    definitions: Sequence[str] = ()  # its inputs that are functions and classes, and the globals of those
    parents: Sequence[str] = ()  # the jobs that its inputs came from, also through plain cells
    paths: Sequence[str] = ()  # digests of the file names that it, and those plain cells, spell
    replaces: Sequence[str] = ()  # the jobs of its cell that were pending, and whose results do not count
    changed_by: str = ""  # in place of `job`: this one, once merged, had also changed what `changes` hold

    @property
    def place(self) -> str:
        """Return what tells its cell from the notebook's others."""
        return self.cell or self.code


_FIELDS = {each.name for each in fields(Entry)}


class Journal:
    def __init__(self, store: Store, notebook: Notebook) -> None:
        self.store, self.notebook = store, notebook
        self._filed = os.path.relpath(notebook.path, _home(store))
        if self._filed.split(os.sep)[0] == os.pardir:
            self._filed = notebook.path
        name = digest(ascii((self._filed, notebook.run)).encode())
        self._path = f"{_folder(store)}/{name}{_SUFFIX}"
        self._entries: list[Entry] = []
        self._read = 0  # bytes

    def entries(self) -> Sequence[Entry]:
        """Return all its entries, oldest first. It reads only what has been added since the last call."""
        try:
            size = os.stat(self._path).st_size
        except OSError:
            size = 0
        if size < self._read:  # the store has been removed
            self._entries, self._read = [], 0
        if size > self._read:
            with contextlib.suppress(OSError), open(files.open_private(self._path), "rb") as file:
                file.seek(self._read)
                lines, end, _ = file.read().rpartition(b"\n")
                self._read += len(lines + end)
                self._entries += filter(None, map(_parse, lines.splitlines()))
        return self._entries

    @property
    def written(self) -> float:
        """Return when it last grew, or 0 if there is none."""
        try:
            return os.stat(self._path).st_mtime
        except OSError:
            return 0.0

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            files.remove(self._path)

    def add(self, entries: Iterable[Entry]) -> bool:
        """Append entries, and tell whether the disk took them. A refusal must not fail a cell."""
        lines = [{key: value for key, value in vars(each).items() if value} for each in entries]
        with contextlib.suppress(OSError, StoreError), files.impatient():
            if not os.path.exists(self._path):
                os.makedirs(_folder(self.store), 0o700, exist_ok=True)
                lines.insert(0, {"notebook": self._filed, "run": self.notebook.run})
            # The first newline ends any line that a crash has cut short.
            files.append(self._path, b"\n".join([b"", *map(files.encode, lines), b""]))
            return True
        return False


def _home(store: Store) -> str:
    return os.path.dirname(store.root)


def _folder(store: Store) -> str:
    return f"{store.index.folder}/notebooks"


def _object(line: bytes) -> dict[str, Any]:
    try:
        data = json.loads(line) if line else {}
    except ValueError:
        return {}
    return data if isinstance(data, dict) else {}


def _parse(line: bytes) -> Entry | None:
    data = {key: value for key, value in _object(line).items() if key in _FIELDS}
    return Entry(**data) if data and ("job" not in data or JOB_ID.fullmatch(str(data["job"]))) else None


def journals(store: Store) -> Iterator[Journal]:
    """Yield the journal of each notebook that has used the store."""
    for name in files.names_in(_folder(store)):
        with contextlib.suppress(OSError, KeyError, TypeError, StoreError):
            with open(files.open_private(f"{_folder(store)}/{name}"), "rb") as file:
                head = _object(file.readline() + file.readline())
            path = os.path.normpath(os.path.join(_home(store), head["notebook"]))
            yield Journal(store, Notebook(path, head["run"]))


def latest(entries: Sequence[Entry]) -> list[Entry]:
    """Return, in order, the entries of each submitted cell's last run."""
    turns = {each.place: each.turn for each in entries if each.job}
    return [each for each in entries if each.job and turns[each.place] == each.turn]


def renew(folder: JobFolder) -> None:
    """Say that a delivered result is in use again, so that clean-up counts its age from now."""
    with contextlib.suppress(OSError):
        os.utime(folder.file(DELIVERED))


def resumable(store: Store) -> set[str]:
    """Return the ids of the jobs and the sweeps that some notebook could still resume.

    Those are the last of each of its cells, and the jobs whose results these need to load. A sweep is there
    under its own id, which its items have in `record.group`.
    """
    found: set[str] = set()
    for journal in journals(store):
        for entry in latest(journal.entries()):
            found.update(filter(None, [entry.job, entry.sweep]))
            with contextlib.suppress(StoreError):
                record = store.folder(entry.job).record
                found.update(record.needs, filter(None, [record.options.get("resident")]))
    return found
