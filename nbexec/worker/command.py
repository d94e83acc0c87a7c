"""A job that is a program."""

from __future__ import annotations

import json
import subprocess
import sys

from nbexec.processes import signal_name
from nbexec.states import Cause
from nbexec.worker.attempt import Attempt, Finish


def run(attempt: Attempt) -> Finish:
    argv = json.loads(attempt.folder.read_input().data)
    try:
        code = subprocess.call(argv)
        how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
    except OSError as error:
        code = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell would
        how = f"cannot be run: {error.strerror}"
        print(f"{argv[0]} {how}", file=sys.stderr)
    if code == 0:
        return Finish()
    failure = {"type": "CalledProcessError", "message": f"{argv[0]} {how}", "traceback": ""}
    return Finish(error=failure, exit_code=code, cause=Cause.SIGNAL if code < 0 else None)
