"""One of scikit-learn's example notebooks, through the comparison tool."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TOOL = Path(__file__).parents[2] / "benchmarks" / "compare_notebooks.py"
EXAMPLES = Path("/usr/share/doc/python-sklearn-doc/html/_downloads")


def compare(*arguments):
    return subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)


@pytest.mark.skipif(not EXAMPLES.is_dir(), reason="needs Debian's python-sklearn-doc")
def test_they_end_with_equal_variables():
    done = compare(EXAMPLES, "--only", r"plot_feature_selection_pipeline\.")
    assert "1 of 1 notebooks end equal" in done.stdout and done.returncode == 0, done.stdout + done.stderr


def test_the_tool_notices_a_silent_difference(tmp_path):
    # State that only compiled code holds stays in a job, which is a stated limit.
    sources = ["import os", "os.umask(0o027);", "mask = os.umask(0o022)"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    (tmp_path / "state.ipynb").write_text(json.dumps({"cells": cells}))
    done = compare(tmp_path, "--cells", "1")
    assert "all SILENTLY DIFFERENT" in done.stdout and done.returncode == 1
