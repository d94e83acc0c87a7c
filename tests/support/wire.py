"""A relay on loopback between ssh and the rig's sshd. It counts the bytes, and cuts the link on request."""

import contextlib
import math
import re
import socket
import threading


class Wire:
    def __init__(self, sshd):
        config = self.direct = sshd.config.read_text()
        self._port = int(re.search(r"Port (\d+)", config)[1])
        self._listener = socket.create_server(("127.0.0.1", 0))
        sshd.config.write_text(
            config.replace(f"Port {self._port}", f"Port {self._listener.getsockname()[1]}")
        )
        self.moved, self.is_down, self._limit = 0, False, math.inf
        self._open, self._lock = [], threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.append(self._listener)
        self.cut()

    def cut_after(self, size):
        self._limit = self.moved + size

    def cut(self):
        self.is_down, self._limit = True, math.inf
        while self._open:
            with contextlib.suppress(OSError, IndexError), self._open.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_down = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._open += [near, far]
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 18):
                with self._lock:
                    self.moved += len(piece)
                    if self.moved > self._limit:
                        self.cut()
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)
