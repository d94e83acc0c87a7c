"""A client and a resident tell each other when to look in the store. Both must know the resident's key.

Only job ids cross. Where a firewall keeps the client from the node, all works without it, a little later.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Collection
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener

from nbexec.store.resident_files import ResidentFiles
from nbexec.system import processes
from nbexec.system.threads import start_thread
from nbexec.worker.inspection import start_unlisted_thread

_LOOPBACK = "127.0.0.1"
_LONGEST = 64
_RETRY_S = 5.0
_FAULTS = (OSError, EOFError, AuthenticationError, AssertionError)


def _without_delay(connection: Connection) -> Connection:
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Door:
    """This is the resident's end."""

    def __init__(self, files: ResidentFiles) -> None:
        self._clients: list[Connection] = []
        self._wake, self._wake_writer = os.pipe()
        if "remote" in files.carrier.record.meta:  # behind `host`, nothing listens
            return
        with contextlib.suppress(OSError):  # the node's name has no address
            is_here = files.carrier.record.host == processes.HOST
            host, key = _LOOPBACK if is_here else socket.gethostbyname(processes.HOST), os.urandom(32)
            self._listener = Listener((host, 0), authkey=key)
            files.set_contact(host, int(self._listener.address[1]), key)
            start_unlisted_thread(self._accept)

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(*_FAULTS):
                self._clients.append(_without_delay(self._listener.accept()))
                os.write(self._wake_writer, b".")

    def wait(self, timeout: float) -> None:
        poll = select.poll()
        for fd in (self._wake, *(each.fileno() for each in self._clients)):
            poll.register(fd, select.POLLIN)
        for fd, _ in poll.poll(timeout * 1000):
            with contextlib.suppress(OSError):
                if os.read(fd, 1 << 16):
                    continue
            self._clients[:] = [each for each in self._clients if each.fileno() != fd]

    def announce(self, job_id: str) -> None:
        for client in self._clients:
            with contextlib.suppress(OSError):
                os.set_blocking(client.fileno(), False)  # a client that has stopped must not stop the jobs
                client.send_bytes(job_id.encode())


class Bell:
    """This is the client's end. It connects on a thread of its own."""

    def __init__(
        self, files: ResidentFiles, on_news: Callable[[Collection[str]], None], on_close: Callable[[], object]
    ) -> None:
        self._files, self._on_news, self._on_close = files, on_news, on_close
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._retry_at = 0.0

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def ring(self) -> None:
        if connection := self._connection:
            with contextlib.suppress(OSError):
                os.write(connection.fileno(), b".")
        else:
            self.connect()

    def connect(self) -> None:
        if self._connecting.locked() or time.monotonic() < self._retry_at:
            return
        if (contact := self._files.contact()) and self._connecting.acquire(blocking=False):
            start_thread("nbexec-resident", lambda: self._listen(*contact))

    def _listen(self, address: tuple[str, int], key: bytes) -> None:
        its_host = (self._files.carrier.start_of(1) or {}).get("host")
        with contextlib.suppress(*_FAULTS):
            if address[0] != _LOOPBACK or its_host == processes.HOST:
                with Client(address, authkey=key) as connection:
                    self._connection = _without_delay(connection)
                    while True:
                        self._on_news([connection.recv_bytes(_LONGEST).decode(errors="replace")])
        self._connection, self._retry_at = None, time.monotonic() + _RETRY_S
        self._connecting.release()
        self._on_close()
