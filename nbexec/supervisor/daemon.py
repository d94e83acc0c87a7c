"""Runs the supervisor, which queues the jobs that clients name to it and has its pool start them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import selectors
import signal
import time
import traceback
from collections.abc import Sequence

from nbexec.carrier.idle import IdleTimer
from nbexec.carrier.link import Door
from nbexec.errors import NbexecError, StoreError
from nbexec.store import JobFolder, Store, code_copies, files, open_store
from nbexec.supervisor.address import Address, runs_elsewhere
from nbexec.supervisor.job_queue import JobQueue
from nbexec.supervisor.process_pool import ProcessPool
from nbexec.system import wire
from nbexec.worker.notifier import Notifier

_UPKEEP_S = 0.5
_IDLE_ALONE_S = 1.5
_IDLE_WITH_CLIENTS_S = 1800.0
_FIRST_CLIENT_S = 5.0  # for the one that started it to connect


class Supervisor:
    def __init__(self, store: Store, address: Address) -> None:
        self.store = store
        self.address = address
        selector = selectors.DefaultSelector()
        self.door = Door(address.file, selector, self._receive)
        self.queue = JobQueue(self._note_end)
        self.pool = ProcessPool(store, selector, lambda folder: self.door.note(folder.id), self._stopped)
        self._idle, self._alone = IdleTimer(_IDLE_WITH_CLIENTS_S), IdleTimer(_IDLE_ALONE_S)
        self._alone.restart(_FIRST_CLIENT_S)
        self.notifier = Notifier()
        self._ended: set[str] = set()  # they leave the inbox at the next upkeep, when no client is waiting

    def serve(self) -> None:
        self._queue_jobs(self.address.inbox.job_ids())
        next_upkeep = 0.0
        while True:
            try:
                self._dispatch()
                wait = self.pool.timeout
                self.door.wait(_UPKEEP_S if wait is None else min(wait, _UPKEEP_S))
                self._dispatch()
                self.pool.tick()
                if time.monotonic() >= next_upkeep:
                    next_upkeep = time.monotonic() + _UPKEEP_S
                    if not self._upkeep():
                        return
            except (OSError, NbexecError):  # a full disk, say: every step can be taken again
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                time.sleep(_UPKEEP_S)

    def _receive(self, channel: wire.Channel, message: wire.Message) -> None:
        self._restart_timers()
        if "client" in message:
            self.door.clients[channel] = message["client"]
            self.queue.cpus = message["cpus"] or self.queue.cpus
        elif "jobs" in message:
            known = self.queue.jobs if message.get("reminder") else ()
            self._queue_jobs([job_id for job_id in message["jobs"] if job_id not in known])
        else:
            with contextlib.suppress(StoreError):  # clean-up has taken its environment, so a job starts it
                self.pool.warm(self.door.clients[channel], message)

    def _queue_jobs(self, job_ids: Sequence[str]) -> None:
        new = []
        for job_id in dict.fromkeys(job_ids):
            if job_id in self.queue.jobs:
                self.pool.check_cancel(job_id)
                self.queue.review(job_id)
                self.door.note(job_id)  # another client may have held or released it
                continue
            folder = self.store.folder(job_id)
            try:
                if runs_elsewhere(folder):
                    continue
                job = self.queue.add(folder)
            except NbexecError:
                self._ended.add(job_id)  # damaged, or gone
                continue
            new.append(folder)
            scan = folder.scan()
            if scan.started and not scan.outcome:
                job.placed, self.queue.running[job_id] = True, job
                self.pool.start(folder, {})
            else:
                self.queue.review(job_id)
        self._dispatch()
        with contextlib.suppress(OSError):  # for the next supervisor, should this one be killed
            self.address.inbox.add(new)

    def _dispatch(self) -> None:
        self.door.announce()
        while job := self.queue.next():
            self.pool.backlog = self.queue.has_backlog
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(job.gpus)} if job.gpus else {}
            self.pool.start(job.folder, variables)
        self.pool.backlog = self.queue.has_backlog
        self.door.announce()

    def _stopped(self, folder: JobFolder) -> None:
        self.door.announce(folder.id)
        self.queue.stopped(self.queue.jobs[folder.id])
        self.door.news.pop(folder.id, None)

    def _note_end(self, job_id: str) -> None:
        self.door.note(job_id)
        self._ended.add(job_id)

    def _restart_timers(self) -> None:
        self._idle.restart()
        self._alone.restart()

    def _upkeep(self) -> bool:
        """Take again the steps that errors cut short, and tidy up. Return False when it is time to exit."""
        for job_id, job in list(self.queue.running.items()):
            if not self.pool.has(job_id):  # an error cut its start or its end short
                self.queue.stopped(job)
        code_copies.touch_own()
        self.queue.recheck()
        for job_id in self.queue.explain_waits():
            self.door.note(job_id)
        self.notifier.watch(self.store)
        self.pool.retire(self._needs_fork_server)
        if self.queue.busy or self.pool.busy:
            self._restart_timers()
        elif self.door.clients:
            self._alone.restart()
        self.address.inbox.remove(self._ended - self.queue.jobs.keys())
        self._ended.clear()
        try:
            os.utime(self.address.file)
        except FileNotFoundError:  # the store was deleted
            return self.pool.busy
        self.door.mend()
        return not (self._idle.is_up or self._alone.is_up)

    def _needs_fork_server(self, client: str) -> bool:
        submitters = (job.folder.record.client for job in self.queue.jobs.values())
        return client in self.door.clients.values() or client in submitters


def _lock(address: Address) -> bool:
    """Become this host's one supervisor. On a disk with no locks, a second one still runs no job twice."""
    try:
        fcntl.flock(files.open_append(address.lock), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def main(argv: Sequence[str]) -> int:
    """Start a supervisor in the background, and exit once it listens or if there is one already."""
    store = open_store(argv[0])
    store.clients.pinning = False
    store.check()
    address = Address(store)
    if not _lock(address):
        return 0
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(signum, signal.SIG_DFL)  # a thread of an idle kernel hands SIGINT down as ignored
    published, told = os.pipe()
    if os.fork():  # leave the kernel's process tree too, which some tools kill whole
        os.close(told)
        os._exit(0 if os.read(published, 1) else 1)
    supervisor = Supervisor(store, address)
    try:
        supervisor.door.listen()
        os.write(told, b"1")
        os.close(told)
        os.close(published)
        supervisor.serve()
    finally:
        supervisor.door.close()
    supervisor.notifier.finish(_UPKEEP_S)
    os._exit(0)
