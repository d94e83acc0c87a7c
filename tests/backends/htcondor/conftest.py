"""Root's jobs go by file transfer, as the pool's user. test_as_user.py runs the tests as that user too."""

import os
import sys

import pytest

import nbexec
from nbexec.client import control
from nbexec.client.handle import handle_of
from tests.support import account
from tests.support.sites import pool, pool_rig, users_python  # noqa: F401


@pytest.fixture
def shared(pool_rig, tmp_path):  # noqa: F811
    """A folder that both a test and its jobs can write."""
    if os.geteuid():
        yield tmp_path
    else:
        with account.users_folder() as folder:
            yield folder


@pytest.fixture
def python(pool_rig, request):  # noqa: F811
    return sys.executable if os.geteuid() else request.getfixturevalue("users_python")


@pytest.fixture
def ex(pool, python, shared, store_dir, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shared)
    monkeypatch.setenv("NBEXEC_POLL_INTERVAL", "2s")
    yield nbexec.Executor(backend="htcondor", python=python)
    control.cancel([*map(handle_of, nbexec.jobs())])  # and wait, so that no sandbox is left
