"""Forks a fresh process for each job, from one that has libraries imported but has never run user code.

It talks to its supervisor over two sockets: messages on one, and on the other a descriptor for each
fork that is wanted. The fork gets its job through that descriptor.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from nbexec import boot
from nbexec.configuration import environment
from nbexec.errors import StoreError
from nbexec.job_context import context
from nbexec.job_context.state import extent
from nbexec.observing import python_events
from nbexec.store import JobFolder, job_kinds, open_store
from nbexec.supervisor.prefault import Prefaulter
from nbexec.system import processes, wire
from nbexec.worker import interrupts, run, streams, watch
from nbexec.worker.admission import admit

SOON, SPARE = b"n", b"s"  # a request for a fork says whether it will have time on its hands
_QUICK_S = 0.1


class ForkServer:
    def __init__(self, root: str, control: socket.socket, requests: socket.socket) -> None:
        self.store = open_store(root)
        self.store.clients.pinning = False
        self.control = control
        self.requests = requests
        self.environment = ""  # the blob that os.environ equals
        self.tasks: deque[Callable[[], object]] = deque()
        self.prefaulter = Prefaulter()
        self.thread_pools = _ThreadPools()
        self.has_shell = False
        self.wake = os.pipe()

    def serve(self) -> None:
        os.set_blocking(self.wake[1], False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.wake[1], warn_on_full_buffer=False)
        streams.prepare()
        processes.prepare()
        python_events.wrap_functions()
        self._do(partial(_warm, job_kinds.CALL))
        decoder = wire.Decoder()
        sources: list[Any] = [self.control, self.requests, self.wake[0]]
        while True:
            ready = select.select(sources, [], [], 0 if self.tasks else None)[0]
            if self.control in ready:
                if not (data := self.control.recv(1 << 20)):
                    return
                for message in decoder.feed(data):
                    self._plan(message)
            elif self.requests in ready:
                request, fds, _, _ = socket.recv_fds(self.requests, 1, 1)
                if not fds:
                    return
                self._fork(fds[0], request == SPARE)
            elif self.tasks:
                self._do(self.tasks.popleft())  # one at a time, so that no job waits for them all
            if self.wake[0] in ready:
                os.read(self.wake[0], 4096)
                self._reap()

    def _plan(self, message: wire.Message) -> None:
        with contextlib.suppress(StoreError):  # clean-up has taken it
            self._use_environment(message["environment"])
        self.thread_pools.limit(0)  # else a library imported now might take the limit for its default
        sys.path.extend(entry for entry in message.get("path", []) if entry not in sys.path)
        if message.get("shell") and not self.has_shell:
            self.has_shell = True
            self.tasks.append(partial(_warm, job_kinds.CELL))
        self.tasks.extend(partial(importlib.import_module, name) for name in message.get("modules", []))
        self.tasks.append(self._finish_imports)

    def _use_environment(self, blob: str) -> None:
        if blob != self.environment:
            environment.replace(environment.for_template(self.store.read_environment(blob).kernel))
            self.environment = blob

    def _do(self, task: Callable[[], object]) -> None:
        try:
            # Else a library that asks for a GPU as it is imported starts CUDA, which no fork can then use.
            with environment.having({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
                task()
        except ImportError:
            pass  # a job that needs it will say so
        except Exception:
            traceback.print_exc()
        gc.freeze()  # else each job walks all that was imported, and copies its pages

    def _finish_imports(self) -> None:
        if self._finish_imports in self.tasks:
            return
        self.thread_pools.find()
        self.prefaulter.forget_pages()
        watch.modules()
        context.absorb_imports()
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        # A fork would inherit the locks of other threads, but not the threads.
        forkable = threading.active_count() == 1 and not _has_started_cuda()
        self.control.sendall(wire.encode({"settled": True, "forkable": forkable}))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.control.sendall(
                    wire.encode({"pid": ended[0], "exit": os.waitstatus_to_exitcode(ended[1])})
                )

    def _fork(self, fd: int, spare: bool) -> None:
        if not self.tasks:  # here it is done once; in a fork, OpenBLAS would start its threads each time
            self.thread_pools.limit(self.prefaulter.threads)
        with contextlib.suppress(OSError):  # out of memory: the supervisor sees the socket close
            if os.fork() == 0:
                try:
                    self._be_a_job(fd, spare)
                except ConnectionError:
                    pass  # a spare that was dismissed
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        os.close(fd)

    def _be_a_job(self, fd: int, spare: bool) -> NoReturn:
        os.setsid()
        interrupts.defer()
        os.set_inheritable(fd, False)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in (self.control.detach(), self.requests.detach(), *self.wake):
            os.close(other)
        os.write(fd, wire.encode({"pid": os.getpid()}))
        if spare:
            self.prefaulter.touch_pages(lambda: select.select([fd], [], [], 0)[0])
        decoder = wire.Decoder()
        while not (orders := decoder.feed(data := os.read(fd, 65536))):
            if not data:
                os._exit(0)
        folder = self.store.folder(orders[0]["job"])
        code, began = run.NOT_DONE, time.monotonic()
        if (attempt := admit(folder)) is not None:
            self._equip(folder, orders[0])
            code = run.execute(folder, attempt)
            is_cell = job_kinds.of(folder.record).has_variables
            self.prefaulter.note_comparison(is_cell and context.job_extent() != extent.PLAIN)
        with contextlib.suppress(OSError):
            os.write(fd, wire.encode({"done": True}))
            os.read(fd, 1)  # tearing this process down can wait until the client has its result
        if spare and time.monotonic() - began < _QUICK_S:
            self.prefaulter.learn_pages(job_kinds.of(folder.record).has_variables)
        run.leave(code)

    def _equip(self, folder: JobFolder, order: wire.Message) -> None:
        self._use_environment(folder.record.environment)
        if order["node"] is not None:
            environment.replace(environment.on_node(os.environ, order["node"]))
        threads = environment.thread_variables(folder.record, os.environ)
        os.environ.update({**threads, **order["variables"]})
        self.prefaulter.threads = count = int(threads.get("OMP_NUM_THREADS", 0))
        if count and self.tasks:
            self.thread_pools.find()
        self.thread_pools.limit(count)
        if count and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(count)


class _ThreadPools:
    """Limits the threads of loaded libraries, which have read their variables too early for a job's."""

    def __init__(self) -> None:
        self._defaults: list[tuple[Any, int]] = []
        self._count = 0

    def find(self) -> None:
        if "numpy" in sys.modules or "torch" in sys.modules:
            import threadpoolctl

            self.limit(0)
            pools = threadpoolctl.ThreadpoolController().lib_controllers
            self._defaults = [(pool, pool.num_threads) for pool in pools]

    def limit(self, count: int) -> None:
        """Set the number of threads. 0 gives each library its own choice back."""
        if count != self._count:
            self._count = count
            for pool, default in self._defaults:
                pool.set_num_threads(count or default)


def _has_started_cuda() -> bool:
    return "torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized()


def _warm(kind: job_kinds.JobKind) -> None:
    boot.load(kind.runner).warm()


def main(argv: Sequence[str]) -> int:
    root, *fds = argv
    control, requests = (socket.socket(fileno=int(fd)) for fd in fds)
    with contextlib.suppress(ConnectionError):
        ForkServer(root, control, requests).serve()
    os._exit(0)
