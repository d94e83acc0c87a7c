import warnings

import pytest

import nbexec
from tests.support.clusters import Spy


@pytest.fixture
def eager(store_dir, monkeypatch):
    """A store of its own, and a client that asks Slurm often."""
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "0.3s")
    warnings.filterwarnings("ignore", "The job store")


@pytest.fixture
def ex(slurm, eager):
    return nbexec.Executor(backend="slurm")


@pytest.fixture
def spy(tmp_path, monkeypatch):
    return Spy(tmp_path / "spy", monkeypatch)
