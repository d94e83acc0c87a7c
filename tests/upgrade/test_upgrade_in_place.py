"""The package is replaced on disk while the last release's jobs are queued or running. They still deliver."""

import re
import shutil
from pathlib import Path

import pytest

import nbexec
from tests.support.kernel import Kernel
from tests.upgrade import scenario
from tests.upgrade.archives import unpack_source

RELEASE = "4b74432"
# Each of these calls makes the old process import a part of nbexec that it has not needed so far.
RUNNING = """\
def late(gate, configured=False):
    import os
    if configured: nbexec.configure(env={"ONES": "3"})
    gate.block()
    import matplotlib.pyplot as plt
    nbexec.progress(1, 2)
    nbexec.checkpoint({"array": np.arange(3), "run": Run(0.5)})
    state = nbexec.restore()
    plt.plot([1]); plt.show(); display("shown")
    inner = nbexec.submit(lambda: np.ones(int(os.environ.get("ONES", 2))))
    return state["array"].tolist(), state["run"].loss, inner.result().tolist()
"""
LATE = ([0, 1, 2], 0.5, [1, 1])


class Installation:
    def __init__(self, folder):
        self._package = folder / "site-packages" / "nbexec"
        unpack_source(RELEASE, self._package.parent)
        self.env = {"PYTHONPATH": str(self._package.parent)}

    def upgrade(self):
        shutil.rmtree(self._package)
        shutil.copytree(Path(nbexec.__file__).parent, self._package)


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def old_kernel(tmp_path, installation, gate):
    kernel = Kernel(tmp_path, env=installation.env)
    assert kernel.value("__import__('nbexec').__file__").startswith(installation.env["PYTHONPATH"])
    kernel.run(f"{scenario.DEFINITIONS}{RUNNING}from nbexec.testing.gate import Gate; import pathlib")
    kernel.run(f"gate = Gate(pathlib.Path({str(gate.folder)!r}))")
    return kernel


def test_local_jobs_deliver_to_a_new_kernel(tmp_path, installation, gate):
    with old_kernel(tmp_path, installation, gate) as kernel:
        kernel.run("first = nbexec.Executor(name='function').submit(late, gate, True)")
        kernel.run("%%submit -n running\nvalue = late(gate)")
        kernel.run("%%submit -n fresh --env A=1\narray = np.array(value[0]) + 1")
        kernel.run("%%submit -n forked\ntotal = int(array.sum())")
        kernel.run(
            "nbexec.Executor(name='call').submit(lambda cell: cell['total'], nbexec.get_job('forked'));"
        )
        gate.await_entered(2)
        installation.upgrade()
        kernel.restart(kill=True)
        gate.open()
        kernel.run("import nbexec\n%jobs attach running\n%jobs attach forked")
        assert kernel.value("value, total") == (LATE, 6)
        results = kernel.value("[nbexec.get_job(name).result() for name in ('function', 'call')]")
        assert results == [(*LATE[:2], [1, 1, 1]), 6]


def test_a_new_kernel_rejoins_an_old_job_and_finds_an_old_result_in_the_cache(tmp_path, installation, gate):
    cached = "nbexec.Executor(cache=True).submit(lambda a, f: checkpoint(a) or Run(a.sum()), grid, frame)"
    inputs = 'grid, frame = np.zeros((2, 3)), pd.DataFrame({"x": [1, 2], "s": ["a", "b"]})'
    # Changes to a module count in the keys, and the first release found those in another way.
    data = re.sub(r"(?m)^settings\..*", "", scenario.DATA).replace("0.1", "0.5").replace("[1]}", "[1, 2]}")
    with old_kernel(tmp_path, installation, gate) as kernel:
        kernel.run(inputs)
        kernel.run(data)
        first = kernel.value(f"[(job := {cached}).wait(), job.id][1]")
        scenario.submit(kernel, "changes")
        installation.upgrade()
        kernel.restart(kill=True)
        kernel.run(scenario.DEFINITIONS + inputs)
        kernel.run(data)
        assert kernel.value(f"{cached}.as_dict()['cached_from']") == first
        (tmp_path / "new.csv").touch()  # the old job has no trace, so it may have listed its folder
        assert "new.csv has changed" in kernel.value(f"{cached}.as_dict()['cache_miss']")
        kernel.run("originals = history, run, grid, frame")
        scenario.submit(kernel, "changes")
        kernel.shows("Rejoined")
        kernel.run("%jobs release changes")
        kernel.run(scenario.CHANGES_ARRIVED)
        assert kernel.value("[*map(id, originals)] == [*map(id, (history, run, grid, frame))]")


@pytest.mark.slurm
def test_a_job_in_slurms_queue_delivers_to_the_kernel_that_was_not_restarted(
    tmp_path, installation, gate, slurm
):
    with old_kernel(tmp_path, installation, gate) as kernel:
        kernel.run(scenario.DATA)
        kernel.run(f"%%submit -n changes -b slurm --hold\n{scenario.CELLS['changes --hold']}")
        installation.upgrade()
        kernel.run("%jobs release changes")
        kernel.run(scenario.CHANGES_ARRIVED)


@pytest.mark.slurm
@pytest.mark.dask
def test_a_pilot_in_slurms_queue_starts_and_runs_its_job(tmp_path, installation, gate, slurm):
    with old_kernel(tmp_path, installation, gate) as kernel:
        kernel.run("before = nbexec.submit(gate.block)")
        kernel.run("pilot = nbexec.Pilot('pool', backend='slurm', cpus=1, after=before)")
        kernel.run("nbexec.Executor(name='inside', backend='pool').submit(double, 2);")
        gate.await_entered()
        installation.upgrade()
        kernel.restart(kill=True)
        gate.open()
        kernel.run("import nbexec\nwith nbexec.get_pilot('pool'): value = nbexec.get_job('inside').result()")
        assert kernel.value("value") == 4
