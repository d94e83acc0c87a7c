"""A card for a page that has nbexec's extension. The page writes the cell, so the kernel need not be there.

The card shows its widget as any other does. What it would put in the cell, it leaves in the job's folder
for the server (`nbexec.lab`), and it tells the page to look.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Sequence
from typing import Any

from nbexec.client.group import handles_of, jobs_of
from nbexec.notebook.widgets import frontend, markup
from nbexec.notebook.widgets.card import AllCards, Card
from nbexec.notebook.widgets.pacer import View, pacer
from nbexec.notebook.widgets.subjects import is_sweep
from nbexec.notebook.widgets.transcript import Item, Reader
from nbexec.store import pages
from nbexec.store.notebooks import this_notebook
from nbexec.system import processes

MESSAGE = (
    "nbexec_card"  # its content names a card that has changed, or is empty to show that the kernel lives
)
_BEAT_S = 1.0


@functools.cache
def _connection_file() -> str:
    return str(getattr(getattr(frontend.kernel(), "parent", None), "abs_connection_file", ""))


def _runtime() -> pages.Runtime:
    return pages.Runtime(os.path.dirname(_connection_file()))


@functools.cache
def _name_store(notebooks_folder: str, root: str) -> None:
    """Let the server read this store, wherever it is."""
    _runtime().add_store(notebooks_folder, root)


def is_wanted(target: Any) -> bool:
    """Tell whether a card would go straight to a cell, on a page that has the extension."""
    is_captured = not hasattr(frontend.shell().display_pub, "session")
    if is_captured or not frontend.cell_id() or not _runtime().has_page(frontend.page() or ""):
        return False
    # Code may display a job inside an Output widget, where the page finds no card. An ended job needs none.
    return any(_cell_code().startswith("%") or not job.state.final for job in jobs_of(target))


def _cell_code() -> str:
    return str(frontend.shell().parent_header["content"].get("code", "")).strip()


def as_outputs(bundles: Sequence[markup.Bundle]) -> list[pages.Output]:
    return [{"output_type": "display_data", "data": data, "metadata": metadata} for data, metadata in bundles]


class _Link(View):
    """Tells the pages of changed cards and, while any card is unfinished, that the kernel is not stuck."""

    def __init__(self) -> None:
        self.unfinished: set[str] = set()  # the names of cards
        self._last_page = 0

    def send(self, **content: str) -> int:
        kernel = frontend.kernel()
        kernel.session.send(kernel.iopub_socket, MESSAGE, content, ident=MESSAGE.encode())
        return 1

    def refresh(self) -> int:
        return self.send()

    def interval(self, live_views: int) -> float | None:
        return _BEAT_S if self.unfinished else None

    def notice_new_page(self) -> None:
        if (page := _runtime().last_page()) != self._last_page:
            from nbexec.notebook.widgets import parts  # the server imports this module, and needs no widgets

            self._last_page = page
            parts.share_anew()


_link = _Link()


class PageCard(Card):
    _note: pages.CardNote

    def display(self, *, live: bool, streamed: bool = False) -> None:
        _link.notice_new_page()
        with self._lock:
            subject = self.subject
            self.streamed, self.seen = streamed, True
            AllCards.in_cells[self.key] = self
            self.keeps_items = subject.final or subject.has_unshown_items
            if not subject.final or subject.failed or self.older or is_sweep(subject.target):
                self._make_panel()
            first = handles_of(subject.target)[0]
            self._store, code = first.folder.store, _cell_code()
            self._note = pages.CardNote(
                os.urandom(8).hex(),
                first.id,
                os.path.basename(_connection_file()).removeprefix("kernel-").removesuffix(".json"),
                processes.identity(),
                time.time(),
                this_notebook().path,
                frontend.cell_id() or "",
                pages.digest_of(code),
                frontend.cell_number(),
            )
            self._is_magics = code.startswith("%")
            with contextlib.suppress(OSError):
                _name_store(this_notebook().folder, self._store.root)
                if code.startswith("%%"):
                    self._note.index(self._store)
            self._live_view = self._live()
            self._tell_page(has_ended=subject.final)
            note = self._note
            # Where the cell waits, the job's outputs come after both of these.
            more = {"toEnd": True} if streamed else {}
            for output in note.marked([*note.above, *note.below], note.live_body, **more):
                frontend.shell().display_pub.publish(output["data"], output["metadata"])
            self._tail = [] if subject.final else None
            self._start()

    def _tell_page(self, *, has_ended: bool) -> int:
        """Bring the note up to date, and return the number of messages sent."""
        target = self.subject.target
        controls = self._controls() if has_ended else []
        first = self._heading() if has_ended else self._live_view
        fallback = self._controls_fallback() if has_ended else self._fallback(first)
        note = dataclasses.replace(
            self._note,
            jobs=self._note.jobs if target is None else [job.id for job in jobs_of(target)],
            sweep=self._note.sweep if target is None else self.key * is_sweep(target),
            notes=list(self.notes),
            remarks_html=self.remarks.html(),
            remarks=self.remarks.lines(),
            is_streamed=self.streamed,
            has_ended=has_ended,
            above=as_outputs([first, *controls]),
            below=as_outputs([fallback or markup.NOTHING]),
        )
        if note == self._note:
            return 0
        self._note = note
        note.write(self._store)
        if has_ended:
            _link.unfinished.discard(note.name)
        else:
            _link.unfinished.add(note.name)
            pacer.wake(_link, _BEAT_S)
        return _link.send(card=note.name)

    def refresh(self) -> int:
        _link.notice_new_page()
        resend = self.resend
        return super().refresh() + (_link.send(card=self._note.name) if resend else 0)

    def take_over(self, reader: Reader | None) -> None:
        with self._lock:
            super().take_over(reader)
            self._tell_page(has_ended=False)

    def _show_live(self) -> int:
        self._tail, self.streamed = None, False
        self._make_panel()
        self._live_view = self._live()
        return self._tell_page(has_ended=False)

    def _finish(self, items: list[Item] | None, resend: bool) -> int:
        # The widget needs the outputs only where it may stay, as inside an Output widget.
        return super()._finish(None if self._is_magics else items, resend) + self._tell_page(has_ended=True)
