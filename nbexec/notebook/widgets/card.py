"""A card follows a job or a sweep in a widget, and leaves ordinary outputs in its cell at the end."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nbexec.client import control
from nbexec.client.group import catch_up, handles_of, jobs_of, on_retry
from nbexec.errors import NbexecError
from nbexec.notebook.widgets import frontend, markup
from nbexec.notebook.widgets.notification_note import NotificationNote
from nbexec.notebook.widgets.pacer import FASTEST_S, View, pacer
from nbexec.notebook.widgets.subjects import Ended, OneJob, Sweep, is_sweep
from nbexec.notebook.widgets.summary import Remarks, Repeat
from nbexec.notebook.widgets.transcript import Item, Reader
from nbexec.states import JobState
from nbexec.store import job_kinds

if TYPE_CHECKING:
    from nbexec.notebook.widgets.panel import Panel

WIDGET = "application/vnd.jupyter.widget-view+json"
_SOONEST_RELOAD_S = 2
_OTHER_KERNELS_S = 2  # between two looks for a retry that another kernel has made
_FINAL_DELAY_S = 0.05  # lets the kernel take the variables first, so that one update says it all


class AllCards:
    attach: Callable[[Any], object] | None = None  # claims a cell job's names for this kernel
    session: Any = None  # it can submit a failed cell anew
    attaching: Card | None = None  # the card that is calling one of those
    remarks: ClassVar[dict[str, Remarks]] = {}
    in_cells: ClassVar[dict[str, Card]] = {}  # each job's latest
    ending: ClassVar[set[Card]] = set()  # their end has yet to be confirmed between two cells
    cell_running = False


class Card(View):
    def __init__(self, target: Any, notes: Sequence[str] = (), older: Any = None) -> None:
        self._lock = threading.RLock()
        self._panel: Panel | None = None
        self._place: frontend.CellOutputs | None = None
        self._older = older
        self._closed = False
        self._created = time.monotonic()
        self._tail: list[markup.Bundle] | None = None  # the outputs that were left in the cell
        self.notes = list(notes)
        self.lasting_notes = 0  # how many of those also hold for a job that runs this one again
        self.streamed = False  # its outputs went straight into the cell
        self.page = frontend.page()
        self.seen = False  # its end has surely reached the page that shows it
        self.on_resubmit: Callable[[Any], object] | None = None
        self._follow(target)
        self.keeps_items = True  # a sweep's logs can be opened after it has ended
        self.maybe_dropped = False  # its end was sent during a cell, whose output may have crowded it out
        self.resend = False

    def _follow(self, target: Any) -> None:
        self.subject: OneJob | Sweep | Ended = Sweep(target) if is_sweep(target) else OneJob(target)
        self.key = target.id
        self._notification = NotificationNote(target)
        self.remarks = AllCards.remarks.setdefault(self.key, Remarks())
        self.remarks.cards.add(self)
        record = handles_of(target)[0].record if jobs_of(target) else None
        if record and "resident" not in record.options:
            where = f"on {record.replica.host}" if record.replica.host else "in the store"
            self.remarks.place = f"{where}, until a cell here reads them"

    def _start(self) -> None:
        for job in (self.subject.target, self._older):
            if is_sweep(job):
                on_retry(job, lambda _: self._on_retry())
            elif job is not None:
                job.add_state_callback(self._on_state)
        pacer.wake(self, FASTEST_S)

    def _on_retry(self) -> None:
        if self.subject.target is not None:
            self._notification = NotificationNote(self.subject.target)
        self.urgent = True
        pacer.wake(self)

    def _on_state(self, job: Any, state: JobState) -> None:
        if state.final:
            job.remove_state_callback(self._on_state)
            self.urgent = True
            AllCards.ending.add(self)
        too_new_for = 0 if state.final else self._created + FASTEST_S - time.monotonic()
        pacer.wake(self, max(_FINAL_DELAY_S, too_new_for))

    # What it says

    @property
    def older(self) -> bool:
        if self._older is not None and all(job.state.final for job in jobs_of(self._older)):
            self._older = None
        return self._older is not None

    def _notes(self) -> list[str]:
        notes = [*self.notes, *self._notification.lines]
        if not self.older:
            return notes
        which = "a sweep" if is_sweep(self._older) else f"job {self._older.id}"
        return [*notes, f"An earlier run of this cell ({which}) has not ended."]

    def html(self) -> str:
        notes = "".join(f"<div>{markup.muted(note)}</div>" for note in self._notes())
        return self.subject.html() + notes + self.remarks.html()

    def widget_html(self) -> str:
        """Add a hint for an ended job, whose widget is seen only if its cell could not be rewritten."""
        if not (self._place and self._place.slots and self.subject.final):
            return self.html()
        hint = f"If the page was reloaded, this is not saved. `%jobs attach {self.key}` puts it in a cell."
        return f"{self.html()}<div>{markup.muted(hint)}</div>"

    def text(self) -> str:
        return "\n".join([self.subject.line(), *self._notes(), *self.remarks.lines()])

    def _heading(self) -> markup.Bundle:
        return {"text/html": markup.framed(self.html()), "text/plain": self.text()}, {}

    def _live(self) -> markup.Bundle:
        """Return the widget, with words for a reader who has none."""
        if self._panel is None:
            return self._heading()
        hint = f"Once it has ended, `%jobs attach {self.key}` brings its output and variables."
        page = markup.framed(f"{self.html()}<div>{markup.muted(hint)}</div>")
        return {**view_of(self._panel.widget), "text/html": page, "text/plain": f"{self.text()}\n{hint}"}, {}

    def _fallback(self, live: markup.Bundle) -> markup.Bundle | None:
        return markup.fallback(live[0]["text/html"]) if self._panel else None

    def _show_live(self) -> int:
        """Put the widget in the place of the ordinary outputs, since the job runs again."""
        self._tail, self.seen = None, False
        if self._place is None:
            return 0
        sent = self._place.fill([live := self._live()], self._fallback(live))
        if self._panel:
            self._panel.cover()
        return sent

    def report(
        self,
        returned: Sequence[str],
        missing: Mapping[str, str],
        warnings: Sequence[str],
        stayed: Sequence[str] = (),
    ) -> None:
        """Say what became of the job's variables."""
        frontend.prepare_for_figures(returned)
        remarks, known = self.remarks, self.remarks.troubles()
        remarks.returned, remarks.stayed = list(returned), list(stayed)
        remarks.missing, remarks.warnings = dict(missing), list(warnings)
        self._show_report([line for line in remarks.troubles() if line not in known])

    def _show_report(self, new_troubles: list[str]) -> None:
        for card in list(self.remarks.cards):
            card.urgent = True
            AllCards.ending.add(card)
            pacer.wake(card, _FINAL_DELAY_S)

    # Where it shows

    def widget(self) -> Any:
        with self._lock:
            if self._panel is None:
                self._make_panel()
                if self.subject.final:
                    self.refresh()
                self._start()
            return self._panel.widget  # type: ignore[union-attr]

    def _make_panel(self) -> Panel:
        from nbexec.notebook.widgets.panel import Panel

        self._panel = self._panel or Panel(self, Card)
        return self._panel

    def display(self, *, live: bool, streamed: bool = False) -> None:
        """Put the card in the running cell: as a widget if `live`, else as HTML until the end."""
        with self._lock:
            self.streamed = streamed
            AllCards.in_cells[self.key] = self
            self.keeps_items = self.subject.final or self.subject.has_unshown_items
            has_buttons = not self.subject.final or self.subject.failed or self.older
            if live and (has_buttons or is_sweep(self.subject.target)):
                self._make_panel()
            first = self._heading() if self.subject.final else self._live()
            self._place = frontend.CellOutputs(first)
            if self.subject.final and not streamed:
                self._tail = [markup.bundle(item) for item in self.subject.outputs()]
                controls = self._controls()
                self._place.extend([*controls, *self._tail], room_for_more=bool(controls))
                self.seen = True
            elif not streamed:
                self._place.extend()
            if self._panel:
                self._place.add_fallback(
                    self._controls_fallback() if self.subject.final else self._fallback(first)
                )
            self._start()

    def take_over(self, reader: Reader | None) -> None:
        """Make slots for the rest of the output, since the wait was interrupted."""
        with self._lock:
            self.streamed = False
            if reader and isinstance(self.subject, OneJob):
                self.subject.transcript.reader = reader
            if self._place and not self._place.slots:
                self._place.extend()
            self._tail = None
        pacer.wake(self)

    def _controls(self) -> list[markup.Bundle]:
        controls = self._panel and self._panel.controls()
        return [({**view_of(controls), "text/plain": ""}, {})] if controls else []

    def _controls_fallback(self) -> markup.Bundle | None:
        controls = self._panel and self._panel.controls()
        hint = markup.muted(f"With a new kernel, `%jobs attach {self.key}` shows this card's buttons again.")
        return markup.fallback(markup.block(hint)) if controls else None

    def refresh(self) -> int:
        self.urgent |= self._notification.look()
        if self.subject.failed and is_sweep(self.subject.target):
            is_news = catch_up(self.subject.target)
            if self.finished and not (is_news or self.urgent or self.resend or self.older):
                return 0
        with self._lock:
            if self._closed:
                return 0
            self.urgent = False
            self.subject.look()
            sent = self._show_live() if self.subject.take_news() and self.finished else 0
            if not self.subject.final:
                if self._panel:
                    sent += self._panel.update(self._live_outputs())
                return sent
            items = None if self._tail is not None else [] if self.streamed else self.subject.outputs()
            resend, self.resend = self.resend, False
            sent += self._finish(items, resend)
            if sent and not resend:
                self.maybe_dropped = AllCards.cell_running
                AllCards.ending.add(self)
            self._forget_job()
            return sent

    def _live_outputs(self) -> list[Item]:
        ranks = self.subject.ranks if isinstance(self.subject, OneJob) else None
        is_in_cell = self.streamed and not (ranks and ranks.chosen != 0)
        return [] if is_in_cell else self.subject.outputs()

    def _forget_job(self) -> None:
        if not (self.subject.failed or isinstance(self.subject, Ended) or self._controls()):
            self.subject = Ended(self.subject)

    def has_ended(self) -> bool:
        target = self.subject.target
        return target is None or all(job.state.final for job in jobs_of(target))

    def _finish(self, items: list[Item] | None, resend: bool) -> int:
        sent = 0
        if self._panel:
            # The widget first: after a page reload it is all that still works.
            brief = self._place is not None and time.monotonic() - self._created < _SOONEST_RELOAD_S
            sent += self._panel.update(None if brief else items)
            sent += self._panel.resend() if resend else 0
        if self._place is None:
            self._tail = []
            return sent
        controls = self._controls() if self._place.slots else []
        if items is not None:
            room = self._place.slots - len(controls)
            self._tail = markup.fit(items, room) if room > 0 else []
        if self._panel and not self._place.slots and self._panel.controls():
            return sent  # with nowhere else for its buttons, the widget stays
        shown = [self._heading(), *controls, *(self._tail or ())]
        return sent + self._place.fill(shown, self._controls_fallback(), resend=resend)

    @property
    def finished(self) -> bool:
        return self._tail is not None

    def interval(self, live_views: int) -> float | None:
        if self._closed or self.subject.final:
            may_be_retried = self.subject.failed and is_sweep(self.subject.target)
            is_followed = may_be_retried or (self.older and is_sweep(self._older))
            is_followed = is_followed or self._notification.may_change
            return _OTHER_KERNELS_S if is_followed and not self._closed else None
        if self.subject.busy:
            return max(FASTEST_S, live_views / 50) if self._panel else 1
        # A job says when its state changes, so this only moves its clock.
        return 0.5 if isinstance(self.subject, Sweep) else max(1, live_views / 2)

    def close(self) -> None:
        """Close a card that is inside another widget."""
        with self._lock:
            self._closed = True
            pacer.forget(self)
            if self.subject.target is not None and not is_sweep(self.subject.target):
                self.subject.target.remove_state_callback(self._on_state)
            if self._panel:
                self._panel.close()

    # What its buttons do

    def act(self, action: Callable[[], object]) -> None:
        try:
            self.remarks.problem = ""
            action()
        except Exception as error:
            self.remarks.problem = explain(error)
        self.urgent = True
        pacer.wake(self)

    def cancel_older(self) -> None:
        if (older := self._older) is not None:
            control.request_cancel(handles_of(older))

    def run_again(self, **options: Any) -> None:
        target = self.subject.target
        if not self.subject.failed:
            return  # a second click
        if again := AllCards.session and AllCards.session.again.get(target.id):

            def submit() -> None:
                if self.key == target.id:
                    with attaching(self):
                        again(options)

            AllCards.session.between_cells(lambda: self.act(submit))
            return
        if is_sweep(target):
            target.retry_failed(**options)
            self.refresh()
        else:
            self.turn_to(target := target.resubmit(**options), self.notes[: self.lasting_notes])
            if self.on_resubmit:
                self.on_resubmit(target)
        if AllCards.attach and job_kinds.of(handles_of(target)[0].record).has_variables:
            with attaching(self):
                AllCards.attach(target)

    def turn_to(self, target: Any, notes: Sequence[str]) -> None:
        """Follow the job that runs this card's job again."""
        with self._lock:
            if (old := self.key) == target.id:
                return
            if AllCards.in_cells.get(old) is self:
                AllCards.in_cells[target.id] = self
            self._follow(target)
            self.notes, self.streamed = list(notes), False
            if not handles_of(target)[0].record.resubmits:  # else its record says so
                self.remarks.repeats = Repeat.of_cell(old, handles_of(target)[0].record)
            self._created = 0  # its widget has been seen for long
            self._show_live()
            self._start()


@contextlib.contextmanager
def attaching(card: Card) -> Iterator[None]:
    """Give this card to whatever would show one meanwhile, since a click has no cell."""
    AllCards.attaching = card
    try:
        yield
    finally:
        AllCards.attaching = None


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, NbexecError) else f"{type(error).__name__}: {error}"


def view_of(widget: Any) -> dict[str, Any]:
    return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}
