"""Tells which notebook this process runs, and reads the cells of a notebook's file."""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import NamedTuple


class Notebook(NamedTuple):
    """What a notebook's jobs are filed under. A job's record has both, as `meta.notebook` and `meta.run`."""

    path: str  # absolute. Where no front end names a notebook, it is the folder of the kernel or script
    run: str = ""  # under `nbexec run`: the digest of the parameters

    @property
    def folder(self) -> str:
        return self.path if os.path.isdir(self.path) else os.path.dirname(self.path)


def this_notebook() -> Notebook:
    """Return the notebook of this kernel, as VS Code, Jupyter or `nbexec run` names it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (path := shell.user_ns.get("__vsc_ipynb_file__")):
        vars(shell)["_nbexec_notebook"] = path  # `%reset` takes it from the namespace
    path = getattr(shell, "_nbexec_notebook", None) or os.environ.get("JPY_SESSION_NAME") or ""
    start = getattr(shell, "starting_dir", None) or _first_folder()
    return Notebook(_absolute(str(path), str(start)), os.environ.get("NBEXEC_RUN", ""))


@functools.cache
def _first_folder() -> str:
    return os.getcwd()


@functools.cache
def _absolute(path: str, start: str) -> str:
    """Resolve the links to its folder. A relative path begins at the server's root, not at the kernel's."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder if os.path.isabs(folder) else start), name).rstrip("/") or "/"


class SavedCell(NamedTuple):
    id: str  # empty before nbformat 4.5
    source: str


def saved_cells(path: str) -> list[SavedCell]:
    """Return the code cells of a notebook's file, or none if it cannot be read as one."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            cells = [each for each in json.load(file)["cells"] if each["cell_type"] == "code"]
        return [SavedCell(str(each.get("id", "")), "".join(each["source"])) for each in cells]
    except (OSError, ValueError, KeyError, TypeError):
        return []
