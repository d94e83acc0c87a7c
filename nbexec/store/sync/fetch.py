"""Says which of a job's files some patterns name, and where on the client's machine each belongs."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.folder import JobFolder
from nbexec.store.sync import outputs
from nbexec.system import file_versions, user_files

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
    starts = outputs.Layout(folder).starts if found else {}
    for name in found.keys() & starts.keys():
        if outputs.is_as_it_began(found[name], starts[name], file_versions.look(found[name])):
            del found[name]  # it is the client's own, and may never have come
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
    if name and name == folder.record.meta.output_name:
        return folder.record.meta.output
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


def _is_within(path: str, pattern: str) -> bool:
    parts, wanted = path.split("/"), pattern.split("/")
    if "**" in wanted:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))
