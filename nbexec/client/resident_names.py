"""Finds the resident that a name means here. Each notebook has its own under any one name.

A resident that starts in another's place continues that one's line, and only the last of a line counts.
"""

from __future__ import annotations

from nbexec.store import JobFolder, Store, files
from nbexec.store.notebooks import this_notebook
from nbexec.store.resident_files import ResidentFiles

_NOTEBOOK = "notebook"


def line_of(carrier: JobFolder) -> str:
    """Return the id of its line. Those that an older nbexec started all share one."""
    return carrier.record.meta.line


def last_of_each_line(store: Store, name: str) -> list[JobFolder]:
    """List the last resident of each line, newest first, but none that serves a copy's original."""
    found: dict[str, JobFolder] = {}
    for folder in map(store.folder, store.index.find(f"resident:{name}")):
        if folder.exists() and (folder.record.origin == store.origin or folder.outcome()):
            found.setdefault(line_of(folder), folder)
    return list(found.values())


def is_of_this_notebook(carrier: JobFolder) -> bool:
    return files.read_text(carrier.file(_NOTEBOOK)) in ("", _as_stored(this_notebook().path))


def _as_stored(path: str) -> str:
    return files.encode(path).decode()


def is_mine(carrier: JobFolder) -> bool:
    return ResidentFiles(carrier).owner() == carrier.store.client_id


def is_in_use(carrier: JobFolder) -> bool:
    """Tell whether another kernel or script, which is still alive, has it or its save."""
    owner = ResidentFiles(carrier).owner()
    return owner not in ("", carrier.store.client_id) and carrier.store.client_alive(owner)


def make_mine(carrier: JobFolder) -> None:
    """Make it this process's and this notebook's."""
    if not is_mine(carrier):
        carrier.store.clients.announce()
        files.publish(carrier.file(_NOTEBOOK), [_as_stored(this_notebook().path).encode()])
        ResidentFiles(carrier).set_owner(carrier.store.client_id)


def own(store: Store, name: str) -> JobFolder | None:
    """Return this process's resident, or else one that an earlier kernel of this notebook has left.

    Failing that, it is a living one that another kernel of this notebook is using.
    """
    lasts = last_of_each_line(store, name)
    alike = [each for each in lasts if is_of_this_notebook(each)]
    left = [each for each in alike if not is_in_use(each)]
    return next(iter([*filter(is_mine, lasts), *left, *(each for each in alike if not each.outcome())]), None)


def meant(store: Store, name: str) -> JobFolder | None:
    """Return the one to show or to cancel: this notebook's, or else any that is alive, or else the newest."""
    if found := own(store, name):
        return found
    return min(last_of_each_line(store, name), key=lambda each: bool(each.outcome()), default=None)
