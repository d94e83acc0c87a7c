"""Refreshes every live view on the callback thread, within one budget of messages."""

from __future__ import annotations

import math
import threading
import time

from nbexec.client import callbacks

FASTEST_S = 0.2  # between two refreshes of one view
_MESSAGES_PER_S = 50
_LARGEST_TURN_S = 0.02  # then users' callbacks get the thread
_TIME_SHARE = 0.05  # of the kernel's time that one view may take


class View:
    refreshed = 0.0
    urgent = False  # it has a final state to show

    def refresh(self) -> int:
        """Bring the front end up to date, and say how many messages that took."""
        raise NotImplementedError

    def interval(self, live_views: int) -> float | None:
        """Return the seconds until the next refresh, or None to stop."""
        raise NotImplementedError


class Pacer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: dict[View, float] = {}
        self._timer = math.inf
        self._budget = float(_MESSAGES_PER_S)
        self._counted = time.monotonic()

    def wake(self, view: View, delay: float = 0) -> None:
        """Refresh a view after `delay`, or sooner if it was due. Any thread may call this."""
        due = max(time.monotonic() + delay, 0 if view.urgent else view.refreshed + FASTEST_S)
        with self._lock:
            self._due[view] = min(due, self._due.get(view, math.inf))
            self._set_timer(due)

    def forget(self, view: View) -> None:
        with self._lock:
            self._due.pop(view, None)

    def _set_timer(self, when: float) -> None:
        if when < self._timer:
            self._timer = when
            callbacks.call_later(max(when - time.monotonic(), 0), self._turn, when)

    def _turn(self, timer: float) -> None:
        began = time.monotonic()
        with self._lock:
            if timer != self._timer:
                return  # an earlier timer took its place
            self._timer = math.inf
            ready = [view for view, due in self._due.items() if due <= began + 0.01]
            ready.sort(key=lambda view: (not view.urgent, self._due[view]))
        self._budget = min(self._budget + (began - self._counted) * _MESSAGES_PER_S, _MESSAGES_PER_S)
        self._counted = began
        for view in ready:
            if self._budget <= 0 or time.monotonic() - began > _LARGEST_TURN_S:
                break
            self._refresh(view)
        with self._lock:
            rest = FASTEST_S if self._budget <= 0 else _LARGEST_TURN_S
            if self._due:
                self._set_timer(max(min(self._due.values()), time.monotonic() + rest))

    def _refresh(self, view: View) -> None:
        self.forget(view)
        spent = time.thread_time()
        try:
            self._budget -= view.refresh()
            interval = view.interval(len(self._due) + 1)
        except Exception:
            callbacks.log.debug("A view could not be refreshed", exc_info=True)
            interval = 5  # its folder may be out of reach for a while
        view.refreshed = time.monotonic()
        if interval is not None:
            self.wake(view, max(interval, min((time.thread_time() - spent) / _TIME_SHARE, 1)))


pacer = Pacer()
