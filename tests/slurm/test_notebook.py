"""%%submit on Slurm, in a real kernel."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.clusters import outcome
from tests.support.kernel import Kernel

pytestmark = pytest.mark.slurm
NOTEBOOK = Path(__file__).parents[2] / "notebooks/slurm.ipynb"


def test_the_example_notebook(slurm, tmp_path):
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    with Kernel(tmp_path, load=False) as kernel:
        printed = "".join(kernel.run("".join(cell["source"])).stdout for cell in cells)
        assert re.search(r"baseline error: [01]\.\d\d.*best alpha: ", printed, re.DOTALL)
        kernel.shows(r"Slurm job \d+ on node\d")
        assert kernel.value("loss") == pytest.approx(kernel.value("[error(fit(a)) for a in alphas]"))
        assert kernel.value("len(draws), {j.backend for j in nbexec.jobs()}") == (20, {"slurm"})


def test_cells_in_an_awkward_folder_outlive_their_kernel(slurm, tmp_path, gate, monkeypatch):
    (folder := tmp_path / 'run 2 (lr="5%j") é').mkdir()
    monkeypatch.setenv("NBEXEC_HOME", str(folder / ".nbexec"))
    with Kernel(folder) as kernel:
        kernel.run("import nbexec; from pathlib import Path; from nbexec.testing.gate import Gate")
        kernel.run(f"%%submit -b slurm\nx = Gate(Path({str(gate.folder)!r})).block(1)")
        kernel.run("%%submit -b slurm -n next --gpus 1 --time 2h\ny = x + 1; print('y is', y)")
        job_id, native_id = kernel.value("[(j.id, j.native_id) for j in nbexec.jobs()][1]")
        assert slurm.field(native_id, "%j %l %T") == "next 2:00:00 PENDING"
        kernel.run("%%submit -b slurm --cpus 99\nz = 1")
        kernel.shows("never start.*PartitionConfig")
        kernel.restart(kill=True)
        gate.open()
        assert outcome(job_id).state == "done"
        kernel.run(f"%jobs attach {native_id}")
        assert kernel.value("y") == 2
        kernel.shows("y is 2")
    assert set(os.listdir(folder)) <= {".nbexec", ".ipython"}
