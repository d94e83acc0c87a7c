"""Tells until when somebody was at the notebook.

A kernel cannot see whether a page is open, and it works through queued cells with none. But a request
shows that one was open when it was sent.
"""

from __future__ import annotations

import datetime
import math
import time
from typing import Any

_STAYS_S = 10.0  # whoever has run a cell by hand is taken to watch it for this long


class Attendance:
    def __init__(self) -> None:
        self.until = -math.inf  # on this process's monotonic clock
        self._idle_since = -math.inf
        self._offsets: dict[
            str, float
        ] = {}  # by page: what to add to its clock, as the quickest request shows

    def cell_begins(self, request: dict[str, Any] | None, *, is_headless: bool) -> None:
        header = (request or {}).get("header", {})
        if is_headless or not isinstance(date := header.get("date"), datetime.datetime):
            self.until = math.inf  # the output goes into a file, or to a terminal
            return
        page, offset = header.get("session", ""), time.time() - date.timestamp()
        self._offsets[page] = min(offset, self._offsets.get(page, offset))
        sent = time.monotonic() - (offset - self._offsets[page])
        self.until = sent + _STAYS_S if sent >= self._idle_since else sent

    def cell_ends(self) -> None:
        self._idle_since = time.monotonic()
