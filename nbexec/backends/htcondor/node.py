"""On a node with no shared file system: run the job, stream what it says, and leave its result in a file."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Sequence

from nbexec.backends.htcondor.launches import RESULT, STREAM_FD
from nbexec.states import JobState
from nbexec.store import files
from nbexec.store.sync import framing
from nbexec.store.sync.mirror import Feed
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
    for signum in _PASSED_ON:
        signal.signal(signum, lambda got, _: _pass_on(pid, got))
    feed = Feed(folder, framing.Writer(STREAM_FD))
    while not (exited := os.waitpid(pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            feed.live()
        if select.select([ended], [], [], _TICK_S)[0]:
            select.select([], [], [], 0.01)
    for signum in _PASSED_ON:
        signal.signal(signum, signal.SIG_IGN)
    outcome = folder.outcome_of(attempt)
    if outcome is None:  # after an eviction, HTCondor transfers no file
        feed.live(whole=True)
        feed.checkpoint(attempt)
    else:
        feed.out = framing.Writer(files.open_append(f"{os.path.dirname(folder.store.root)}/{RESULT}"))
        if outcome.state is JobState.FAILED:
            feed.checkpoint(attempt)
        feed.finish(outcome, feed.new_blobs(outcome))
    code = os.waitstatus_to_exitcode(exited[1])
    if code < 0:  # HTCondor is to report that signal
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code


def _pass_on(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)
