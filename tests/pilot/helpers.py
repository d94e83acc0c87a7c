"""What the tests of pilots share."""

import contextlib
import subprocess
import sys

import psutil
import pytest

import nbexec
from nbexec.client.watcher import watcher
from nbexec.testing.gate import PATIENCE_S as SOON


def running(pilot):
    assert pilot.wait("running", SOON) == "running", f"{pilot!r}\n{pilot.stderr}"
    return pilot


@contextlib.contextmanager
def shared_pilot(home, variables=(), **options):
    """A running pilot in a store of its own, for many tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(home.parent / "config"))
        patch.chdir(home.parent)
        for key, value in {"NBEXEC_HOME": str(home), **dict(variables)}.items():
            patch.setenv(key, value)
        pilot = nbexec.Pilot(**options)
        try:
            yield running(pilot)
        finally:
            pilot.cancel()
            watcher.close(str(home.resolve()))


def head_of(pilot):
    """The process that claimed the pilot's allocation."""
    return psutil.Process(pilot._folder.start_of(1)["pid"])


def runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_another_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=SOON)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
