"""Shows this host the files that jobs have written on others, where a shared disk's cache would hide them."""

from __future__ import annotations

import contextlib
import itertools
import os
import time

from nbexec.errors import StoreError
from nbexec.store import files
from nbexec.store import trace as traces
from nbexec.store.folder import JobFolder
from nbexec.store.records import Outcome
from nbexec.system import processes

_LONGEST_CACHE_S = 600.0  # NFS's default is a minute
_MOST_FILES = 2000  # of one job, to ask about by name. On NFS, it is enough to ask about their folders


def written_by(job: JobFolder, outcome: Outcome | None) -> None:
    """Reveal what a job that has just ended wrote, made or removed."""
    with contextlib.suppress(StoreError, OSError):
        if not (outcome and outcome.started) or job.record.replica.home:  # those are placed from here
            return
        is_elsewhere = outcome.host != processes.HOST or job.record.options.get("nodes", 1) > 1
        if is_elsewhere and (trace := traces.of(job)):
            _reveal([traces.absolute(path, job.workdir) for path in trace.written])


def written_before(job: JobFolder) -> None:
    """Do so for the jobs that this one has waited for, and for those that they have waited for."""
    waiting, seen = list(job.record.after), set(job.record.after)
    for upstream in map(job.store.folder, waiting):
        with contextlib.suppress(StoreError, OSError):
            if (outcome := upstream.outcome()) and time.time() - outcome.ended < _LONGEST_CACHE_S:
                written_by(upstream, outcome)
                waiting += [each for each in upstream.record.after if each not in seen]
                seen.update(upstream.record.after)


def _reveal(paths: list[str]) -> None:
    folders: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    for path in itertools.chain(sorted(folders), paths[:_MOST_FILES]):  # a folder before what is in it
        files.refresh(path)
