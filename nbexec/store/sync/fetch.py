from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store.folder import JobFolder

_DESTINATION = "fetch-to"
_FETCHED = "fetched"


def note_destination(folder: JobFolder, path: str) -> bool:
    """Say where the job's files belong. The first call counts, and gets True."""
    return files.publish_once(folder.file(_DESTINATION), os.fsencode(path))


def find(folder: JobFolder) -> tuple[dict[str, str], list[str]]:
    """Return the paths by the relative name that each is to get, and the patterns that match nothing."""
    found, missing = {}, []
    for pattern in folder.record.options.get("fetch", ()):
        pattern = os.path.expanduser(pattern)
        literal = os.path.join(folder.workdir, pattern)
        wild = os.path.join(glob.escape(folder.workdir), pattern)
        roots = [literal] if os.path.exists(literal) else sorted(glob.glob(wild, recursive=True))
        for root in map(os.path.normpath, roots):
            inside = f"{root}/".startswith(os.path.join(folder.workdir, ""))
            base = folder.workdir if inside else os.path.dirname(root)
            found.update({os.path.relpath(path, base): path for path in _files_under(root)})
        if not roots:
            missing.append(pattern)
    return found, missing


def _files_under(root: str) -> Iterator[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(root) for name in names)
    return filter(os.path.isfile, paths if os.path.isdir(root) else [root])


def staging_path(folder: JobFolder, name: str) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise StoreError(f"{name!r} is not a name for a fetched file.")
    path = f"{folder.file(_FETCHED)}/{name}"
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return path


def place(folder: JobFolder, name: str, mode: int) -> None:
    """Move a staged file to its destination. An item of a sweep keeps a copy: others may use its name."""
    source = staging_path(folder, name)
    partial = ""
    try:
        target = os.path.join(os.fsdecode(files.read_private(folder.file(_DESTINATION))), name)
        partial = f"{target}.{os.urandom(4).hex()}.part"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        (shutil.copyfile if folder.record.group else shutil.move)(source, partial)
        os.chmod(partial, mode & 0o755 | 0o600)
        os.replace(partial, target)
    except OSError as error:
        with contextlib.suppress(OSError):
            shutil.move(partial, source)
        note = f"nbexec: cannot put the fetched file {name} in place ({error.strerror}). It is at {source}.\n"
        files.append(folder.launch_log, os.fsencode(note))
