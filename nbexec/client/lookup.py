"""Finding jobs and sweeps in the store. Nothing here unpickles."""

from __future__ import annotations

from collections.abc import Iterable

from nbexec.client import describe
from nbexec.client.group import JobGroup, open_group
from nbexec.client.job import Job, open_job, parse_states
from nbexec.errors import StoreError, UnknownJob, suggest, warn
from nbexec.store import JobFolder, Store, current_store
from nbexec.store.records import JOB_ID


def _folders(store: Store, problems: list[str] | None = None) -> list[JobFolder]:
    return sorted(store.folders(problems), key=lambda folder: folder.record.created)


def everything(problems: list[str] | None = None) -> list[Job]:
    """All jobs, with those that hold pilots' allocations, oldest first."""
    return [open_job(folder) for folder in _folders(current_store(), problems)]


def jobs(state: str | Iterable[str] | None = None) -> list[Job]:
    """The store's jobs, oldest first, earlier kernels' too."""
    wanted = None if state is None else parse_states(state)
    problems: list[str] = []
    found = [job for job in everything(problems) if job._folder.record.kind != "pilot"]
    if problems:
        warn(f"Left out {len(problems)} job(s) that cannot be read. {problems[0]}")
    return [job for job in found if wanted is None or job.state in wanted]


def get_job(name_or_id: str) -> Job:
    """By id, name (this kernel's newest, else the store's), native id, or a unique start of an id."""
    found = find(name_or_id)
    if isinstance(found, JobGroup):
        raise UnknownJob(
            f"{name_or_id!r} is a sweep. Use get_group({name_or_id!r}), or name an item: '{found.name}[0]'."
        )
    return found


def get_group(name: str) -> JobGroup:
    """A sweep, by id, name (this kernel's newest, else the store's), or a unique start of an id."""
    found = find(name, sweeps_only=True)
    assert isinstance(found, JobGroup)
    return found


def find(name_or_id: str, *, sweeps_only: bool = False) -> Job | JobGroup:
    """The job or the sweep that a user means."""
    store, wanted = current_store(), str(name_or_id).strip()
    if not sweeps_only and JOB_ID.fullmatch(wanted) and store.check() and store.folder(wanted).exists():
        folder = store.folder(wanted)
        shares_limit = folder.record.limit_key and not folder.outcome()
        return _open(folder, _folders(store) if shares_limit else [])
    folders = _folders(store)
    swept = [(folder, folder.record.group) for folder in folders if folder.record.group]
    if any(group["id"] == wanted for _, group in swept):
        return group_among(wanted, folders)
    single = [] if sweeps_only else folders
    named: list[tuple[JobFolder, str | None]] = [(f, None) for f in single if f.record.name == wanted]
    named += [(folder, group["id"]) for folder, group in swept if group["name"] == wanted]
    if named:
        folder, group_id = max(
            named, key=lambda n: (n[0].record.client == store.client_id, n[0].record.created)
        )
        return group_among(group_id, folders) if group_id else _open(folder, folders)
    for folder in reversed(single):
        if describe.native_id(folder) == wanted:
            return _open(folder, folders)
    ids = set() if sweeps_only else set(store.ids())
    starts = sorted(i for i in ids | {group["id"] for _, group in swept} if wanted and i.startswith(wanted))
    if len(starts) == 1:
        return find(starts[0], sweeps_only=sweeps_only) if starts[0] != wanted else _missing(wanted)
    if starts:
        raise UnknownJob(
            f"{len(starts)} ids start with {wanted!r}: {', '.join(starts[:5])}. Give more of it."
        )
    names = [f.record.name for f in single if not f.record.group] + [group["name"] for _, group in swept]
    latest = ", ".join(map(repr, list(dict.fromkeys(reversed(names)))[:5]))
    hint = suggest(wanted, names, 3) or (f" The latest are: {latest}." if latest else " It has none.")
    hint += where_else(store)
    raise UnknownJob(f"No {'sweep' if sweeps_only else 'job'} {wanted!r} in the store {store.root}.{hint}")


def where_else(store: Store) -> str:
    return "" if store.check() else " Run this in the notebook's folder, or set NBEXEC_HOME."


def _missing(job_id: str) -> Job:
    raise StoreError(f"Job {job_id} is damaged: its folder has no record.")


def _open(folder: JobFolder, folders: list[JobFolder]) -> Job:
    """A limit can be kept only by a client that follows all the jobs under it."""
    if (key := folder.record.limit_key) and not folder.outcome():
        for other in folders:
            if other.record.limit_key == key:
                open_job(other)
    return open_job(folder)


def group_among(group_id: str, folders: list[JobFolder]) -> JobGroup:
    members = [(f, f.record.group) for f in folders if f.record.group and f.record.group["id"] == group_id]
    items = {group["index"]: folder for folder, group in members}  # a retry replaces the older job
    name, size = members[0][1]["name"], members[0][1]["size"]
    if len(items) < size:
        raise StoreError(
            f"Only {len(items)} of the {size} jobs of the sweep {name!r} are in the store. "
            f"Reach them one by one, as get_job('{name}[{min(items)}]')."
        )
    return open_group(group_id, name, [open_job(items[index]) for index in range(size)])
