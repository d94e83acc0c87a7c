"""Runs a job that is a program."""

from __future__ import annotations

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

from nbexec import boot
from nbexec.states import Cause
from nbexec.system.processes import signal_name
from nbexec.worker import interrupts, watch
from nbexec.worker.attempt import Attempt, Finish


def _wait(attempt: Attempt, argv: list[str]) -> int:
    """Run the program. It gets an interrupt too, and decides for itself whether to end."""

    container = None
    if "container" in attempt.record.options:
        container = boot.load("nbexec.worker.container").Container(attempt)

    def on_interrupt(*_: object) -> None:
        interrupts.acknowledge()
        if container and not container.send(signal.SIGINT):  # the program has not started yet
            container.send(signal.SIGTERM)

    def wait() -> int:
        # An exception inside `wait` could lose the program's exit code.
        signal.signal(signal.SIGINT, on_interrupt)
        if container:
            watch.note_command(argv)
            return int(container.run_program(argv))
        return subprocess.Popen(argv, close_fds=attempt.folder.rank is None).wait()  # MPI may need one

    try:
        return interrupts.run(attempt, wait)
    except KeyboardInterrupt:
        return -signal.SIGINT


def run(attempt: Attempt) -> Finish:
    watch.tick_from_a_thread(attempt.folder)
    argv = json.loads(attempt.folder.read_input().data)
    try:
        code = _wait(attempt, argv)
        how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    except OSError as error:
        # A folder on the PATH that cannot be read gives PermissionError for any name.
        located = os.sep in argv[0] or shutil.which(argv[0], os.F_OK)
        missing = isinstance(error, FileNotFoundError) or not located
        code = 127 if missing else 126  # as a shell would
        how = f"cannot be run: {os.strerror(errno.ENOENT) if missing else error.strerror}"
        print(f"{argv[0]} {how}", file=sys.stderr)
    if code == 0:
        return Finish()
    failure = {"type": "CalledProcessError", "message": f"{argv[0]} {how}", "traceback": ""}
    failure |= {"interrupted": "yes"} if interrupts.has_come(attempt) else {}
    return Finish(error=failure, exit_code=code, cause=Cause.SIGNAL if code < 0 else None)
