"""On the client's machine: the large values and files that jobs have left on the machine that `host` names.

An outcome's notes list them. `deferred` has the blobs that were not sent, and `due` those among them that
are downloaded before the outcome counts. `left` and `asked` are the same for files.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.folder import JobFolder, Store
from nbexec.store.records import Outcome
from nbexec.store.sync import fetch, outputs, placing
from nbexec.system import file_versions

VALUES = "<values>"  # among the paths and blobs that are wanted, it stands for all the job's blobs
_WANTED = "wanted"
_UNBROUGHT = "unbrought"
_WITH_FILES = "files left"


class LeftFile(NamedTuple):
    folder: JobFolder
    name: str  # relative to the job's folder
    source: str  # its path there
    size: int

    @property
    def target(self) -> str:
        return fetch.target_of(self.folder, self.name)

    @property
    def is_awaited(self) -> bool:
        """Tell whether neither it nor a later job's file of that name has come."""
        return not placing.is_settled(self.folder, self.target)


def note(folder: JobFolder, outcome: Outcome) -> None:
    """Enter what a job has left in the index, before its outcome is published."""
    for blob in outcome.notes.deferred:
        folder.store.index.add(f"blob:{blob}", folder.id)
    if outcome.notes.left:
        folder.store.index.add(_WITH_FILES, folder.id)


def values_of(folder: JobFolder, outcome: Outcome | None = None) -> list[str]:
    """Return the blobs of its result that are not here."""
    outcome, blobs = outcome or folder.outcome(), folder.store.blobs
    deferred = outcome.notes.deferred if outcome else ()
    return [name for name in deferred if not os.path.exists(blobs.path(name))]


def files_of(folder: JobFolder, outcome: Outcome | None = None) -> Iterator[LeftFile]:
    """Yield all that it left, also those that have come since."""
    outcome = outcome or folder.outcome()
    if outcome and not folder.record.cached_from:
        for name, size in outcome.notes.left.items():
            yield LeftFile(folder, name, os.path.join(outcome.notes.root, name), size)


def listed(store: Store) -> dict[str, LeftFile]:
    """Return the newest file that was left for each path here. Ask `is_current` of those that matter."""
    ids = store.index.find(_WITH_FILES)
    if ids and not store.folder(ids[0]).outcome():  # it is about to be published
        return _listed.__wrapped__(store, tuple(ids))
    return _listed(store, tuple(ids)) if ids else {}


@functools.lru_cache(1)
def _listed(store: Store, ids: tuple[str, ...]) -> dict[str, LeftFile]:
    found: list[tuple[str, LeftFile]] = []
    for folder in map(store.folder, dict.fromkeys(ids)):
        with contextlib.suppress(StoreError, OSError):
            here = fetch.destination_of(folder)
            found += [(os.path.join(here, each.name), each) for each in files_of(folder)]
    return dict(sorted(found, key=lambda each: each[1].folder.record.created))


def is_current(file: LeftFile) -> bool:
    """Tell whether the latest version of its path is only there."""
    return file.folder.exists() and file.is_awaited and not placing.was_changed_here(file.folder, file.target)


def author_of(store: Store, path: str) -> str:
    """Return the job on another machine whose version of a file is the latest, wherever that is now."""
    if (file := listed(store).get(path)) and is_current(file):
        return file.folder.id
    last = placing.last_placed(store, path)
    return last.job if last.job and file_versions.holds(path, last.version) else ""


def among(store: Store, patterns: Iterable[str]) -> dict[str, LeftFile]:
    """Return the files that these name whose latest version is only there."""
    found = listed(store)
    return {path: found[path] for path in fetch.matching(patterns, found) if is_current(found[path])}


def has_only_copies(folder: JobFolder) -> bool:
    outcome = folder.outcome()
    if (outcome and outcome.notes.unlisted) or os.path.exists(folder.file(outputs.ONLY_COPIES)):
        return True
    return any(each.is_awaited for each in files_of(folder))


def is_needed_there(folder: JobFolder) -> bool:
    return has_only_copies(folder) or bool(values_of(folder) and (folder.pinned or not folder.delivered))


def release(folder: JobFolder) -> None:
    """Have the next link let the other machine remove what a job left there. It is about to go here."""
    outcome = folder.outcome()
    if folder.record.replica.host and outcome and (outcome.notes.left or outcome.notes.deferred):
        os.makedirs(f"{folder.store.run_path}/released", 0o700, exist_ok=True)
        files.append(f"{folder.store.run_path}/released/{folder.id}")


def was_released(folder: JobFolder) -> bool:
    return os.path.exists(f"{folder.store.run_path}/released/{folder.id}")


# For a job that runs elsewhere


def want(folder: JobFolder, patterns: Iterable[str]) -> None:
    """Note what a job here needs of this one: absolute paths or patterns, names of blobs, or `VALUES`."""
    if why_unbrought(folder):  # the jobs that wanted that have ended, and this one may want something else
        files.remove(folder.file(_WANTED))
        files.remove(folder.file(_UNBROUGHT))
    files.append(folder.file(_WANTED), b"".join(os.fsencode(each) + b"\0" for each in patterns))


def wanted(folder: JobFolder, outcome: Outcome) -> tuple[list[str], list[LeftFile]]:
    """Return the blobs and the files that are wanted here, and have yet to come."""
    if not (patterns := files.read_text(folder.file(_WANTED)).split("\0")[:-1]):
        return [], []
    own = {each.target: each for each in files_of(folder, outcome)}
    named = [own[path] for path in fetch.matching(patterns, own) if is_current(own[path])]
    return [name for name in values_of(folder, outcome) if VALUES in patterns or name in patterns], named


def give_up(folder: JobFolder, why: str) -> None:
    """Say that what is wanted cannot come, so that no job waits for it or runs without it."""
    files.publish(folder.file(_UNBROUGHT), [why.encode(errors="replace")])


def why_unbrought(folder: JobFolder) -> str:
    return files.read_text(folder.file(_UNBROUGHT))


def keeps_waiting(upstream: JobFolder, outcome: Outcome) -> bool:
    return bool(outcome.notes.deferred or outcome.notes.left) and any(wanted(upstream, outcome))
