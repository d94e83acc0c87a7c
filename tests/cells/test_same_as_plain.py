"""With `%%submit` on any cell, the variables end as they would without it."""

import os
import sys

import pytest

from tests.cells import notebooks
from tests.support.rigs import need_torch

NOTEBOOKS = notebooks.read("same_as_plain")


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(mode, marks=[pytest.mark.kernel_matrix] * (mode == "pending"))
        for mode in os.environ.get("NBEXEC_TEST_MODES", "pending finished mixed stored").split()
    ],
)
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(kernel, name, mode):
    if "torch" in name:
        need_torch()
    if sys.version_info >= (3, 14) and "itertools.chain" in "".join(NOTEBOOKS[name]):
        pytest.skip("from Python 3.14, such an iterator cannot be pickled, and is refused")
    notebooks.run_in_mode(kernel, NOTEBOOKS[name], mode, name)
