from __future__ import annotations

import contextlib
import filecmp
import glob
import itertools
import json
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from nbexec import file_versions, user_files
from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.blobs import digest
from nbexec.store.folder import JobFolder
from nbexec.store.sync import outputs

_DESTINATION = "fetch-to"
_FETCHED = "fetched"


def note_destination(folder: JobFolder, path: str) -> bool:
    """Say where the job's files belong. The first call counts, and gets True."""
    return files.publish_once(folder.file(_DESTINATION), os.fsencode(path))


def find(folder: JobFolder, patterns: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Return the paths by the relative name that each is to get, and the patterns that match nothing."""
    found, missing, workdir = {}, [], outputs.root_of(folder)
    for pattern in patterns:
        pattern = os.path.expanduser(pattern)
        literal = os.path.join(workdir, pattern)
        wild = os.path.join(glob.escape(workdir), pattern)
        roots = [literal] if os.path.exists(literal) else sorted(glob.glob(wild, recursive=True))
        for root in map(os.path.normpath, roots):
            inside = f"{root}/".startswith(os.path.join(workdir, ""))
            base = workdir if inside else os.path.dirname(root)
            found.update({os.path.relpath(path, base): path for path in user_files.under(root)})
        if not roots:
            missing.append(pattern)
    return found, missing


def _checked(name: str) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise StoreError(f"{name!r} is not a name for a fetched file.")
    return name


def staging_path(folder: JobFolder, name: str) -> str:
    path = f"{folder.file(_FETCHED)}/{_checked(name)}"
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return path


def destination_of(folder: JobFolder) -> str:
    return os.fsdecode(files.read_private(folder.file(_DESTINATION)))


def target_of(folder: JobFolder, name: str) -> str:
    return os.path.join(destination_of(folder), _checked(name))


def make_folders(folder: JobFolder, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            os.makedirs(target_of(folder, name), exist_ok=True)


def matching(patterns: Iterable[str], paths: Iterable[str]) -> list[str]:
    """Return the paths that one of the patterns names, or whose folder it names."""
    paths, literal = list(paths), set(patterns)
    wild = [each for each in literal if glob.has_magic(each)] if paths else []
    wild += [each.replace("[", "[[]") for each in wild if "[" in each]

    def is_named(path: str) -> bool:
        parents = itertools.accumulate(path.split("/"), lambda start, name: f"{start}/{name}")
        return not literal.isdisjoint(parents) or any(_is_within(path, each) for each in wild)

    return list(filter(is_named, paths))


def passed_on(written: outputs.Stamps, named: Iterable[str]) -> set[str]:
    """Return the files that a later job is given: the small ones, and those that it names."""
    sizes = {name: stamp[0] for name, stamp in written.items() if stamp}
    return {*(name for name, size in sizes.items() if size <= outputs.LARGE), *matching(named, sizes)}


def _is_within(path: str, pattern: str) -> bool:
    parts, wanted = path.split("/"), pattern.split("/")
    if "**" in wanted:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))


class _Placed(NamedTuple):
    """What jobs last did to a path here."""

    created: float = 0.0  # when the newest job was submitted whose file has come
    rewritten: float = 0.0  # the same, of those that did more than add to it
    stamp: object = None  # of the file then
    sweep: str | None = None


def _placed_note(folder: JobFolder, target: str) -> str:
    return f"{folder.store.run_path}/placed/{digest(os.fsencode(target))}"


def _last_placed(folder: JobFolder, target: str) -> _Placed:
    return _Placed(**files.read_note(_placed_note(folder, target)) or {})


def is_settled(folder: JobFolder, target: str) -> bool:
    return _last_placed(folder, target).created >= folder.record.created


def was_changed_here(folder: JobFolder, target: str) -> bool:
    """Tell whether something other than a job's file has been written there since this job's submit."""
    now = user_files.describe(target)
    return bool(now and now[1] > folder.record.created * 1e9 and now != _last_placed(folder, target).stamp)


def place(
    folder: JobFolder, name: str, mode: int, added_from: int | None = None, *, is_final: bool = True
) -> str:
    """Move a staged file to its destination, and return where it is then. A later job's file stays in place.

    If the job has only added to the file, from the position `added_from`, the same is added here.
    """
    source, record = staging_path(folder, name), folder.record
    try:
        target = target_of(folder, name)
        last = _last_placed(folder, target)
        is_users = not _began_with(folder, name, target, last)
        appends = added_from is not None and added_from <= (user_files.describe(target) or [0])[0]
        sweep = None if appends else (record.group or {}).get("id")
        if sweep and sweep == last.sweep and _differ(source, target):
            folder.remark(
                f"Several items of the sweep wrote {name}, each in a folder of its own. The last item's "
                'version is here, and the others are in job.folder / "fetched".'
            )
        if (last.rewritten if appends else last.created) > record.created and os.path.exists(target):
            return source
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if appends:
            path = _append(folder, source, target, added_from or 0)
        else:
            path = _beside(folder, name) if is_users and _differ(source, target) else target
            _replace(source, path, mode, keeps_copy=bool(sweep) and os.path.getsize(source) <= outputs.LARGE)
        created = record.created if is_final else 0.0
        stamp = last.stamp if is_users and (appends or path != target) else user_files.describe(target)
        now = _Placed(max(created, last.created), max(created * (not appends), last.rewritten), stamp, sweep)
        os.makedirs(os.path.dirname(_placed_note(folder, target)), 0o700, exist_ok=True)
        files.publish_note(_placed_note(folder, target), now._asdict())
    except OSError as error:
        files.append(folder.file(outputs.ONLY_COPIES))
        folder.remark(f"cannot put the fetched file {name} in place ({error.strerror}). It is at {source}.")
        return source
    return path


def _began_with(folder: JobFolder, name: str, target: str, last: _Placed) -> bool:
    """Tell whether the file here is absent, or as it was sent, or as a job has put it here since."""
    if not (now := user_files.describe(target)) or (
        last.stamp == now and now[1] > folder.record.created * 1e9
    ):
        return True
    listing = folder.record.meta.get("files", {}).get("list")
    sent = json.loads(folder.store.blobs.read(listing))["files"] if listing else []
    return [name, file_versions.digest_of_start(target, now[0])] in (each[1:3] for each in sent)


def _differ(source: str, target: str) -> bool:
    return os.path.exists(target) and not filecmp.cmp(source, target, shallow=False)


def _beside(folder: JobFolder, name: str) -> str:
    stem, suffix = os.path.splitext(name)
    other = f"{stem}.{folder.id}{suffix}"
    folder.remark(f"{name} was changed here while the job ran, and is kept. The job's version is {other}.")
    return target_of(folder, other)


def _replace(source: str, path: str, mode: int, *, keeps_copy: bool) -> None:
    """The staged file may be the only copy, so it is moved back after an error."""
    path = os.path.realpath(path)
    mode = (user_files.describe(path) or [0, 0, mode & 0o755 | 0o600])[2]
    partial = f"{path}.{os.urandom(4).hex()}.part"
    try:
        (shutil.copyfile if keeps_copy else shutil.move)(source, partial)
        os.chmod(partial, mode & 0o7777)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial) if os.path.exists(source) else shutil.move(partial, source)
        raise


def _append(folder: JobFolder, source: str, target: str, start: int) -> str:
    """The file may come again, after a cut link or once it has grown, so a note says how much has come."""
    note = folder.file(f"added-{digest(os.fsencode(target))}.json")
    with open(source, "rb") as theirs, open(target, "ab") as ours:
        theirs.seek((files.read_note(note) or {}).get("end", start))
        shutil.copyfileobj(theirs, ours)
        ours.flush()
        files.publish_note(note, {"end": theirs.tell()})
    files.remove(source)
    return target
