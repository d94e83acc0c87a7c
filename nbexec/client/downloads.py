"""Brings here the large values and files that jobs have left on the machine that `host` names."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Protocol, cast

from nbexec.client.watcher import watcher
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, StoreError
from nbexec.store import Blobs, JobFolder, Store, blobs, open_store
from nbexec.store import files as store_files
from nbexec.store.sync import left
from nbexec.store.sync.left import LeftFile
from nbexec.store.trace import Trace
from nbexec.system.units import format_size
from nbexec.worker.reuse import Purpose

_SHOWN_FROM = 8 << 20
_REDRAW_S = 0.25

OnPiece = Callable[[int], None]


class NotHere(StoreError):
    """Something is on another machine, which cannot be reached now. A later try may work."""


class RemoteLink(Protocol):
    """What a client may ask of the machine that has a job's `Replica`."""

    unreachable: type[Exception]  # any call may raise it, and a later try may work

    def download_value(self, folder: JobFolder, name: str, on_piece: OnPiece) -> None: ...
    def download_file(self, wanted: LeftFile, on_piece: OnPiece, *, is_final: bool) -> str: ...
    def find_files(self, folder: JobFolder, patterns: Sequence[str]) -> list[LeftFile]: ...
    def lacking_paths(self, options: Options, paths: Sequence[str]) -> list[str]: ...
    def lacking_modules(self, options: Options, names: Sequence[str]) -> list[str]: ...
    def ask_of_reuse(self, folder: JobFolder, purpose: Purpose) -> tuple[Trace | None, str]: ...
    def knock(self, carrier: JobFolder) -> bool: ...
    def synced_python(self, options: Options) -> str: ...
    def diagnose(self, options: Options) -> Iterator[tuple[str, bool, str]]: ...


def to_stderr(text: str) -> None:
    print(f"\rnbexec: {text}", end="\n" if text.endswith("100%") else "", file=sys.stderr, flush=True)


class Progress:
    """Shows a transfer, if it is large or turns out slow. `words` has a pair of braces, for the size."""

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


def link_for(store: Store, options: Options) -> RemoteLink:
    """Return the backend of options that have a `host`."""
    return cast(RemoteLink, watcher.driver(store, options).backend)


def link_to(folder: JobFolder) -> RemoteLink:
    return link_for(folder.store, Options.from_record(folder.record.backend, folder.record.options))


@contextlib.contextmanager
def _reaching(folder: JobFolder, what: str) -> Iterator[RemoteLink]:
    host, link = folder.record.replica.host, link_to(folder)
    try:
        yield link
    except link.unreachable as error:
        raise NotHere(
            f"{what} is on {host}, and cannot be fetched now. {error} Nothing is lost: "
            "try again once the link is up, and the download goes on where it was."
        ) from None
    except OSError as error:
        if not store_files.is_full(error):
            raise
        raise NotHere(
            f"{what} is on {host}, and the disk of {folder.store.root} on this machine is "
            "full. Nothing is lost: make room, as with `nbexec gc`, and try again."
        ) from None


def _progress(folder: JobFolder, total: int) -> Progress:
    return Progress(f"fetching {{}} from {folder.record.replica.host}", total)


def values(folders: Iterable[JobFolder], what: str = "", *, only: Collection[str] | None = None) -> None:
    """Bring the blobs of these jobs' results that are not here: all of them, or `only` those named."""
    wanted = {name: folder for folder in folders for name in left.values_of(folder)}
    if only is not None:
        wanted = {name: folder for name, folder in wanted.items() if name in only}
    progress = wanted and _progress(next(iter(wanted.values())), sum(map(Blobs.size, wanted)))
    for name, folder in wanted.items():
        with _reaching(folder, what or f"The result of job {folder.id}") as link:
            link.download_value(folder, name, progress.add)  # type: ignore[union-attr]


def files(wanted: Sequence[LeftFile], *, is_final: bool = True) -> list[str]:
    progress = wanted and _progress(wanted[0].folder, sum(each.size for each in wanted))
    paths = []
    for each in wanted:
        with _reaching(each.folder, each.name) as link:
            paths.append(link.download_file(each, progress.add, is_final=is_final))  # type: ignore[union-attr]
    return paths


def fetch(folder: JobFolder, patterns: Sequence[str]) -> list[str]:
    """Copy files from a job's folder, at any time, and return their paths here."""
    title = f"job {folder.record.name!r} ({folder.id})"
    if not folder.record.replica.host:
        raise NbexecError(
            f"There is nothing to fetch from {title}: it has no `host`, and runs in {folder.workdir}."
        )
    is_final = folder.outcome() is not None
    with _reaching(folder, f"The folder of {title}") as link:
        found = link.find_files(folder, patterns)
    return files(found, is_final=is_final)


def for_job_here(upstream: JobFolder, patterns: Sequence[str], *, is_awaited: bool) -> None:
    """Note what a job here needs of one elsewhere. It comes while the job waits, or else now."""
    left.want(upstream, patterns)
    if not is_awaited and (outcome := upstream.outcome()):
        needed, named = left.wanted(upstream, outcome)
        values([upstream], only=needed)
        files(named)


def _one_value(root: str, name: str) -> None:
    """Bring one blob, for whatever reads it and finds that it is not here."""
    store = open_store(root)
    for folder in map(store.folder, store.index.find(f"blob:{name}")):
        if folder.exists():
            with _reaching(folder, f"A value of job {folder.id}") as link:
                link.download_value(folder, name, _progress(folder, Blobs.size(name)).add)
            return


blobs.download = _one_value
