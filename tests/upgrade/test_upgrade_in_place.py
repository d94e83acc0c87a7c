"""The installed package is replaced while jobs are queued or running. They finish on their own code."""

import re
import shutil
from pathlib import Path

import pytest

import nbexec
from nbexec.store import open_store
from nbexec.testing.gate import until
from tests.support.kernel import Kernel
from tests.upgrade import scenario
from tests.upgrade.archives import unpack_source

OLD, NEW = nbexec.__version__, "99.0"
# Each of these calls makes the job import a part of nbexec that it has not needed so far.
RUNNING = """\
def version(): return __import__("nbexec").__version__
def late(gate):
    gate.block()
    import matplotlib.pyplot as plt
    nbexec.progress(1, 2)
    nbexec.checkpoint({"array": np.arange(3), "run": Run(0.5)})
    state = nbexec.restore()
    plt.plot([1]); plt.show()
    return state["array"].tolist(), state["run"].loss, nbexec.submit(version).result()
"""
LATE = ([0, 1, 2], 0.5, OLD)


class Installation:
    def __init__(self, folder):
        self.package = folder / "site-packages" / "nbexec"
        self.env = {"PYTHONPATH": str(self.package.parent)}
        self.install(OLD)

    def install(self, version):
        shutil.rmtree(self.package, ignore_errors=True)
        shutil.copytree(Path(nbexec.__file__).parent, self.package)
        first = self.package / "__init__.py"
        first.write_text(first.read_text().replace(f'"{OLD}"', f'"{version}"'))

    def install_release(self, commit):
        shutil.rmtree(self.package)
        unpack_source(commit, self.package.parent)

    def spoil(self):
        """Overwrite each file, so that any process which still reads one fails."""
        for path in self.package.rglob("*.py*"):
            path.write_text("raise SystemExit('this file was replaced')")


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


@pytest.fixture
def kernel(tmp_path, installation, gate):
    with Kernel(tmp_path, env=installation.env) as kernel:
        assert kernel.value("__import__('nbexec').__file__").startswith(str(installation.package))
        kernel.run(f"{scenario.DEFINITIONS}{RUNNING}from nbexec.testing.gate import Gate; import pathlib")
        kernel.run(f"gate = Gate(pathlib.Path({str(gate.folder)!r}))")
        yield kernel


def await_all_jobs(kernel):
    store = open_store(str(kernel.folder / ".nbexec"))
    until(lambda: all(folder.outcome() for folder in store.folders()), "every job to end")


def upgrade(kernel, installation):
    installation.install(NEW)
    kernel.restart(kill=True)
    kernel.run(scenario.DEFINITIONS + RUNNING)


def test_running_and_waiting_jobs_read_no_installed_file(kernel, installation, gate):
    kernel.run("nbexec.Executor(name='function').submit(late, gate);")
    kernel.run("%%submit -n running\nvalue = late(gate)")
    kernel.run("%%submit -n fresh --env A=1\narray, fresh = np.array(value[0]) + 1, version()")
    kernel.run("%%submit -n ranks --ranks 2\ntotal, ranked = int(array.sum()), version()")
    kernel.run("%%submit -n forked\nversions = [fresh, ranked, version()]")
    gate.await_entered(2)
    kernel.close()
    installation.spoil()
    gate.open()
    await_all_jobs(kernel)
    installation.install(NEW)
    with Kernel(kernel.folder, env=installation.env) as new:
        new.run("import nbexec\n%jobs attach running\n%jobs attach ranks\n%jobs attach forked")
        assert new.value("value, total, versions") == (LATE, 6, [OLD] * 3)
        assert new.value("nbexec.get_job('function').result()") == LATE


def test_each_job_gets_its_submitters_code_while_the_old_supervisor_lives(kernel, installation, gate):
    kernel.run("nbexec.Executor(name='running').submit(lambda: gate.block() or version());")
    kernel.run("nbexec.Executor(name='held', hold=True).submit(version);")
    kernel.run("nbexec.Executor(name='cancelled', hold=True).submit(version);")
    gate.await_entered()
    upgrade(kernel, installation)
    assert kernel.value("nbexec.submit(version).result()") == NEW
    kernel.run("%jobs release held\n%jobs cancel cancelled")
    assert kernel.value("nbexec.get_job('held').result(), str(nbexec.get_job('cancelled').state)") == (
        OLD,
        "cancelled",
    )
    assert kernel.value("nbexec.get_job('held').resubmit().result()") == NEW
    gate.open()
    assert kernel.value("nbexec.get_job('running').result()") == OLD


def test_a_new_supervisor_starts_a_held_job_from_its_own_copy(kernel, installation):
    kernel.run("%%submit -n held --hold\nseen = version()")
    upgrade(kernel, installation)
    until(lambda: len([*kernel.folder.glob(".nbexec/run/local*.json")]) == 1, "the old supervisor to exit")
    kernel.run("%jobs attach held\n%jobs release held")
    assert kernel.value("seen") == OLD


def test_a_resident_of_the_old_code_refuses_jobs_and_hands_its_variables_on(kernel, installation):
    kernel.run("%%submit --on gpu\nweights = np.ones(100_000); first = version()")
    assert kernel.value("first") == OLD
    upgrade(kernel, installation)
    cell = "%%submit --on gpu\nseen = float(weights.sum()), version()"
    assert "another version of nbexec" in kernel.run(cell, check=False).text
    kernel.run("%jobs cancel gpu")
    kernel.run(cell)
    assert kernel.value("seen") == (100_000, NEW)
    kernel.run("%jobs cancel gpu")


@pytest.mark.slurm
def test_a_job_in_slurms_queue_reads_no_installed_file(slurm, kernel, installation):
    kernel.run(scenario.DATA)
    kernel.run(f"%%submit -n changes -b slurm --hold\n{scenario.CELLS['changes --hold']}")
    kernel.run("%jobs")  # this kernel must have imported all that it needs below
    installation.spoil()
    kernel.run("%jobs release changes")
    await_all_jobs(kernel)
    installation.install(NEW)
    kernel.run(scenario.CHANGES_ARRIVED)


@pytest.mark.slurm
@pytest.mark.dask
def test_a_queued_pilot_runs_the_jobs_of_both_versions(slurm, kernel, installation, gate):
    kernel.run("before = nbexec.submit(gate.block)")
    kernel.run("pilot = nbexec.Pilot('pool', backend='slurm', cpus=1, after=before)")
    kernel.run("nbexec.Executor(name='inside', backend='pool').submit(version);")
    gate.await_entered()
    upgrade(kernel, installation)
    gate.open()
    kernel.run("""with nbexec.get_pilot('pool'):
        seen = nbexec.get_job('inside').result(), nbexec.Executor(backend='pool').submit(version).result()""")
    assert kernel.value("seen") == (OLD, NEW)


@pytest.mark.slurm
@pytest.mark.parametrize("release", ["4b74432", "d620c92"])
def test_a_job_that_an_earlier_release_left_in_slurms_queue_runs(slurm, tmp_path, installation, release):
    installation.install_release(release)
    (tmp_path / "data.txt").write_text("shipped")
    (tmp_path / "elsewhere").mkdir()
    with Kernel(tmp_path, env=installation.env) as kernel:
        kernel.run(scenario.DEFINITIONS + scenario.DATA)
        kernel.run(f"%%submit -n changes -b slurm --hold\n{scenario.CELLS['changes --hold']}")
        options = "name='ships', backend='slurm', hold=True, ship='data.txt', workdir='elsewhere'"
        kernel.run(f"nbexec.Executor({options}).submit(lambda: open('data.txt').read());")
        upgrade(kernel, installation)
        kernel.run("import settings; settings.CFG['layers'].append(2)")
        kernel.run("%jobs attach changes\n%jobs release changes\n%jobs release ships")
        kernel.run(scenario.CHANGES_ARRIVED)
        assert kernel.value("nbexec.get_job('ships').result()") == "shipped"


@pytest.mark.parametrize("release", ["4b74432", "d620c92"])
def test_an_earlier_releases_job_is_rejoined_and_its_result_is_in_the_cache(tmp_path, installation, release):
    installation.install_release(release)
    cached = "nbexec.Executor(cache=True).submit(lambda a, f: checkpoint(a) or Run(a.sum()), grid, frame)"
    inputs = 'grid, frame = np.zeros((2, 3)), pd.DataFrame({"x": [1, 2], "s": ["a", "b"]})'
    # Changes to a module count in the keys, and the first release found those in another way.
    data = re.sub(r"(?m)^settings\..*", "", scenario.DATA).replace("0.1", "0.5").replace("[1]}", "[1, 2]}")
    with Kernel(tmp_path, env=installation.env) as kernel:
        kernel.run(scenario.DEFINITIONS + inputs)
        kernel.run(data)
        first = kernel.value(f"[(job := {cached}).wait(), job.id][1]")
        scenario.submit(kernel, "changes")
        installation.install(OLD)  # under another version number, no result would be reused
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
