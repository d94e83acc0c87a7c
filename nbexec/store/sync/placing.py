"""Brings a job's files home, and never destroys one of the user's.

A job's version replaces the user's only if the job began with exactly that content. What a job has only added
to a file is added to the user's. In every other case both are kept, and the user is told.

Say the user's `log.txt` is version A when two jobs are sent, so each one's `Written.home` is A.

    job 1 rewrites it        the user's still holds A, so it is replaced. `Placed` notes job 1 and version B
    job 2 rewrites it too    the user's holds B, and job 2 never had that. Its version goes to `log.ID.txt`
    ... but followed job 1   job 1 is in its `Written.jobs`, and the user's holds B, so it is replaced
    ... or only appended     its part is added to whatever the user's file holds by now
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from nbexec.store import files
from nbexec.store.blobs import digest
from nbexec.store.folder import JobFolder, Store
from nbexec.store.sync import fetch, outputs
from nbexec.store.sync.outputs import Written
from nbexec.system import file_versions, user_files
from nbexec.system.file_versions import UNKNOWN, Version

_ARRIVED = "arrived"
_PIECE = 1 << 20


class Placed(NamedTuple):
    """What jobs last did to a path here."""

    created: float = 0.0  # when the newest job was submitted whose file has come
    job: str = ""  # the last whose version the file was, with nothing of anyone else's
    version: Version = UNKNOWN
    sweep: str | None = None
    source: str = ""


def _note_path(store: Store, target: str) -> str:
    return f"{store.run_path}/placed/{digest(os.fsencode(target))}"


def last_placed(store: Store, target: str) -> Placed:
    note = files.read_note(_note_path(store, target)) or {}
    found = Placed(**{key: note[key] for key in note.keys() & set(Placed._fields)})
    return found._replace(version=Version(*found.version))


def is_settled(folder: JobFolder, target: str) -> bool:
    return last_placed(folder.store, target).created >= folder.record.created


def was_changed_here(folder: JobFolder, target: str) -> bool:
    """Tell whether anything but a job has written there since this job's submit. It decides no write."""
    now = file_versions.look(target)
    is_newer = now is not None and now.ctime > folder.record.created * 1e9
    return is_newer and not last_placed(folder.store, target).version.has_stamp_of(now)


@contextlib.contextmanager
def at_rest(store: Store) -> Iterator[None]:
    """Keep others from placing files meanwhile, so that a submit sees all of a job's files or none."""
    os.makedirs(store.run_path, 0o700, exist_ok=True)
    with open(files.open_append(f"{store.run_path}/placing"), "ab") as lock:
        files.lock(lock)
        yield


def note_arrival(folder: JobFolder, name: str, change: Written, skipped: int) -> None:
    """Note that a file is staged, all but its first `skipped` bytes. It is placed when the job ends."""
    files.append(folder.file(_ARRIVED), files.encode([name, change, skipped]) + b"\n")


def place_arrived(folder: JobFolder) -> None:
    lines = files.read_text(folder.file(_ARRIVED)).split("\n")[:-1]
    for name, (change, skipped) in {name: rest for name, *rest in map(json.loads, lines)}.items():
        if os.path.exists(fetch.staging_path(folder, name)):
            place(folder, name, Written.from_json(change), skipped)
    files.remove(folder.file(_ARRIVED))


def place(folder: JobFolder, name: str, change: Written, skipped: int = 0, *, is_final: bool = True) -> str:
    """Move a staged file to its destination, or beside that, and return where it is then."""
    source, meta = fetch.staging_path(folder, name), folder.record.meta
    if name == meta.output_name:  # a notebook's run was asked to replace what was there at its submit
        change = change._replace(home=Version.from_json(meta.replaces), added_from=None, was_used=False)
    try:
        return _Placing(folder, name, change, source).run(skipped, is_final)
    except OSError as error:
        files.append(folder.file(outputs.ONLY_COPIES))
        folder.remark(f"cannot put the fetched file {name} in place ({error.strerror}). It is at {source}.")
        return source


class _Placing:
    def __init__(self, folder: JobFolder, name: str, change: Written, source: str) -> None:
        self._folder, self._name, self._change, self._source = folder, name, change, source
        self._target = fetch.target_of(folder, name)
        self._last = last_placed(folder.store, self._target)
        self._added_note = folder.file(f"added-{digest(os.fsencode(self._target))}.json")
        self._sweep = (folder.record.group or {}).get("id")

    def run(self, skipped: int, is_final: bool) -> str:
        target, last = self._target, self._last
        os.makedirs(os.path.dirname(target), exist_ok=True)
        is_in_step = self._began_with(self._name, self._change.home)
        if self._change.added_from is None:
            path = self._replace_or_keep_both(is_in_step)
            is_in_step = path == target
            if is_in_step and not is_final:  # it may yet turn out that the job only adds to it
                files.publish_note(self._added_note, {"end": self._change.size})
        else:
            path = self._append(self._change.added_from, skipped, is_in_step)
        if is_in_step and (now := file_versions.look(target)):
            version = file_versions.hashed(target, now) if now.size <= outputs.LARGE else now
            sweep = None if self._change.was_used else self._sweep
            last = Placed(last.created, self._folder.id, version, sweep, self._change.source)
        last = last._replace(created=max(last.created, self._folder.record.created * is_final))
        os.makedirs(os.path.dirname(note := _note_path(self._folder.store, target)), 0o700, exist_ok=True)
        files.publish_note(note, last._asdict())
        return path

    def _began_with(self, name: str, home: Version | None) -> bool:
        """Tell whether the job went on from the file here: as it was, or as an earlier job left it."""
        path, change = fetch.target_of(self._folder, name), self._change
        if file_versions.holds(path, home):
            return True
        last = last_placed(self._folder.store, path)
        is_copy = bool(change.source) and last.source == change.source  # of that very file over there
        is_forerunner = last.job in (self._folder.id, *change.jobs) and home != UNKNOWN
        return (is_copy or is_forerunner) and file_versions.holds(path, last.version)

    def _replace_or_keep_both(self, is_in_step: bool) -> str:
        name, target, change = self._name, self._target, self._change
        is_new = not os.path.exists(target)
        if odd := next((other for other, home in change.kin if not self._began_with(other, home)), None):
            return self._beside(f"{odd} is not as the job found it, and belongs with {name}")
        if is_new:
            return self._put(target)
        # Two jobs that each add 1 to a count leave equal files, and yet one's work is missing.
        if (is_in_step or not (change.was_used and change.home)) and self._is_equal():
            return self._drop_staged()
        if not is_in_step and not change.was_used and self._was_left_by_a_sibling():
            return self._take_turns()
        if not is_in_step:
            if change.home in (None, UNKNOWN) and not was_changed_here(self._folder, target):
                return self._beside(f"The job wrote {name} without having yours, which is kept")
            return self._beside(f"{name} was changed here while the job ran, and is kept")
        if file_versions.is_locked(target):
            return self._beside(f"{name} is locked by a program here that has it open, and is kept")
        return self._put(target)

    def _is_equal(self) -> bool:
        staged = Version(size := os.path.getsize(self._source))
        if size != (file_versions.look(self._target) or UNKNOWN).size:
            return False
        digest = file_versions.digest_of_start(self._source, size)
        return file_versions.holds(self._target, staged._replace(digest=digest))

    @property
    def _keeps_copy(self) -> bool:
        """Several items of a sweep may write one name."""
        return bool(self._sweep) and os.path.getsize(self._source) <= outputs.LARGE

    def _drop_staged(self) -> str:
        if not self._keeps_copy:
            files.remove(self._source)
        return self._target

    def _was_left_by_a_sibling(self) -> bool:
        last = self._last
        is_kept = self._keeps_copy and last.sweep == self._sweep and last.version.size <= outputs.LARGE
        return is_kept and file_versions.holds(self._target, last.version)

    def _take_turns(self) -> str:
        self._folder.remark(
            f"Several items of the sweep wrote {self._name}, each in a folder of its own. The last item's "
            'version is here, and the others are in job.folder / "fetched".'
        )
        return self._source if self._last.created > self._folder.record.created else self._put(self._target)

    def _beside(self, why: str) -> str:
        stem, suffix = os.path.splitext(self._name)
        other = f"{stem}.{self._folder.id}{suffix}"
        while os.path.lexists(path := fetch.target_of(self._folder, other)):  # from an earlier fetch
            other = f"{os.path.splitext(other)[0]}+{suffix}"
        self._put(path)
        self._folder.remark(f"{why}. The job's version is {other}.")
        return path

    def _put(self, path: str) -> str:
        """Do to the file what the job did to its own, since a program here may have it open."""
        real = os.path.realpath(path)
        old = user_files.describe(real)
        if old and self._change.is_same_file and os.access(real, os.W_OK):
            _overwrite(real, self._source)
        else:
            with user_files.replacing(real) as partial:
                _link_or_copy(self._source, partial, may_link=not self._keeps_copy)
                os.chmod(partial, old[2] & 0o7777 if old else self._change.mode & 0o755 | 0o600)
        self._drop_staged()
        return path

    def _append(self, start: int, skipped: int, is_in_step: bool) -> str:
        """Add the job's part to the user's file."""
        # The file may come again, after a cut link or once it has grown, so a note says how much came.
        target = self._target
        end = (files.read_note(self._added_note) or {}).get("end", start)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with open(self._source, "rb") as theirs, file_versions.opened(target, flags) as ours:
            theirs.seek(end - skipped)
            while piece := theirs.read(_PIECE):
                files.write_all(ours, piece)
            files.publish_note(self._added_note, {"end": theirs.tell() + skipped})
        files.remove(self._source)
        if self._change.was_used and not is_in_step:
            self._folder.remark(
                f"The job looked at {self._name} before it added to it, and others have changed that file "
                "meanwhile. All is there, but the job did not see their part, so a header may stand twice."
            )
        return target


def _link_or_copy(source: str, target: str, *, may_link: bool) -> None:
    """Give the staged file a second name. It may be the only copy, so it stays until that is in place."""
    with contextlib.suppress(OSError):
        if may_link:
            return os.link(source, target)
    shutil.copyfile(source, target)
    return None


def _overwrite(path: str, source: str) -> None:
    """Write into the file, past its old end first, so that a full disk leaves the old content whole."""
    with file_versions.opened(path, os.O_WRONLY) as fd, open(source, "rb") as new:
        old_size, size = os.fstat(fd).st_size, os.fstat(new.fileno()).st_size

        def copy(start: int, stop: int) -> None:
            new.seek(os.lseek(fd, start, os.SEEK_SET))
            while piece := new.read(min(_PIECE, stop - new.tell())):
                files.write_all(fd, piece)

        try:
            copy(min(old_size, size), size)
        except OSError:
            os.ftruncate(fd, old_size)
            raise
        copy(0, min(old_size, size))
        os.ftruncate(fd, size)
