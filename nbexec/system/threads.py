"""Starts nbexec's own threads."""

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon in an empty context, or ipykernel 7 would send its messages as the cell's."""
    thread = threading.Thread(target=contextvars.Context().run, args=[target], name=name, daemon=True)
    thread.start()
    return thread
