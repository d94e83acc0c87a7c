"""Notebooks on the libraries that users bring end with the same values as they do without nbexec."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

from tests.cells import notebooks
from tests.support.kernel import Kernel

NOTEBOOKS = notebooks.read("../libraries/notebooks")

# Each has taken a general rule to get right, so they run on a resident too.
KINDS = re.findall(r"^=== (.*)", (Path(__file__).parent / "notebooks/kinds-of-state.txt").read_text(), re.M)
if modes := os.environ.get("NBEXEC_TEST_MODES"):
    CASES = [(name, mode) for name in NOTEBOOKS for mode in modes.split()]
else:
    CASES = [*((name, "pending") for name in NOTEBOOKS), *((name, "resident") for name in KINDS)]


def need_libraries(cells):
    text = "\n".join(cells)
    written = re.findall(r"(\w+)\.py", text)
    lines = re.findall(r"^(?:import ([\w., ]+)|(?:from|%load_ext) (\w+))", text, re.M)
    names = {re.match(r" ?(\w+)", part)[1] for line in lines for part in "".join(line).split(",")}
    for name in names - {*written, "autoreload"}:
        if not importlib.util.find_spec(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}, of the extra `libraries`")


@pytest.mark.libraries
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_notebook(tmp_path, name, mode):
    """Each has a kernel of its own, since they change their libraries."""
    need_libraries(NOTEBOOKS[name])
    with Kernel(tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path), "KERAS_BACKEND": "torch"}) as kernel:
        try:
            notebooks.run_in_mode(kernel, NOTEBOOKS[name], mode, name)
        finally:
            if all(cell.idle for cell in kernel._cells.values()):
                kernel.reset()
