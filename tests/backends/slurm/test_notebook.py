"""%%submit on Slurm, in a real kernel."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from nbexec.testing.gate import until
from tests.support.clusters import outcome
from tests.support.kernel import Kernel
from tests.support.programs import other_python

pytestmark = pytest.mark.slurm
NOTEBOOK = Path(__file__).parents[3] / "notebooks/slurm.ipynb"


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


def test_a_kernel_inside_an_allocation_gives_cells_resources_of_their_own(slurm, tmp_path):
    inside = tmp_path / "inside"
    inside.write_text(f'#!/bin/sh\nexec salloc --mem-per-cpu=1000 srun {sys.executable} "$@"\n')
    inside.chmod(0o700)
    with Kernel(tmp_path, python=str(inside)) as kernel:
        assert kernel.value("__import__('os').environ['SLURM_MEM_PER_CPU']") == "1000"
        kernel.run("%%submit -b slurm --mem 900M --cpus 2\nstep = !srun env")
        asked = kernel.value("sorted(step.grep('^SLURM_(MEM_PER|CPUS_ON_NODE)'))")
        assert asked == ["SLURM_CPUS_ON_NODE=2", "SLURM_MEM_PER_NODE=900"]


def test_scancel_a_time_limit_and_another_python_end_cells_in_distinct_ways(slurm, tmp_path):
    python, version = other_python("NBEXEC_OLDEST_PYTHON")
    with Kernel(tmp_path) as kernel:
        kernel.run("import nbexec; from time import sleep\ndef helper(n): return n + 1")
        kernel.run("%%submit -b slurm -n a\nprint('sle' + 'eping'); sleep(600); a = 1")
        kernel.run("%%submit -b slurm --time 2s\nsleep(600); b = 1")
        kernel.run(f"%%submit -b slurm --python {python}\nc = helper(1)")
        kernel.shows("sleeping")
        slurm.run("scancel", kernel.value("nbexec.get_job('a').native_id"))
        said = {
            "a": "cancelled outside nbexec",
            "b": "time limit of 2s",
            "c": rf"Python {version} at .* submitted from Python 3\.{sys.version_info.minor}\.",
        }
        for name, pattern in said.items():
            assert re.search(pattern, kernel.run(name, check=False).error)
        ends = kernel.value("[(str(job.state), job.as_dict()['cause']) for job in nbexec.jobs()]")
        assert ends == [("cancelled", "cancelled"), ("failed", "timeout"), ("failed", "setup")]


def test_slurm_is_asked_for_room_to_save_and_a_job_without_it_is_interrupted_early(slurm, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run("import nbexec, time")
        for limit, asked in (("7m", "8:00"), ("90s", "2:00"), ("1h", "1:00:00")):
            kernel.run(f"%%submit -b slurm --hold --time {limit}\npass")
            assert slurm.field(kernel.value("nbexec.jobs()[-1].native_id"), "%l") == asked
        # It fills its partition's limit, so the minute more must not keep it from starting.
        slurm.run("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=1")
        try:
            kernel.run("%%submit -b slurm --queue short --time 1m\nkept = 1; time.sleep(600)")
            kernel.run("%%submit -b slurm --queue short\nalso = 2; time.sleep(600)")
            for name in ("kept", "also"):
                assert re.search("JobTimeout.*time limit of 1m", kernel.run(name, check=False).error)
            assert kernel.value("kept, also") == (1, 2)
        finally:
            slurm.run("scancel", "--me")
            until(lambda: not slurm.queue())
            slurm.run("scontrol", "delete", "PartitionName=short")


def test_the_cache_knows_what_a_program_on_a_node_has_read(slurm, tmp_path):
    cell = "%%submit -b slurm --cache --wait -n cell\nvalue = subprocess.getoutput('cat $(echo in).txt')"
    found = []
    with Kernel(tmp_path) as kernel:
        kernel.run("import nbexec, subprocess")
        for text in ("old", "old", "new"):
            (tmp_path / "in.txt").write_text(text)
            kernel.run(cell)
            found.append(kernel.value("value, bool(nbexec.get_job('cell').as_dict()['cached_from'])"))
    assert found == [("old", False), ("old", True), ("new", False)]
