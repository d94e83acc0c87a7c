"""One kernel's submitted cells: following their jobs, merging their results, and waiting for them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import sys
import threading
from typing import Any

from nbexec.cells.kernel import merging
from nbexec.cells.kernel.merging import MergeReport
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.submissions import Entry
from nbexec.client.group import JobGroup, jobs_of
from nbexec.client.job import Job
from nbexec.notebook import present
from nbexec.notebook.widgets.plain import TextCard
from nbexec.states import JobState
from nbexec.store import JobFolder


def title_of(target: Job | JobGroup) -> str:
    return (
        f"the sweep {target.name!r}" if isinstance(target, JobGroup) else f"job {target.name!r} ({target.id})"
    )


def tell(text: str) -> None:
    print(f"nbexec: {text}", file=sys.stderr, flush=True)


class Session:
    """Other threads only put entries into the two queues; all else happens on the kernel's thread."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.name_table = NameTable(shell.user_global_ns)
        self.cell: str | None = None  # the id of the running cell
        self.run = 0
        self.thread: threading.Thread | None = None  # that it runs on
        self.depth = 0  # of cells that are running, one inside another
        self.seeds: dict[
            str, str
        ] = {}  # the last call that seeded each global generator, or of each such function
        self.unseen: dict[str, Any] = {}  # by name: the job that it came from, until a cell uses it
        self.loop: asyncio.AbstractEventLoop | None = None
        self._ended: collections.deque[Entry] = collections.deque()
        self._mended: collections.deque[Entry] = collections.deque()
        self._ready: set[Entry] = set()
        self._mendable: dict[str, Entry] = {}
        self._uncollected: list[JobFolder] = []
        self._warnings: list[str] = []

    def entry_of(self, target: Job | JobGroup) -> Entry | None:
        self._reopen()
        return next((entry for entry in self.name_table.pending if entry.target is target), None)

    def take_on(self, entry: Entry, target: Job | JobGroup) -> None:
        """From now on the entry's claims hold, and its result will be merged."""
        if entry.target is not target:
            entry.target, entry.title = target, title_of(target)
            entry.folders = lambda: [job._folder for job in jobs_of(target)]
            if isinstance(target, JobGroup):
                target._on_replace.append(lambda _: self._mended.append(entry))
        self.name_table.add(entry)
        self._listen(entry)

    def _listen(self, entry: Entry) -> None:
        last = next((job for job in reversed(jobs_of(entry.target)) if not job.done()), None)
        if last is None:
            self._ready.add(entry)
        else:
            last._when_done(lambda: self._wake(entry))

    def _wake(self, entry: Entry) -> None:
        self._ended.append(entry)
        self.collect_when_idle()

    def collect_when_idle(self) -> None:
        if self.loop and not self.depth and (self._ended or self._ready):
            with contextlib.suppress(RuntimeError):  # the kernel is shutting down
                self.loop.call_soon_threadsafe(self._collect_if_idle, context=contextvars.Context())

    def _collect_if_idle(self) -> None:
        if not self.depth and self.loop:
            self.collect()

    def _reopen(self) -> None:
        """Sweeps whose failed items are being tried again."""
        while self._mended:
            entry, name_table = self._mended.popleft(), self.name_table
            self._ready.discard(entry)
            if self._mendable.pop(entry.target.id, None) is entry and not entry.superseded:
                name_table.failures = [other for other in name_table.failures if other is not entry]
                name_table.pending.append(entry)
                name_table.watch(entry.claims(name_table.namespace).names)
                name_table.changed()
            self._listen(entry)

    def collect(self, ended: Entry | None = None) -> dict[Entry, MergeReport]:
        """Merge the results that have arrived. `ended` is known to have, though no thread has said so yet."""
        self._reopen()
        if ended:
            self._ended.append(ended)
        while self._ended:
            self._listen(self._ended.popleft())
        reports: dict[Entry, MergeReport] = {}
        if self._ready:
            for entry in list(self.name_table.pending):
                if entry in self._ready:
                    self._collect(entry, reports)
            self._ready.clear()
        return reports

    def _collect(self, entry: Entry, reports: dict[Entry, MergeReport]) -> None:
        jobs = jobs_of(entry.target)
        if entry not in self.name_table.pending or not all(job.done() for job in jobs):
            return
        for earlier in list(entry.upstream):
            self._collect(earlier, reports)  # it has ended too, unless this one was cancelled
        failed = any(job.state is not JobState.DONE for job in jobs)
        try:
            report = merging.merge(self.name_table, entry, failed=failed)
        except Exception as fault:  # or every later cell would run into it again
            report = merging.merge(self.name_table, entry, failed=failed, fault=fault)
        reports[entry] = report
        if entry.superseded:
            entry.card.report(
                [], {}, [f"Its cell was run again. `%jobs attach {entry.target.id}` brings its variables."]
            )
            return
        if failed and entry.sweep:
            self._mendable[entry.target.id] = entry
        if report.whole:
            self._uncollected += entry.folders()
        self.unseen |= dict.fromkeys(report.returned, entry.target)
        entry.card.report(report.returned, report.missing, report.warnings)
        if not isinstance(entry.card, TextCard):  # which has printed them
            self._warnings += report.warnings

    def announce(self) -> None:
        """In a cell: the user is here, so what was merged has reached them."""
        warnings, self._warnings = self._warnings, []
        for warning in warnings:
            tell(warning)
        folders, self._uncollected = self._uncollected, []
        for folder in folders:
            folder.mark_delivered()

    def first_use(self, names: set[str]) -> None:
        for target in {id(t): t for t in map(self.unseen.get, names & self.unseen.keys())}.values():
            self.unseen = {name: other for name, other in self.unseen.items() if other is not target}
            present.replay_if_unseen(target)
