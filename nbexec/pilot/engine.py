"""All calls between a pilot's head and its engine, both ways, are made on the head's event loop."""

from __future__ import annotations

from typing import Protocol

from nbexec.pilot.files import PilotFiles
from nbexec.pilot.rules import Amounts
from nbexec.store import JobFolder, Outcome
from nbexec.system import wire


class Listener(Protocol):
    def started(self, job_id: str) -> None: ...

    def stopped(self, job_id: str, fallback: Outcome | None = None) -> None:
        """The job has no process any more. `fallback` ends an attempt that has no outcome."""

    def dispatch(self) -> None:
        """There may be room for another job."""

    def nodes_changed(self) -> None: ...

    def fail(self, reason: str) -> None: ...


class Engine:
    def __init__(self, files: PilotFiles, listener: Listener) -> None:
        self.files = files
        self.record = files.carrier.record
        self.listener = listener
        self.nodes: dict[str, Amounts] = {}
        self.halted = False

    async def start(self) -> None:
        """Return once `nodes` is complete and jobs can be launched."""
        raise NotImplementedError

    def has_room(self, folder: JobFolder) -> bool:
        raise NotImplementedError

    def launch(self, folder: JobFolder, backlog: bool) -> None:
        """Run the job's next attempt, and call `stopped` once. With `backlog`, more jobs are waiting."""
        raise NotImplementedError

    def free_cores(self, job_id: str) -> None:
        """A running job has submitted jobs to this pilot, and probably waits for them: free its cores."""

    def check_cancel(self, job_id: str) -> None:
        """Look now whether this running job has been cancelled."""

    def warm(self, client: str, message: wire.Message) -> None:
        """A client has imported these modules. It may be called before `start`."""

    def halt(self) -> None:
        """Start nothing and report nothing from now on. It may be called from a signal handler."""
        self.halted = True
