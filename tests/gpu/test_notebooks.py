"""Notebooks that use a GPU end with the values that they have without nbexec."""

import os

import pytest

from tests.cells import notebooks
from tests.libraries.test_notebooks import need_libraries

WITH_GPU, WITHOUT_GPU = notebooks.read("../gpu/with_gpu"), notebooks.read("../gpu/without_gpu")


@pytest.mark.parametrize("mode", os.environ.get("NBEXEC_TEST_MODES", "pending resident").split())
@pytest.mark.parametrize("name", WITH_GPU)
def test_in_a_kernel_with_a_gpu(own_kernel, name, mode):
    need_libraries(WITH_GPU[name])
    notebooks.run_in_mode(own_kernel, WITH_GPU[name], mode, name)


@pytest.mark.parametrize("name", WITHOUT_GPU)
def test_in_a_kernel_without_one(kernel_without_gpu, name):
    need_libraries(WITHOUT_GPU[name])
    notebooks.run(kernel_without_gpu, WITHOUT_GPU[name], "finished")
