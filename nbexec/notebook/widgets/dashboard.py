"""The dashboard of `%jobs` shows every job in a live list, with a timeline."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from nbexec.client import control
from nbexec.client.group import handles_of
from nbexec.notebook.widgets import clicks, frontend, listing, markup, parts
from nbexec.notebook.widgets.card import Card, attaching, explain, view_of
from nbexec.notebook.widgets.listing import ListedJob
from nbexec.notebook.widgets.pacer import View, pacer
from nbexec.notebook.widgets.subjects import hold
from nbexec.states import JobState
from nbexec.system.units import format_duration

_PAGE = 15
_MOST_LIVE = 3
_STILL_S = 3.0  # after a click on a job's button, nothing moves, so that a second click finds the same button
_UNFINISHED = [state.value for state in JobState if not state.final]

_live: list[Dashboard] = []
_ROW = 20  # pixels


def _row_html(listed: ListedJob) -> str:
    return listing.row_html(listed, *["another kernel"] * (not listed.mine))


class _Row:
    """One job of the list. Its buttons always mean the same job, however the list moves under a click."""

    def __init__(self, board: Dashboard, listed: ListedJob) -> None:
        self._board, self._listed = board, listed
        self._buttons: dict[str, Any] = {}
        self._labels: list[str] = []
        self._actions: dict[str, Any] = {}
        self._card: Card | None = None
        self._text = parts.html(kind="head")
        self.widget = parts.box([self._text], "row", "nbexec-row")

    def update(self, *, still: bool) -> int:
        listed = self._listed
        can_hold = listed.counts["queued"] + listed.counts["waiting"] and not listed.kind.is_service
        is_resident = listed.kind.keeps_variables
        wanted = {
            "Release": (listed.cancel if is_resident and not listed.ended else None)
            or (listed.counts["held"] and (lambda: control.release(handles_of(listed.target())))),
            "Hold": can_hold and not listed.counts["held"] and (lambda: hold(listed.target())),
            "Cancel": not (listed.ended or is_resident) and listed.cancel,
            "Attach": self._board.attach and (listed.kind.has_variables or is_resident) and self._attach,
            "Close" if self._card else "Open": self._toggle,
        }
        made = len(self._buttons)
        self._actions = wanted
        if not (still and self._labels):
            self._labels = [label for label, action in wanted.items() if action]
        self._labels[-1] = "Close" if self._card else "Open"
        buttons = [self._button(label) for label in self._labels]
        sent = sum(
            parts.put(self._buttons[label], "disabled", not wanted.get(label)) for label in self._labels
        )
        children = (self._text, *buttons, *([self._card.widget()] if self._card else []))
        sent += parts.put(self._text, "value", markup.block(_row_html(listed)))
        return sent + parts.put(self.widget, "children", children) + len(self._buttons) - made

    def _button(self, label: str) -> Any:
        if label not in self._buttons:
            tip = f"{label} {self._listed.name}"
            if label == "Attach":
                tip = "Bring its variables into this kernel"
            elif label == "Release" and self._listed.kind.keeps_variables:
                tip = "Save its variables, and end it"
            click: Callable[[], object] = functools.partial(self._click, label)
            if label not in ("Open", "Close"):
                click = clicks.once(click)
            self._buttons[label] = parts.button(label, tip, click, early=label != "Attach")
        return self._buttons[label]

    def _click(self, label: str) -> None:
        if action := self._actions.get(label):
            self._board.act(action)

    def _toggle(self) -> None:
        if self._card:
            self._card.close()
            self._card = None
        else:
            self._card = Card(self._listed.target())
            self._card.widget().layout = parts.layout("nested")

    def _attach(self) -> None:
        if self._card is None:
            self._toggle()
        assert self._card and self._board.attach
        with attaching(self._card):
            self._board.attach(self._listed.target())

    def close(self) -> None:
        if self._card:
            self._card.close()
        for widget in (*self._buttons.values(), self._text, self.widget):
            widget.close()


class Dashboard(View):
    def __init__(self, attach: Callable[[Any], object] | None) -> None:
        self.attach = attach
        self._lock = threading.RLock()
        self._listing = listing.Listing()
        self._rows: dict[ListedJob, _Row] = {}
        self._shown: list[ListedJob] = []
        self._page = 0
        self._place: frontend.CellOutputs | None = None
        self._first: markup.Bundle = {}, {}
        self._saved_states: list[tuple[str, str]] = []
        self._turned = time.monotonic()  # when the user last asked for other rows
        self._problem = ""
        self._busy = self.retired = False
        self.cell = frontend.cell_id()
        self._head = parts.html(kind="head")
        self._state = parts.choice("State", ["all", "unfinished", *(state.value for state in JobState)])
        self._scope = parts.choice("From", ["this kernel", "all kernels"])
        self._newer = parts.button("Newer", "The page before", lambda: self.act(lambda: self._turn(-1)))
        self._older = parts.button("Older", "The next page", lambda: self.act(lambda: self._turn(1)))
        self._timeline = parts.html()
        self.widget = parts.box([], "card", "nbexec-dashboard")
        for chooser in (self._state, self._scope):
            clicks.take_early(chooser).observe(lambda _: self.act(lambda: self._turn(-self._page)), "value")

    def display(self) -> None:
        self.refresh()
        saved = {"text/html": markup.framed(self._snapshot()), "text/plain": listing.text(self._shown)}
        with self._lock:
            self._first = {**view_of(self.widget), **saved}, {}
            self._place = frontend.CellOutputs(self._first)
            self._place.add_fallback(markup.fallback(self._stopped_html()))
        for other in [board for board in _live if self.cell and board.cell == self.cell]:
            other.retire()
        _live.append(self)
        if len(_live) > _MOST_LIVE:
            _live[0].retire()
        pacer.wake(self, 1)

    def _snapshot(self) -> str:
        rows = "".join(map(_row_html, self._shown)) or markup.muted("No jobs.")
        return rows + _timeline(self._shown, self._listing.upstream)

    def retire(self) -> None:
        with self._lock:
            _live.remove(self)
            self.retired = True
            self._head.value, self.widget.children = self._stopped_html(), (self._head,)
            if self._place:
                self._place.fill(
                    [({"text/html": self._stopped_html(), "text/plain": listing.text(self._shown)}, {})]
                )
            for row in self._rows.values():
                row.close()
            self._rows.clear()

    def _turn(self, pages: int) -> None:
        self._page, self._turned = max(self._page + pages, 0), time.monotonic()

    def act(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                self._problem = ""
                action()
            except Exception as error:
                self._problem = explain(error)
            self.refresh()
        pacer.wake(self)

    def refresh(self) -> int:
        with self._lock:
            if self.retired:
                return 0
            jobs = self._listing.look(earlier=self._scope.value == "all kernels")
            self._busy = any(listed.counts["running"] for listed in jobs)
            states = _UNFINISHED if self._state.value == "unfinished" else [self._state.value]
            matching = [job for job in jobs if states == ["all"] or any(job.counts[s] for s in states)]
            self._page = min(self._page, max(len(matching) - 1, 0) // _PAGE)
            first = self._page * _PAGE
            still = max(self._turned, time.monotonic() - _STILL_S) < clicks.last_act()
            self._shown = self._shown if still else matching[first : first + _PAGE]
            gone = [self._rows.pop(listed) for listed in list(self._rows) if listed not in self._shown]
            self._rows = {listed: self._rows.get(listed) or _Row(self, listed) for listed in self._shown}
            sent = sum(row.update(still=still) for row in self._rows.values())
            pages = [self._newer] * (first > 0) + [self._older] * (first + _PAGE < len(matching))
            rows = (row.widget for row in self._rows.values())
            children = (self._head, self._state, self._scope, *rows, *pages, self._timeline)
            if not still or self._problem:  # a longer or shorter heading may take another number of lines
                sent += parts.put(self._head, "value", markup.block(self._heading(jobs, len(matching))))
            sent += parts.put(self.widget, "children", children)
            drawn = _timeline(self._shown, self._listing.upstream)
            sent += parts.put(self._timeline, "value", markup.block(drawn))
            for row in gone:
                row.close()
            return sent + self._update_fallback()

    def _update_fallback(self) -> int:
        """Rewrite it only when a row's state changes, since each change marks the notebook as unsaved."""
        states = [(listed.key, listed.state) for listed in self._shown]
        if self._place is None or states == self._saved_states:
            return 0
        self._saved_states = states
        return self._place.fill([self._first], markup.fallback(self._stopped_html()))

    def _stopped_html(self) -> str:
        note = markup.muted("This list has stopped. Run %jobs for a live one.")
        return markup.framed(f"{self._snapshot()}<div>{note}</div>")

    def _heading(self, jobs: list[ListedJob], matching: int) -> str:
        counts = Counter((listed.state, listed.word) for listed in jobs)
        kinds = sorted(counts, key=lambda kind: [*markup.COLOURS].index(kind[0]))
        words = [markup.badge(state, f"{counts[state, word]} {word}") for state, word in kinds]
        if not matching:
            words.append(markup.muted(f"none is {self._state.value}" if jobs else "none yet"))
        elif matching > _PAGE:
            first = self._page * _PAGE
            words.append(markup.muted(f"showing {first + 1} to {first + len(self._shown)} of {matching}"))
        if self._listing.earlier and self._scope.value == "this kernel":
            words.append(markup.muted(f"{self._listing.earlier} more from other kernels"))
        problem = markup.callout(escape(self._problem), "failed") if self._problem else ""
        return markup.row(["<b>Jobs</b>", *words]) + problem

    def interval(self, live_views: int) -> float | None:
        return None if self.retired else (1 if self._busy else 2) + self._listing.size / 5000


# The timeline: when each job waited, queued and ran, and which job waited for which


def _spans(listed: ListedJob, upstream: Sequence[ListedJob], now: float) -> list[tuple[str, float, float]]:
    end = listed.ended or now
    started = min(max(listed.started or end, listed.created), end)
    ready = min(max([listed.created, *(other.ended or now for other in upstream)]), started)
    idle = listed.state if listed.state in ("held", "waiting") else "queued"
    ran = listed.state if listed.ended else "running"
    stretches = [("waiting", listed.created, ready), (idle, ready, started), (ran, started, end)]
    return [stretch for stretch in stretches if stretch[2] > stretch[1]] or [(listed.state, end, end)]


def _timeline(jobs: Sequence[ListedJob], upstream_of: Callable[[ListedJob], Sequence[ListedJob]]) -> str:
    if not jobs:
        return ""
    now = time.time()
    first, last = min(listed.created for listed in jobs), max(listed.ended or now for listed in jobs)
    middle = {listed: row * _ROW + _ROW // 2 for row, listed in enumerate(jobs)}

    def share(seconds: float) -> float:
        return round(98 * seconds / max(last - first, 0.001), 1)

    bars, links, used = [], [], set()
    for listed, y in middle.items():
        upstream = upstream_of(listed)
        for state, start, end in _spans(listed, upstream, now):
            used.add((state, word := listed.word if state == listed.state else state))
            height = 4 if state in ("waiting", "held") else 12
            bars.append(
                f'<rect x="{share(start - first)}%" y="{y - height // 2}" height="{height}" rx="2" '
                f'width="{max(share(end - start), 0.4)}%" style="fill:{markup.COLOURS[state]}">'
                f"<title>{escape(listed.name)}: {word}, {format_duration(end - start)}</title></rect>"
            )
        for other in filter(middle.__contains__, upstream):
            x = share(min(max(other.ended or now, other.created), listed.ended or now) - first)
            links.append(
                f'<g class="nbexec-link" style="stroke:currentColor;fill:currentColor">'
                f"<title>{escape(listed.name)} waits for {escape(other.name)}</title>"
                f'<line x1="{x}%" x2="{x}%" y1="{middle[other]}" y2="{y}"/>'
                f'<circle cx="{x}%" cy="{middle[other]}" r="1.5"/><circle cx="{x}%" cy="{y}" r="3"/></g>'
            )
    cut = f"height:{_ROW}px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
    labels = "".join(f'<div style="{cut}">{escape(listed.name)}</div>' for listed in jobs)
    ends = (time.strftime("%H:%M:%S", time.localtime(first)), f"+{format_duration(last - first)}")
    axis = f"display:flex;justify-content:space-between;border-top:1px solid {markup.LINE}"
    legend = [markup.badge(*kind) for kind in sorted(used, key=lambda k: -[*markup.COLOURS].index(k[0]))]
    return (
        f'<div class="nbexec-timeline" style="display:flex;gap:8px;margin-top:6px">'
        f'<div style="flex:0 1 auto;max-width:25%">{labels}</div><div style="flex:1;min-width:0">'
        f'<svg width="100%" height="{len(jobs) * _ROW}" role="img" aria-label="Timeline" '
        f'style="display:block;overflow:visible">{"".join(bars + links)}</svg>'
        f'<div style="{axis}">{"".join(map(markup.muted, ends))}</div></div></div>'
        + markup.row([*legend, markup.muted("a line joins a job to the one it waits for") if links else ""])
    )
