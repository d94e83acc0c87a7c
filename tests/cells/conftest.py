"""One kernel for many tests: each gets an empty namespace, a new ledger and a folder of its own."""

import pytest

from tests.cells.notebooks import blocked
from tests.support.kernel import Kernel


@pytest.fixture(scope="package")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with Kernel(folder, env={"XDG_CONFIG_HOME": str(folder)}) as kernel:
        yield kernel
        kernel.reset()


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    if not all(cell.idle for cell in shared_kernel._cells.values()):  # an earlier test failed while one ran
        shared_kernel.restart(kill=True)
    shared_kernel.reset(tmp_path)
    return shared_kernel


@pytest.fixture
def own_kernel(tmp_path):
    """For tests that restart it, or change its modules."""
    with Kernel(tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        yield kernel
        kernel.reset()


class Latch:
    """Keeps the jobs that it is put in running, until it is opened."""

    def __init__(self, path):
        self._path = path

    def __str__(self):
        return blocked(self._path).rstrip()

    def open(self):
        self._path.touch()


@pytest.fixture
def latch(tmp_path):
    latch = Latch(tmp_path / "latch")
    yield latch
    latch.open()
