"""Finds the jobs that a name or an id means. Nothing here unpickles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from nbexec.client import resident_names, views
from nbexec.client.handle import JobHandle
from nbexec.client.watcher import watcher
from nbexec.errors import StoreError, UnknownJob, suggest
from nbexec.store import JobFolder, JobRecord, Store, current_store, job_kinds
from nbexec.store.records import JOB_ID

S = TypeVar("S", bound=views.OfOneJob)


class Found(NamedTuple):
    jobs: list[JobHandle]
    sweep: tuple[str, str] | None = None  # its id and name


def listed_id(record: JobRecord) -> str:
    """Users see the items of a sweep under the sweep's id and name."""
    return record.group["id"] if record.group else record.id


def listed_name(record: JobRecord) -> str:
    return record.group["name"] if record.group else record.name


def oldest_first(store: Store, problems: list[str] | None = None) -> list[JobFolder]:
    return sorted(store.folders(problems), key=lambda folder: folder.record.created)


def find(name_or_id: str, *, sweeps_only: bool = False) -> Found:
    store, wanted = current_store(), str(name_or_id).strip()
    if not sweeps_only and JOB_ID.fullmatch(wanted) and store.check() and store.folder(wanted).exists():
        folder = store.folder(wanted)
        shares_limit = folder.record.limit_key and not folder.outcome()
        return _open(folder, oldest_first(store) if shares_limit else [])
    folders = oldest_first(store)
    swept = [(folder, folder.record.group) for folder in folders if folder.record.group]
    if any(group["id"] == wanted for _, group in swept):
        return group_among(wanted, folders)
    single = [] if sweeps_only else folders
    named: list[tuple[JobFolder, str | None]] = [(f, None) for f in single if f.record.name == wanted]
    named += [(folder, group["id"]) for folder, group in swept if group["name"] == wanted]
    if named:
        own = [pair for pair in named if pair[0].record.client == store.client_id]
        folder, group_id = max(own or named, key=lambda pair: pair[0].record.created)
        if job_kinds.of(folder.record).keeps_variables:
            folder = resident_names.meant(store, wanted) or folder
        return group_among(group_id, folders) if group_id else _open(folder, folders)
    for folder in reversed(single):
        if views.native_id_of(folder) == wanted:
            return _open(folder, folders)
    ids = set() if sweeps_only else set(store.ids())
    starts = sorted(i for i in ids | {group["id"] for _, group in swept} if wanted and i.startswith(wanted))
    if starts == [wanted]:
        raise StoreError(f"Job {wanted} is damaged: its folder has no record.")
    if len(starts) == 1:
        return find(starts[0], sweeps_only=sweeps_only)
    if starts:
        raise UnknownJob(
            f"{len(starts)} ids start with {wanted!r}: {', '.join(starts[:5])}. Give more of it."
        )
    names = [f.record.name for f in single if not (f.record.group or job_kinds.of(f.record).is_errand)] + [
        group["name"] for _, group in swept
    ]
    latest = ", ".join(map(repr, list(dict.fromkeys(reversed(names)))[:5]))
    hint = suggest(wanted, names, 3) or (f" The latest are: {latest}." if latest else " It has none.")
    hint += where_else(store)
    raise UnknownJob(f"No {'sweep' if sweeps_only else 'job'} {wanted!r} in the store {store.root}.{hint}")


def where_else(store: Store) -> str:
    return "" if store.check() else " Run this in the notebook's folder, or set NBEXEC_HOME."


def _open(folder: JobFolder, folders: list[JobFolder]) -> Found:
    """Follow a job, and all others under its limit, since only then can a client keep that."""
    if (key := folder.record.limit_key) and not folder.outcome():
        for other in folders:
            if other.record.limit_key == key:
                watcher.follow(other)
    return Found([watcher.follow(folder)])


def group_among(group_id: str, folders: list[JobFolder]) -> Found:
    members = [(f, f.record.group) for f in folders if f.record.group and f.record.group["id"] == group_id]
    items = {group["index"]: folder for folder, group in members}  # a retry replaces the older job
    name, size = members[0][1]["name"], members[0][1]["size"]
    if len(items) < size:
        raise StoreError(
            f"Only {len(items)} of the {size} jobs of the sweep {name!r} are in the store. "
            f"Reach them one by one, as get_job('{name}[{min(items)}]')."
        )
    return Found([watcher.follow(items[index]) for index in range(size)], (group_id, name))


def among_services(name: str, oldest_first: Sequence[S], what: str) -> S:
    """Find a pilot or a resident by id, name (the newest), native id, or a unique start of an id."""
    wanted, known = str(name).strip(), oldest_first[::-1]
    exact = (each for key in ("id", "name", "native_id") for each in known if getattr(each, key) == wanted)
    starting = [each for each in known if wanted and each.id.startswith(wanted)]
    if found := next(exact, starting[0] if len(starting) == 1 else None):
        return found
    names = list(dict.fromkeys(each.name for each in known))
    hint = suggest(wanted, names) or (
        f" It has: {', '.join(map(repr, names))}." if names else " It has none."
    )
    raise UnknownJob(f"No {what} {wanted!r} in the store {current_store().root}.{hint}")
