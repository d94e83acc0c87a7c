import contextlib
import os

import pytest

from nbexec.supervisor.job_queue import visible_gpus
from tests.support.kernel import Kernel
from tests.support.rigs import need_gpu


@pytest.fixture(autouse=True, scope="package")
def gpu():
    need_gpu()


@contextlib.contextmanager
def _kernel(folder, **env):
    env |= {"XDG_CONFIG_HOME": str(folder), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with Kernel(folder, env=env) as kernel:
        yield kernel
        if all(cell.idle for cell in kernel._cells.values()):
            kernel.reset()


@pytest.fixture
def own_kernel(tmp_path):
    with _kernel(tmp_path) as kernel:
        yield kernel


@pytest.fixture
def kernel_without_gpu(tmp_path):
    """As on a login node. It is shown a GPU that does not exist, and its jobs the real one."""
    with _kernel(tmp_path, CUDA_VISIBLE_DEVICES="99") as kernel:
        real = {"CUDA_VISIBLE_DEVICES": visible_gpus(os.environ)[0]}
        kernel.run(f"__import__('nbexec').configure(env={real!r})")
        yield kernel
