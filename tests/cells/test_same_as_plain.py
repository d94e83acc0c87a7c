"""With `%%submit` on any cell, the variables end as they would without it."""

import pytest

from tests.cells import notebooks

NOTEBOOKS = notebooks.read("same_as_plain")


@pytest.mark.parametrize(
    "mode", ["plain", pytest.param("pending", marks=pytest.mark.kernel_matrix), "finished"]
)
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(kernel, name, mode):
    if "torch" in name:
        pytest.importorskip("torch")
    notebooks.run(kernel, NOTEBOOKS[name], mode)
