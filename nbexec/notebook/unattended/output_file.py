"""Keeps the notebook that a run writes up to date, and whole at every moment."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time

import nbformat
from nbformat import NotebookNode
from papermill.engines import NotebookExecutionManager

from nbexec.system import user_files

_SOONEST_S = 0.3
_SHARE = 0.05  # of the time that may go into writing


class OutputFile(NotebookExecutionManager):
    """papermill notes each cell's state here. It would write the file in place, and twice for each cell."""

    def __init__(self, notebook: NotebookNode, path: str) -> None:
        super().__init__(notebook, progress_bar=False, autosave_cell_every=0)
        self.path = path
        self.hidden: NotebookNode | None = None  # a cell of ours, which is left out
        self._is_behind = self._has_warned = False
        self._next = 0.0

    def save(self, **_: object) -> None:
        """Note that the notebook has changed."""
        self._is_behind = True

    def catch_up(self) -> None:
        """Write it if that is due. A disk that is full for a while must not end the run."""
        if not self._is_behind or (began := time.monotonic()) < self._next:
            return
        try:
            self.write(self.path)
        except OSError as error:
            if not self._has_warned:
                print(f"nbexec: cannot write {self.path} for now: {error.strerror}.", file=sys.stderr)
            self._has_warned = True
        self._next = began + max(_SOONEST_S, (time.monotonic() - began) / _SHARE)

    def write(self, path: str) -> None:
        shown = NotebookNode(self.nb, cells=[cell for cell in self.nb.cells if cell is not self.hidden])
        text = nbformat.v4.writes(shown) + "\n"
        os.makedirs(os.path.dirname(path := os.path.realpath(path)), exist_ok=True)
        with user_files.replacing(path) as partial, open(partial, "wb") as file:
            with contextlib.suppress(FileNotFoundError):
                if os.stat(path).st_mode & 0o400:  # else it only stands for a file on another machine
                    shutil.copymode(path, partial)
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        self._is_behind = False
