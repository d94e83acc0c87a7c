"""The head queues the jobs that come to its inbox, and ends them when the pilot ends. It needs no client."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from nbexec.errors import NbexecError
from nbexec.pilot import allocation, link, rules
from nbexec.pilot.engine import Engine
from nbexec.pilot.files import PilotFiles
from nbexec.states import Cause, JobState
from nbexec.store import JobFolder, Outcome
from nbexec.supervisor.job_queue import JobQueue
from nbexec.system import wire
from nbexec.system.units import format_duration
from nbexec.worker.attempt import Attempt, flush_streams
from nbexec.worker.process_tree import end_descendants

_UPKEEP_S = 0.2
_VISIBLE_S = 60.0  # for what another host wrote to show on a shared disk
_BACKLOG_BYTES = 8 << 20


class Head:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.store = attempt.store
        self.record = attempt.record
        self.files = PilotFiles(attempt.folder)
        module = importlib.import_module(f"nbexec.pilot.{self.record.meta['engine']}_engine")
        self.engine: Engine = module.ENGINE(self.files, self)
        self.queue = JobQueue(self._add_news, self.engine.has_room)
        self._ready = False
        self._ending = False
        self._clients: set[asyncio.StreamWriter] = set()
        self._news: dict[str, None] = {}
        self._unseen: dict[str, float] = {}  # ids whose folders do not show here yet
        self._unsettled: dict[str, float] = {}  # ids whose outcomes do not
        self._last_active = time.monotonic()

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, self._terminated)
        signal.signal(signal.SIGINT, self._terminated)
        self.files.prepare()
        self.files.note(f"got its allocation, and starts {self.record.meta['engine']}")
        self._read_inbox()
        await self.engine.start()
        if os.path.exists(self.files.key):
            context = link.tls_context(self.files.key, server=True)
            host = allocation.listen_address(self.record)
            server = await asyncio.start_server(self._serve_client, host, 0, ssl=context)
            self.files.write_contact(*server.sockets[0].getsockname()[:2])
        self._ready, self._last_active = True, time.monotonic()
        cores = sum(node["cpus"] for node in self.engine.nodes.values())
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

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(writer)
        with contextlib.suppress(OSError):
            while await reader.read(65536):
                self._guarded(self._read_inbox)
        self._clients.discard(writer)
        writer.close()

    def _add_news(self, job_id: str) -> None:
        self._news[job_id] = None

    def _send_news(self) -> None:
        if self._news:
            data, self._news = wire.encode({"changed": list(self._news)}), {}
            for writer in self._clients:
                if not writer.is_closing() and writer.transport.get_write_buffer_size() < _BACKLOG_BYTES:
                    writer.write(data)

    def _read_inbox(self) -> None:
        for message in self.files.collect():
            if "warm" in message:
                self.engine.warm(message["client"], message["warm"])
            for job_id in message.get("jobs", ()):
                self._unseen.setdefault(job_id, time.monotonic())
        for job_id, since in list(self._unseen.items()):
            if self._take(job_id) or time.monotonic() - since > _VISIBLE_S:
                del self._unseen[job_id]
        self.dispatch()

    def _take(self, job_id: str) -> bool:
        if job_id in self.queue.running:
            self.engine.check_cancel(job_id)
        elif job_id not in self.queue.jobs:
            try:
                folder = self.store.folder(job_id)
                if folder.outcome():
                    return True
                self.queue.add(folder)
            except NbexecError:
                return False
            self._last_active = time.monotonic()
            if (parent := folder.record.parent) and parent in self.queue.running:
                self.engine.free_cores(parent)
            if self._ready:
                self._admit(folder)
        self.queue.review(job_id)
        return True

    def _admit(self, folder: JobFolder) -> None:
        scan = folder.scan()
        if why := rules.too_large(folder.record.options, self.record, self.engine.nodes.values()):
            rules.give_up(folder, Outcome.stopped(Cause.SETUP, f"it is too large: {why}"))
        elif scan.noted:  # it waits for the pilot no more
            folder.note_status(scan.attempt, {})

    # The engine's listener

    def dispatch(self) -> None:
        self._send_news()
        while self._ready and not self._ending and (job := self.queue.next()):
            folder = job.folder
            self.engine.launch(folder, self.queue.has_backlog)
            scan = folder.scan()
            if (folder.record.limit_key or scan.attempt > 1) and not scan.submitted:
                with contextlib.suppress(OSError):
                    folder.note_submitted(scan.attempt, rules.native_id(folder.id))
        self._send_news()

    def started(self, job_id: str) -> None:
        self._add_news(job_id)
        self._send_news()

    def stopped(self, job_id: str, fallback: Outcome | None = None) -> None:
        if not self._ending and job_id in self.queue.running:
            self.started(job_id)
            self._unsettled[job_id] = self._last_active = time.monotonic()
            self._guarded(lambda: self._settle(job_id, fallback))

    def _settle(self, job_id: str, fallback: Outcome | None) -> None:
        job = self.queue.running[job_id]
        scan = job.folder.scan()
        if fallback and not scan.outcome and (scan.started or fallback.cause is Cause.SETUP):
            job.folder.conclude(scan.attempt, job.folder.cancellation() if scan.cancelling else fallback)
        elif scan.started and not scan.outcome:
            return  # its node has written an outcome, which does not show here yet
        del self._unsettled[job_id]
        self.queue.stopped(job)
        if fallback is None:
            self._news.pop(job_id, None)
        self.dispatch()

    def nodes_changed(self) -> None:
        if self._ready and not self._ending:
            nodes = self.engine.nodes
            self.files.write_nodes({name: dict(nodes[name]) for name in sorted(nodes)})
            for job_id, job in list(self.queue.jobs.items()):
                if job_id not in self.queue.running:
                    self._admit(job.folder)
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
            overdue = time.monotonic() - since > _VISIBLE_S
            self._settle(job_id, Outcome.stopped(Cause.LOST, "it left no result") if overdue else None)
        self.queue.recheck()
        self._read_inbox()
        idle_timeout = self.record.meta["idle_timeout"]
        if self.queue.busy:
            self._last_active = time.monotonic()
        elif idle_timeout and time.monotonic() - self._last_active >= idle_timeout:
            reason = f"it was idle for {format_duration(idle_timeout)}, and gave its allocation back"
            self.end(Outcome(JobState.DONE, reason=reason, exit_code=0))
        if not self.attempt.folder.exists() and os.path.isdir(os.path.dirname(self.store.root)):
            self.end(None)  # the store was deleted

    def _terminated(self, signum: int, frame: Any) -> None:
        # Jobs get the same signal. Their deaths must not be taken for their own.
        if not self._ending:
            self._ending = True
            self.engine.halt()
            self._loop.call_soon_threadsafe(self.end, None)

    def _why_stopped(self) -> Outcome | None:
        """Return None if the scheduler did it, whose reason a client will learn and pass on to the jobs."""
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
            self.files.withdraw_contact()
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
        late: Iterable[str] = (job_id for m in self.files.collect() for job_id in m.get("jobs", ()))
        for job_id in dict.fromkeys([*self.queue.running, *self.queue.jobs, *late]):
            with contextlib.suppress(OSError, NbexecError):
                rules.give_up(self.store.folder(job_id), outcome)
                self._add_news(job_id)
        self._send_news()


def run(attempt: Attempt) -> NoReturn:
    engine = attempt.record.meta["engine"]
    try:
        head = Head(attempt)
    except ImportError as error:
        raise NbexecError(
            f"its engine cannot be imported: {error}. Install nbexec with the extra [{engine}], from its "
            "folder or git URL, into the Python that the pilot runs."
        ) from None

    async def serve() -> None:
        try:
            await head.serve()
        except NbexecError as error:
            head.fail(str(error))
        except Exception as error:
            traceback.print_exc()
            head.fail(f"its engine raised {type(error).__name__}: {error}")
        head.end(None)

    asyncio.run(serve())
    raise AssertionError("the head ends by exiting")
