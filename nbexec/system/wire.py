"""Carries JSON messages, a line each, over sockets between our own processes."""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
_BACKLOG_BYTES = 8 << 20


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[Message]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        return [json.loads(line) for line in lines]


class Channel:
    """Serves one end of a socket, without blocking, in a selector loop that calls `key.data(events)`."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        sock: socket.socket,
        on_message: Callable[[Message], None],
        on_close: Callable[[], None],
    ) -> None:
        self.sock = sock
        self.closed = False
        self._selector = selector
        self._on_message = on_message
        self._on_close = on_close
        self._decoder = Decoder()
        self._unsent = bytearray()
        sock.setblocking(False)
        selector.register(sock, selectors.EVENT_READ, self._ready)

    def send(self, message: Message) -> None:
        """Send a message, or drop it if the peer has stopped reading: the store tells the same."""
        if not self.closed and len(self._unsent) < _BACKLOG_BYTES:
            waiting = bool(self._unsent)
            self._unsent += encode(message)
            if not waiting and not self._flush():
                self._selector.modify(self.sock, selectors.EVENT_READ | selectors.EVENT_WRITE, self._ready)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._selector.unregister(self.sock)
            self.sock.close()

    def _flush(self) -> bool:
        try:
            del self._unsent[: self.sock.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading will find the end
        return not self._unsent

    def _ready(self, events: int) -> None:
        if not self.closed and events & selectors.EVENT_WRITE and self._flush():
            self._selector.modify(self.sock, selectors.EVENT_READ, self._ready)
        if self.closed or not events & selectors.EVENT_READ:
            return
        try:
            messages = self._decoder.feed(data := self.sock.recv(65536))
        except BlockingIOError:
            return
        except (OSError, ValueError):
            messages, data = [], b""
        with contextlib.ExitStack() as each:  # a handler that raises must not cost the other messages
            for message in reversed(messages):
                each.callback(self._on_message, message)
        if not data:
            self.close()
            self._on_close()
