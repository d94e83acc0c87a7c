"""Carries hints between a carrier's `Door` and each client's `Bell`. They only make things faster.

The carrier sends {"changed": [job ids]}, the first time with none, to say that the link is up. It writes
where it listens to a private file in the store:

- The supervisor has a Unix socket, and each end checks the other's user. Clients send it their messages.
- A pilot or a resident may be on another node, so it has a TCP port and a key. What a client sends there
  only means "look in your inbox". Behind a firewall, all works without the link, a little later.

On a port, each end first proves that it has read the key, and the key itself never crosses:

    carrier: challenge A      client: HMAC(key, "client" + A), challenge B      carrier: HMAC(key, "door" + B)
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import selectors
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from nbexec.store import files
from nbexec.system import processes, wire
from nbexec.system.threads import start_thread

CONTACT = "link.json"  # in the folder of a pilot or a resident
LOOPBACK = "127.0.0.1"
_SIZE = 32  # of a key, a challenge and a proof
_MOST_STRANGERS = 64
_LONGEST_SOCKET_FOLDER = 70
_CONNECT_S, _GREETING_S = 10.0, 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 300.0


class Door:
    """The carrier's end. It never blocks, and lives in a selector loop that calls `key.data(events)`."""

    def __init__(
        self,
        contact: str,
        selector: selectors.BaseSelector,
        on_message: Callable[[wire.Channel, wire.Message], None] = lambda client, message: None,
    ) -> None:
        self.clients: dict[wire.Channel, str] = {}  # each with its id, for a carrier that notes it
        self.news: dict[str, None] = {}  # the ids of the jobs that the next `announce` will name
        self._contact = contact
        self._selector = selector
        self._on_message = on_message
        self._key = os.urandom(_SIZE)
        self._listener: socket.socket | None = None
        self._strangers: list[socket.socket] = []  # that have yet to give their proof

    def listen(self, host: str | None = None) -> None:
        """Listen on a port of `host`, or else on a Unix socket, and tell clients where."""
        listener = socket.create_server((host, 0)) if host else _unix_listener()
        contact = {**processes.identity(), "socket": listener.getsockname(), "key": self._key.hex()}
        try:
            files.publish(self._contact, [files.encode(contact)])
        except OSError:
            _close_listener(listener)
            raise
        self._stop_listening()
        self._listener = listener
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, functools.partial(self._accept, listener))

    def mend(self) -> None:
        """Listen anew if a cleaner of temporary files has removed the Unix socket."""
        if self._listener and not os.path.exists(self._listener.getsockname()):
            self.listen()

    def close(self) -> None:
        """Take no more clients. Those that it has still get news."""
        files.remove(self._contact)
        self._stop_listening()

    def wait(self, timeout: float) -> None:
        """Serve the selector, once it has something to do or `timeout` seconds have passed."""
        for key, events in self._selector.select(timeout):
            key.data(events)

    def note(self, job_id: str) -> None:
        self.news[job_id] = None

    def announce(self, *job_ids: str) -> None:
        """Tell every client that these jobs have changed, and those that were noted."""
        if changed := list({**self.news, **dict.fromkeys(job_ids)}):
            self.news = {}
            for client in self.clients:
                client.send({"changed": changed})

    def _stop_listening(self) -> None:
        if listener := self._listener:
            self._listener = None
            self._selector.unregister(listener)
            _close_listener(listener)

    def _accept(self, listener: socket.socket, _events: int) -> None:
        with contextlib.suppress(OSError):  # the peer has left already
            sock, _ = listener.accept()
            if sock.family != socket.AF_UNIX:
                self._challenge(sock)
            elif _is_same_user(sock):
                self._admit(sock)
            else:
                sock.close()

    def _challenge(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.send(challenge := os.urandom(_SIZE))
        self._selector.register(sock, selectors.EVENT_READ, functools.partial(self._check, sock, challenge))
        self._strangers.append(sock)
        if len(self._strangers) > _MOST_STRANGERS:  # silent ones must not use up the carrier's descriptors
            self._selector.unregister(oldest := self._strangers.pop(0))
            oldest.close()

    def _check(self, sock: socket.socket, challenge: bytes, _events: int) -> None:
        if sock not in self._strangers:
            return
        self._strangers.remove(sock)
        self._selector.unregister(sock)
        with contextlib.suppress(OSError):
            answer = sock.recv(2 * _SIZE)
            _verify(answer[:_SIZE], self._key, b"client" + challenge)
            sock.send(_proof(self._key, b"door" + answer[_SIZE:]))
            self._admit(sock)
            return
        sock.close()

    def _admit(self, sock: socket.socket) -> None:
        def forget() -> None:
            del self.clients[client]

        client = wire.Channel(self._selector, sock, lambda said: self._on_message(client, said), forget)
        self.clients[client] = ""
        client.send({"changed": []})


class Bell:
    """The client's end. A thread of its own calls `on_news`, and `on_change` when the link comes or goes."""

    def __init__(
        self, on_news: Callable[[Collection[str]], None], on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._on_news, self._on_change = on_news, on_change
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()  # so that no thread writes to a descriptor that another has closed
        self._connecting = threading.Lock()
        self._retry_at, self._pause_s = 0.0, _FIRST_PAUSE_S

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    def connect(self, contact: str) -> bool:
        """Connect, and return True only if the carrier has answered, and so is not about to exit."""
        if (sock := _dial(files.read_note(contact))) is None:
            return False
        self._socket, self._pause_s = sock, _FIRST_PAUSE_S
        start_thread("nbexec-link", functools.partial(self._listen, sock))
        return True

    def connect_soon(self, contact: str) -> None:
        """Connect on another thread, if the carrier listens and no recent try has failed."""

        def connect() -> None:
            if not self.connect(contact):
                self._retry_at = max(self._retry_at, time.monotonic() + self._pause_s)
                self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
            self._connecting.release()

        if self._socket or self._connecting.locked() or time.monotonic() < self._retry_at:
            return
        if files.read_note(contact) and self._connecting.acquire(blocking=False):
            start_thread("nbexec-link", connect)

    def send(self, *messages: wire.Message) -> None:
        with self._lock:
            if self._socket is None:
                raise ConnectionResetError("it has hung up")
            self._socket.sendall(b"".join(map(wire.encode, messages)))

    def ring(self) -> None:
        """Have the carrier look in its inbox. This never waits, even for one that has stopped reading."""
        with self._lock, contextlib.suppress(OSError):
            if self._socket:
                self._socket.send(wire.encode({}), socket.MSG_DONTWAIT)

    def hang_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            sock, self._socket = self._socket, None
            if sock:
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._retry_at = math.inf
        self.hang_up()

    def _listen(self, sock: socket.socket) -> None:
        self._on_change()
        decoder = wire.Decoder()
        with contextlib.suppress(OSError, ValueError):
            while data := sock.recv(65536):
                self._on_news([job_id for news in decoder.feed(data) for job_id in news["changed"]])
        with self._lock:
            if self._socket is sock:
                self._socket = None
            sock.close()
        self._on_change()


def _dial(contact: dict[str, Any] | None) -> socket.socket | None:
    if not (contact and contact.get("socket")):
        return None
    address, is_alive = contact["socket"], processes.alive(contact)
    is_unix = isinstance(address, str)
    if (is_unix and not is_alive) or (address[0] == LOOPBACK and is_alive is None):
        return None  # here, that address would be someone else's
    sock = socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET)
    with contextlib.suppress(OSError):
        sock.settimeout(_GREETING_S if is_unix else _CONNECT_S)
        sock.connect(address if is_unix else tuple(address))
        if not is_unix:
            _exchange_proofs(sock, bytes.fromhex(contact["key"]))
        if (not is_unix or _is_same_user(sock)) and sock.recv(1, socket.MSG_PEEK):
            sock.settimeout(None)
            return sock
    sock.close()
    return None


def _exchange_proofs(sock: socket.socket, key: bytes) -> None:
    sock.settimeout(None)  # a resident answers only between its jobs
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    theirs, ours = sock.recv(_SIZE, socket.MSG_WAITALL), os.urandom(_SIZE)
    sock.sendall(_proof(key, b"client" + theirs) + ours)
    _verify(sock.recv(_SIZE, socket.MSG_WAITALL), key, b"door" + ours)


def _proof(key: bytes, text: bytes) -> bytes:
    import hmac  # slow to import, and a local job needs none

    return hmac.digest(key, text, "sha256")


def _verify(proof: bytes, key: bytes, text: bytes) -> None:
    import hmac

    if not hmac.compare_digest(proof, _proof(key, text)):
        raise PermissionError("the other end does not know the key")


def _is_same_user(sock: socket.socket) -> bool:
    """Check the peer of a Unix socket. Where the system cannot tell, its private folder is the guard."""
    if not hasattr(socket, "SO_PEERCRED"):
        return True
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return struct.unpack("3i", credentials)[1] == os.geteuid()


def socket_folder() -> str:
    """Return a folder for sockets. The store's own path may be too long, or on a disk that takes none."""
    folder = tempfile.gettempdir()
    return folder if len(folder) <= _LONGEST_SOCKET_FOLDER and os.path.isdir(folder) else "/tmp"


def _unix_listener() -> socket.socket:
    private = tempfile.mkdtemp(prefix="nbexec-", dir=socket_folder())
    return socket.create_server(f"{private}/socket", family=socket.AF_UNIX)


def _close_listener(listener: socket.socket) -> None:
    if listener.family == socket.AF_UNIX:
        shutil.rmtree(os.path.dirname(listener.getsockname()), ignore_errors=True)
    listener.close()
