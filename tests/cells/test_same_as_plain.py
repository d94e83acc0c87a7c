"""With `%%submit` on any cell, the variables end as they would without it."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.cells import notebooks
from tests.support.rigs import need_torch

NOTEBOOKS = notebooks.read("same_as_plain")


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(mode, marks=[pytest.mark.kernel_matrix] * (mode == "pending"))
        for mode in os.environ.get("NBEXEC_TEST_MODES", "pending mixed stored").split()
    ],
)
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(kernel, name, mode):
    if "torch" in name:
        need_torch()
    if sys.version_info >= (3, 14) and re.search(r"itertools\.(chain|tee)", "".join(NOTEBOOKS[name])):
        pytest.skip("from Python 3.14, such an iterator cannot be pickled, and is refused")
    notebooks.run_in_mode(kernel, NOTEBOOKS[name], mode, name)


def test_each_limit_in_the_manual_has_a_notebook_in_which_nbexec_speaks():
    page = (Path(__file__).parents[2] / "docs/reference/cells.md").read_text()
    listed = page.partition("## Limits")[2].partition("These change no value")[0]
    titles = re.findall(r"^- \*\*(.+?)(?:,|\*\*)", listed, re.M)
    assert len(titles) == listed.count("\n- ")
    for title in titles:
        prefix = "-".join(["limit", *re.findall(r"[\w.]*\w", title)])
        texts = ["".join(cells) for name, cells in NOTEBOOKS.items() if name.startswith(prefix)]
        assert texts and all(re.search("#! (notes|warns|error)", text) for text in texts), prefix
