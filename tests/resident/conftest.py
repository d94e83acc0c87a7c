import os

import pytest

from tests.cells.conftest import latch  # noqa: F401
from tests.support.kernels import kernel, own_kernel, shared_kernel  # noqa: F401


@pytest.fixture
def on():
    """A name that no earlier test has left a save under."""
    return f"r{os.urandom(4).hex()}"


@pytest.fixture
def prelude(on):
    return f"import nbexec, os, time, numpy as np\non = {on!r}\nresident = lambda: nbexec.get_resident(on)"
