"""A client and a pilot's head talk over TLS, and both must show the pilot's one certificate.

The link carries only hints: "look in your inbox" one way, "look at these jobs" the other. Where a firewall
keeps the client from the nodes, everything works without it, a fraction of a second later.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection

from nbexec.errors import NbexecError
from nbexec.pilot.files import PilotFiles
from nbexec.store import files
from nbexec.system import wire
from nbexec.system.threads import start_thread

_CONNECT_S = 10.0
_PAUSES_S = (1.0, 300.0)


class HeadLink:
    """This is the client's end of the link. No call blocks."""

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

    def open(self) -> None:
        with self._lock:
            if self._busy or self._closed or time.monotonic() < self._retry_at:
                return
            if contact := self._files.contact():
                self._busy = True
                start_thread("nbexec-pilot", functools.partial(self._serve, contact))

    def wake_head(self) -> None:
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
            context = tls_context(self._files.key, server=False)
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


def new_key() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"nbexec-pilot-{os.urandom(8).hex()}")])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # nodes' clocks differ
        .not_valid_after(now + datetime.timedelta(days=366))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)


def tls_context(path: str, *, server: bool) -> ssl.SSLContext:
    files.check_private(path, os.stat(path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # no one else has this certificate
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_verify_locations(path)
    context.load_cert_chain(path)
    return context
