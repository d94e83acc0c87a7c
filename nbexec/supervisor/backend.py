from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from nbexec import boot
from nbexec.backends import this_machine
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError
from nbexec.store import JobFolder, files
from nbexec.supervisor.address import Address
from nbexec.supervisor.base import SupervisedBackend
from nbexec.supervisor.job_queue import visible_gpus
from nbexec.supervisor.preload import Imports
from nbexec.system import processes, wire
from nbexec.system.threads import start_thread

_START_TIMEOUT_S = 60.0
_REMIND_S = 5.0


class LocalBackend(SupervisedBackend):
    options = frozenset({"gpus", "ranks"})

    def __init__(self) -> None:
        self.parallelism = max(2, _cpus() or processes.usable_cpus())
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._origin = 0
        self._imports = Imports()
        self._warming = False
        self._remind_at = 0.0

    def check(self, options: Options) -> None:
        super().check(options)
        if options.gpus and options.gpus > (count := len(visible_gpus(os.environ))):
            raise OptionError(
                f"The job asks for {options.gpus} GPU(s), and this machine shows {count}. "
                "Nothing was submitted. Ask for fewer, or choose another backend."
            )
        this_machine.check(options, _cpus() or processes.usable_cpus())

    def hand_over(self, folders: Sequence[JobFolder], **flags: bool) -> None:
        if ours := [folder.id for folder in folders if not self._runs_elsewhere(folder)]:
            self._send({"jobs": ours, **flags})

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        """Name every unfinished job again and again, so that none depends on one message getting through."""
        if self._socket is None or time.monotonic() >= self._remind_at:
            self.hand_over(folders(), reminder=True)
            self._remind_at = time.monotonic() + _REMIND_S

    def announces(self, folder: JobFolder) -> bool:
        return folder.record.host == processes.HOST

    def warm_up(self) -> None:
        if (self._socket is None or self._imports.changed) and not self._warming:
            self._warming = True
            start_thread("nbexec-warm-up", self._warm)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _warm(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # a submit will meet the same, and say so
            self.site.store.prepare()
            self._send(None)
        self._warming = False

    def _runs_elsewhere(self, folder: JobFolder) -> bool:
        host = folder.record.host
        return host != processes.HOST and Address(self.site.store, host).recently_alive()

    def _send(self, message: wire.Message | None) -> None:
        with self._lock:
            if self._origin != self.site.store.origin:  # the store was deleted, and made anew
                self._disconnect()
            for last_try in (False, True):
                try:
                    sock = self._socket or self._connect()
                    messages = filter(None, [self._imports.news(self.site.store), message])
                    sock.sendall(b"".join(map(wire.encode, messages)))
                    return
                except OSError as error:
                    self._disconnect()
                    if last_try:
                        raise SubmitError(f"Cannot reach the supervisor of local jobs: {error}.") from None
                except BaseException:
                    self._disconnect()  # an interrupt may have cut a message short
                    raise

    def _disconnect(self) -> None:
        sock, self._socket = self._socket, None
        if sock:
            self._remind_at = 0.0
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> socket.socket:
        store = self.site.store
        store.prepare()
        address, deadline = Address(store), time.monotonic() + _START_TIMEOUT_S
        while (sock := _try_connect(address)) is None:
            if time.monotonic() > deadline or not _start_supervisor(store.root, address):
                said = files.read_text(address.log, 2000).strip()
                raise SubmitError(f"The supervisor of local jobs did not start. {address.log} ends:\n{said}")
        sock.sendall(wire.encode({"client": store.client_id, "cpus": _cpus()}))
        self._socket, self._origin, self._imports = sock, store.origin, Imports()
        start_thread("nbexec-local", functools.partial(self._listen, sock))
        return sock

    def _listen(self, sock: socket.socket) -> None:
        decoder = wire.Decoder()
        with contextlib.suppress(OSError):
            while data := sock.recv(65536):
                self.site.changed([job_id for news in decoder.feed(data) for job_id in news["changed"]])
        with self._lock:
            if self._socket is sock:
                self._disconnect()
            sock.close()


def _cpus() -> int | None:
    text = os.environ.get("NBEXEC_LOCAL_CPUS", "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise OptionError(f"NBEXEC_LOCAL_CPUS is {text!r}. Set it to a whole number from 1 up.")
    return int(text) if text else None


def _try_connect(address: Address) -> socket.socket | None:
    """Return a socket only if the supervisor has answered, and so is not about to exit."""
    if (path := address.socket_path()) is None:
        return None
    sock = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        sock.settimeout(_START_TIMEOUT_S)
        sock.connect(path)
        if wire.same_user(sock) and sock.recv(1, socket.MSG_PEEK):
            sock.settimeout(None)
            return sock
    sock.close()
    return None


def _start_supervisor(root: str, address: Address) -> bool:
    with open(files.open_append(address.log), "wb") as log:
        started = subprocess.run(
            boot.command("nbexec.supervisor.daemon", root),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env={**environment.travelling(os.environ), processes.HOST_VARIABLE: processes.HOST},
            start_new_session=True,
        )
    return started.returncode == 0
