"""Kernels as fixtures. Import them into a folder's conftest.py, and that folder shares one kernel."""

import pytest

from tests.support.kernel import Kernel


@pytest.fixture
def prelude():
    """Code that each test's kernel has run. Override it in the folder."""
    return ""


@pytest.fixture(scope="package")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with Kernel(folder, env={"XDG_CONFIG_HOME": str(folder)}) as kernel:
        yield kernel
        kernel.reset()


@pytest.fixture
def kernel(shared_kernel, tmp_path, prelude):
    """With an empty namespace, a new ledger and a folder of its own."""
    if not all(cell.idle for cell in shared_kernel._cells.values()):  # an earlier test failed while one ran
        shared_kernel.restart(kill=True)
    shared_kernel.reset(tmp_path)
    if prelude:
        shared_kernel.run(prelude)
    return shared_kernel


@pytest.fixture
def own_kernel(tmp_path, prelude):
    """For tests that restart it, or change its modules."""
    with Kernel(tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        if prelude:
            kernel.run(prelude)
        yield kernel
        kernel.reset()
