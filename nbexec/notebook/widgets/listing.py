"""The store's jobs as the dashboard lists them: one entry for each job, pilot or sweep."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nbexec import job_kinds
from nbexec.client import lookup, search
from nbexec.client.control import request_cancel
from nbexec.client.group import handles_of
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.errors import NbexecError
from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.subjects import overall
from nbexec.notebook.widgets.summary import JobView, count
from nbexec.pilot.pilot import as_seen
from nbexec.store import JobFolder, Outcome, current_store
from nbexec.units import shorten

_MOST_LINES = 30


class ListedJob:
    """It holds a `Job` only until that ends, so that it keeps no result in memory."""

    def __init__(self, folder: JobFolder, mine: bool) -> None:
        self.record = folder.record
        self.key: str = (self.record.group or {}).get("id", folder.id)
        self.name: str = (self.record.group or {}).get("name", self.record.name)
        self.mine = mine
        self.created = self.record.created
        self.counts: Counter[str] = Counter()
        self.started: float | None = None
        self.ended: float | None = None
        self._folders: dict[int, JobFolder] = {}
        self._new: set[int] = set()
        self._live: dict[int, Job] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._words: list[str] | None = None

    def add(self, folder: JobFolder) -> None:
        index = (folder.record.group or {}).get("index", 0)
        if index not in self._folders or self._folders[index].record.created < folder.record.created:
            self._folders[index] = folder  # a retry takes the place of the failed job
            self._outcomes.pop(index, None)
            self._new.add(index)
        self.created = min(self.created, folder.record.created)

    def look(self) -> None:
        if not (self._new or self._live):
            return
        self._live.update({index: open_job(self._folders[index]) for index in self._new})
        self._new, self._words = set(), None
        for index, job in list(self._live.items()):
            if job.state.final and (outcome := handle_of(job).folder.outcome()):
                self._outcomes[index] = outcome
                del self._live[index]
        outcomes = self._outcomes.values()
        live = (
            map(as_seen, self._live.values()) if job_kinds.of(self.record).is_service else self._live.values()
        )
        self.counts = Counter([o.state.value for o in outcomes] + [job.state.value for job in live])
        self.ended = None if self._live else max(outcome.ended for outcome in outcomes)
        if self.started is None:
            running = [
                handle_of(job).folder for job in self._live.values() if job.state in ("running", "suspended")
            ]
            starts = [(folder.start_of(folder.scan().attempt) or {}).get("time") for folder in running]
            self.started = min(filter(None, [*starts, *(o.started for o in outcomes)]), default=None)

    @property
    def state(self) -> str:
        return overall(self.counts)

    @property
    def holds_allocation(self) -> bool:
        """A pilot that has not ended is always listed, since it costs whoever started it."""
        return job_kinds.of(self.record).is_service and self._folders[0].outcome() is None

    def target(self) -> Any:
        if self.record.group:
            return lookup.public(search.group_among(self.key, list(self._folders.values())))
        return as_seen(open_job(self._folders[0]))

    def cancel(self) -> None:
        if self.record.group:
            request_cancel(handles_of(self.target()))
        elif job := self._live.get(0):
            request_cancel(handles_of(job))

    def words(self) -> list[str]:
        """All but its name and state."""
        if self._words is None:
            if self.record.group:
                counts = [f"{count(self.counts[s])} {s}" for s in markup.COLOURS if self.counts[s]]
                self._words = [f"sweep of {count(self.record.group['size'])}", *counts, self.record.backend]
            else:
                facts = JobView(self.target())
                done, total = map((facts.progress or {}).get, ("done", "total"))
                share = [f"{int(100 * (done or 0) / total)}%"] if total and not facts.state.final else []
                reason = shorten(markup.strip_ansi(facts.reason).partition("\n")[0], 100)
                self._words = [*["pilot"] * (job_kinds.of(self.record).is_service), *share, *facts.details()]
                self._words += [reason] if reason and facts.state != "done" else []
        return self._words


class Listing:
    def __init__(self) -> None:
        self._store = current_store()
        self._entries: dict[str, ListedJob] = {}
        self._keys: dict[str, str] = {}  # each job's entry
        self.earlier = 0  # how many entries of other kernels were left out

    def look(self, *, earlier: bool) -> list[ListedJob]:
        """This kernel's first, then newest first."""
        ids = set(self._store.ids()) if self._store.check() else set()
        for job_id in ids - self._keys.keys():
            with contextlib.suppress(NbexecError):  # it is being created, or is damaged
                self._add(self._store.folder(job_id))
        for job_id in self._keys.keys() - ids:
            self._entries.pop(self._keys.pop(job_id), None)
        entries = [e for e in self._entries.values() if e.mine or earlier or e.holds_allocation]
        self.earlier = len(self._entries) - len(entries)
        for entry in entries:
            entry.look()
        return sorted(entries, key=lambda entry: (not entry.mine, -entry.created))

    @property
    def size(self) -> int:
        return len(self._keys)

    def _add(self, folder: JobFolder) -> None:
        key = (folder.record.group or {}).get("id", folder.id)
        mine = folder.record.client == self._store.client_id
        if key not in self._entries:
            self._entries[key] = ListedJob(folder, mine)
        self._entries[key].add(folder)
        self._entries[key].mine |= mine
        self._keys[folder.id] = key

    def upstream(self, entry: ListedJob) -> list[ListedJob]:
        keys = dict.fromkeys(self._keys.get(job_id) for job_id in entry.record.after)
        return [self._entries[key] for key in keys if key in self._entries]


def when(entry: ListedJob) -> str:
    today = time.localtime(entry.created)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M", time.localtime(entry.created))


def text(entries: Sequence[ListedJob]) -> str:
    rows = [
        (entry.key, shorten(entry.name, 30), entry.state, when(entry), ", ".join(entry.words()))
        for entry in entries[:_MOST_LINES]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(entries) > _MOST_LINES:
        lines.append(f"... and {len(entries) - _MOST_LINES} more. `nbexec ls` lists them all.")
    return "\n".join(lines) or "No jobs yet."
