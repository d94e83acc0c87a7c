"""The rows that `nbexec ls` prints. That of a job which has ended never changes, so it is kept."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from nbexec.cli.text import Row, plain
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.client.lookup import as_seen
from nbexec.store import Store, files, job_kinds
from nbexec.store.folder import RECORD
from nbexec.system.units import format_duration, format_size, shorten

_WIDEST_NAME, _LONGEST_REASON = 40, 500
_WORTH_KEEPING = 200


def row_of(job: Job) -> Row:
    handle = handle_of(job)
    record, scan = handle.record, handle.scan
    if scan.outcome:
        started, ended = scan.outcome.started, scan.outcome.ended
    else:
        started, ended = (handle.folder.start_of(scan.attempt) or {}).get("time"), time.time()
    reason = as_seen(job).reason or ("from the cache" if record.cached_from else _holdings(job))
    return Row(
        record.id,
        shorten(plain(record.name), _WIDEST_NAME) + f" ({record.kind})" * job_kinds.of(record).is_service,
        as_seen(job).state.value,
        plain(record.backend) + (f"@{plain(record.replica.host)}" if record.replica.host else ""),
        record.created,
        format_duration(ended - started) if started else "",
        shorten(plain(reason), _LONGEST_REASON),
    )


def _holdings(job: Job) -> str:
    variables = as_seen(job).variables if job_kinds.of(handle_of(job).record).keeps_variables else {}
    sizes = ", ".join(f"{name} ({format_size(each['size'])})" for name, each in variables.items())
    return sizes and f"holds {sizes}"


def rows(store: Store, problems: list[str], catch_up: Callable[[Sequence[Job]], None]) -> list[Row]:
    """Return them oldest first. A kept row counts for as long as its job's record is untouched."""
    if not store.check():
        return []
    path, times = f"{store.run_path}/listing1-{store.origin}.json", _times_of_records(store)
    kept = {key: each for key, each in (files.read_note(path) or {}).items() if times.get(key) == each[0]}
    folders = store.folders(problems, [job_id for job_id in store.ids() if job_id not in kept])
    jobs = [open_job(folder) for folder in folders if not job_kinds.of(folder.record).is_errand]
    catch_up(jobs)
    found = [Row(*each[1]) for each in kept.values()]
    for job in jobs:
        found.append(row_of(job))
        if job.done() and not job_kinds.of(handle_of(job).record).is_service and job.id in times:
            kept[job.id] = times[job.id], found[-1]
    if len(jobs) >= _WORTH_KEEPING:
        files.publish_note(path, kept)
    return sorted(found, key=lambda row: row.created)


def _times_of_records(store: Store) -> dict[str, int]:
    times = {}
    for job_id in store.ids():
        with contextlib.suppress(OSError):
            times[job_id] = os.stat(f"{store.jobs_path}/{job_id}/{RECORD}").st_ctime_ns
    return times
