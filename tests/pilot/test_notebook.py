"""Pilots as a notebook's user meets them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.pilot.helpers import head_of, in_another_process, runs
from tests.support.kernel import Kernel

pytestmark = pytest.mark.dask
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "pilot.ipynb"


@pytest.fixture
def kernel(store_dir):
    with Kernel(Path.cwd(), env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        yield kernel
    for pilot in nbexec.pilots():
        pilot.cancel()


def cli(*words):
    return subprocess.check_output([sys.executable, "-m", "nbexec", *words], text=True, timeout=SOON)


def test_the_example_notebook(kernel):
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    printed = "".join(kernel.run("".join(cell["source"])).stdout for cell in cells)
    mean, low, high = map(float, re.search(r"mean (\S+), 95% interval (\S+) to (\S+)", printed).groups())
    assert 4.8 < low < mean < high < 5.2 and Path("report.txt").read_text() == f"{mean:.2f}"
    assert [pilot.state for pilot in nbexec.pilots()] == ["cancelled"]
    assert {job.backend for job in nbexec.jobs()} == {"bench"} and len(nbexec.jobs("done")) == 22


def test_it_is_shown_and_survives_an_interrupt_and_a_killed_kernel(kernel, gate):
    kernel.run("import nbexec; pilot = nbexec.Pilot(name='<i>p', cpus=3); pilot")
    kernel.shows(r"&lt;i&gt;p.*pilot.*running")
    kernel.shows("3 cores")
    assert re.search(r"<i>p +running .*pilot", kernel.run("%jobs").text)
    kernel.run(f"import pathlib, nbexec.testing.gate as g; gate = g.Gate(pathlib.Path({str(gate.folder)!r}))")
    kernel.run("%%submit -b '<i>p' -n slow -o y\ny = gate.block(42)")
    gate.await_entered()
    waiting = kernel.start("print('waits', flush=True); pilot.wait()")
    kernel.until(lambda: waiting.stdout)
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.finish(waiting).error
    kernel.restart(kill=True)
    listed = {facts["name"]: facts for facts in json.loads(cli("ls", "--json"))}
    assert (listed["<i>p"]["state"], listed["<i>p"]["resources"]["cores"]) == ("running", 3)
    assert re.search(r"<i>p \(pilot\) +running", cli("ls"))
    kernel.run("%jobs attach slow")
    gate.open()
    kernel.run("%%submit -b '<i>p'\nz = y + 1")
    assert (kernel.value("z"), len(gate.entered)) == (43, 1)


def test_a_listing_tells_the_truth_about_a_pilot_that_died_with_no_client(store_dir, gate):
    in_another_process(
        "import nbexec, pathlib; from nbexec.testing.gate import Gate\n"
        "nbexec.Pilot(name='p', cpus=1, time='5m')\n"
        f"nbexec.Executor(backend='p').sweep(Gate(pathlib.Path({str(gate.folder)!r})).block, range(2))"
    )
    (pid,) = gate.await_entered()
    pilot = nbexec.get_pilot("p")
    until(lambda: "waits for room in its pilot" in nbexec.jobs()[-1].reason, "the second item's reason")
    head_of(pilot).kill()
    assert pilot.wait(timeout=SOON) == "failed"
    jobs = [facts for facts in json.loads(cli("ls", "--json")) if facts["kind"] != "pilot"]
    assert [(job["state"], "its pilot 'p'" in job["reason"]) for job in jobs] == [("failed", True)] * 2
    until(lambda: not runs(pid), "the job's process to end")
