"""Says how far a submit has got, once it has taken a second."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from nbexec.client.callbacks import call_later
from nbexec.notebook import waits
from nbexec.notebook.widgets import frontend
from nbexec.units import format_size

_PATIENCE_S = 1.0
_EVERY_S = 0.5


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._lock = threading.Lock()
        self._written = 0
        self._notice = waits.Notice()
        self._over = False

    def wrote(self, length: int) -> None:
        self._written += length

    def tick(self) -> None:
        # From the callback thread, whose messages go to the running cell: this one, until it is over.
        with self._lock:
            if not self._over:
                written = f"{format_size(self._written)} written, " if self._written else ""
                elapsed = time.monotonic() - self._start
                self._notice.show(f"Submitting: {written}{elapsed:.0f} s. Interrupt to give up.")
                call_later(_EVERY_S, self.tick)

    def close(self, outcome: str) -> None:
        with self._lock:
            self._over = True
            if self._notice.text:
                self._notice.show(f"{outcome} after {time.monotonic() - self._start:.1f} s.")


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the length of each piece written."""
    progress = _Progress()
    if frontend.kernel() is not None:
        call_later(_PATIENCE_S, progress.tick)
    try:
        yield progress.wrote
    except BaseException as error:
        progress.close("Not submitted,")
        if isinstance(error, KeyboardInterrupt):
            raise waits.stopped("Interrupted. Nothing was submitted.") from None
        raise
    progress.close("Submitted")
