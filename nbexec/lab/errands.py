"""What a job needs of a client, which the server is not. The page has a kernel run it.

Only a client brings news from behind `host`, asks a scheduler, or takes a job out of a queue.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbexec.client import control, waiting
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.lab.stores import is_native
from nbexec.store import open_store

_SETTLE_S = 60.0
_STOP_S = 15.0  # for the link to come up, and the news of a stop to come back


def _code(function: str, jobs: Sequence[JobHandle]) -> str | None:
    """Return a line that leaves no name in the kernel. A copied store's jobs are left to the user."""
    ids = [job.id for job in jobs if is_native(job.folder)]
    module = f"__import__('importlib').import_module({__name__!r})"
    return f"{module}.{function}({jobs[0].folder.store.root!r}, {ids!r})" if ids else None


def to_follow(jobs: Sequence[JobHandle]) -> str | None:
    """Return the code that follows those of these jobs whose folders alone may never tell of their end."""
    unfinished = (job for job in jobs if not job.state.final)
    away = [
        j for j in unfinished if j.record.replica.host or j.record.backend != "local" or j.worker_is_dead()
    ]
    return _code("follow", away)


def to_deliver(jobs: Sequence[JobHandle]) -> str | None:
    """Return the code that takes a request to those of these jobs that do not watch their folders."""
    unfinished = (job for job in jobs if not job.state.final)
    deaf = [j for j in unfinished if j.record.replica.host or not j.scan.started or j.worker_is_dead()]
    return _code("deliver", deaf)


def follow(root: str, ids: Sequence[str]) -> list[JobHandle]:
    store = open_store(root)
    return [watcher.follow(store.folder(job_id)) for job_id in ids] if store.check() else []


def deliver(root: str, ids: Sequence[str]) -> None:
    jobs = follow(root, ids)
    control.cancel([job for job in jobs if job.folder.scan().cancelling])
    control.tell(jobs)
    watcher.settle(_SETTLE_S)
    waiting.block(jobs, _STOP_S)
