"""Starts nbexec's own threads."""

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Its context is empty: with a copy of the cell's, ipykernel 7 would send its messages as that cell's."""
    thread = threading.Thread(target=contextvars.Context().run, args=[target], name=name, daemon=True)
    thread.start()
    return thread
