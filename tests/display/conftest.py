import pytest

from tests.display.screen import Screen
from tests.support.kernel import Kernel

# `pause(name)` holds a job until the test calls `resume(name)`.
PRELUDE = """\
import nbexec, os, sys, time
def pause(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture(scope="package")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("display")
    with Kernel(folder, env={"XDG_CONFIG_HOME": str(folder)}) as kernel:
        yield kernel
        kernel.reset()


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    shared_kernel.reset(tmp_path)
    shared_kernel.run(PRELUDE)
    return shared_kernel


@pytest.fixture
def fresh_kernel(tmp_path):
    with Kernel(tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path)}) as kernel:
        kernel.run(PRELUDE)
        yield kernel
        kernel.reset()


@pytest.fixture
def run(kernel):
    """Run a cell, and give what it shows from then on."""
    return lambda code, **options: Screen(kernel, kernel.run(code, **options))


@pytest.fixture
def resume(tmp_path):
    return lambda name: (tmp_path / name).touch()
