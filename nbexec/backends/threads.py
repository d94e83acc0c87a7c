"""Threads of backends' own."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], None]) -> None:
    """In an empty context, so that a kernel does not take its messages for the current cell's."""
    threading.Thread(target=contextvars.Context().run, args=[target], name=name, daemon=True).start()
