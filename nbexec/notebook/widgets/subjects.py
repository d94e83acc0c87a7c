"""What a card follows: one job, or a sweep. Neither knows of widgets or cells."""

from __future__ import annotations

import re
import time
from collections import Counter
from html import escape
from typing import Any

from nbexec.client.control import request_cancel
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.handle import handle_of
from nbexec.notebook.widgets import markup
from nbexec.notebook.widgets.summary import JobView, Pace, clock, count
from nbexec.notebook.widgets.transcript import Item, Transcript
from nbexec.pilot.pilot import as_seen
from nbexec.states import JobState
from nbexec.units import shorten

_MOST_ERRORS = 5
_MOST_ITEMS_SHOWN = 20
_BAR_ORDER = ("done", "failed", "cancelled", "running", "suspended")


def is_sweep(target: Any) -> bool:
    return isinstance(target, JobGroup)


def key_of(target: Any) -> str:
    return target.id


def overall(counts: Counter[str]) -> str:
    """The one state that best describes many jobs."""
    order = ("running", "queued", "waiting", "held", "suspended", "failed", "cancelled")
    return next((state for state in order if counts[state]), "done")


def subject_for(target: Any) -> Subject:
    return Sweep(target) if is_sweep(target) else OneJob(target)


class Ended:
    """What is left to say of a subject. It holds no job, and so keeps no result in memory."""

    target: Any = None
    final, failed, busy = True, False, False

    def __init__(self, subject: Subject) -> None:
        self.name: str = subject.name
        self._html: str = subject.html()
        self._line: str = subject.line()

    def look(self) -> None:
        """Nothing changes any more."""

    def cancel(self) -> None:
        """A click that came too late."""

    def html(self) -> str:
        return self._html

    def line(self) -> str:
        return self._line

    def outputs(self) -> list[Item]:
        return []


class OneJob:
    def __init__(self, job: Any) -> None:
        self.target = as_seen(job)
        self.facts = JobView(self.target)
        self.transcript = Transcript(self.facts.folder, self.facts.attempt)
        self._pace = Pace()

    def look(self) -> None:
        if not self.final:
            self.facts = JobView(self.target)
        if self.facts.attempt != self.transcript.reader.attempt:
            self.transcript, self._pace = Transcript(self.facts.folder, self.facts.attempt), Pace()

    @property
    def final(self) -> bool:
        return self.facts.state.final

    @property
    def failed(self) -> bool:
        return self.facts.state is JobState.FAILED

    @property
    def busy(self) -> bool:
        return self.facts.state is JobState.RUNNING

    @property
    def name(self) -> str:
        return self.facts.record.id

    def html(self) -> str:
        return self.facts.html(self._pace)

    def line(self) -> str:
        return self.facts.line()

    def cancel(self) -> None:
        request_cancel(handles_of(self.target))

    def outputs(self) -> list[Item]:
        """All that the job has shown. Once it has ended, that includes its traceback."""
        if not self.facts.started and not self.failed and not self.facts.record.cached_from:
            return []
        self.transcript.update(to_the_end=self.final)
        items = list(self.transcript.items)
        if self.final and (self.transcript.dropped or any(item.cut for item in items)):
            log = self.facts.folder.log_path("stdout", self.facts.attempt)
            note = f"[Earlier output is left out. `%jobs logs {self.name}` shows the log, which is {log}]"
            items.insert(0, Item("stdout", note))
        if not any(item.kind == "error" for item in items) and (words := self.facts.last_words()):
            items.append(Item("error", words))
        return items


class Sweep:
    def __init__(self, group: Any) -> None:
        self.target = group
        record = handle_of(group[0]).record if len(group) else None
        self.name: str = group.name
        self._backend = record.backend if record else ""
        self._created = min((handle_of(job).record.created for job in group), default=0)
        self._ended = 0.0
        self._first_end: tuple[float, int] | None = None
        self._kinds: dict[str, tuple[str, str]] = {}  # by job id: its kind of error, and its own words
        self.counts: Counter[str] = Counter()
        self.errors: dict[str, list[tuple[int, Any]]] = {}
        self.look()

    def look(self) -> None:
        counts = Counter({str(state): n for state, n in self.target.counts().items() if n})
        if counts["failed"] != self.counts["failed"] or self.mended:
            self._group_errors()
        self.counts = counts
        self._ended = (self._ended or self._last_end()) if self.final else 0

    def _last_end(self) -> float:
        outcomes = (handle_of(job).outcome for job in self.target)
        return max((outcome.ended for outcome in outcomes if outcome), default=self._created)

    def _group_errors(self) -> None:
        errors: dict[str, list[tuple[int, Any]]] = {}
        for index, job in enumerate(self.target):
            if job.state is JobState.FAILED:
                if job.id not in self._kinds:
                    words = markup.strip_ansi(job.reason or "failed").partition("\n")[0]
                    self._kinds[job.id] = re.sub(r"0x[0-9a-f]+|-?\d+(\.\d+)?", "#", words), words
                errors.setdefault(self._kinds[job.id][0], []).append((index, job))
        self.errors = errors

    @property
    def mended(self) -> bool:
        """`retry_failed` has replaced jobs since the last look."""
        return any(self.target[index] is not job for index, job in (e[0] for e in self.errors.values()))

    @property
    def ended(self) -> int:
        return sum(self.counts[state] for state in ("done", "failed", "cancelled"))

    @property
    def final(self) -> bool:
        return self.ended == len(self.target)

    @property
    def failed(self) -> bool:
        return self.counts["failed"] > 0

    @property
    def busy(self) -> bool:
        return self.counts["running"] > 0

    @property
    def state(self) -> str:
        return overall(self.counts)

    def cancel(self) -> None:
        request_cancel(handles_of(self.target))

    def _times(self) -> list[str]:
        now = time.time()
        if self.final:
            return [f"took {clock(self._ended - self._created)}"]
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
            lines.append(
                (
                    f"{count(len(failed))} \N{MULTIPLICATION SIGN} {words}",
                    f"item{'s' * (len(failed) > 1)} {items}",
                )
            )
        if rest := sum(map(len, ranked[_MOST_ERRORS:])):
            lines.append((f"{count(rest)} with other errors", ""))
        return lines

    def bar(self) -> str:
        total = len(self.target) or 1
        return markup.bar([(s, self.counts[s] / total) for s in _BAR_ORDER], f"{self.ended} of {total} ended")

    def html(self) -> str:
        words = [f"sweep of {count(len(self.target))}", *self._times(), self._backend]
        head = [f"<b>{escape(shorten(self.name, 80))}</b>", markup.badge(self.state)]
        legend = [markup.badge(s, f"{count(self.counts[s])} {s}") for s in markup.COLOURS if self.counts[s]]
        errors = [
            markup.callout(f"{escape(what)} {markup.muted(which)}", "failed")
            for what, which in self._error_lines()
        ]
        return "".join(
            [markup.row([*head, markup.muted(" · ".join(words))]), self.bar(), markup.row(legend), *errors]
        )

    def line(self) -> str:
        counts = ", ".join(f"{self.counts[state]} {state}" for state in markup.COLOURS if self.counts[state])
        errors = "".join(f"\n  {what} ({which})".removesuffix(" ()") for what, which in self._error_lines())
        return f"{self.name}: sweep of {len(self.target)} on {self._backend}, {counts}{errors}"

    def outputs(self) -> list[Item]:
        """At the end: what the first items showed, and one traceback."""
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


Subject = OneJob | Sweep | Ended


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
