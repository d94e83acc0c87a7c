"""Puts the result of a launcher's job in a variable: on the kernel's thread, just before a cell runs."""

from __future__ import annotations

from typing import Any

from nbexec.notebook.widgets import frontend
from nbexec.notebook.widgets.card import Card, explain

_expected: dict[str, tuple[Any, Card]] = {}


def expect(job: Any, name: str, card: Card) -> None:
    """The latest click wins, whichever job ends first."""
    if shell := frontend.shell():
        _expected[name] = (job, card)
        shell.events.register("pre_execute", _deliver)


def _deliver() -> None:
    for name, (job, card) in list(_expected.items()):
        if job.done():
            del _expected[name]
            try:
                frontend.shell().user_ns[name] = job.result()
                card.report([name])
            except Exception as error:
                card.report(missing={name: explain(error)})
