"""Observes what a plain cell does to files while jobs are pending."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Collection

from nbexec.cells.kernel.file_order import FileUse
from nbexec.cells.kernel.name_table import NameTable
from nbexec.job_context.tracking.tracker import tracker
from nbexec.notebook.session import tell
from nbexec.observing import python_events
from nbexec.observing.ledger import Copies, Ledger
from nbexec.observing.python_events import Recorder
from nbexec.observing.uses import Use
from nbexec.store import current_store
from nbexec.store.trace import Trace

# Linux gives files their times by its coarse clock, which lags by a tick or more.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME


@functools.cache
def _hear_looks() -> None:
    with tracker.imports.absorbing([]):  # or the wrappers would go to jobs as the user's change to `os`
        python_events.wrap_looks()


class CellFiles:
    """Observes until `stop`. `named` are the files that the text reads, or None if no read counts."""

    def __init__(self, table: NameTable, title: str, named: Collection[str] | None) -> None:
        _hear_looks()
        self._table, self._title, self._named, self._time = table, title, named, table.time
        self._began = time.clock_gettime_ns(_FILE_CLOCK) / 1e9  # rounded as a file's time is
        store, is_for_host = current_store(), any(each.host for each in table.pending)
        copies = Copies(store.blobs, runs_beside=True, is_for_host=is_for_host)
        self._ledger = Ledger(os.getcwd(), store.root, copies=copies)
        self._recorder = Recorder(self._ledger)
        python_events.on_subprocess = self._note_command
        python_events.listen(__name__, self._note)

    def _note(self, use: Use, path: str, patterns: Collection[str]) -> None:
        if not threading.current_thread().name.startswith("nbexec"):
            self._recorder(use, path, patterns)

    def _note_command(self, words: list[str]) -> None:
        """Note a use of each file that a command names, since nothing tells what the program does."""
        for path in python_events.paths_in(words):
            if os.path.isdir(path):
                self._note(Use.LIST, path, ("*",))
            elif re.search(r"\w", os.path.basename(path)):
                self._note(Use.UPDATE, path, ())

    def stop(self) -> None:
        python_events.stop(__name__)
        python_events.on_subprocess = None
        self._ledger.own_all_changes()
        trace = self._ledger.report(0.0, is_final=True) or Trace()
        if self._named is None:
            trace.read, trace.looked_for, trace.listed = {}, {}, {}
        use = FileUse(
            self._title, self._time, self._ledger.root, trace, self._began, time.time(), self._named or ()
        )
        if self._table.pending:
            for warning in self._table.files.add(use):
                tell(warning)
