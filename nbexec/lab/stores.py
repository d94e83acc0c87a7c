"""Says which stores the server may read: those under its root, and those that a kernel has named."""

from __future__ import annotations

import os
from collections.abc import Iterator

from nbexec.errors import NbexecError, StoreError
from nbexec.store import JobFolder, Store, open_store
from nbexec.store.pages import Runtime
from nbexec.system.mounts import is_under


def is_within_store(folder: JobFolder) -> bool:
    """Tell whether no link leads from the job's folder out of its store."""
    return os.path.realpath(folder.path) == folder.path


def is_native(folder: JobFolder) -> bool:
    """Tell whether the job was submitted to this very store. Anyone may have written a copied one."""
    return folder.record.origin == folder.store.origin


class Stores:
    def __init__(self, root: str, runtime: Runtime) -> None:
        self._root, self._runtime = os.path.realpath(root), runtime

    def on_disk(self, path: str) -> str:
        """Turn a page's path into an absolute one, with the links resolved."""
        joined = os.path.normpath(os.path.join(self._root, path.lstrip("/")))
        if not is_under(joined, self._root) or "\0" in joined:
            raise NbexecError(f"{path!r} is outside the server's root.")
        return os.path.realpath(joined)

    def on_page(self, path: str) -> str | None:
        """Turn an absolute path into the page's, if it is under the root."""
        is_served = os.path.isabs(path) and is_under(os.path.normpath(path), self._root)
        return os.path.relpath(path, self._root) if is_served else None

    def of_folder(self, folder: str, problems: list[str] | None = None) -> list[Store]:
        """Return the stores of the notebooks in a folder, which is given as the page names it."""
        folder = self.on_disk(folder)
        named = self._runtime.stores()
        roots = [root for its_folder, root in named if its_folder == folder]
        beside = os.path.realpath(f"{folder}/.nbexec")
        if is_under(beside, self._root) or any(root == beside for _, root in named):
            roots.append(beside)
        if home := os.environ.get("NBEXEC_HOME"):  # its kernels inherit this
            roots.append(os.path.join(folder, os.path.expanduser(home)))
        return _existing(roots, [] if problems is None else problems)

    def and_others(self, likeliest: list[Store]) -> Iterator[Store]:
        """Yield these, and then all that kernels have named, since a notebook may have been moved."""
        yield from likeliest
        for root in dict.fromkeys(root for _, root in self._runtime.stores()):
            yield from (store for store in _existing([root], []) if store not in likeliest)


def _existing(roots: list[str], problems: list[str]) -> list[Store]:
    found = []
    for store in dict.fromkeys(open_store(root) for root in roots if os.path.isdir(root)):
        try:
            if store.check():
                found.append(store)
        except (StoreError, OSError) as error:
            problems.append(str(error))
    return found
