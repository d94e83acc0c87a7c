"""A subject is what a card follows: one job, or a sweep. Neither knows of widgets or cells."""

from __future__ import annotations

import re
import time
from collections import Counter
from html import escape
from typing import Any

from nbexec.client.group import JobGroup, handles_of
from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.summary import JobView, RateMeter, clock, count
from nbexec.notebook.widgets.transcript import Item, Transcript
from nbexec.pilot.pilot import as_seen
from nbexec.states import JobState
from nbexec.units import shorten

_MOST_ERRORS = 5
_MOST_ITEMS_SHOWN = 20
_BAR_ORDER = ("done", "failed", "cancelled", "running", "suspended")


def is_sweep(target: Any) -> bool:
    return isinstance(target, JobGroup)


def overall_state(counts: Counter[str]) -> str:
    order = ("running", "queued", "waiting", "held", "suspended", "failed", "cancelled")
    return next((state for state in order if counts[state]), "done")


class Ended:
    """It keeps a subject's final text but not its job, and so holds no result in memory."""

    target: Any = None
    final, failed, busy = True, False, False

    def __init__(self, subject: OneJob | Sweep) -> None:
        self.name: str = subject.name
        self._html: str = subject.html()
        self._line: str = subject.line()

    def look(self) -> None:
        """Nothing changes any more."""

    def html(self) -> str:
        return self._html

    def line(self) -> str:
        return self._line

    def outputs(self) -> list[Item]:
        return []


class OneJob:
    def __init__(self, job: Any) -> None:
        self.target = as_seen(job)
        self.name: str = job.id
        self.view = JobView(self.target)
        self.transcript = Transcript(self.view.folder, self.view.attempt)
        self._meter = RateMeter()

    def look(self) -> None:
        if not self.final:
            self.view = JobView(self.target)
        if self.view.attempt != self.transcript.reader.attempt:
            self.transcript, self._meter = Transcript(self.view.folder, self.view.attempt), RateMeter()

    @property
    def final(self) -> bool:
        return self.view.state.final

    @property
    def failed(self) -> bool:
        return self.view.state is JobState.FAILED

    @property
    def busy(self) -> bool:
        return self.view.state is JobState.RUNNING

    def html(self) -> str:
        return self.view.html(self._meter)

    def line(self) -> str:
        return self.view.line()

    def outputs(self) -> list[Item]:
        if not self.view.started and not self.failed and not self.view.record.cached_from:
            return []
        self.transcript.update(to_the_end=self.final)
        items = list(self.transcript.items)
        if self.final and (self.transcript.dropped or any(item.cut for item in items)):
            log = self.view.folder.log_path("stdout", self.view.attempt)
            note = f"[Earlier output is left out. `%jobs logs {self.name}` shows the log, which is {log}]"
            items.insert(0, Item("stdout", note))
        if not any(item.kind == "error" for item in items) and (words := self.view.failure_text()):
            items.append(Item("error", words))
        return items


class Sweep:
    def __init__(self, group: Any) -> None:
        self.target = group
        records = [job.record for job in handles_of(group)]
        self.name: str = group.name
        self._backend = records[0].backend if records else ""
        self._created = min((record.created for record in records), default=0)
        self._end_time = 0.0
        self._first_end: tuple[float, int] | None = None
        self._kinds: dict[str, tuple[str, str]] = {}  # by job id: its kind of error, and its own words
        self.counts: Counter[str] = Counter()
        self.errors: dict[str, list[tuple[int, Any]]] = {}
        self.look()

    def look(self) -> None:
        counts = Counter({str(state): n for state, n in self.target.counts().items() if n})
        first_failures = (failed[0] for failed in self.errors.values())
        retried = any(self.target[index] is not job for index, job in first_failures)
        if retried or counts["failed"] != self.counts["failed"]:
            self._group_errors()
        self.counts = counts
        self.ended = counts["done"] + counts["failed"] + counts["cancelled"]
        self.failed, self.busy = counts["failed"] > 0, counts["running"] > 0
        self.final = self.ended == len(self.target)
        self._end_time = (self._end_time or self._last_end()) if self.final else 0

    def _last_end(self) -> float:
        jobs = handles_of(self.target)
        return max((job.outcome.ended for job in jobs if job.outcome), default=self._created)

    def _group_errors(self) -> None:
        errors: dict[str, list[tuple[int, Any]]] = {}
        for index, job in enumerate(self.target):
            if job.state is JobState.FAILED:
                if job.id not in self._kinds:
                    words = markup.strip_ansi(job.reason or "failed").partition("\n")[0]
                    self._kinds[job.id] = re.sub(r"0x[0-9a-f]+|-?\d+(\.\d+)?", "#", words), words
                errors.setdefault(self._kinds[job.id][0], []).append((index, job))
        self.errors = errors

    def _times(self) -> list[str]:
        now = time.time()
        if self.final:
            return [f"took {clock(self._end_time - self._created)}"]
        words = [f"for {clock(now - self._created)}"]
        if self.busy and self._first_end is None:
            self._first_end = (now, self.ended)
        since, before = self._first_end or (now, self.ended)
        if self.ended > before and now > since:
            rate = (self.ended - before) / (now - since)
            words.append(f"{clock((len(self.target) - self.ended) / rate + 0.99)} left")
        return words

    def _error_lines(self) -> list[tuple[str, str]]:
        ranked = sorted(self.errors.values(), key=len, reverse=True)
        lines = []
        for failed in ranked[:_MOST_ERRORS]:
            items = ", ".join(str(index) for index, _ in failed[:8]) + (", …" if len(failed) > 8 else "")
            words = shorten(self._kinds[failed[0][1].id][1], 300)
            what = f"{count(len(failed))} \N{MULTIPLICATION SIGN} {words}"
            lines.append((what, f"item{'s' * (len(failed) > 1)} {items}"))
        if rest := sum(map(len, ranked[_MOST_ERRORS:])):
            lines.append((f"{count(rest)} with other errors", ""))
        return lines

    def html(self) -> str:
        total = len(self.target) or 1
        words = " · ".join([f"sweep of {count(len(self.target))}", *self._times(), self._backend])
        head = markup.heading(self.name, markup.badge(overall_state(self.counts)), markup.muted(words))
        bar = markup.bar([(s, self.counts[s] / total) for s in _BAR_ORDER], f"{self.ended} of {total} ended")
        legend = [markup.badge(s, f"{count(self.counts[s])} {s}") for s in markup.COLOURS if self.counts[s]]
        errors = [f"{escape(what)} {markup.muted(which)}" for what, which in self._error_lines()]
        return head + bar + markup.row(legend) + "".join(markup.callout(error, "failed") for error in errors)

    def line(self) -> str:
        counts = ", ".join(f"{self.counts[state]} {state}" for state in markup.COLOURS if self.counts[state])
        errors = "".join(f"\n  {what} ({which})".removesuffix(" ()") for what, which in self._error_lines())
        return f"{self.name}: sweep of {len(self.target)} on {self._backend}, {counts}{errors}"

    def outputs(self) -> list[Item]:
        """At the end, return what the first items showed, and one traceback."""
        if not self.final:
            return []
        first_failed = min((failed[0][0] for failed in self.errors.values()), default=None)
        chosen = {*range(min(len(self.target), _MOST_ITEMS_SHOWN)), first_failed} - {None}
        items, error = [], []
        for index in sorted(chosen):  # type: ignore[type-var]
            shown = OneJob(self.target[index]).outputs()
            if index == first_failed:
                error = [Item("error", f"[item {index}]\n{i.text}") for i in shown if i.kind == "error"]
            if shown := [item for item in shown if item.kind != "error"]:
                items += [Item("stdout", f"[item {index}]"), *shown[-10:]]
        if items and len(self.target) > _MOST_ITEMS_SHOWN:
            items.append(Item("stdout", f"[Only the first {_MOST_ITEMS_SHOWN} items' output is shown]"))
        return _joined(items) + error


def _joined(items: list[Item]) -> list[Item]:
    joined: list[Item] = []
    for item in items:
        if item.kind != "display":
            item = Item(item.kind, "\n".join(item.shown()[-10_000:].split("\n")[-100:]))
        if joined and item.kind == joined[-1].kind == "stdout":
            joined[-1].text += "\n" + item.text
        else:
            joined.append(item)
    return joined
