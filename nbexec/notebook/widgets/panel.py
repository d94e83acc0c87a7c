"""A panel holds a card's widgets: its heading, its buttons and its live output."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from nbexec.client import control
from nbexec.client.group import handles_of
from nbexec.client.handle import handle_of
from nbexec.notebook.widgets import frontend, markup, parts
from nbexec.notebook.widgets.subjects import Ended, OneJob, Sweep, hold
from nbexec.notebook.widgets.transcript import Item
from nbexec.system.units import format_duration, format_size

_LIVE_ITEMS = 8
_LIVE_LINES = 12
_FINAL_ITEMS = 24
_DOUBLE_CLICK_S = 2


class Owner(Protocol):
    """What a panel needs of its card."""

    key: str
    subject: OneJob | Sweep | Ended
    refreshed: float
    keeps_items: bool

    @property
    def older(self) -> bool: ...
    def html(self) -> str: ...
    def widget_html(self) -> str: ...
    def widget(self) -> Any: ...
    def act(self, action: Callable[[], object]) -> None: ...
    def cancel_older(self) -> None: ...
    def run_again(self, **options: Any) -> None: ...
    def close(self) -> None: ...


class Panel:
    def __init__(self, card: Owner, card_for: Callable[[Any], Owner]) -> None:
        self._card, self._card_for = card, card_for
        self._stopped_at = -math.inf
        self._made: dict[str, Any] = {}
        self._outputs = parts.Outputs()
        self._item: Owner | None = None  # the item of a sweep whose log is open
        self._asked: dict[str, str] = {}
        self._head = parts.html(markup.block(card.html()), "head")
        self.widget = parts.box([self._head, *self._buttons()], "card", "nbexec-card")

    def update(self, items: list[Item] | None) -> int:
        """Bring the widgets up to date. `items` is None to leave the outputs as they are."""
        made, final = len(self._made), self._card.subject.final
        sent = parts.put(self._head, "value", markup.block(self._card.widget_html()))
        if items is not None:
            if final and len(items) > _FINAL_ITEMS:
                items = [Item("display", "", *bundle) for bundle in markup.fit(items, _FINAL_ITEMS)]
            shown, lines = (items, None) if final else (items[-_LIVE_ITEMS:], _LIVE_LINES)
            sent += self._outputs.show(shown, lines)
        controls = self.controls()
        children = (self._head, *self._buttons(), *self._outputs.widgets, *([controls] if controls else []))
        return sent + parts.put(self.widget, "children", children) + len(self._made) - made

    def cover(self, outputs: int) -> None:
        """Show a view in the controls' place.

        After a page reload, the controls are all of the card that its cell still updates.

        So they become the whole card, and hide this many outputs above them. Elsewhere they are gone by now.
        """
        if controls := self._made.pop("controls", None):
            mark = f"nbexec-{controls.model_id}"
            controls.add_class(mark)
            above = (f".jp-OutputArea-child:has({'+ * ' * n}+ * .{mark})" for n in range(outputs))
            hidden = parts.html(f"<style>{','.join(above)} {{display: none}}</style>", "unseen")
            # Two boxes that hold each other, even for a moment, freeze the page.
            self.widget.children = tuple(child for child in self.widget.children if child is not controls)
            controls.layout, controls.children = parts.layout("column"), (self.widget, hidden)

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def _button(self, label: str, tooltip: str, action: Callable[[], object]) -> Any:
        return self._once(label, lambda: parts.button(label, tooltip, lambda: self._card.act(action)))

    def _cancel_button(self, label: str, tooltip: str, cancel: Callable[[], object] | None) -> list[Any]:
        if cancel is None:
            if label in self._made:
                frontend.cancel_while_busy(self._made[label], None)
            return []
        button = self._button(label, tooltip, cancel)
        frontend.cancel_while_busy(button, lambda: self._card.act(cancel))
        return [button]

    def _buttons(self) -> list[Any]:
        card, subject = self._card, self._card.subject
        buttons = []
        if isinstance(subject, OneJob) and subject.view.resident:
            return self._cancel_button(
                "Release", "Save its variables, and end it", None if subject.final else self._cancel
            )
        if isinstance(subject, Sweep):
            held, can_hold = subject.counts["held"], subject.counts["queued"] + subject.counts["waiting"]
        elif isinstance(subject, OneJob):
            held, can_hold = subject.view.state == "held", subject.view.can_hold
        else:
            held = can_hold = False
        if held:
            buttons.append(self._button("Release", "Let it start", self._release))
        elif can_hold and card.refreshed:  # not at first: most jobs start before anyone could click
            buttons.append(self._button("Hold", "Keep it from starting", self._hold))
        stop = self._stop if subject.can_stop and card.refreshed else None
        buttons += self._cancel_button("Stop", "Interrupt it, and keep its variables", stop)
        return buttons + self._cancel_button("Cancel", "End it now", None if subject.final else self._cancel)

    def _cancel(self) -> None:
        if (target := self._card.subject.target) is not None:  # else the click came too late
            control.request_cancel(handles_of(target))

    def _stop(self) -> None:
        target = self._card.subject.target
        # The second half of a double click must not interrupt the code that cleans up after the first.
        if target is not None and time.monotonic() > self._stopped_at + _DOUBLE_CLICK_S:
            self._stopped_at = time.monotonic()
            control.request_stop(handles_of(target))

    def _hold(self) -> None:
        if not self._card.subject.final:
            hold(self._card.subject.target)

    def _release(self) -> None:
        if not self._card.subject.final:
            control.release(handles_of(self._card.subject.target))

    def controls(self) -> Any:
        """Return the controls that are still of use when the job has ended, if there are any."""
        card, subject = self._card, self._card.subject
        tip = "End the job that an earlier run of this cell started"
        children = self._cancel_button("Cancel earlier run", tip, card.cancel_older if card.older else None)
        if isinstance(subject, Sweep) and len(subject.target) and (card.refreshed or subject.final):
            if not subject.final or subject.failed or card.keeps_items:
                children += self._item_controls(subject)
            if subject.failed:
                children += self._resubmit_controls("Retry failed", subject.first_failed)
            if self._item and self._item.key != subject.target[self._made["item"].value].id:
                self._open_item()  # the item has been tried again
            children += [self._item.widget()] if self._item and children else []
        elif isinstance(subject, OneJob) and subject.ranks and subject.busy:
            children.append(self._once("rank", lambda: self._rank_choice(subject.ranks)))
        elif isinstance(subject, OneJob) and subject.failed and subject.can_run_again:
            children += self._resubmit_controls("Run again", subject.target)
        if not children:
            return None
        controls = self._once("controls", lambda: parts.box(children, "line", "nbexec-controls"))
        parts.put(controls, "children", tuple(children))
        return controls

    def _rank_choice(self, ranks: Any) -> Any:
        field = parts.choice("Output of", ranks.choices)

        def choose(_: object) -> None:
            self._card.act(lambda: getattr(self._card.subject, "ranks", ranks).choose(field.value))

        field.observe(choose, "value")
        return field

    def _resubmit_controls(self, label: str, job: Any) -> list[Any]:
        options = handle_of(job).record.options
        memory = self._once("mem", lambda: parts.text("Memory", hint="4G"))
        limit = self._once("time", lambda: parts.text("Time", hint="2h"))
        asked = {
            "mem": format_size(options["mem"]) if "mem" in options else "",
            "time": format_duration(options["time"]) if "time" in options else "",
        }
        if asked != self._asked:
            self._asked, memory.value, limit.value = asked, asked["mem"], asked["time"]

        def run() -> None:
            # What is shown is rounded, so only what was edited is passed on. Blank takes a limit away.
            typed = {key: self._made[key].value.strip() for key in self._asked}
            self._card.run_again(**{k: text or None for k, text in typed.items() if text != self._asked[k]})

        return [memory, limit, self._button(label, "Submit it again, with these limits", run)]

    def _item_controls(self, sweep: Sweep) -> list[Any]:
        if "item" not in self._made:
            field = self._made["item"] = parts.number("Item", len(sweep.target) - 1)
            field.observe(lambda _: self._card.act(self._open_item) if self._item else None, "value")
        if self._item:
            return [self._made["item"], self._button("Hide log", "Close this item", self._close_item)]
        return [self._made["item"], self._button("Show log", "Show this item's output", self._open_item)]

    def _open_item(self) -> None:
        self._close_item()
        self._item = self._card_for(self._card.subject.target[self._made["item"].value])
        self._item.widget().layout = parts.layout("nested")

    def _close_item(self) -> None:
        if self._item:
            self._item.close()
        self._item = None

    def resend(self) -> int:
        self._head.send_state("value")
        self.widget.send_state("children")
        return 2

    def close(self) -> None:
        self._close_item()
        self._outputs.close()
        for widget in self._made.values():
            frontend.cancel_while_busy(widget, None)
        for widget in (*self._made.values(), self._head, self.widget):
            widget.close()
