"""For tests of batch backends: clients that come and go, and a scheduler's commands with faults put in."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap

import nbexec
from nbexec.store import current_store
from nbexec.testing.gate import PATIENCE_S, until

_PRELUDE = (
    "import nbexec, os, time; from pathlib import Path; from nbexec.testing import work; "
    "from nbexec.testing.gate import Gate\n"
)


def client(code, *, under=(), check=True):
    """Run code in a process that then ends, so that no client is alive. Returns the words it printed."""
    argv = [*under, sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout.split()


def outcome(job_id):
    """Wait for a job's end without becoming its client."""
    return until(current_store().folder(job_id).outcome, f"job {job_id} to end")


def failure(job, kind=nbexec.JobFailed):
    """The text of the error that the job must end with."""
    error = job.exception(PATIENCE_S)
    assert isinstance(error, kind), repr(error)
    return str(error)


class Spy:
    """Stands in front of the real commands, and counts their calls."""

    def __init__(self, folder, monkeypatch, programs=("sbatch", "squeue", "sacct", "scontrol", "scancel")):
        self.folder = folder
        folder.mkdir()
        self._log = folder / "calls"
        self._log.touch()
        for program in programs:
            path = folder / program
            fault, log = shlex.quote(f"{path}.fault"), shlex.quote(str(self._log))
            path.write_text(
                f"#!/bin/bash\nreal={shutil.which(program)}\necho {program} >>{log}\n"
                f'eval "$(cat {fault} 2>/dev/null)"\nexec "$real" "$@"\n'
            )
            path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def fault(self, program, shell=""):
        """Shell text that runs first; `$real` is the true program. With none, the fault is over."""
        (self.folder / "next").write_text(shell)
        (self.folder / "next").replace(self.folder / f"{program}.fault")

    def calls(self, *programs):
        return sum(not programs or word in programs for word in self._log.read_text().split())

    def await_calls(self, program, more):
        enough = self.calls(program) + more
        until(lambda: self.calls(program) >= enough, f"{more} more calls of {program}")
