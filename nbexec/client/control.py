"""Cancel, hold and release, for one job or many at once."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from nbexec.client import describe, waiting
from nbexec.client.driver import Courier
from nbexec.client.handle import Tracked
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.states import JobState

if TYPE_CHECKING:
    from nbexec.client.job import Job

_CONFIRM_S = 15.0


def request_cancel(jobs: Iterable[Tracked]) -> None:
    """Returns at once. A running job is "cancelling" until its processes are gone."""
    jobs = [job for job in jobs if not job.state.final]
    for job in reversed(jobs):  # from the back, so that none starts in the place of another
        with contextlib.suppress(FileNotFoundError):
            job.folder.request_cancel()
    with watcher.lock:
        for job in jobs:
            watcher.drive(job)
            if job.courier and not job.state.final:
                job.courier.stop(job)


def cancel(jobs: Sequence[Job]) -> None:
    deadline = time.monotonic() + _CONFIRM_S
    request_cancel(job._tracked for job in jobs)
    if not waiting.block(jobs, lambda job: job.done(), _CONFIRM_S):
        # Its worker will still see the request. The caller must not be left with a maybe.
        unconfirmed = [job._tracked for job in jobs if not job.done()]
        for job in unconfirmed:
            job.folder.conclude(job.folder.scan().attempt, job.folder.cancellation())
        watcher.refresh(unconfirmed)
    for courier in _by_courier(job._tracked for job in jobs):
        courier.settle(deadline)


def hold(job: Tracked) -> None:
    def started() -> bool:
        scan = job.folder.scan()
        return scan.started or scan.outcome is not None

    if not started():
        job.folder.set_held(True)
        if not started():
            # The folder's marker holds the job even if the backend does not.
            with contextlib.suppress(NbexecError, OSError):
                for courier in _by_courier([job]):
                    courier.set_held([job], True)
            watcher.refresh([job])
            if not started():
                return
        job.folder.set_held(False)
    watcher.refresh([job])
    raise NbexecError(
        f"{describe.title(job.folder)} is {job.state}. Only a job that has not started can be held."
    )


def release(jobs: Iterable[Tracked]) -> None:
    """Jobs that are not held are left alone."""
    jobs = list(jobs)
    watcher.refresh(jobs)
    held = [job for job in jobs if job.state is JobState.HELD]
    for job in held:
        job.folder.set_held(False)
    for courier, its_jobs in _by_courier(held).items():
        try:
            courier.set_held(its_jobs, False)
        except BaseException:
            for job in its_jobs:  # so that its state is true, and a second release tries again
                job.folder.set_held(not job.folder.scan().started)
            watcher.refresh(its_jobs)
            raise
    for job in held:
        watcher.drive(job)


def _by_courier(jobs: Iterable[Tracked]) -> dict[Courier, list[Tracked]]:
    groups = defaultdict(list)
    for job in jobs:
        if job.courier:
            groups[job.courier].append(job)
    return groups
