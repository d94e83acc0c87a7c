"""Lists the store's jobs for the dashboard, with one `ListedJob` for each job, pilot or sweep."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

from nbexec.client import control, lookup, search
from nbexec.client.group import handles_of
from nbexec.client.handle import handle_of
from nbexec.client.job import Job, open_job
from nbexec.client.lookup import as_seen
from nbexec.errors import NbexecError
from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.subjects import overall_state, why_waiting
from nbexec.notebook.widgets.summary import JobView, count, state_word
from nbexec.store import JobFolder, Outcome, Store, current_store, job_kinds
from nbexec.system.units import shorten

_MOST_LINES = 30


class ListedJob:
    """A job of the dashboard. It holds a `Job` only until that ends, so that it keeps no result in memory."""

    def __init__(self, folder: JobFolder, mine: bool) -> None:
        self.record = folder.record
        self.kind = job_kinds.of(self.record)
        self.key, self.name = search.listed_id(self.record), search.listed_name(self.record)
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
            if job.state.final and (outcome := handle_of(job).outcome):
                self._outcomes[index] = outcome
                del self._live[index]
        outcomes = self._outcomes.values()
        live = map(as_seen, self._live.values()) if self.kind.is_service else self._live.values()
        self.counts = Counter([o.state.value for o in outcomes] + [job.state.value for job in live])
        self.ended = None if self._live else max(outcome.ended for outcome in outcomes)
        if self.started is None:
            running = [handle_of(job) for job in self._live.values() if job.state in ("running", "suspended")]
            starts = [job.folder.when_and_where(job.folder.scan())[0] for job in running]
            self.started = min(filter(None, [*starts, *(o.started for o in outcomes)]), default=None)

    @property
    def state(self) -> str:
        return overall_state(self.counts)

    @property
    def word(self) -> str:
        outcome = self._outcomes.get(0)
        return state_word(self.state, outcome.reason if outcome else "")

    @property
    def holds_allocation(self) -> bool:
        """Tell whether it is a live pilot or resident. That is always listed, since it costs its starter."""
        return self.kind.is_service and self._folders[0].outcome() is None

    @property
    def when(self) -> str:
        created = time.localtime(self.created)
        return time.strftime("%H:%M:%S" if created[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", created)

    def target(self) -> Any:
        if self.record.group:
            return lookup.job_or_group(search.group_among(self.key, list(self._folders.values())))
        return as_seen(open_job(self._folders[0]))

    def cancel(self) -> None:
        if self.record.group:
            control.request_cancel(handles_of(self.target()))
        elif job := self._live.get(0):
            control.request_cancel(handles_of(job))

    def words(self) -> list[str]:
        if self._words is None:
            if self.record.group:
                counts = [f"{count(self.counts[s])} {s}" for s in markup.COLOURS if self.counts[s]]
                self._words = [f"sweep of {count(self.record.group['size'])}", *counts, self.record.backend]
                self._words += [shorten(why, 100) for why in why_waiting(self._live.values())[:1]]
            else:
                view = JobView(self.target())
                done, total = map((view.progress or {}).get, ("done", "total"))
                share = [f"{int(100 * (done or 0) / total)}%"] if total and not view.state.final else []
                reason = shorten(markup.strip_ansi(view.reason).partition("\n")[0], 100)
                self._words = [*[self.kind.name] * self.kind.is_service, *share, *view.details()]
                if kept := [name for name, _ in view.variables()]:
                    self._words.append(
                        f"{'saved' if view.state.final else 'holds'} {shorten(', '.join(kept), 80)}"
                    )
                self._words += [reason] if reason and view.state != "done" else []
        return self._words


class Listing:
    def __init__(self, store: Store | None = None) -> None:
        self._store = store or current_store()
        self._services: set[ListedJob] = set()  # that it has listed alive. Their rows stay, and tell the end
        self._listed: dict[str, ListedJob] = {}
        self._keys: dict[str, str] = {}  # by job id: its key in `_listed`
        self.earlier = 0  # how many of other kernels' jobs were left out

    def look(self, *, earlier: bool) -> list[ListedJob]:
        ids = set(self._store.ids()) if self._store.check() else set()
        for job_id in ids - self._keys.keys():
            with contextlib.suppress(NbexecError):  # it is being created, or is damaged
                self._add(self._store.folder(job_id))
        for job_id in self._keys.keys() - ids:
            self._listed.pop(self._keys.pop(job_id), None)
        listable = [job for job in self._listed.values() if not job.kind.is_errand]
        self._services.update(job for job in listable if not job.mine and job.holds_allocation)
        jobs = [job for job in listable if job.mine or earlier or job in self._services]
        self.earlier = len(listable) - len(jobs)
        for listed in jobs:
            listed.look()
        return sorted(jobs, key=lambda listed: (not listed.mine, -listed.created))

    @property
    def size(self) -> int:
        return len(self._keys)

    def _add(self, folder: JobFolder) -> None:
        key = search.listed_id(folder.record)
        mine = folder.record.client == self._store.client_id
        if key not in self._listed:
            self._listed[key] = ListedJob(folder, mine)
        self._listed[key].add(folder)
        self._listed[key].mine |= mine
        self._keys[folder.id] = key

    def upstream(self, listed: ListedJob) -> list[ListedJob]:
        keys = dict.fromkeys(self._keys.get(job_id) for job_id in listed.record.after)
        return [self._listed[key] for key in keys if key in self._listed]


def row_html(listed: ListedJob, *more_words: str) -> str:
    words = " · ".join([listed.when, *listed.words(), *more_words])
    name = f'<b title="{escape(listed.key)}">{escape(shorten(listed.name, 60))}</b>'
    return markup.row([name, markup.badge(listed.state, listed.word), markup.muted(words)])


def text(jobs: Sequence[ListedJob]) -> str:
    rows = [
        (listed.key, shorten(listed.name, 30), listed.word, listed.when, ", ".join(listed.words()))
        for listed in jobs[:_MOST_LINES]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(jobs) > _MOST_LINES:
        lines.append(f"... and {len(jobs) - _MOST_LINES} more. `nbexec ls` lists them all.")
    return "\n".join(lines) or "No jobs yet."
