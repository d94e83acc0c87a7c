"""A panel holds a card's widgets: its heading, its buttons and its live output."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, Protocol

from nbexec.client import control
from nbexec.client.group import handles_of
from nbexec.client.handle import handle_of
from nbexec.notebook.widgets import clicks, markup, parts
from nbexec.notebook.widgets.subjects import Ended, OneJob, RankOutputs, Sweep, hold
from nbexec.notebook.widgets.transcript import Item
from nbexec.store import steps

_LIVE_ITEMS = 8
_LIVE_LINES = 12
_FINAL_ITEMS = 24
_TIPS = {
    "Hold": "Keep it from starting",
    "Release": "Let it start",
    "Stop": "Interrupt it, and keep its variables",
    "Cancel": "End it now",
}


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
        self._labels: list[str] = []  # of the heading's buttons
        self._ranks: RankOutputs | None = None  # those that the field `Output of` is for
        self._made: dict[str, Any] = {}
        self._outputs = parts.Outputs()
        self._item: Owner | None = None  # the item of a sweep whose log is open
        self._asked: dict[str, str] = {}
        self._offer = ""  # of more memory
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
        children = (self._head, *self._buttons(), *([controls] if controls else []), *self._outputs.widgets)
        return sent + parts.put(self.widget, "children", children) + len(self._made) - made

    def cover(self) -> None:
        """Show a view in the controls' place.

        After a page reload, the controls are all of the card that its cell still updates.

        So they become the whole card, and hide the heading above them and the outputs below. Elsewhere they
        are gone by now.
        """
        if controls := self._made.pop("controls", None):
            mark = f"nbexec-{controls.model_id}"
            controls.add_class(mark)
            others = f".jp-OutputArea-child:has(+ * .{mark}), .jp-OutputArea-child:has(.{mark}) ~ *"
            hidden = parts.html(f"<style>{others} {{display: none}}</style>", "unseen")
            # Two boxes that hold each other, even for a moment, freeze the page.
            self.widget.children = tuple(child for child in self.widget.children if child is not controls)
            controls.layout, controls.children = parts.layout("column"), (self.widget, hidden)

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def _button(self, label: str, tooltip: str, action: Callable[[], object], *, early: bool = True) -> Any:
        act = functools.partial(self._card.act, action)
        return self._once(label, lambda: parts.button(label, tooltip, act, early=early))

    def _buttons(self) -> list[Any]:
        """Return the heading's buttons. During a double click they keep their places."""
        subject, actions = self._card.subject, self._actions()
        is_still = time.monotonic() < clicks.last_act() + clicks.DOUBLE_CLICK_S
        if subject.final or not (is_still and self._labels):
            self._labels = list(actions)
        is_resident = isinstance(subject, OneJob) and subject.view.resident
        for label in actions.keys() - self._made.keys() & {*self._labels}:
            tip = "Save its variables, and end it" if is_resident else _TIPS[label]
            self._button(label, tip, clicks.once(actions[label]))
        for label in self._labels:
            parts.put(self._made[label], "disabled", label not in actions)
        return [self._made[label] for label in self._labels]

    def _actions(self) -> dict[str, Callable[[], object]]:
        subject, is_new = self._card.subject, not self._card.refreshed
        if isinstance(subject, Ended) or subject.final:
            return {}
        if isinstance(subject, Sweep):
            held, can_hold = subject.counts["held"], subject.counts["queued"] + subject.counts["waiting"]
        elif subject.view.resident:
            return {"Release": self._cancel}
        else:
            held, can_hold = subject.view.state == "held", subject.view.can_hold
        actions: dict[str, Callable[[], object]] = {}
        if held:
            actions["Release"] = self._release
        elif can_hold and not is_new:  # most jobs start before anyone could click
            actions["Hold"] = self._hold
        if subject.can_stop and not is_new:
            actions["Stop"] = self._stop
        return actions | {"Cancel": self._cancel}

    def _cancel(self) -> None:
        if (target := self._card.subject.target) is not None:  # else the click came too late
            control.request_cancel(handles_of(target))

    def _stop(self) -> None:
        if (target := self._card.subject.target) is not None:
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
        children = [self._button("Cancel earlier run", tip, card.cancel_older)] if card.older else []
        if isinstance(subject, Sweep) and len(subject.target) and (card.refreshed or subject.final):
            if subject.failed:
                children += self._resubmit_controls("Retry failed", subject.first_failed)
            if not subject.final or subject.failed or card.keeps_items:
                children += self._item_controls(subject)
            if self._item and self._item.key != subject.target[self._made["item"].value].id:
                self._open_item()  # the item has been tried again
            children += [self._item.widget()] if self._item and children else []
        elif isinstance(subject, OneJob) and subject.ranks and subject.busy:
            children += self._rank_controls(subject.ranks)
        elif isinstance(subject, OneJob) and subject.failed and subject.can_run_again:
            children += self._resubmit_controls("Run again", subject.target)
        if not children:
            return None
        controls = self._once("controls", lambda: parts.box(children, "line", "nbexec-controls"))
        parts.put(controls, "children", tuple(children))
        return controls

    def _rank_controls(self, ranks: RankOutputs) -> list[Any]:
        if ranks is not self._ranks:  # the job that runs another again starts with rank 0
            if old := self._made.get("rank"):
                old.close()
            field = self._made["rank"] = clicks.take_early(parts.choice("Output of", ranks.choices))
            field.observe(lambda _: self._card.act(lambda: ranks.choose(field.value)), "value")
            self._ranks = ranks
        # The page changes the field by itself, also when the kernel cannot follow.
        caption = self._once("caption", lambda: parts.html(kind="beside"))
        parts.put(caption, "value", markup.block(markup.muted(f"showing {ranks.shown}")))
        return [self._made["rank"], caption]

    def _resubmit_controls(self, label: str, job: Any) -> list[Any]:
        folder = handle_of(job).folder
        memory = self._once("mem", lambda: parts.text("Memory", hint="not set"))
        limit = self._once("time", lambda: parts.text("Time", hint="not set"))
        asked = {key: steps.shown(folder.record.options, key) for key in ("mem", "time")}
        offer = folder.memory_to_try(folder.outcome())
        if (asked, offer) != (self._asked, self._offer):
            self._asked, self._offer = asked, offer
            memory.value, limit.value = offer or asked["mem"], asked["time"]

        def typed() -> dict[str, str]:
            return {key: self._made[key].value.strip() for key in self._asked}

        def run() -> None:
            # What is shown is rounded, so only what was edited is passed on. Blank takes a limit away.
            self._card.run_again(**{k: text or None for k, text in typed().items() if text != self._asked[k]})

        tip = "Submit the same code again, with these limits"
        button = self._button(label, tip, clicks.once(run, typed), early=False)
        hint = markup.block(markup.muted("with the code as it was submitted"))
        return [memory, limit, button, self._once("hint", lambda: parts.html(hint, "beside"))]

    def _item_controls(self, sweep: Sweep) -> list[Any]:
        if "item" not in self._made:
            field = self._made["item"] = clicks.take_early(parts.number("Item", len(sweep.target) - 1))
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
        for widget in (*self._made.values(), self._head, self.widget):
            widget.close()
