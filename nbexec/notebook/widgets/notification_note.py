"""Follows a job's notification for its card, since a send fails only after the job has ended."""

from __future__ import annotations

from typing import Any

from nbexec.client.group import handles_of
from nbexec.store.notifications import Notification


class NotificationNote:
    def __init__(self, target: Any) -> None:
        self.lines: list[str] = []
        self._open: Notification | None = None  # until it is settled
        if jobs := handles_of(target):
            found = Notification.of([job.record for job in jobs], jobs[0].folder.store)
            self._open = found if jobs[-1].record.meta.notice or found.is_pending else None
            self.look()

    @property
    def may_change(self) -> bool:
        return self._open is not None

    def look(self) -> bool:
        """Return whether it has something else to say now."""
        if (found := self._open) is None:
            return False
        self._open = found if found.is_pending else None
        before, self.lines = self.lines, found.troubles()
        return self.lines != before
