"""The notebooks run as they are written. Those for Slurm and pilots run in their own folders."""

import re
import subprocess
from pathlib import Path

import nbformat
import pytest

import nbexec
from nbexec import backends
from tests.support.kernel import Kernel

ROOT = Path(__file__).parents[2]


def run_all(kernel, name):
    cells = [cell for cell in nbformat.read(ROOT / "notebooks" / name, 4).cells if cell.cell_type == "code"]
    return "".join(kernel.run(cell.source, cell_id=cell.id).stdout for cell in cells)


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path, load=False, env={"OMP_NUM_THREADS": "1"}) as kernel:
        yield kernel


def test_quickstart(kernel):
    assert re.search(r"120 epochs, test accuracy 0\.9", run_all(kernel, "quickstart.ipynb"))


def test_sweep(kernel):
    assert re.search(
        r"best: C=10, gamma=0.001(.|\n)*rbf: 0.9\d+\nno such kernel: failed", run_all(kernel, "sweep.ipynb")
    )


def test_pipeline_survives_a_restart(kernel):
    first = run_all(kernel, "pipeline.ipynb")
    kernel.restart(kill=True)
    second = run_all(kernel, "pipeline.ipynb")
    assert re.search(r"test accuracy 0\.9\d+", first)[0] in second
    assert "train ran" in first and "train came from the cache" in second


@pytest.mark.slow
def test_the_run_script_lists_the_notebooks_for_a_wrong_name():
    done = subprocess.run([ROOT / "notebooks/run", "swep"], capture_output=True, text=True)
    assert done.returncode == 2 and "pilot pipeline quickstart ranks resident slurm sweep" in done.stderr


def test_only_the_intended_names_are_public():
    assert " ".join(nbexec.__all__) == (
        "Executor Job JobFailed JobGroup JobLost JobState JobTimeout NbexecError Pilot SubmitError "
        "checkpoint configure get_group get_job get_pilot get_resident history jobs launcher pilots "
        "progress residents restore submit"
    )
    assert " ".join(backends.__all__) == "Backend Capability Cause JobSpec QueueFull Status Unreachable"
    assert all(getattr(nbexec, name) for name in nbexec.__all__)
