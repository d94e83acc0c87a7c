"""Has the contract of the backends that have a process of ours behind them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbexec.backends.base import BaseBackend
from nbexec.store import JobFolder


class SupervisedBackend(BaseBackend):
    """Hands jobs to a process of ours, which reads their folders by itself.

    It gets each job at once, and sees to dependencies, holds, limits, retries and cancels with no
    client alive. It ends every job that it loses with `JobFolder.conclude`, and may explain a wait
    with `JobFolder.note_status` (keys: state, reason, stuck). `JobFolder.note_submitted` gives a
    job its native id.
    """

    poll_interval: float | None = 1.0

    def hand_over(self, folders: Sequence[JobFolder]) -> None:
        """Take charge of these jobs, which it may have already, or raise `SubmitError`."""
        raise NotImplementedError

    def nudge(self, folders: Sequence[JobFolder]) -> None:
        """Pass on that these jobs were cancelled, held or released in their folders."""
        self.hand_over(folders)

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        """Look after the unfinished jobs, which `folders()` lists. It is called every `poll_interval`."""

    def bring_wanted(self, folder: JobFolder) -> None:
        """Begin to download what is wanted here of a job that has ended elsewhere, and return at once."""

    def warm_up(self) -> None:
        """Get ready for a job that is likely to come, and return at once."""

    def announces(self, folder: JobFolder) -> bool:
        """Tell whether each change to this job is passed to `site.changed`, so that it needs few looks."""
        return False
