from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import selectors
import shutil
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Sequence

from nbexec.errors import NbexecError, StoreError
from nbexec.store import JobFolder, Store, files, open_store
from nbexec.supervisor.address import Address
from nbexec.supervisor.job_queue import JobQueue
from nbexec.supervisor.process_pool import ProcessPool
from nbexec.system import wire

_UPKEEP_S = 0.5
_IDLE_ALONE_S = 1.0
_IDLE_WITH_CLIENTS_S = 1800.0
_LONGEST_SOCKET_FOLDER = 70


class Supervisor:
    def __init__(self, store: Store, address: Address, listener: socket.socket) -> None:
        self.store = store
        self.address = address
        self.selector = selectors.DefaultSelector()
        self.queue = JobQueue(self._add_news)
        self.pool = ProcessPool(store, self.selector, lambda folder: self._add_news(folder.id), self._stopped)
        self.clients: dict[wire.Channel, str] = {}
        self.last_active = time.monotonic() + 5  # the client that started it has yet to connect
        self._news: list[str] = []
        self.listener, self._is_published = listener, True
        self.selector.register(listener, selectors.EVENT_READ, self._accept)

    def serve(self) -> None:
        self._take(self.address.remembered())
        next_upkeep = 0.0
        while True:
            try:
                self._dispatch()
                wait = self.pool.timeout
                for key, events in self.selector.select(_UPKEEP_S if wait is None else min(wait, _UPKEEP_S)):
                    key.data(events)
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

    def _accept(self, _events: int) -> None:
        sock, _ = self.listener.accept()
        if not wire.same_user(sock):
            sock.close()
            return
        channel: wire.Channel = wire.Channel(
            self.selector, sock, lambda message: self._receive(channel, message), lambda: self._drop(channel)
        )
        self.clients[channel] = ""
        channel.send({"changed": []})

    def _drop(self, channel: wire.Channel) -> None:
        del self.clients[channel]
        self.last_active = time.monotonic()

    def _receive(self, channel: wire.Channel, message: wire.Message) -> None:
        self.last_active = time.monotonic()
        if "client" in message:
            self.clients[channel] = message["client"]
            self.queue.cpus = message["cpus"] or self.queue.cpus
        elif "jobs" in message:
            known = self.queue.jobs if message.get("reminder") else ()
            self._take([job_id for job_id in message["jobs"] if job_id not in known])
        else:
            with contextlib.suppress(StoreError):  # clean-up has taken its environment, so a job starts it
                self.pool.warm(self.clients[channel], message)

    def _take(self, job_ids: Sequence[str]) -> None:
        new = []
        for job_id in dict.fromkeys(job_ids):
            if job_id in self.queue.jobs:
                self.pool.check_cancel(job_id)
                self.queue.review(job_id)
                self._add_news(job_id)  # another client may have held or released it
                continue
            folder = self.store.folder(job_id)
            try:
                job = self.queue.add(folder)
            except NbexecError:
                continue  # damaged, or gone
            new.append(job_id)
            scan = folder.scan()
            if scan.started and not scan.outcome:
                job.placed, self.queue.running[job_id] = True, job
                self.pool.start(folder, {})
            else:
                self.queue.review(job_id)
        self._dispatch()
        if new:
            with contextlib.suppress(OSError):
                self.address.remember(new)

    def _dispatch(self) -> None:
        self._send_news()
        while job := self.queue.next():
            self.pool.backlog = self.queue.has_backlog
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(job.gpus)} if job.gpus else {}
            self.pool.start(job.folder, variables)
        self.pool.backlog = self.queue.has_backlog
        self._send_news()

    def _stopped(self, folder: JobFolder) -> None:
        self._add_news(folder.id)
        self._send_news()
        self.queue.stopped(self.queue.jobs[folder.id])
        if folder.id in self._news:
            self._news.remove(folder.id)

    def _add_news(self, job_id: str) -> None:
        self._news.append(job_id)

    def _send_news(self) -> None:
        if self._news:
            news, self._news = self._news, []
            for channel in self.clients:
                channel.send({"changed": news})

    def _upkeep(self) -> bool:
        """Return False when it is time to exit."""
        for job_id, job in list(self.queue.running.items()):
            if not self.pool.has(job_id):  # an error cut its start or its end short
                self.queue.stopped(job)
        self.queue.recheck()
        self.pool.retire(self._needs_fork_server)
        if self.queue.busy or self.pool.busy:
            self.last_active = time.monotonic()
        elif not self.queue.jobs:
            files.remove(self.address.journal)
        try:
            os.utime(self.address.file)
        except FileNotFoundError:  # the store was deleted
            return self.pool.busy
        if not os.path.exists(self.listener.getsockname()):  # a cleaner of temporary files has removed it
            old, self.listener = self.listener, _listen()
            self.selector.unregister(old)
            _close(old)
            self.selector.register(self.listener, selectors.EVENT_READ, self._accept)
            self._is_published = False
        if not self._is_published:
            self.address.publish(self.listener.getsockname())
            self._is_published = True
        return time.monotonic() - self.last_active < (_IDLE_WITH_CLIENTS_S if self.clients else _IDLE_ALONE_S)

    def _needs_fork_server(self, client: str) -> bool:
        submitters = (job.folder.record.client for job in self.queue.jobs.values())
        return client in self.clients.values() or client in submitters


def _lock(address: Address) -> bool:
    """The lock is this host's alone. Without one, a second supervisor still runs no job twice."""
    try:
        fcntl.flock(files.open_append(address.lock), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _listen() -> socket.socket:
    # The store's own path may be too long for a socket, or on a disk that takes none.
    folder = tempfile.gettempdir()
    is_usable = len(folder) <= _LONGEST_SOCKET_FOLDER and os.path.isdir(folder)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{tempfile.mkdtemp(prefix='nbexec-', dir=folder if is_usable else '/tmp')}/socket")
    listener.listen(64)
    return listener


def _close(listener: socket.socket) -> None:
    shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
    listener.close()


def main(argv: Sequence[str]) -> int:
    """The client that starts it waits until there is a socket, or another supervisor."""
    store = open_store(argv[0])
    store.clients.pinning = False
    store.check()
    address = Address(store)
    if not _lock(address):
        return 0
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(signum, signal.SIG_DFL)  # a thread of an idle kernel hands SIGINT down as ignored
    listener = _listen()
    published, told = os.pipe()
    if os.fork():  # leave the kernel's process tree too, which some tools kill whole
        os.close(told)
        os._exit(0 if os.read(published, 1) else 1)
    supervisor = Supervisor(store, address, listener)
    try:
        address.publish(listener.getsockname())
        os.write(told, b"1")
        os.close(told)
        os.close(published)
        supervisor.serve()
    finally:
        files.remove(address.file)
        _close(supervisor.listener)
    os._exit(0)
