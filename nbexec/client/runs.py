"""Relates a notebook that runs as a job, under `nbexec run`, to the jobs that its cells start."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable

from nbexec.configuration.options import Options
from nbexec.store import JobFolder, Store, job_kinds

#: In a run behind `host`, it has the alias by which the notebook knows this very machine.
HOST_VARIABLE = "NBEXEC_RUN_HOST"
INSTALL = "install the extra `run`: pip install 'PATH[run]', with nbexec's folder or git URL for PATH."


def without_own_host(options: Options) -> Options:
    """Return options that need no link, if they name the machine on which this notebook runs."""
    if not options.host or options.host != os.environ.get(HOST_VARIABLE):
        return options
    workdir = options.workdir and os.path.join(os.path.expanduser("~"), os.path.expanduser(options.workdir))
    if workdir:  # as behind `host`
        os.makedirs(workdir, exist_ok=True)
    given = options.given - {"host", "sync"}
    return dataclasses.replace(options, host=None, sync=False, workdir=workdir, given=given)


def of_notebook(store: Store, path: str) -> list[JobFolder]:
    """Return the runs of a notebook."""
    found = (each for each in store.folders() if job_kinds.of(each.record).owns_its_jobs)
    return [each for each in found if each.record.meta.notebook == path]


def unfinished_jobs_of(jobs: Iterable[JobFolder]) -> list[JobFolder]:
    """Return, oldest first, what the runs among these jobs have started, directly or through other jobs."""
    runs = [job for job in jobs if job_kinds.of(job.record).owns_its_jobs]
    found: list[JobFolder] = []
    for store in {run.store for run in runs}:
        children = defaultdict(list)
        for folder in store.folders():
            children[folder.record.parent].append(folder)
        family = [each for run in runs for each in children.pop(run.id, ())]
        for folder in family:  # grows as it goes
            family += children.pop(folder.id, ())
        found += (folder for folder in family if not folder.outcome())
    return sorted(found, key=lambda folder: folder.record.created)
