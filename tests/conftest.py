"""Every test gets a store, a home for config files and a working folder of its own."""

import compileall
import contextlib

import pytest

import nbexec
from nbexec.client import control
from nbexec.client.watcher import watcher
from nbexec.configuration import config
from nbexec.supervisor import preload
from nbexec.testing.gate import Gate
from tests.support.quick import (  # noqa: F401
    _no_process_when_quick,
    pytest_addoption,
    pytest_collection_modifyitems,
)
from tests.support.rigs import slurm, slurm_rig  # noqa: F401


def pytest_sessionstart(session):
    """Compile the package as pip does. Each store's copy of it then comes with bytecode."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(nbexec.__path__[0], quiet=2)


@pytest.fixture
def store_dir(tmp_path, monkeypatch):
    """An empty store for this process, with nothing configured. Jobs left in it are cancelled."""
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("NBEXEC_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("NBEXEC_BACKEND", raising=False)
    monkeypatch.setattr(config, "_configured", {})
    monkeypatch.setattr(config, "_first_project_file", None)
    # Each store has a fork server, which would import every library that any test has loaded here.
    monkeypatch.setattr(preload, "_FORK_SAFE", ("numpy",))
    yield tmp_path / "store"
    with contextlib.suppress(nbexec.NbexecError):
        control.request_cancel(
            [job for job in list(watcher.tracked.values()) if str(tmp_path) in job.folder.path]
        )
        watcher.close((tmp_path / "store").resolve().as_posix())


@pytest.fixture
def shared(tmp_path):
    """A folder that both a test and its jobs can write. Overridden where jobs run as another user."""
    return tmp_path


@pytest.fixture
def gate(shared):
    gate = Gate(shared / "gate")
    gate.folder.chmod(0o777)
    yield gate
    gate.open()
