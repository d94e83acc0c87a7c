"""Under `nbexec run`, a submitted cell only names its jobs. The run copies their outputs into that cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbexec.client.group import jobs_of
from nbexec.notebook.widgets import frontend
from nbexec.notebook.widgets.card import AllCards
from nbexec.notebook.widgets.plain import TextCard
from nbexec.notebook.widgets.subjects import is_sweep

#: The type of a message to the run. It has a card's `key`, `notes` for its cell, and at first its `jobs`.
MESSAGE = "application/vnd.nbexec.run+json"
#: The metadata of an output that matters only while its cell runs.
PASSING = {"nbexec": "passing"}

is_on = False  # `nbexec run` has started this kernel


class RelayedCard(TextCard):
    def display(self, *, live: bool = False, streamed: bool = True) -> None:
        target = self.subject.target
        self.streamed = self.seen = self._announced = True
        AllCards.in_cells[self.key] = self
        self._send(self._notes(), jobs=[job.id for job in jobs_of(target)], is_sweep=is_sweep(target))

    def _show_report(self, new_troubles: list[str]) -> None:
        self._send(new_troubles)
        self.refresh()

    def _send(self, notes: Sequence[str], **more: object) -> None:
        frontend.shell().display_pub.publish({MESSAGE: {"key": self.key, "notes": list(notes), **more}})


def show(target: Any, notes: Sequence[str]) -> RelayedCard:
    card = RelayedCard(target, notes)
    card.display()
    return card
