"""Cancels, holds and releases jobs, one or many at once."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nbexec.client import waiting
from nbexec.client.driver import Driver
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError
from nbexec.states import JobState

_CONFIRM_S = 15.0


def request_cancel(jobs: Iterable[JobHandle]) -> None:
    """This returns at once. A running job is "cancelling" until its processes are gone."""
    jobs = [job for job in jobs if not job.state.final]
    for job in reversed(jobs):  # from the back, so that none starts in the place of another
        with contextlib.suppress(FileNotFoundError):
            job.folder.request_cancel()
    with watcher.lock:
        for job in jobs:
            watcher.drive(job)
            if job.driver and not job.state.final:
                job.driver.stop(job)


def cancel(jobs: Sequence[JobHandle]) -> None:
    deadline = time.monotonic() + _CONFIRM_S
    request_cancel(jobs)
    if not waiting.block(jobs, _CONFIRM_S):
        # Its worker will still see the request. The caller must not be left with a maybe.
        unconfirmed = [job for job in jobs if not job.ended]
        for job in unconfirmed:
            job.folder.conclude(job.folder.scan().attempt, job.folder.cancellation())
        watcher.refresh(unconfirmed)
    for driver in _by_driver(jobs):
        driver.settle(deadline)


def hold(job: JobHandle) -> None:
    def started() -> bool:
        scan = job.folder.scan()
        return scan.started or scan.outcome is not None

    if not started():
        job.folder.set_held(True)
        if not started():
            # The folder's marker holds the job even if the backend does not.
            with contextlib.suppress(NbexecError, OSError):
                for driver in _by_driver([job]):
                    driver.set_held([job], True)
            watcher.refresh([job])
            if not started():
                return
        job.folder.set_held(False)
    watcher.refresh([job])
    raise NbexecError(f"{job.title} is {job.state}. Only a job that has not started can be held.")


def release(jobs: Iterable[JobHandle]) -> None:
    jobs = list(jobs)
    watcher.refresh(jobs)
    held = [job for job in jobs if job.state is JobState.HELD]
    for job in held:
        job.folder.set_held(False)
    for driver, its_jobs in _by_driver(held).items():
        try:
            driver.set_held(its_jobs, False)
        except BaseException:
            for job in its_jobs:  # so that its state is true, and a second release tries again
                job.folder.set_held(not job.folder.scan().started)
            watcher.refresh(its_jobs)
            raise
    for job in held:
        watcher.drive(job)


def _by_driver(jobs: Iterable[JobHandle]) -> dict[Driver, list[JobHandle]]:
    groups = defaultdict(list)
    for job in jobs:
        if job.driver:
            groups[job.driver].append(job)
    return groups
