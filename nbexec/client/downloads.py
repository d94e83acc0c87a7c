"""Brings here the large values and files that jobs have left on the machine that `host` names."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from nbexec.client.watcher import watcher
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, StoreError
from nbexec.store import Blobs, JobFolder, blobs, open_store
from nbexec.store import files as store_files
from nbexec.store.sync import left
from nbexec.store.sync.left import LeftFile
from nbexec.system.units import format_size

_SHOWN_FROM = 8 << 20
_REDRAW_S = 0.25


class NotHere(StoreError):
    """It is on another machine, which cannot be reached now. A later try may work."""


def to_stderr(text: str) -> None:
    print(f"\rnbexec: {text}", end="\n" if text.endswith("100%") else "", file=sys.stderr, flush=True)


class Progress:
    """`words` has a pair of braces, for the size. A small transfer shows only if it turns out slow."""

    def __init__(self, words: str, total: int, show: Callable[[str], None] = to_stderr) -> None:
        self._words, self._total, self._show = words.replace("{}", format_size(total), 1), total, show
        self._done = 0
        self._next = time.monotonic() + (0.0 if total >= _SHOWN_FROM else 1.0)
        self._is_shown = False

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() < self._next and not (self._is_shown and self._done >= self._total):
            return
        self._next, self._is_shown = time.monotonic() + _REDRAW_S, self._done < self._total
        with contextlib.suppress(OSError, ValueError):
            self._show(f"{self._words}: {min(100, 100 * self._done // max(1, self._total))}%")


@contextlib.contextmanager
def _reaching(folder: JobFolder, what: str) -> Iterator[Any]:
    """Yield the job's backend, which is a `RemoteBackend`."""
    record = folder.record
    backend: Any = watcher.driver(folder.store, Options.from_record(record.backend, record.options)).backend
    try:
        yield backend
    except backend.unreachable as error:
        raise NotHere(
            f"{what} is on {record.options['host']}, and cannot be fetched now. {error} Nothing is lost: "
            "try again once the link is up, and the download goes on where it was."
        ) from None
    except OSError as error:
        if not store_files.is_full(error):
            raise
        raise NotHere(
            f"{what} is on {record.options['host']}, and the disk of {folder.store.root} on this machine is "
            "full. Nothing is lost: make room, as with `nbexec gc`, and try again."
        ) from None


def _progress(folder: JobFolder, total: int) -> Progress:
    return Progress(f"fetching {{}} from {folder.record.options['host']}", total)


def values(folders: Iterable[JobFolder], what: str = "", *, only: Collection[str] | None = None) -> None:
    """Bring the blobs of these jobs' results that are not here: all of them, or `only` those named."""
    wanted = {name: folder for folder in folders for name in left.values_of(folder)}
    if only is not None:
        wanted = {name: folder for name, folder in wanted.items() if name in only}
    progress = wanted and _progress(next(iter(wanted.values())), sum(map(Blobs.size, wanted)))
    for name, folder in wanted.items():
        with _reaching(folder, what or f"The result of job {folder.id}") as backend:
            backend.download_value(folder, name, progress.add)  # type: ignore[union-attr]


def files(wanted: Sequence[LeftFile], *, is_final: bool = True) -> list[str]:
    progress = wanted and _progress(wanted[0].folder, sum(each.size for each in wanted))
    paths = []
    for each in wanted:
        with _reaching(each.folder, each.name) as backend:
            paths.append(backend.download_file(each, progress.add, is_final=is_final))  # type: ignore[union-attr]
    return paths


def fetch(folder: JobFolder, patterns: Sequence[str]) -> list[str]:
    """Copy files from a job's folder, at any time, and return their paths here."""
    title = f"job {folder.record.name!r} ({folder.id})"
    if "host" not in folder.record.options:
        raise NbexecError(
            f"There is nothing to fetch from {title}: it has no `host`, and runs in {folder.workdir}."
        )
    is_final = folder.outcome() is not None
    with _reaching(folder, f"The folder of {title}") as backend:
        found = backend.find_files(folder, patterns)
    return files(found, is_final=is_final)


def for_job_here(upstream: JobFolder, patterns: Sequence[str]) -> None:
    """A job here will need these. Bring them now if they exist, and else before `upstream` counts as done."""
    left.want(upstream, patterns)
    if outcome := upstream.outcome():
        needed, named = left.wanted(upstream, outcome)
        values([upstream], only=needed)
        files(named)


def _one_value(root: str, name: str) -> None:
    """Whatever reads a blob that is not here gets it this way."""
    store = open_store(root)
    for folder in map(store.folder, store.index.find(f"blob:{name}")):
        if folder.exists():
            with _reaching(folder, f"A value of job {folder.id}") as backend:
                backend.download_value(folder, name, _progress(folder, Blobs.size(name)).add)
            return


blobs.download = _one_value
