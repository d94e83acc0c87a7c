"""Brings the files that jobs have left on another machine, when a cell here needs them."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Collection

from nbexec.cells.analysis import named_files, outside_use
from nbexec.cells.analysis.facts import CellFacts
from nbexec.cells.kernel.name_table import NameTable
from nbexec.client import downloads
from nbexec.observing import python_events
from nbexec.observing.uses import NEED_CONTENT, Use
from nbexec.store import current_store
from nbexec.store.sync import left
from nbexec.store.sync.left import LeftFile


def bring_files(table: NameTable, facts: CellFacts) -> None:
    """Bring the files that a plain cell names. Call `stop_watching` after it.

    In between, opening a file that was left brings it, also if the text did not show that.
    """
    store = current_store()
    if not (listed := left.listed(store)):
        return
    reach = table.reach().add_names(facts.words)
    found = outside_use.read(facts, table.namespace, reach)
    named = named_files.of_cell(found, reach, map(table.namespace.get, reach.names), facts.strings)
    downloads.files([*left.among(store, named.reads | named.words).values()])
    python_events.listen(__name__, functools.partial(_bring_if_used, listed, os.getpid()))


def stop_watching() -> None:
    python_events.stop(__name__)


def _bring_if_used(listed: dict[str, LeftFile], pid: int, use: Use, path: str, _: Collection[str]) -> None:
    is_ours = threading.current_thread().name.startswith("nbexec") or os.getpid() != pid
    if use in NEED_CONTENT and not is_ours and (file := listed.get(path)) and left.is_current(file):
        downloads.files([file])
