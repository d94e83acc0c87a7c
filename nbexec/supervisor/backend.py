"""Hands jobs to this host's supervisor, and starts one if none is running."""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from nbexec.backends import this_machine
from nbexec.carrier.link import Bell
from nbexec.configuration import environment
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, SubmitError
from nbexec.store import JobFolder, Store, files
from nbexec.supervisor import allocations
from nbexec.supervisor.address import (
    CONFINEMENT,
    CONFINEMENT_VARIABLE,
    Address,
    is_ours,
    own_allocation,
    runs_elsewhere,
)
from nbexec.supervisor.base import SupervisedBackend
from nbexec.supervisor.job_queue import visible_gpus
from nbexec.supervisor.preload import Imports
from nbexec.system import processes, wire
from nbexec.system.threads import start_thread

_SPAWN_WAIT_S = 1.0
_START_TIMEOUT_S = 60.0
_REMIND_S = 5.0


class LocalBackend(SupervisedBackend):
    options = frozenset({"gpus", "ranks"})

    def __init__(self) -> None:
        self.parallelism = max(2, _cpus() or processes.usable_cpus())
        self._lock = threading.Lock()
        self._bell = Bell(lambda job_ids: self.site.changed(job_ids))
        self._origin = 0
        self._imports = Imports()
        self._warming = False
        self._spawned = threading.Event()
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
        allocations.end_orphans(folder for folder in folders if not is_ours(folder))
        if ours := [folder.id for folder in folders if not runs_elsewhere(folder)]:
            self._send({"jobs": ours, **flags})

    def tend(self, folders: Callable[[], Sequence[JobFolder]]) -> None:
        """Name every unfinished job again and again, so that none depends on one message getting through."""
        if not self._bell.is_connected or time.monotonic() >= self._remind_at:
            self.hand_over(folders(), reminder=True)
            self._remind_at = time.monotonic() + _REMIND_S

    def announces(self, folder: JobFolder) -> bool:
        return is_ours(folder)

    def warm_up(self) -> None:
        """Connect in the background, but let no user's code run until a new supervisor has been spawned.

        A child briefly shares every open file. It would keep the lock of one that a cell has just closed.
        """
        may_spawn = not self._bell.is_connected
        if (may_spawn or self._imports.changed) and not self._warming:
            self._warming = True
            self._spawned.clear()
            start_thread("nbexec-warm-up", self._warm)
            self._spawned.wait(_SPAWN_WAIT_S if may_spawn else 0)

    def close(self) -> None:
        self._bell.hang_up()

    def _warm(self) -> None:
        with contextlib.suppress(NbexecError, OSError):  # a submit will meet the same, and say so
            self.site.store.prepare()
            self._send(None)
        self._spawned.set()
        self._warming = False

    def _send(self, message: wire.Message | None) -> None:
        with self._lock:
            if self._origin != self.site.store.origin:  # the store was deleted, and made anew
                self._bell.hang_up()
            for last_try in (False, True):
                try:
                    if not self._bell.is_connected:
                        self._connect()
                    self._bell.send(*filter(None, [self._imports.news(self.site.store), message]))
                    return
                except BaseException as error:
                    self._bell.hang_up()  # an interrupt, too, may have cut a message short
                    if not isinstance(error, OSError):
                        raise
                    if last_try:
                        raise SubmitError(f"Cannot reach the supervisor of local jobs: {error}.") from None

    def _connect(self) -> None:
        store = self.site.store
        store.prepare()
        address, deadline = Address(store), time.monotonic() + _START_TIMEOUT_S
        while not self._bell.connect(address.file):
            if time.monotonic() > deadline or not _start_supervisor(store, address, self._spawned):
                said = files.read_text(address.log, 2000).strip()
                raise SubmitError(f"The supervisor of local jobs did not start. {address.log} ends:\n{said}")
        self._origin, self._imports, self._remind_at = store.origin, Imports(), 0.0
        self._bell.send({"client": store.client_id, "cpus": _cpus()})


def _cpus() -> int | None:
    text = os.environ.get("NBEXEC_LOCAL_CPUS", "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise OptionError(f"NBEXEC_LOCAL_CPUS is {text!r}. Set it to a whole number from 1 up.")
    return int(text) if text else None


def _start_supervisor(store: Store, address: Address, spawned: threading.Event) -> bool:
    env = {**environment.travelling(os.environ), processes.HOST_VARIABLE: processes.HOST}
    env[CONFINEMENT_VARIABLE] = CONFINEMENT
    if allocation := own_allocation(store):
        env[environment.JOB_VARIABLE] = allocation
    with open(files.open_append(address.log), "wb") as log:
        process = subprocess.Popen(
            store.code.command("nbexec.supervisor.daemon", store.root),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=env,
            start_new_session=True,
        )
    spawned.set()
    return process.wait() == 0
