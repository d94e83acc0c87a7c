"""A message on a byte stream is a line of JSON, followed by a body of as many bytes as it names.

Both ends always run the same code, so this format need not last.
"""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

from nbexec.store import files

Header = dict[str, Any]
PIECE = 1 << 20  # other threads' messages pass between the pieces of a large file


class Writer:
    """Any number of threads may send."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()

    def send(self, header: Header, body: bytes = b"") -> None:
        data = files.encode({**header, "size": len(body)}) + b"\n" + body
        with self._lock:
            files.write_all(self._fd, data)

    def send_file(
        self, header: Header, fd: int, on_piece: Callable[[int], None] | None = None, most: int | None = None
    ) -> None:
        """Send all that `fd` holds from its position on, or at `most` so many bytes, and close it."""
        room = sys.maxsize if most is None else most
        with open(fd, "rb") as file:
            position, piece = 0, file.read(min(PIECE, room))
            while True:
                following = file.read(min(PIECE, room - position - len(piece)))
                self.send({**header, "at": position, "more": bool(following)}, piece)
                if on_piece:
                    on_piece(len(piece))
                if not following:
                    return
                position, piece = position + len(piece), following

    def detach(self) -> None:
        """Call this before the descriptor is closed, since its number may be used again."""
        with self._lock:
            self._fd = -1


def read(stream: IO[bytes]) -> tuple[Header, bytes] | None:
    """Return None if the stream ends before the whole of the next message."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        return None
    header = json.loads(line)
    body = stream.read(header["size"])
    return (header, body) if len(body) == header["size"] else None
