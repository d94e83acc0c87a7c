"""Cancels, stops, holds and releases jobs, one or many at once."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from nbexec.client import runs, waiting
from nbexec.client.handle import Driver, JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import NbexecError, StoreError
from nbexec.states import JobState
from nbexec.store import files, job_kinds, requests
from nbexec.store.attempt_files import STOPPED
from nbexec.store.resident_files import ResidentFiles
from nbexec.store.sync import replicas

_CONFIRM_S = 15.0
_STOP_S = 5.0
WITH_ITS_RUN = "the run of its notebook has ended"


def request_cancel(jobs: Iterable[JobHandle], reason: str = "") -> None:
    """Ask for their end, and return at once. A job is "cancelling" until its processes are gone."""
    jobs = [job for job in jobs if not job.state.final]
    _request_cancel(jobs, reason)
    _request_cancel(started_by(jobs), WITH_ITS_RUN)


def started_by(jobs: Iterable[JobHandle]) -> list[JobHandle]:
    """Return the unfinished jobs of the notebooks that are among these."""
    return [*map(watcher.follow, runs.unfinished_jobs_of(job.folder for job in jobs))]


def _request_cancel(jobs: Sequence[JobHandle], reason: str) -> None:
    for job in reversed(jobs):  # from the back, so that none starts in the place of another
        try:
            job.folder.request_cancel(reason)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                raise files.unwritable(job.folder.path, error) from None
    with watcher.lock:
        for job, driver in _driven(jobs):
            if not _saves_first(job):
                driver.stop(job)
            elif job.record.replica.host:
                driver.tell(job)


def _saves_first(job: JobHandle) -> bool:
    """Tell whether it is a resident, which finds the request itself. A scheduler leaves no time to save."""
    return job_kinds.of(job.record).keeps_variables and job.folder.scan().started


def _driven(jobs: Iterable[JobHandle]) -> Iterator[tuple[JobHandle, Driver]]:
    """Yield each unfinished job with its driver. The caller holds the watcher's lock."""
    for job in jobs:
        watcher.drive(job)
        if job.driver and not job.state.final:
            yield job, job.driver


def _has_refused(resident: JobHandle) -> bool:
    scan = resident.folder.scan()
    return not (resident.ended or scan.outcome or scan.empty or scan.cancelling or scan.stop_asked)


def cancel(jobs: Sequence[JobHandle], *, force: bool = False) -> None:
    """End them. Without `force`, a resident that cannot save its variables stays, and this raises."""
    deadline = time.monotonic() + _CONFIRM_S
    for job in jobs:
        if force and not job.state.final and job_kinds.of(job.record).keeps_variables:
            ResidentFiles(job.folder).force()
    request_cancel(jobs)
    residents = [job for job in jobs if _saves_first(job)]
    waiting.block(residents, None, _has_refused)
    for job in filter(_has_refused, residents):
        watcher.refresh([job])
        said = requests.read_notice(job.folder, 1).text or "it stays, since it cannot save its variables."
        raise StoreError(f"The resident {job.record.name!r} was not released: {said}")
    if not waiting.block(jobs, _CONFIRM_S):
        # Its worker will still see the request. The caller must not be left with a maybe.
        unconfirmed = [job for job in jobs if not (job.ended or job.ends_only_there)]
        for job in unconfirmed:
            try:
                job.folder.conclude(job.folder.scan().attempt, job.folder.cancellation())
            except OSError as error:
                why = files.unwritable(job.folder.path, error)
                raise StoreError(
                    f"{job.title} has been told to end, but that cannot be recorded. {why}"
                ) from None
        watcher.refresh(unconfirmed)
    if started := started_by(jobs):  # a notebook may have submitted one more before it ended
        _request_cancel(started, WITH_ITS_RUN)
        cancel(started)
    for driver in _by_driver(jobs):
        driver.settle(deadline)


def check_reachable(job: JobHandle, verb: str) -> None:
    """Refuse a request that a job which has started would never see."""
    if job_kinds.of(job.record).is_service:
        why = f"it is a {job.record.kind}. Name one of its jobs, or cancel it"
    elif requests.is_reachable(job.folder, job.folder.scan().attempt) is False:
        why = "it was sent by file transfer, so its node does not see its folder. It can only be cancelled"
    else:
        return
    raise NbexecError(f"Cannot {verb} job {job.record.name!r} ({job.id}): {why}.")


def request_stop(jobs: Iterable[JobHandle], *, times: int = 1) -> None:
    """Ask for a stop, and return at once. It cancels a job that has not started, and forces a resident."""
    jobs = [job for job in jobs if not job.state.final]
    scans = {job: job.folder.scan() for job in jobs}
    for job in jobs:
        kind = job_kinds.of(job.record)
        if not (scans[job].outcome or kind.keeps_variables) and (scans[job].started or kind.is_service):
            check_reachable(job, "stop")
    # Behind `host`, a job may have started unseen. Only the agent there can tell.
    unsure = {job for job in jobs if job.record.replica.host and replicas.sent_to(job.folder)}
    for job in reversed(jobs):
        with contextlib.suppress(FileNotFoundError):
            requests.request_stop(job.folder, times)
    # A worker starts first and looks for a stop second, so one that starts from now on runs no code.
    request_cancel([job for job in jobs if job not in unsure and not job.folder.scan().started], STOPPED)
    tell(jobs)


def tell(jobs: Iterable[JobHandle]) -> None:
    with watcher.lock:
        for job, driver in _driven(jobs):
            driver.tell(job)


def stop(jobs: Sequence[JobHandle]) -> bool:
    """Return whether they have all ended, after a few seconds at most."""
    for job in jobs:
        if job_kinds.of(job.record).keeps_variables and not job.folder.outcome():
            check_reachable(job, "stop")
    request_stop(jobs)
    has_ended = waiting.block(jobs, _STOP_S)
    for driver in _by_driver(jobs):
        driver.settle(time.monotonic() + _STOP_S)
    return has_ended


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


def waive(job: JobHandle, upstream_ids: Iterable[str]) -> None:
    """Let a job start without some of those that it waits for. If that comes too late, it waits as before."""
    record, folder = job.record, job.folder
    new = set(record.after).intersection(upstream_ids) - folder.waived()
    ships_to_shared_folder = record.cwd and record.meta.files.count  # where the others may have theirs
    if not new or ships_to_shared_folder or job.state.final or folder.scan().started:
        return
    with contextlib.suppress(OSError):
        folder.waive(new)
        if job.driver and job.driven and any(each.id in new for each in list(job.upstream)):
            job.driver.pass_on_waiver(job)
    watcher.refresh([job])


def _by_driver(jobs: Iterable[JobHandle]) -> dict[Driver, list[JobHandle]]:
    groups = defaultdict(list)
    for job in jobs:
        if job.driver:
            groups[job.driver].append(job)
    return groups
