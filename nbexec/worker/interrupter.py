"""The part of a job's monitor that turns requests in its folder into signals."""

from __future__ import annotations

import contextlib
import os
import time

from nbexec.errors import NbexecError
from nbexec.store import JobFolder, files, requests
from nbexec.store.attempt_files import STOP
from nbexec.store.ranks import leads_ranks
from nbexec.store.requests import Interrupt, Phase
from nbexec.worker import stacks
from nbexec.worker.process_tree import ProcessTree

_YIELD_S = 3.0
_UNYIELDING = (
    "it has not yielded to the interrupt, since it is in compiled code. It stops when that returns. "
    "Cancel ends it now, without its variables"
)


class Interrupter:
    def __init__(self, folder: JobFolder, attempt: int, tree: ProcessTree) -> None:
        self._folder, self._attempt, self._tree = folder, attempt, tree
        self._interval = requests.look_interval(folder)
        self._next_look = time.monotonic() + self._interval
        self._signalled: float | None = None
        self._unanswered: dict[str, float] = {}  # questions for the stack, and when each was first seen
        self._dump_at: int | None = None  # where in the stack file the dump that was asked for begins

    @property
    def can_interrupt(self) -> bool:
        """Tell whether the attempt has started. Before that, SIGINT would end the process."""
        return requests.is_reachable(self._folder, self._attempt) is not None

    @property
    def is_saving(self) -> bool:
        return requests.read_notice(self._folder, self._attempt).phase == Phase.SAVING

    def tick(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + self._interval * 0.8
        with contextlib.suppress(OSError, NbexecError):  # the next look tries again
            names = files.names_in(self._folder.path)
            if STOP in names and requests.stops(self._folder) > self._last().stops and self.can_interrupt:
                self.interrupt()
            if self._signalled and now > self._signalled + _YIELD_S:
                self._signalled = None
                if requests.read_notice(self._folder, self._attempt).phase == Phase.STOPPING:
                    requests.write_notice(self._folder, self._attempt, Phase.UNYIELDING, _UNYIELDING)
            if not leads_ranks(self._folder):
                self._help_with_stacks(names, now)

    def _last(self) -> Interrupt:
        return requests.read_interrupt(self._folder, self._attempt) or Interrupt()

    def interrupt(self, timeout: str = "") -> None:
        folder, attempt = self._folder, self._attempt
        if not self.is_saving:
            requests.write_notice(
                folder, attempt, Phase.STOPPING, "out of time: stopping" if timeout else "stopping"
            )
        requests.write_interrupt(
            folder, attempt, Interrupt(requests.stops(folder), timeout or self._last().timeout)
        )
        self._signalled = time.monotonic()
        self._tree.interrupt()

    def _help_with_stacks(self, names: list[str], now: float) -> None:
        """Dump the stacks if the job gives no answer."""
        # Compiled code then has its lock, which makes that safe.
        asked = [
            token for token, each in requests.questions(self._folder, names).items() if each["do"] == "stack"
        ]
        self._unanswered = {token: self._unanswered.get(token, now) for token in asked}
        path = requests.stack_path(self._folder, self._attempt)
        if not asked:
            self._dump_at = None
        elif self._dump_at is None:
            if now - min(self._unanswered.values()) > self._interval + 0.15:
                self._dump_at = os.stat(path).st_size
                os.kill(self._tree.pid, stacks.SIGNAL)
        elif dump := (text := files.read_text(path))[self._dump_at :]:
            for token in asked:
                requests.answer(self._folder, token, stacks.of_dump(text, dump).encode())
