"""Finds jobs and sweeps in the store, as the objects that users get."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from nbexec.client import search
from nbexec.client.group import JobGroup, open_group
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, job_for, open_job, parse_states
from nbexec.errors import UnknownJob, warn
from nbexec.store import current_store, job_kinds
from nbexec.store.job_kinds import JobKind


def as_seen(subject: Any) -> Any:
    """Return the pilot or the resident that a job carries, and anything else as it is."""
    kind = job_kinds.of(handle_of(subject).record) if isinstance(subject, Job) else None
    return kind.open(handle_of(subject).folder) if kind and kind.opener else subject


def everything(problems: list[str] | None = None) -> list[Job]:
    """Return the store's jobs, with those that carry pilots and residents."""
    folders = search.oldest_first(current_store(), problems)
    return [open_job(folder) for folder in folders if not job_kinds.of(folder.record).is_errand]


def jobs(state: str | Iterable[str] | None = None) -> list[Job]:
    """Return the store's jobs, oldest first, with those of earlier kernels."""
    wanted = None if state is None else parse_states(state)
    problems: list[str] = []
    found = [job for job in everything(problems) if not job_kinds.of(handle_of(job).record).is_service]
    if problems:
        warn(f"Left out {len(problems)} job(s) that cannot be read. {problems[0]}")
    return [job for job in found if wanted is None or job.state in wanted]


def services(is_wanted: Callable[[JobKind], bool], state: str | Iterable[str] | None) -> list[Any]:
    """Return the store's pilots or residents, oldest first."""
    wanted = None if state is None else parse_states(state)
    carriers = (each for each in search.oldest_first(current_store()) if is_wanted(job_kinds.of(each.record)))
    found = (job_kinds.of(folder.record).open(folder) for folder in carriers)
    return [each for each in found if wanted is None or each.state in wanted]


def get_job(name_or_id: str) -> Job:
    """Find a job by id, unique start of an id, native id, or name. Of one name, this kernel's newest wins."""
    found = find(name_or_id)
    if isinstance(found, JobGroup):
        raise UnknownJob(
            f"{name_or_id!r} is a sweep. Use get_group({name_or_id!r}), or name an item: '{found.name}[0]'."
        )
    return found


def get_group(name: str) -> JobGroup:
    """Find a sweep by id, unique start of an id, or name. Of one name, this kernel's newest wins."""
    found = find(name, sweeps_only=True)
    assert isinstance(found, JobGroup)
    return found


def find(name_or_id: str, *, sweeps_only: bool = False) -> Job | JobGroup:
    return job_or_group(search.find(name_or_id, sweeps_only=sweeps_only))


def job_or_group(found: search.Found) -> Job | JobGroup:
    handles, sweep = found
    return open_group(*sweep, [*map(job_for, handles)]) if sweep else job_for(handles[0])
