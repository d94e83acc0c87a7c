"""Other processes on the test's store: scripts, the command line, and the local supervisor."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from nbexec.store import current_store
from nbexec.supervisor.address import Address
from nbexec.testing.gate import until
from tests.support.rigs import require


def script(code, **kwargs):
    """Run a plain script, with no __main__ guard, and return what it printed."""
    Path("script.py").write_text("import nbexec\n" + textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=120, **kwargs
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def cli(*args):
    return subprocess.run(
        [sys.executable, "-m", "nbexec", *args], capture_output=True, text=True, timeout=120
    )


def supervisor():
    """The supervisor of the current store, or None."""
    store = current_store()
    store.check()
    address = Address(store)
    try:
        return (
            psutil.Process(json.loads(Path(address.file).read_text())["pid"])
            if address.socket_path()
            else None
        )
    except (FileNotFoundError, psutil.NoSuchProcess):
        return None


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(process):
    process.kill()
    until(lambda: gone(process), "the process to die")


def outcome_on_disk(job_id):
    """Wait for a job without acting as a client for it."""
    return until(current_store().folder(job_id).outcome, f"the outcome of {job_id}")


def other_python(variable):
    """The path and the version of the interpreter that a variable names, if its minor version is not ours."""
    require(variable in os.environ, f"set {variable} to an interpreter of another minor version")
    version = subprocess.check_output([os.environ[variable], "-V"], text=True).split()[1]
    if version.startswith("{}.{}.".format(*sys.version_info)):
        pytest.skip(f"the tests run on Python {version} themselves")
    return os.environ[variable], version
