"""Brings the results and the files that jobs have left on another machine, when a cell here needs them."""

from __future__ import annotations

import ast
import functools
import os
import threading
from collections.abc import Collection

from nbexec.cells.analysis import ipython_syntax, named_files, outside_use
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.submissions import Submission
from nbexec.client import downloads
from nbexec.observing import python_events
from nbexec.observing.uses import NEED_CONTENT, Use
from nbexec.serialization.kinds import quoted
from nbexec.store import JobFolder, current_store
from nbexec.store.sync import left
from nbexec.store.sync.left import LeftFile


def results_for(submission: Submission) -> list[JobFolder]:
    """Return the jobs whose values must come before this one, which has ended, can be merged."""
    own = list(submission.folders())
    if submission.is_detached:  # its result is rebuilt from those that it read
        return [*map(own[0].store.folder, own[0].record.needs), *own]
    return own if submission.is_remainder or not stands_alone(submission) else []


def stands_alone(submission: Submission) -> bool:
    """Tell whether its job has kept apart all that is large, or that builds on a remainder."""
    outcomes = (folder.outcome() for folder in submission.folders())
    is_whole = submission.is_remainder or submission.is_detached
    return not is_whole and all(not (each and each.result) or "later" in each.notes for each in outcomes)


def awaited(submission: Submission) -> list[Submission]:
    """Return the submissions that must be merged before this one."""
    return [each for each in submission.upstream if not (each.is_remainder and stands_alone(submission))]


def is_here(submission: Submission) -> bool:
    is_remote = submission.is_detached or submission.host
    return not (is_remote and any(map(left.values_of, results_for(submission))))


def bring(submission: Submission, name: str = "") -> list[Submission]:
    """Download all that it needs, and return the submissions that can be merged now."""
    chain = [submission]
    for each in chain:  # grows as it goes
        chain += [earlier for earlier in awaited(each) if earlier not in chain]
    folders = [folder for each in reversed(chain) if not is_here(each) for folder in results_for(each)]
    downloads.values(folders, quoted([name]) if name else "")
    return chain[::-1]


def bring_files(table: NameTable, tree: ast.Module, source: str) -> None:
    """Call it before a plain cell, and `stop_watching` after.

    In between, opening a file that was left brings it, also if the text did not show that.
    """
    store = current_store()
    if not (listed := left.listed(store)):
        return
    reach = table.reach().add_names(ipython_syntax.WORD.findall(source))
    found = outside_use.read(tree, table.namespace, reach)
    named = named_files.of_cell(found, reach, map(table.namespace.get, reach.names), source)
    downloads.files([*left.among(store, named.reads | named.words).values()])
    python_events.listen(__name__, functools.partial(_bring_if_used, listed, os.getpid()))


def stop_watching() -> None:
    python_events.stop(__name__)


def _bring_if_used(listed: dict[str, LeftFile], pid: int, use: Use, path: str, _: Collection[str]) -> None:
    is_ours = threading.current_thread().name.startswith("nbexec") or os.getpid() != pid
    if use in NEED_CONTENT and not is_ours and (file := listed.get(path)) and left.is_current(file):
        downloads.files([file])
