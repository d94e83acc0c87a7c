"""On a node with no shared file system, this runs the job, streams its output, and leaves a result file."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Sequence

from nbexec.backends.htcondor.launches import RESULT, STREAM_FD
from nbexec.store import files
from nbexec.store.sync import mirror
from nbexec.store.sync.mirror import Sender
from nbexec.worker import shepherd
from nbexec.worker.admission import open_folder

_TICK_S = 0.5
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _shepherd(argv: Sequence[str]) -> int:
    os.close(STREAM_FD)
    try:
        return shepherd.main(argv)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stderr.flush()


def main(argv: Sequence[str]) -> int:
    folder = open_folder(argv[0])
    attempt = folder.scan().attempt
    ended, alive = os.pipe()
    if (pid := os.fork()) == 0:
        os._exit(_shepherd(argv))
    os.close(alive)

    def pass_on(signum: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)

    for signum in _PASSED_ON:
        signal.signal(signum, pass_on)
    sender = Sender(folder, mirror.Writer(STREAM_FD))
    while not (exited := os.waitpid(pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            sender.send_updates()
        if select.select([ended], [], [], _TICK_S)[0]:
            select.select([], [], [], 0.01)
    for signum in _PASSED_ON:
        signal.signal(signum, signal.SIG_IGN)
    outcome = folder.outcome_of(attempt)
    if outcome is None:  # after an eviction, HTCondor transfers no file
        sender.send_updates(whole=True)
        sender.send_checkpoint(attempt)
    else:
        sender.out = mirror.Writer(files.open_append(f"{os.path.dirname(folder.store.root)}/{RESULT}"))
        sender.send_end(outcome, sender.new_blobs(outcome))
    code = os.waitstatus_to_exitcode(exited[1])
    if code < 0:  # HTCondor is to report that signal
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
