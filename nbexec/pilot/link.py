"""A connection between a client and a pilot's head, over mutual TLS.

It carries only hints: "look in your inbox" one way, "look at these jobs" the other. Where a firewall
keeps the client from the nodes, everything works without it, a fraction of a second later.
"""

from __future__ import annotations

import contextlib
import functools
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection

from nbexec import wire
from nbexec.errors import NbexecError
from nbexec.pilot import tls
from nbexec.pilot.files import PilotFiles
from nbexec.threads import start_thread

_CONNECT_S = 10.0
_PAUSES_S = (1.0, 300.0)


class HeadLink:
    """The client's end. No call blocks."""

    def __init__(
        self, files: PilotFiles, on_news: Callable[[Collection[str]], None], on_close: Callable[[], None]
    ) -> None:
        self._files = files
        self._on_news = on_news
        self._on_close = on_close
        self._lock = threading.Lock()  # OpenSSL lets one thread at a time use a connection
        self._socket: ssl.SSLSocket | None = None
        self._busy = False
        self._closed = False
        self._retry_at = 0.0
        self._pause = _PAUSES_S[0]

    @property
    def up(self) -> bool:
        return self._socket is not None

    def open(self) -> None:
        with self._lock:
            if self._busy or self._closed or time.monotonic() < self._retry_at:
                return
            if contact := self._files.contact():
                self._busy = True
                start_thread("nbexec-pilot", functools.partial(self._serve, contact))

    def ring(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._socket:
                self._socket.send(b"\n")
        if not self._busy:
            self.open()

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed = True
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _serve(self, contact: tuple[str, int]) -> None:
        with contextlib.suppress(OSError, NbexecError):
            context = tls.context(self._files.key, server=False)
            with socket.create_connection(contact, _CONNECT_S) as plain, context.wrap_socket(plain) as sock:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setblocking(False)
                try:
                    self._socket = sock
                    self._listen(sock)
                finally:
                    with self._lock:
                        self._socket = None
        self._retry_at, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _PAUSES_S[1])
        self._busy = False
        if not self._closed:
            self._on_close()

    def _listen(self, sock: ssl.SSLSocket) -> None:
        decoder = wire.Decoder()
        with selectors.DefaultSelector() as selector:
            selector.register(sock, selectors.EVENT_READ)
            while not self._closed:
                try:
                    with self._lock:
                        data = sock.recv(65536)
                except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    selector.select()
                    continue
                if not data:
                    return
                self._pause = _PAUSES_S[0]
                self._on_news([job_id for news in decoder.feed(data) for job_id in news["changed"]])
