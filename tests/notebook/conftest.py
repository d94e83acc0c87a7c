import pytest

from tests.notebook.screen import Screen
from tests.support.kernels import kernel, own_kernel, shared_kernel  # noqa: F401

# `pause(name)` holds a job until the test calls `resume(name)`.
PRELUDE = """\
import nbexec, os, sys, time
def pause(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture
def prelude():
    return PRELUDE


@pytest.fixture
def run(kernel):  # noqa: F811
    """Run a cell, and give what it shows from then on."""
    return lambda code, **options: Screen(kernel, kernel.run(code, **options))


@pytest.fixture
def resume(tmp_path):
    return lambda name: (tmp_path / name).touch()
