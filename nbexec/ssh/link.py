from __future__ import annotations

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from nbexec.errors import OptionError, SubmitError
from nbexec.ssh.openssh import LinkDown, Shell
from nbexec.store import Store, files
from nbexec.store.sync import mirror
from nbexec.store.sync.mirror import Receiver
from nbexec.system.threads import start_thread

HEARTBEAT_S = 3.0
SILENCE_S = 20.0


class AgentLink:
    def __init__(
        self,
        shell: Shell,
        root: str,
        store: Store,
        on_message: Callable[[AgentLink, mirror.Header, bytes], None],
    ) -> None:
        """Start reading. `on_message` runs on that thread, so it may `tell`, but neither `ask` nor write."""
        self.host, self.root = shell.host, root  # of the store at the other end
        self.place = f"{shell.host}:{root}"
        self.down = ""  # why, once it is
        self.no_room = ""  # what to say instead, if it went down because the disk here is full
        self.out = mirror.Writer(shell.fd)
        self.receiver = Receiver(store)
        self._shell = shell
        self._on_message = on_message
        self._numbers = itertools.count()
        self._replies: dict[int, Future[mirror.Header]] = {}
        self._to_tell: queue.SimpleQueue[mirror.Header | None] = queue.SimpleQueue()
        shell.raw.timeout_s = SILENCE_S
        start_thread("nbexec-link-in", self._read)
        start_thread("nbexec-link-out", self._write)

    @contextlib.contextmanager
    def writing(self) -> Iterator[mirror.Writer]:
        try:
            yield self.out
        except OSError as error:
            self.close(str(error))
            raise self.error() from None
        except KeyboardInterrupt:
            self.close("a transfer was interrupted")  # perhaps inside a message
            raise

    def error(self) -> LinkDown:
        return LinkDown(self.no_room or f"The link to {self._shell.host} is down: {self.down.rstrip('.')}.")

    def ask(self, what: str, **arguments: Any) -> Any:
        """Wait for the reply for as long as the agent shows signs of life."""
        number = next(self._numbers)
        future = self._replies[number] = Future()
        try:
            if self.down:
                raise self.error()
            with self.writing() as out:
                out.send({"do": what, "number": number, "arguments": arguments})
            reply = future.result()
        finally:
            del self._replies[number]
        if "error" in reply:
            kind = OptionError if reply["option"] else SubmitError
            raise kind(f"On {self._shell.host}: {reply['error']}")
        if "value" not in reply:
            raise self.error()
        return reply["value"]

    def read(self, path: str, at: int, size: int) -> bytes:
        return self.ask("read", path=path, at=at, size=size)

    def tell(self, what: str, **arguments: Any) -> None:
        self._to_tell.put({"do": what, "arguments": arguments})

    def close(self, why: str) -> None:
        self.down = self.down or why
        self._shell.kill()

    def _write(self) -> None:
        with contextlib.suppress(LinkDown), self.writing() as out:
            while header := self._to_tell.get():
                out.send(header)

    def _read(self) -> None:
        why = "the connection was closed"
        try:
            while message := mirror.read_message(self._shell.output):
                if message[0]["do"] != "reply":
                    self._on_message(self, *message)
                elif future := self._replies.get(message[0]["number"]):
                    future.set_result(
                        message[0] | {"value": message[1]} if "raw" in message[0] else message[0]
                    )
        except Exception as error:  # after a full disk too, a new link takes up where this one stopped
            why = str(error) or repr(error)
            if files.is_full(error):
                self.no_room = (
                    f"The disk of {self.receiver.store.root} on this machine is full. Jobs on {self.host} go "
                    "on, and their results come once there is room. `nbexec gc` frees some."
                )
        self.close(why)
        self._to_tell.put(None)
        for future in list(self._replies.values()):
            if not future.done():
                future.set_result({})
        self.receiver.close()
        self.out.detach()
        self._shell.close()
