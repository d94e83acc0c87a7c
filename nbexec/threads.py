"""Starting a thread of ours."""

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """In an empty context: with a copy of the cell's, ipykernel 7 would send its messages as that cell's."""
    thread = threading.Thread(target=contextvars.Context().run, args=[target], name=name, daemon=True)
    thread.start()
    return thread
