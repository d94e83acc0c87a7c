from __future__ import annotations

from collections.abc import Callable, Sequence

from nbexec.backends.base import BaseBackend
from nbexec.store import JobFolder


class SupervisedBackend(BaseBackend):
    """A process of ours stands behind such a backend, and reads job folders by itself.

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
        """These jobs were cancelled, held or released in their folders."""
        self.hand_over(folders)

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        """This is called every `poll_interval` while there are unfinished jobs, which `folders()` lists."""

    def warm_up(self) -> None:
        """Get ready for a job that is likely to come, and return at once."""

    def announces(self, folder: JobFolder) -> bool:
        """Tell whether each change to this job is passed to `site.changed`, so that it needs few looks."""
        return False
