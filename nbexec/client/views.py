"""What the public objects have in common. Showing a card is the client's one call up into `notebook`."""

from __future__ import annotations

import importlib
from datetime import datetime, timezone
from typing import Any

from nbexec.client.handle import JobHandle
from nbexec.store import JobFolder, layout

_PRESENTER = "nbexec.notebook.present"


class HasCard:
    def widget(self) -> Any:
        """Return its card, to place in a layout."""
        return importlib.import_module(_PRESENTER).widget_for(self)

    def _ipython_display_(self) -> None:
        importlib.import_module(_PRESENTER).show(self)


class OfOneJob(HasCard):
    """A Job shows its own folder, and a Pilot that of the job which holds its allocation."""

    _handle: JobHandle
    _folder: JobFolder

    @property
    def id(self) -> str:
        return self._folder.id

    @property
    def name(self) -> str:
        return self._folder.record.name

    @property
    def backend(self) -> str:
        return self._folder.record.backend

    @property
    def native_id(self) -> str | None:
        """Return the backend's own id for the job, once there is one."""
        return self._handle.native_id or native_id_of(self._folder)

    @property
    def stdout(self) -> str:
        """Return what the latest attempt has printed so far."""
        return self._folder.read_log("stdout", self._folder.scan().attempts or 1)

    @property
    def stderr(self) -> str:
        """Return the latest attempt's stderr, after whatever `setup` and the scheduler printed."""
        return self._folder.read_launch_log() + self._folder.read_log(
            "stderr", self._folder.scan().attempts or 1
        )

    def __repr__(self: Any) -> str:
        reason = self.reason and f": {self.reason[:200]}"
        return f"<{type(self).__name__} {self.name!r} {self.id} {self.state}{reason}>"


_RESOURCES = ("cpus", "mem", "gpus", "time", "queue", "account")


def native_id_of(folder: JobFolder) -> str | None:
    record = folder.record
    if record.cached_from:
        return None
    if record.backend == "local" and not record.replica.host:
        return f"local-{folder.id}"
    for attempt in range(folder.scan().attempt, 0, -1):
        if found := (folder.submission(attempt) or {}).get("native_id"):
            return str(found)
    return None


def cache_miss(folder: JobFolder) -> str | None:
    """Say why a job that asked for the cache was run. One with pending inputs finds that out as it starts."""
    record = folder.record
    if not record.options.get("cache") or record.cached_from:
        return None
    outcome = folder.outcome()
    return record.meta.miss or (outcome.notes.miss if outcome else None) or None


def _iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def as_dict(job: JobHandle) -> dict[str, Any]:
    folder, record, scan, outcome = job.folder, job.record, job.scan, job.outcome
    started, host = folder.when_and_where(scan)
    peak = outcome.peak_memory if outcome else (folder.read_usage(scan.attempt) or {}).get("peak_memory")
    limits = folder.allowance(scan.attempt).options
    progress, spread = job.progress, layout.of(record.options)
    return {
        "id": folder.id,
        "name": record.name,
        "kind": record.kind,
        "label": record.label,
        "backend": record.backend,
        "native_id": job.native_id or native_id_of(folder),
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
        "resources": {key: limits.get(key) for key in _RESOURCES} | (spread._asdict() if spread else {}),
        "peak_memory": peak,
        "versions": {"python": record.python_version, **(outcome.versions if outcome else {})},
        "after": list(record.after),
        "group": record.group["name"] if record.group else None,
        "cached_from": record.cached_from,
        "cache_miss": cache_miss(folder),
    }
