"""A `JobGroup` holds the jobs of a sweep."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from typing import Any, overload

from nbexec.client import control, submission, tables, waiting
from nbexec.client.handle import JobHandle, handle_of
from nbexec.client.job import Job, job_for, open_job, pickled, set_pinned
from nbexec.client.submission import resubmit
from nbexec.client.views import HasCard
from nbexec.configuration.options import Options
from nbexec.errors import warn
from nbexec.objects import descriptions
from nbexec.states import JobState
from nbexec.store import Store, gaps, job_kinds

_groups: weakref.WeakValueDictionary[str, JobGroup] = weakref.WeakValueDictionary()
_replacing = threading.RLock()


def open_group(group_id: str, name: str, jobs: Sequence[Job]) -> JobGroup:
    """Return this process's one JobGroup for a sweep, so that every holder sees a `retry_failed`."""
    group = _groups.setdefault(group_id, JobGroup(group_id, name))
    _put(group, jobs)
    return group


def _put(group: JobGroup, jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs that have taken the places of others."""
    fresh = [new for old, new in zip(group, jobs, strict=False) if old is not new]
    group._jobs[:] = jobs  # noqa: SLF001
    if fresh:
        for listener in list(group._retry_listeners):  # noqa: SLF001
            listener(fresh)
    return fresh


def catch_up(group: JobGroup) -> bool:
    """Take the jobs with which another process has replaced failed ones. Return whether there were any."""
    with _replacing:
        first = next((job for job in group if job.state is JobState.FAILED), None)
        if first is None or handle_of(first).folder.replacement() is None:
            return False
        return bool(_put(group, [*map(_latest, group)]))


def _latest(job: Job) -> Job:
    while job.state is JobState.FAILED and (newer := handle_of(job).folder.replacement()):
        job = open_job(newer)
    return job


def submit_group(
    tasks: Sequence[submission.Task], options: Options, limit_key: str | None = None
) -> JobGroup:
    group_id, name = Store.new_id(), options.name or (tasks[0].label if tasks else "sweep")
    handles = submission.submit(tasks, submission.prepare(options), limit_key or group_id, (group_id, name))
    return open_group(group_id, name, [*map(job_for, handles)])


def on_retry(group: JobGroup, listener: Callable[[list[Job]], object]) -> None:
    """Call `listener` with the new jobs of each `retry_failed`."""
    group._retry_listeners.append(listener)  # noqa: SLF001


class JobGroup(HasCard, Sequence[Job]):
    """A sweep is a sequence of jobs, one per item, in item order."""

    def __init__(self, group_id: str, name: str) -> None:
        self.id = group_id
        self.name = name
        self._jobs: list[Job] = []
        self._retry_listeners: list[Callable[[list[Job]], object]] = []

    @overload
    def __getitem__(self, index: int) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job]: ...
    def __getitem__(self, index: int | slice) -> Job | list[Job]:
        return self._jobs[index]

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until every job has ended or time is up, and return whether they all have."""
        catch_up(self)
        return waiting.block(handles_of(self), timeout)

    def results(self, timeout: float | None = None) -> list[Any]:
        """Wait for all, then return their values in item order, or raise the first item's error.

        With `keep_going`, None stands for each item that has failed.
        """
        if not self.wait(timeout):
            raise FutureTimeout(f"{self!r} has not ended.")
        folders = {job: handle_of(job).folder for job in self._jobs}
        for job, folder in folders.items():
            if not folder.lets_others_go:
                job.result()
        for warning in gaps.warnings(folders.values()):
            warn(warning)
        for folder in folders.values():
            if folder.is_gap:
                folder.mark_delivered()
        return [None if folder.is_gap else job.result() for job, folder in folders.items()]

    def counts(self) -> dict[JobState, int]:
        """Count the jobs in each state. A state that none is in reads as 0."""
        return _Counts(job.state for job in self._jobs)

    def cancel(self) -> None:
        control.cancel(handles_of(self))

    def stop(self) -> bool:
        """Stop the jobs that run, as `Job.stop` does, and cancel the others."""
        return control.stop(handles_of(self))

    def to_frame(self) -> Any:
        """Return a pandas frame of each item's parameters, scalar results, state and run time, as of now."""
        catch_up(self)
        return _frame_of(handles_of(self))

    def release(self) -> None:
        """Release the jobs that are held."""
        control.release(handles_of(self))

    def pin(self) -> None:
        """Have clean-up spare all of its jobs."""
        set_pinned([job.folder for job in handles_of(self)], True)

    def unpin(self) -> None:
        set_pinned([job.folder for job in handles_of(self)], False)

    def retry_failed(self, **options: Any) -> list[Job]:
        """Replace each failed job with a new one, say with more `mem`, and return the new jobs."""
        with _replacing:
            catch_up(self)
            failed = [job for job in self._jobs if job.state is JobState.FAILED]
            fresh = resubmit([*map(handle_of, failed)], options, in_place=True)
            instead = dict(zip(failed, map(job_for, fresh), strict=True))
            return _put(self, [instead.get(job, job) for job in self._jobs])

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in self.counts().items())
        return f"<JobGroup {self.name!r} {self.id}: {counts or 'empty'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        pickled.count = getattr(pickled, "count", 0) + 1
        return open_group, (self.id, self.name, self._jobs)


class _Counts(Counter[JobState]):
    def __repr__(self) -> str:
        return repr({state.value: count for state, count in self.items()})


def jobs_of(target: Job | JobGroup) -> Sequence[Job]:
    return target if isinstance(target, JobGroup) else [target]


def handles_of(target: Any) -> list[JobHandle]:
    """Return the handles of a job, a sweep or a pilot."""
    return [*map(handle_of, jobs_of(target))]


# A sweep as a table, with a row for each item


def _frame_of(jobs: Sequence[JobHandle]) -> Any:
    tables.pandas("to_frame() needs pandas. Install it, or use results().")
    parameters = job_kinds.of(jobs[0].record).load_items([job.folder for job in jobs]) if jobs else []
    results = [_results(job) if job.state is JobState.DONE else {} for job in jobs]
    own: dict[str, list[Any]] = {
        "state": [job.state.value for job in jobs],
        "run_time": [tables.run_time(job.outcome) for job in jobs],
    }
    return tables.frame(tables.columns(parameters, results, own) | own).rename_axis("item")


def _results(job: JobHandle) -> dict[str, Any]:
    named = descriptions.named_results(job_kinds.of(job.record).load_result(job.folder, {}))
    found = descriptions.flattened(named, Mapping)
    return {name: value for name, value in found if isinstance(value, descriptions.SCALARS)}
