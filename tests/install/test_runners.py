"""Under the real nbconvert and papermill, a submitted cell gives ordinary outputs and can fail the run."""

import subprocess
import sys

import nbformat
import pytest

RUNNERS = {
    "nbconvert": ["nbconvert", "--execute", "--to", "notebook", "in.ipynb", "--output", "out.ipynb"],
    "papermill": ["papermill", "--kernel", "python3", "--language", "python", "in.ipynb", "out.ipynb"],
}


def execute(runner, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext nbexec\nx = 6", *sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "in.ipynb")
    return subprocess.run([sys.executable, "-m", *RUNNERS[runner]], capture_output=True, text=True)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_last_cells_outputs_reach_the_file(runner, store_dir):
    done = execute(runner, "%%submit\ny = x * 7", "%%submit\nprint('y is', y)\ny + 1")
    assert done.returncode == 0, done.stderr
    printed, value = nbformat.read("out.ipynb", 4).cells[-1].outputs
    assert (printed.text, value.data["text/plain"]) == ("y is 42\n", "43")


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_failed_job_fails_the_run(runner, store_dir):
    done = execute(runner, "%%submit\ny = x / 0")
    assert done.returncode != 0 and "ZeroDivisionError" in done.stderr
