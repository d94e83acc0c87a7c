"""Runs a pilot's head, which queues the jobs in its inbox and ends them with the pilot."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import importlib
import os
import selectors
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from nbexec.carrier import link, orphans
from nbexec.carrier.idle import IdleTimer
from nbexec.carrier.inbox import Inbox
from nbexec.errors import NbexecError
from nbexec.migrations import pilot_inboxes
from nbexec.pilot import node, rules
from nbexec.pilot.files import PilotFiles
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome, files
from nbexec.supervisor.job_queue import JobQueue
from nbexec.worker.attempt import Attempt, flush_streams
from nbexec.worker.process_tree import end_descendants

_UPKEEP_S = 0.2


class Engine:
    """Runs jobs on a pilot's nodes. All calls between it and its head, both ways, are made on one loop."""

    def __init__(self, head: Head) -> None:
        self.head, self.files, self.record = head, head.files, head.record
        self.nodes: dict[str, rules.Amounts] = {}
        self.halted = False

    async def start(self) -> None:
        """Return once `nodes` is complete and jobs can be launched."""
        raise NotImplementedError

    def has_room(self, folder: JobFolder) -> bool:
        raise NotImplementedError

    def launch(self, folder: JobFolder, backlog: bool) -> None:
        """Run the job's next attempt, and call `head.stopped` once. With `backlog`, more jobs are waiting."""
        raise NotImplementedError

    def tell_nodes(self, method: str, *args: Any) -> None:
        """Call a method of each `Node`, if the engine has those."""

    def halt(self) -> None:
        """Start nothing and report nothing from now on. It may be called from a signal handler."""
        self.halted = True


class Head:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.store = attempt.store
        self.record = attempt.record
        self.files = PilotFiles(attempt.folder)
        self._inbox = Inbox.of(attempt.folder)
        self._selector = selectors.DefaultSelector()
        self.door = link.Door(attempt.folder.file(link.CONTACT), self._selector)
        module = importlib.import_module(f"nbexec.pilot.{self.record.meta.engine}_engine")
        self.engine: Engine = module.ENGINE(self)
        self.queue = JobQueue(self.door.note, self.engine.has_room)
        self._idle = IdleTimer(self.record.meta.idle_timeout)
        self._ready = False
        self._ending = False
        self._unsettled: dict[str, float] = {}  # ids whose outcomes do not show here yet

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, self._terminated)
        signal.signal(signal.SIGINT, self._terminated)
        self.files.prepare()
        left = map(self.store.folder, pilot_inboxes.job_ids(self.attempt.folder.path))
        self._inbox.add(job for job in left if job.exists())
        self.files.note(f"got its allocation, and starts {self.record.meta.engine}")
        await self.engine.start()
        self.door.listen(node.listen_address(self.record))
        self._loop.add_reader(self._selector.fileno(), self._answer_door)  # type: ignore[attr-defined]
        self._ready = True
        self._idle.restart()
        cores = sum(amounts["cpus"] for amounts in self.engine.nodes.values())
        self.files.note(f"takes jobs: {cores} core(s) on {', '.join(sorted(self.engine.nodes))}")
        self.nodes_changed()
        while True:
            self._guarded(self._upkeep)
            await asyncio.sleep(_UPKEEP_S)

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (OSError, NbexecError):  # a full disk, say: every step can be taken again
            with contextlib.suppress(OSError):
                traceback.print_exc()

    # Clients

    def _answer_door(self) -> None:
        self.door.wait(0)
        self._guarded(self._read_inbox)

    def _read_inbox(self) -> None:
        """Queue the new jobs, and look again at those that a client has entered again."""
        for message in self._inbox.collect():
            self.engine.tell_nodes("warm", message["client"], message["warm"])
        freed = set()
        for job_id in self._inbox.job_ids():
            with contextlib.suppress(NbexecError):  # its folder does not show here yet
                if job_id not in self.queue.jobs and not (folder := self.store.folder(job_id)).outcome():
                    self.queue.add(folder)
                    self._idle.restart()
                    if (parent := folder.record.parent) in self.queue.running and parent not in freed:
                        self.engine.tell_nodes("free_cores", parent)  # it probably waits for this job
                        freed.add(parent)
                    self._check_size(folder)
                self.queue.review(job_id)
                self._inbox.remove([job_id])
        self.dispatch()

    def _check_size(self, folder: JobFolder) -> None:
        scan = folder.scan()
        if why := rules.too_large(folder.record.options, self.record, self.engine.nodes.values()):
            orphans.give_up(folder, Outcome.stopped(Cause.SETUP, f"it is too large: {why}"))
        elif scan.noted and not self.queue.jobs[folder.id].told:  # it waits for the pilot no more
            folder.note_status(scan.attempt, {})

    # What the engine calls

    def dispatch(self) -> None:
        """Launch the jobs that there is room for."""
        self.door.announce()
        while not self._ending and (job := self.queue.next()):
            folder = job.folder
            self.engine.launch(folder, self.queue.has_backlog)
            scan = folder.scan()
            if (folder.record.limit_key or scan.attempt > 1) and not scan.submitted:
                with contextlib.suppress(OSError):
                    folder.note_submitted(scan.attempt, rules.native_id(folder.id))
        self.door.announce()

    def stopped(self, job_id: str, fallback: Outcome | None = None) -> None:
        """Note that a job has no process any more. `fallback` ends an attempt that has no outcome."""
        if not self._ending and job_id in self.queue.running:
            self.door.announce(job_id)
            self._idle.restart()
            self._unsettled[job_id] = time.monotonic()
            self._guarded(lambda: self._close_attempt(job_id, fallback))

    def _close_attempt(self, job_id: str, fallback: Outcome | None) -> None:
        job = self.queue.running[job_id]
        scan = job.folder.scan()
        if fallback and not scan.outcome and (scan.started or fallback.cause is Cause.SETUP):
            job.folder.conclude(scan.attempt, job.folder.cancellation() if scan.cancelling else fallback)
        elif scan.started and not scan.outcome:
            return  # its node has written an outcome, which does not show here yet
        del self._unsettled[job_id]
        self.queue.stopped(job)
        if fallback is None:
            self.door.news.pop(job_id, None)
        self.dispatch()

    def nodes_changed(self) -> None:
        if self._ready and not self._ending:
            nodes = self.engine.nodes
            self.files.write_nodes({name: dict(nodes[name]) for name in sorted(nodes)})
            for job_id, job in list(self.queue.jobs.items()):
                if job_id not in self.queue.running:
                    self._check_size(job.folder)
                    self.queue.review(job_id)
            self.dispatch()

    def fail(self, reason: str) -> None:
        if not self._ending:
            self.end(Outcome.stopped(Cause.NODE if self._ready else Cause.SETUP, reason, 1))

    # Its end

    def _upkeep(self) -> None:
        if self._ending:
            return
        for job_id, since in list(self._unsettled.items()):
            overdue = time.monotonic() - since > node.VISIBLE_S
            self._close_attempt(job_id, Outcome.stopped(Cause.LOST, "it left no result") if overdue else None)
        self.queue.recheck()
        for job_id in self.queue.explain_waits():
            self.door.note(job_id)
        self._read_inbox()
        if self.queue.busy:
            self._idle.restart()
        elif self._idle.is_up:
            self.end(dataclasses.replace(self._idle.outcome(", and gave its allocation back"), exit_code=0))
        if not self.attempt.folder.exists() and os.path.isdir(os.path.dirname(self.store.root)):
            self.end(None)  # the store was deleted

    def _terminated(self, signum: int, frame: Any) -> None:
        # Jobs get the same signal. Their deaths must not be taken for their own.
        if not self._ending:
            self._ending = True
            self.engine.halt()
            self._loop.call_soon_threadsafe(self.end, None)

    def _why_stopped(self) -> Outcome | None:
        """Say who is ending it, or None for its scheduler, whose reason a client will pass on."""
        carrier, number = self.attempt.folder, self.attempt.number
        if carrier.cancelling:
            return carrier.cancellation()
        elapsed = time.time() - (carrier.start_of(number) or {}).get("time", time.time())
        if carrier.stopping(number) and elapsed > self.record.options.get("time", float("inf")) - 1:
            return Outcome.stopped(Cause.TIMEOUT, "")
        return None

    def end(self, own: Outcome | None) -> NoReturn:
        """Exit with the outcome `own`. Without one, whoever is stopping the pilot writes its outcome."""
        self._ending = True
        try:
            self.engine.halt()
            end_descendants()
            self.door.close()
            files.remove(self.files.key)
            if why := own or self._why_stopped():
                self._end_jobs(rules.outcome_for_jobs(self.record, why))
            if own:
                flush_streams()
                self.attempt.folder.conclude(self.attempt.number, own)
        except Exception:
            traceback.print_exc()
        flush_streams()
        if own is None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0 if own and own.state is JobState.DONE else 1)

    def _end_jobs(self, outcome: Outcome) -> None:
        for job_id in dict.fromkeys([*self.queue.running, *self.queue.jobs, *self._inbox.job_ids()]):
            with contextlib.suppress(OSError, NbexecError):
                orphans.give_up(self.store.folder(job_id), outcome)
                self.door.note(job_id)
        self.door.announce()


def run(attempt: Attempt) -> NoReturn:
    asyncio.run(_run(attempt))


async def _run(attempt: Attempt) -> NoReturn:
    try:
        head = Head(attempt)
    except ImportError as error:
        raise NbexecError(
            f"its engine cannot be imported: {error}. Install nbexec with the extra "
            f"[{attempt.record.meta.engine}], from its folder or git URL, into the pilot's Python."
        ) from None
    try:
        await head.serve()
    except NbexecError as error:
        head.fail(str(error))
    except Exception as error:
        traceback.print_exc()
        head.fail(f"its engine raised {type(error).__name__}: {error}")
    head.end(None)
