"""Describes a job from its JSON files alone."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from nbexec.client.handle import JobHandle
from nbexec.store import JobFolder

_RESOURCES = ("cpus", "mem", "gpus", "time", "queue", "account")


def native_id(folder: JobFolder) -> str | None:
    record = folder.record
    if record.cached_from:
        return None
    if record.backend == "local" and "host" not in record.options:
        return f"local-{folder.id}"
    for attempt in range(folder.scan().attempt, 0, -1):
        if found := (folder.submission(attempt) or {}).get("native_id"):
            return str(found)
    return None


def _iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def as_dict(job: JobHandle) -> dict[str, Any]:
    folder, record, scan, outcome = job.folder, job.record, job.scan, job.outcome
    if outcome:
        started, host, peak = outcome.started, outcome.host, outcome.peak_memory
    else:
        start = folder.start_of(scan.attempt) or {}
        started, host = start.get("time"), start.get("host")
        peak = (folder.read_usage(scan.attempt) or {}).get("peak_memory")
    progress = job.progress
    return {
        "id": folder.id,
        "name": record.name,
        "kind": record.kind,
        "label": record.label,
        "backend": record.backend,
        "native_id": job.native_id or native_id(folder),
        "state": job.state.value,
        "reason": job.reason,
        "cause": outcome.cause.value if outcome and outcome.cause else None,
        "exit_code": outcome.exit_code if outcome else None,
        "attempts": scan.attempts,
        "progress": list(progress) if progress else None,
        "folder": folder.path,
        "submitted": _iso_time(record.created),
        "started": _iso_time(started),
        "ended": _iso_time(outcome.ended if outcome else None),
        "elapsed": outcome.ended - started if outcome and started else None,
        "host": host,
        "workdir": record.cwd,
        "resources": {key: record.options.get(key) for key in _RESOURCES},
        "peak_memory": peak,
        "versions": {"python": record.python_version, **(outcome.versions if outcome else {})},
        "after": list(record.after),
        "group": record.group["name"] if record.group else None,
        "cached_from": record.cached_from,
    }
