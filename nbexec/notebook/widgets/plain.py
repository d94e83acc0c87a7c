"""Shows jobs where there are no widgets, with short lines of text and ordinary outputs."""

from __future__ import annotations

import base64
import sys
from collections.abc import Iterable

from nbexec.notebook.widgets import frontend
from nbexec.notebook.widgets.card import AllCards, Card
from nbexec.notebook.widgets.transcript import Event, Item, Reader


class TextCard(Card):
    """Shows a job as lines of text.

    It prints only on the kernel's thread, so its lines never land in the middle of other output.
    """

    _announced = False

    def _start(self) -> None:
        """Nothing follows the job: it is looked at between cells."""

    def display(self, *, live: bool, streamed: bool = False) -> None:
        self.streamed = streamed
        earlier = AllCards.in_cells.get(self.key)
        self.seen = bool(earlier and earlier.seen)
        AllCards.in_cells[self.key] = self
        self._announced = self.subject.final or streamed
        if live:
            print(self.text())
        else:
            _warn(self._notes())
        if self.subject.final and not streamed and not self.seen:
            self.replay()

    def refresh(self) -> int:
        self.subject.look()
        if self.seen and self._announced:
            self._forget_job()
        return 0

    def take_over(self, reader: Reader | None) -> None:
        self._announced = False
        super().take_over(reader)

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            self.refresh()
            print(self.subject.line())

    def replay(self) -> None:
        self.announce()
        if self.subject.final:
            emit_items(item for item in self.subject.outputs() if item.kind != "error")
            self.seen = True
            self.refresh()

    def _show_report(self, new_troubles: list[str]) -> None:
        _warn(new_troubles)


def _warn(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"nbexec: {line}", file=sys.stderr)


def emit(piece: Event, job_id: str) -> None:
    shell, kind = frontend.shell(), piece.get("type")
    if kind == "stream":
        stream = getattr(sys, piece["name"])
        if piece.get("skipped"):
            stream.write(f"\n[Some output is left out. `%jobs logs {job_id}` shows the log.]\n")
        stream.write(piece["text"])
        stream.flush()
    elif kind == "display" and shell is None:
        print(piece["data"].get("text/plain", ""))
    elif kind == "display":
        data = piece["data"]
        if frontend.kernel() is None:  # a terminal that draws images expects bytes
            images = data.keys() & {"image/png", "image/jpeg"}
            data = data | {mime: base64.b64decode(data[mime]) for mime in images}
        transient = {"display_id": f"{job_id}-{piece['id']}"} if piece.get("id") else {}
        update = bool(piece.get("update"))
        shell.display_pub.publish(data, piece["metadata"], transient=transient, update=update)
    elif kind == "clear" and frontend.kernel() is not None:
        shell.display_pub.clear_output(wait=piece["wait"])


def emit_items(items: Iterable[Item]) -> None:
    for item in items:
        if item.kind == "display":
            emit({"type": "display", "data": item.data, "metadata": item.metadata}, "")
        else:
            emit({"type": "stream", "name": item.kind, "text": item.shown() + "\n"}, "")
