"""Answers questions about all of a store's jobs, from their JSON alone: what ran, and what wrote a file."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbexec.client import provenance, tables
from nbexec.client.job import Job, open_job
from nbexec.errors import warn
from nbexec.objects.descriptions import scalars_in
from nbexec.store import JobFolder, Store, cleanup, current_store, files, job_kinds
from nbexec.store import trace as traces
from nbexec.store.folder import RECORD
from nbexec.store.sync import left, placing
from nbexec.system import file_versions
from nbexec.system.file_versions import Version

_WORTH_KEEPING = 200
_SETTLED_NS = 10**9  # a disk's times may be this coarse


def rows(
    store: Store,
    name: str,
    row_of: Callable[[JobFolder], Sequence[Any]],
    problems: list[str],
    catch_up: Callable[[Sequence[Job]], object] = len,
) -> list[Sequence[Any]]:
    """Return a row for each job, in no order.

    That of an ended job is kept in the store under this `name`, for as long as its folder is untouched.
    """
    if not store.check():
        return []
    path, ids, now = cleanup.rows_path(store, name), store.ids(), time.time_ns()
    stamps = dict(_stamps(store, ids))
    kept = {key: each for key, each in (files.read_note(path) or {}).items() if stamps.get(key) == each[0]}
    found, count, live = [each[1] for each in kept.values()], len(kept), []
    for folder in store.folders(problems, [job_id for job_id in ids if job_id not in kept]):
        if (kind := job_kinds.of(folder.record)).is_errand:
            continue
        if kind.is_service or not folder.outcome():
            live.append((folder, open_job(folder)))
            continue
        found.append(row_of(folder))
        if stamps.get(folder.id, now) < now - _SETTLED_NS:
            kept[folder.id] = stamps[folder.id], found[-1]
    catch_up([job for _, job in live])
    found += (row_of(folder) for folder, _ in live)
    if len(kept) - count >= _WORTH_KEEPING:
        files.publish_note(path, kept)
    return found


def _stamps(store: Store, ids: list[str]) -> Iterator[tuple[str, int]]:
    """Yield when each job's record, or the list of its files, last changed."""
    for job_id in ids:
        path = f"{store.jobs_path}/{job_id}"
        try:
            yield job_id, max(os.stat(path).st_ctime_ns, os.stat(f"{path}/{RECORD}").st_ctime_ns)
        except OSError:
            continue


def is_named(pattern: str | None, name: str, sweep: str | None) -> bool:
    """Tell whether a job's name, or its sweep's, fits a pattern. An item's, as `fit[3]`, also fits itself."""
    if pattern is None or pattern in (name, sweep):
        return True
    return fnmatch.fnmatchcase(name, pattern) or (sweep is not None and fnmatch.fnmatchcase(sweep, pattern))


# The table


class _Row(NamedTuple):
    created: float
    id: str
    name: str
    sweep: str | None
    is_service: bool
    state: str
    run_time: float
    inputs: dict[str, Any]
    outputs: dict[str, Any]


def history(name: str | None = None) -> Any:
    """Return a pandas frame with a row for each job of the store, oldest first.

    With `name`, a pattern such as "fit*", it has the jobs whose names or whose sweeps' names match. Its
    columns are `id`, `name`, `submitted`, `state`, `run_time`, and the jobs' scalar inputs and outputs.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"history takes a job's name or a pattern, such as 'fit*', not {name!r:.60}.")
    pandas = tables.pandas("history() needs pandas. Install it, or use `nbexec ls --json`.")
    problems: list[str] = []
    every = map(_Row._make, rows(current_store(), "history1", _row_of, problems))
    found = [row for row in every if not row.is_service and is_named(name, row.name, row.sweep)]
    found.sort(key=lambda row: row.created)
    if problems:
        warn(f"Left out {len(problems)} job(s) that cannot be read. {problems[0]}")
    own: dict[str, list[Any]] = {
        "id": [row.id for row in found],
        "name": [row.name for row in found],
        "submitted": [row.created for row in found],
        "state": [row.state for row in found],
        "run_time": [row.run_time for row in found],
    }
    frame = tables.frame(own | tables.columns([r.inputs for r in found], [r.outputs for r in found], own))
    frame["submitted"] = pandas.to_datetime((frame["submitted"] * 1e6).astype("int64"), unit="us", utc=True)
    frame["run_time"] = frame["run_time"].astype(float)
    return frame


def _row_of(folder: JobFolder) -> _Row:
    record, outcome = folder.record, folder.outcome()
    return _Row(
        record.created,
        record.id,
        record.name,
        record.group["name"] if record.group else None,
        job_kinds.of(record).is_service,
        (outcome.state if outcome else open_job(folder).state).value,
        tables.run_time(outcome),
        scalars_in(provenance.inputs_of(record, outcome)),
        scalars_in(outcome.notes.outputs) if outcome else {},
    )


# Files


class Write(NamedTuple):
    """A job's last write to a file."""

    time: float
    is_sure: bool  # else a process that was not the job's may have done it while the job ran
    folder: JobFolder
    version: Version | None  # None if it removed the file

    def is_intact(self, path: str) -> bool:
        """Tell whether the file is known to be as the job left it."""
        is_far = bool(self.folder.record.replica.host and self.version)
        if is_far and left.author_of(self.folder.store, path) == self.folder.id:
            return True
        return file_versions.holds(path, self.version)


def writes_to(store: Store, path: str) -> list[Write]:
    """Return the write of each job that wrote a file, the latest first. `path` is absolute."""
    real = os.path.realpath(path)
    endings = tuple({os.path.basename(path), os.path.basename(real)})
    placed, found = placing.last_placed(store, path), []
    for folder in store.folders():
        record, outcome = folder.record, folder.outcome()
        if record.cached_from or (
            outcome and outcome.notes.cached_from
        ):  # it has the trace of the real writer
            continue
        trace = traces.of(folder, folder.scan().attempts or 1) or traces.Trace()
        names = [name for name in trace.written if name.endswith(endings)]
        if record.replica.host:  # only what is in its own folder stands for a file here
            names = [name for name in names if record.replica.has_own_folder and not os.path.isabs(name)]
        names = [n for n in names if os.path.realpath(traces.absolute(n, home_of(folder))) == real]
        if names:
            version = trace.written[names[0]]
            is_stamped = version and version.mtime and not record.replica.host
            when = version.ctime / 1e9 if version and is_stamped else _end_of(folder)
            found.append(Write(when, names[0] not in trace.doubtful, folder, version))
        elif placed.job == folder.id:  # it was fetched
            found.append(Write(placed.version.ctime / 1e9, True, folder, placed.version))
    return sorted(found, key=lambda each: each[:2], reverse=True)


def _end_of(folder: JobFolder) -> float:
    with contextlib.suppress(OSError):
        return folder.ended_here_at()
    return time.time()


def home_of(folder: JobFolder) -> str:
    """Return the folder here that a job's relative paths begin in, also if the project has moved since."""
    record, store = folder.record, folder.store
    home, project = record.replica.home or folder.workdir, os.path.dirname(store.root)
    is_in_place = record.origin == store.origin and os.path.isdir(home)
    if is_in_place or "workdir" in record.options or os.path.commonpath([home, project]) == project:
        return home
    parts = home.split(os.sep)
    places = (os.path.join(project, *parts[start:]) for start in range(1, len(parts) + 1))
    return next(filter(os.path.isdir, places))
