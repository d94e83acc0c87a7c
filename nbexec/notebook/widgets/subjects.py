"""A subject is what a card follows: one job, or a sweep. Neither knows of widgets or cells."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from html import escape
from typing import Any

from nbexec.client import rank_logs
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.handle import handle_of
from nbexec.client.lookup import as_seen
from nbexec.errors import NbexecError
from nbexec.notebook.widgets import markup, summary
from nbexec.notebook.widgets.summary import (
    JobView,
    RateMeter,
    Repeat,
    clock,
    count,
    left_files,
    swept_values,
    what_went,
    why_not_cached,
)
from nbexec.notebook.widgets.transcript import KEPT_LINES, Item, Transcript
from nbexec.states import JobState
from nbexec.store import JobFolder, JobRecord, ranks
from nbexec.store.layout import format_ranges
from nbexec.system.units import shorten

_MOST_ERRORS = 5  # the others are folded away
_MOST_FOLDED = 200
_MOST_REASONS = 3
_MOST_ITEMS_SHOWN = 20
_MOST_ITEMS_WHOLE = 1000
_WHOLE_TEXT, _WHOLE_BYTES = 1_000_000, 30 << 20  # no further item is added after these
_MOST_VALUES = 12  # of one error's items; the others are only numbered
_BAR_ORDER = ("done", "failed", "cancelled", "running", "suspended")
_ALL = "all ranks"
_MOST_DISPLAYS = 20


def is_sweep(target: Any) -> bool:
    return isinstance(target, JobGroup)


def hold(target: Any) -> None:
    """Hold a job, or the items of a sweep that have not started."""
    if not is_sweep(target):
        target.hold()
        return
    for job in reversed(target):
        if job.state in (JobState.WAITING, JobState.QUEUED):
            with contextlib.suppress(NbexecError):  # it has just started
                job.hold()


def overall_state(counts: Counter[str]) -> str:
    order = ("running", "queued", "waiting", "held", "suspended", "failed", "cancelled")
    return next((state for state in order if counts[state]), "done")


def why_waiting(items: Iterable[Any]) -> list[str]:
    """Give the commonest reasons of a sweep's unfinished items."""
    jobs = (job for job in map(handle_of, items) if job.reason and not job.state.final)
    reasons = Counter((job.state, job.reason) for job in jobs).most_common(_MOST_REASONS)
    return [f"{count(n)} {state}: {shorten(reason, 300)}" for (state, reason), n in reasons]


class Ended:
    """Keeps a subject's final text but not its job, and so holds no result in memory."""

    target: Any = None
    final, failed, busy, can_stop, has_unshown_items = True, False, False, False, False

    def __init__(self, subject: OneJob | Sweep) -> None:
        self.name: str = subject.name
        self._html: str = subject.html()
        self._line: str = subject.line()

    def look(self) -> None:
        """Nothing changes any more."""

    def take_news(self) -> bool:
        return False

    def html(self) -> str:
        return self._html

    def line(self) -> str:
        return self._line

    def outputs(self) -> list[Item]:
        return []


class OneJob:
    has_unshown_items = False

    def __init__(self, job: Any) -> None:
        self.target = as_seen(job)
        self.name: str = job.id
        self.view = JobView(self.target)
        self.transcript = Transcript(self.view.folder, self.view.attempt)
        self._meter = RateMeter()
        self.ranks = RankOutputs(self.view.folder) if ranks.count(self.view.record) > 1 else None

    def look(self) -> None:
        if not self.final:
            self.view = JobView(self.target)
        if self.view.attempt != self.transcript.reader.attempt:
            self.transcript, self._meter = Transcript(self.view.folder, self.view.attempt), RateMeter()

    def take_news(self) -> bool:
        return False

    @property
    def can_stop(self) -> bool:
        return self.busy and not self.view.kind.is_service

    @property
    def can_run_again(self) -> bool:
        return not (self.view.kind.is_service or self.view.record.group)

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
        if self.ranks and self.ranks.chosen != 0 and not self.final:
            return self.ranks.live(self.view.attempt)
        if self.final and (self.transcript.dropped or any(item.cut for item in items)):
            log = self.view.folder.log_path("stdout", self.view.attempt)
            note = f"[Earlier output is left out. `%jobs logs {self.name}` shows the log, which is {log}]"
            items.insert(0, Item("stdout", note))
        if not any(item.kind == "error" for item in items) and (words := self.view.failure_text()):
            items.append(Item("error", words))
        return items + (self.ranks.folded(self.view.attempt) if self.ranks and self.final else [])


class Sweep:
    def __init__(self, group: Any) -> None:
        self.target = group
        records = [job.record for job in handles_of(group)]
        self.name: str = group.name
        self._backend = records[0].backend if records else ""
        self._created = min((record.created for record in records), default=0)
        self._end_time = 0.0
        self._first_end: tuple[float, int] | None = None
        self._jobs = list(group)
        self._was_retried = False
        self.has_unshown_items = len(group) > _MOST_ITEMS_SHOWN
        self.counts: Counter[str] = Counter()
        self.errors: dict[str, list[int]] = {}  # the items with each text
        self._reasons: list[str] = []
        self._repeats = self._retried()
        self.look()

    def look(self) -> None:
        counts = Counter({str(state): n for state, n in self.target.counts().items() if n})
        if retried := bool(self.errors) and self._jobs != list(self.target):
            self._jobs, self._was_retried, self._end_time = list(self.target), True, 0
            self._repeats = self._retried()
        if retried or counts["failed"] != self.counts["failed"]:
            self._group_errors()
        self.counts = counts
        self.ended = counts["done"] + counts["failed"] + counts["cancelled"]
        self.failed, self.busy = counts["failed"] > 0, counts["running"] > 0
        self.final = self.ended == len(self.target)
        self._end_time = (self._end_time or self._last_end()) if self.final else 0
        self.can_stop = self.busy
        self._reasons = self._why_not_running()

    def _retried(self) -> Repeat | None:
        records = [job.record for job in handles_of(self.target)]
        if not (items := [index for index, record in enumerate(records) if record.resubmits]):
            return None
        return Repeat.of_stored(f"Runs {_numbered(items)} again", records[0])

    def _named(self, index: int) -> str:
        return item_name(index, handle_of(self.target[index]).record)

    def _which(self, items: list[int]) -> str:
        named = "; ".join(map(self._named, items[:_MOST_VALUES]))
        return f"{named}; {_numbered(items[_MOST_VALUES:])}" if items[_MOST_VALUES:] else named

    def take_news(self) -> bool:
        """Tell, once, that items have been tried again."""
        was_retried, self._was_retried = self._was_retried, False
        return was_retried

    @property
    def first_failed(self) -> Any:
        return self.target[min(items[0] for items in self.errors.values())]

    def _why_not_running(self) -> list[str]:
        if self.final:
            fit = None if self.ended > self.counts["done"] else summary.usage_advice(handles_of(self.target))
            folders = [job.folder for job in handles_of(self.target)]
            sent = what_went(folders[0]) if folders else []
            return [*filter(None, [fit]), *left_files(folders), *why_not_cached(folders), *sent]
        return why_waiting(self.target)

    def _last_end(self) -> float:
        jobs = handles_of(self.target)
        return max((job.outcome.ended for job in jobs if job.outcome), default=self._created)

    def _group_errors(self) -> None:
        errors: dict[str, list[int]] = {}
        for index, job in enumerate(self.target):
            if job.state is JobState.FAILED:
                errors.setdefault(markup.strip_ansi(job.reason or "failed"), []).append(index)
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
        ranked = sorted(self.errors.items(), key=lambda each: -len(each[1]))
        lines = []
        for text, items in ranked[:_MOST_FOLDED]:
            what = f"{count(len(items))} \N{MULTIPLICATION SIGN} {shorten(' '.join(text.split()), 300)}"
            lines.append((what, self._which(items)))
        if rest := sum(len(items) for _, items in ranked[_MOST_FOLDED:]):
            lines.append((f"{count(rest)} with other errors", ""))
        return lines

    def html(self) -> str:
        total = len(self.target) or 1
        words = " · ".join([f"sweep of {count(len(self.target))}", *self._times(), self._backend])
        head = markup.heading(self.name, markup.badge(overall_state(self.counts)), markup.muted(words))
        bar = markup.bar([(s, self.counts[s] / total) for s in _BAR_ORDER], f"{self.ended} of {total} ended")
        legend = [markup.badge(s, f"{count(self.counts[s])} {s}") for s in markup.COLOURS if self.counts[s]]
        errors = [f"{escape(what)} {markup.muted(which)}" for what, which in self._error_lines()]
        shown, more = (
            "".join(markup.callout(e, "failed") for e in part)
            for part in (errors[:_MOST_ERRORS], errors[_MOST_ERRORS:])
        )
        folded = more and f"<details><summary>other errors</summary>{more}</details>"
        reasons = "".join(f"<div>{escape(reason)}</div>" for reason in self._reasons)
        repeats = self._repeats.html() if self._repeats else ""
        return head + bar + markup.row(legend) + reasons + repeats + shown + folded

    def line(self) -> str:
        counts = ", ".join(f"{self.counts[state]} {state}" for state in markup.COLOURS if self.counts[state])
        errors = "".join(f"\n  {what} ({which})".removesuffix(" ()") for what, which in self._error_lines())
        repeats = [self._repeats.text] if self._repeats else []
        reasons = "".join(f"\n  {reason}" for reason in (*self._reasons, *repeats))
        return f"{self.name}: sweep of {len(self.target)} on {self._backend}, {counts}{reasons}{errors}"

    def outputs(self, *, whole: bool = False) -> list[Item]:
        """Return, at the end, what the first items showed, and one traceback.

        Unless `whole`, that is the end of each one's output, for a few items.
        """
        if not self.final:
            return []
        first_failed = min((items[0] for items in self.errors.values()), default=None)
        most = _MOST_ITEMS_WHOLE if whole else _MOST_ITEMS_SHOWN
        items, error, text, size = [], [], 0, 0
        for index in range(len(self.target)):
            if index < most and (text > _WHOLE_TEXT or size > _WHOLE_BYTES):
                most = index
            if index >= most and index != first_failed:
                continue
            shown, label = OneJob(self.target[index]).outputs(), f"[{self._named(index)}]"
            if index == first_failed:
                error = [Item("error", f"{label}\n{i.text}") for i in shown if i.kind == "error"]
            if shown := [item for item in shown if item.kind != "error"]:
                items += [Item("stdout", label), *(shown if whole else map(_its_end, shown[-10:]))]
            if whole:
                text, size = text + sum(len(i.text) for i in shown), size + sum(i.size for i in shown)
        if items and len(self.target) > most:
            items.append(Item("stdout", f"[Only the first {most} items' output is shown]"))
        return _joined(items) + error


def item_name(index: int, record: JobRecord) -> str:
    values = swept_values(record)
    return f"item {index}: {values}" if values else f"item {index}"


def _numbered(items: list[int]) -> str:
    return f"item{'s' * (len(items) > 1)} {format_ranges(items)}"


def _its_end(item: Item) -> Item:
    if item.kind == "display":
        return item
    return Item(item.kind, "\n".join(item.shown()[-10_000:].split("\n")[-100:]))


def _joined(items: list[Item]) -> list[Item]:
    joined: list[Item] = []
    for item in items:
        if item.kind != "display":
            item = Item(item.kind, item.shown())
        if joined and item.kind == joined[-1].kind == "stdout":
            joined[-1].text += "\n" + item.text
        else:
            joined.append(item)
    return joined


class RankOutputs:
    """Gives the output of the other ranks, when it is asked for. A card shows rank 0's."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self.choices = [f"rank {rank}" for rank in range(ranks.count(folder.record))]
        self.choices.insert(1, _ALL)
        self.chosen: int | None = 0  # None for all
        self._transcripts: dict[tuple[int, int], Transcript] = {}
        self._together = Item("stdout")

    @property
    def shown(self) -> str:
        return _ALL if self.chosen is None else f"rank {self.chosen}"

    def choose(self, choice: str) -> None:
        self.chosen = None if choice == _ALL else int(choice.split()[1])

    def _items(self, attempt: int, rank: int) -> list[Item]:
        if (key := (attempt, rank)) not in self._transcripts:
            self._transcripts = {key: Transcript(ranks.RankFolder(self._folder, attempt, rank), attempt)}
        self._transcripts[key].update()
        return list(self._transcripts[key].items)

    def live(self, attempt: int) -> list[Item]:
        if self.chosen is not None:
            return self._items(attempt, self.chosen)
        self._together.text = rank_logs.labelled(rank_logs.read(self._folder, attempt))
        return [self._together]

    def folded(self, attempt: int) -> list[Item]:
        """Return what the other ranks added, behind a click that needs no kernel."""
        text = "\n".join(rank_logs.of_others(self._folder, attempt).split("\n")[-KEPT_LINES:])
        displays: dict[str, int] = {}
        for rank in range(ranks.count(self._folder.record)):
            if len(displays) >= _MOST_DISPLAYS:
                break
            for item in self._items(attempt, rank):
                if item.kind == "display":
                    displays.setdefault(markup.item_html(item), rank)
        parts = [markup.pre(text)] if text else []
        parts += [
            f"<div>{markup.muted(f'rank {rank}')}</div>{page}" for page, rank in displays.items() if rank
        ]
        page = f"<details><summary>output of the other ranks</summary>{''.join(parts)}</details>"
        return [Item("display", data={"text/html": page, "text/plain": text})] if parts else []
