import pytest

import nbexec
from tests.support import account
from tests.support.sites import pool, pool_rig, sshd, sshd_rig, users_python  # noqa: F401


@pytest.fixture
def shared(sshd_rig):  # noqa: F811
    """The only folder that both a test and its jobs can write."""
    with account.users_folder() as folder:
        yield folder


@pytest.fixture
def ex(sshd, store_dir):  # noqa: F811
    return nbexec.Executor(host="cluster")
