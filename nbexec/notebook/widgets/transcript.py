"""Reads a job's output from its folder, in order and bit by bit, and keeps it within bounds."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from nbexec.store import JobFolder, logs

Event = dict[str, Any]  # as the worker emits them, or {"type": "stream", "name", "text", "skipped"}

STREAMS = ("stdout", "stderr")
KEPT_TEXT = 100_000  # characters of one block of printed text
KEPT_LINES = 1000
_KEPT_BYTES = 30 << 20
_EVENTS_AT_ONCE = 4 << 20


class Reader:
    """A reader gives each piece of one attempt's output once."""

    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self.folder, self.attempt = folder, attempt
        self.behind = False  # the last read left some events for the next
        self.at_line_start = True
        self._at = {"stdout": 0, "stderr": 0, "events": 0}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS}

    def read(self, limit: int | None = KEPT_TEXT) -> list[Event]:
        """Return what is new. Of a run of text longer than `limit` bytes, only the end is kept."""
        # Sizes first: text that is printed after an event must not get ahead of it.
        sizes = {name: logs.size(self.folder.log_path(name, self.attempt)) for name in STREAMS}
        pieces: list[Event] = []
        for event in self._events():
            pieces += self._text(event, limit)
            pieces.append(event)
        return pieces if self.behind else pieces + self._text(sizes, limit)

    def _events(self) -> list[Event]:
        path = self.folder.events_path(self.attempt)
        self.behind = False
        data, end = b"", logs.size(path)
        at = self._at["events"]
        while at < end and b"\n" not in data[-_EVENTS_AT_ONCE:]:
            first, piece = logs.read(path, at, end if end - at < _EVENTS_AT_ONCE else at + _EVENTS_AT_ONCE)
            if first == at and not piece:
                break
            data, at = data * (first == at) + piece, first + len(piece)
        *lines, unfinished = data.split(b"\n")
        self._at["events"], self.behind = at - len(unfinished), bool(lines) and at < end
        events = []
        for line in lines:
            with contextlib.suppress(ValueError):  # torn by a crash
                events.append(json.loads(line))
        return [event for event in events if isinstance(event, dict)]

    def _text(self, ends: dict[str, Any], limit: int | None) -> list[Event]:
        pieces = []
        for name in STREAMS:
            path, end = self.folder.log_path(name, self.attempt), ends.get(name, 0)
            while (start := self._at[name]) < end:  # twice, if the log was cut
                try:
                    first, data = logs.read(path, max(start, end - (limit or end)), end)
                except OSError:
                    break
                if not data:
                    break
                skipped, self._at[name] = first > start, first + len(data)
                if skipped:
                    self._decoders[name].reset()
                    data = data.partition(b"\n")[2] or data
                text = self._decoders[name].decode(data)
                self.at_line_start = data.endswith(b"\n")
                pieces.append({"type": "stream", "name": name, "text": text, "skipped": skipped})
        return pieces


def _as_displayed(text: str) -> str:
    """Return the text as a terminal would leave it. A last carriage return stays, for the text to come."""
    if "\x1b[2K" in text:
        text = "\n".join(line.rpartition("\x1b[2K")[2] for line in text.split("\n"))
    if "\r" not in text and "\b" not in text:
        return text
    lines = re.sub(r"\r+\n", "\n", text).split("\n")
    for i, line in enumerate(lines):
        if "\r" in line or "\b" in line:
            shown = part = ""
            for part in map(_apply_backspaces, line.split("\r")):
                # Columns cannot be counted through colour codes, so such a part replaces the line.
                shown = part if part and "\x1b" in part + shown else part + shown[len(part) :]
            lines[i] = f"{shown}\r{part}" if i == len(lines) - 1 and part != shown else shown
    return "\n".join(lines)


def _apply_backspaces(text: str) -> str:
    first, *rest = re.split(r"(\x08+)", text)
    for backspaces, more in zip(rest[::2], rest[1::2], strict=True):
        first = first[: max(len(first) - len(backspaces), 0)] + more
    return first


@dataclass(eq=False)
class Item:
    """An item is one output: printed text (`kind` is stdout or stderr), a display, or an error."""

    kind: str
    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    cut: bool = False  # its start is only in the log
    is_value: bool = False  # of the cell's last expression

    def shown(self) -> str:
        return _as_displayed(self.text + "\n").rstrip("\n")

    @property
    def size(self) -> int:
        return len(self.text) + sum(len(value) for value in self.data.values() if isinstance(value, str))


class Transcript:
    """A transcript is what a cell would hold by now, had the job's code run in it."""

    most_items, most_lines, most_text = 400, KEPT_LINES, KEPT_TEXT

    def __init__(self, folder: JobFolder, attempt: int) -> None:
        self.reader = Reader(folder, attempt)
        self.items: list[Item] = []
        self.dropped = 0
        self._clear_on_next = False

    def update(self, *, to_the_end: bool = False) -> None:
        while True:
            pieces = self.reader.read(self.most_text)
            for piece in pieces:
                self._take(piece)
            if pieces:
                self._trim()
            if not (to_the_end and self.reader.behind):
                return

    def _take(self, piece: Event) -> None:
        kind = piece.get("type")
        if kind == "display" and piece.get("id"):
            for item in self.items:
                if item.display_id == piece["id"]:
                    item.data, item.metadata = piece["data"], piece["metadata"]
            if piece.get("update"):
                return
        if kind == "clear" and piece.get("wait"):
            self._clear_on_next = True
            return
        if kind == "clear" or self._clear_on_next:
            self.items, self.dropped, self._clear_on_next = [], 0, False
        if kind == "stream":
            self._print(piece)
        elif kind == "display":
            item = Item("display", "", piece["data"], piece["metadata"], piece.get("id"))
            item.is_value = bool(piece.get("is_value"))
            self.items.append(item)
        elif kind == "error":
            if piece.get("replaces") and (shown := [item for item in self.items if item.kind == "error"]):
                self.items.remove(shown[-1])
            self.items.append(Item("error", piece["traceback"][-KEPT_TEXT:]))

    def _print(self, piece: Event) -> None:
        # The order of two streams between displays is unknown, so each gets one block.
        recent = self.items[-2:] if self.items and self.items[-1].kind in STREAMS else []
        block = next((item for item in recent if item.kind == piece["name"]), None)
        if block is None:
            self.items.append(block := Item(piece["name"]))
        text = _as_displayed(piece["text"] if piece["skipped"] else block.text + piece["text"])
        lines = self.most_lines + 1
        block.text = "\n".join(text[-self.most_text :].rsplit("\n", lines)[-lines:])
        block.cut |= piece["skipped"] or len(block.text) < len(text)

    def _trim(self) -> None:
        size = sum(item.size for item in self.items)
        while len(self.items) > self.most_items or (size > _KEPT_BYTES and len(self.items) > 1):
            size -= self.items.pop(0).size
            self.dropped += 1
