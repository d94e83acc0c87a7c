import pytest

from tests.cells.notebooks import blocked
from tests.support.kernels import kernel, own_kernel, prelude, shared_kernel  # noqa: F401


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
