"""Pilots and residents behind `host`."""

import psutil
import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support import account

pytestmark = [pytest.mark.ssh, pytest.mark.filterwarnings("ignore:On cluster. The job store")]


def test_a_resident(laptop, wire, sshd, tmp_path, gate):
    (tmp_path / "n.txt").write_text("0")
    add = "Path('n.txt').write_text(Path('n.txt').read_text() + '{}')"
    wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    laptop.run("items = []")
    laptop.run(
        f"%%submit --on gpu --host cluster\n{wait}\nbig = np.ones(5 << 20); pid = os.getpid(); "
        f"{add.format(1)}"
    )
    laptop.run("%%submit --on gpu -n doomed\nitems.append('never')")
    laptop.run(f"%%submit --on gpu\nbig += 1; same = pid == os.getpid(); {add.format(2)}")
    laptop.run(
        "from nbexec.client import control\ncontrol.request_cancel([nbexec.get_job('doomed')._handle])"
    )
    gate.open()
    assert laptop.value("same, Path('n.txt').read_text()") == (True, "012")
    assert laptop.value("nbexec.get_job('doomed').state.value") == "cancelled"
    resident = psutil.Process(laptop.value("pid"))
    assert resident.username() == account.USER and not resident.net_connections()
    assert laptop.value("nbexec.Executor(on='gpu').submit(os.getpid).result()") == resident.pid
    assert "big" in laptop.value("nbexec.get_resident('gpu').variables")

    wire.cut()
    assert "cluster" in laptop.run("big[0]", check=False).error
    wire.mend()
    before = wire.moved
    laptop.run("%jobs cancel gpu")
    laptop.run("%%submit --on gpu\ntotal = float(big.sum()); other = big * 2")  # a new one takes the save
    assert laptop.value("total") == 10 << 20 and wire.moved - before < 1 << 20
    assert laptop.value("float(other[0])") == 4.0
    laptop.restart(kill=True)
    laptop.run("%jobs attach gpu")
    laptop.run("%%submit --on gpu\nhome = __import__('os').environ['HOME']")
    assert laptop.value("home") == str(sshd.home)
    laptop.run("%jobs cancel gpu")
    assert laptop.value("float(big[0])") == 2.0


@pytest.mark.slurm
def test_a_pilot_on_slurm(sshd, slurm, store_dir, shared, gate):
    python = account.make_python(shared, "distributed", "cryptography")
    options = {"backend": "slurm", "host": "cluster", "python": str(python), "setup": f". {slurm.folder}/env"}
    with nbexec.Pilot("far", cpus=2, **options) as pilot:
        ex = nbexec.Executor(backend="far")
        first = ex.submit(lambda: __import__("os").environ["SLURM_JOB_ID"])
        assert ex.submit(int, first).result(SOON) == int(pilot.native_id)
        assert pilot.wait("running", SOON) == "running" and pilot.resources["cores"] == 2
        assert ex.sweep(abs, [-1, -2]).results(SOON) == [1, 2]
        assert ex.command(["sh", "-c", "command -v python"]).result(SOON).stdout == f"{python}\n"
        with pytest.raises(nbexec.SubmitError, match="too large"):
            ex.options(cpus=3).submit(int)
        left = ex.submit(gate.block)
        gate.await_entered()
        assert pilot.cancel() and left.cancelled()
    until(lambda: not slurm.queue(), "an empty queue")
    with pytest.raises(nbexec.SubmitError, match="has ended"):
        ex.submit(int)


def test_a_resident_that_cannot_save_stays_until_it_is_forced(laptop):
    full = "import shutil, types; shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)"
    laptop.run(f"far.options(on='gpu').submit(exec, {full!r}, {{}}).result()")
    laptop.run("%%submit --on gpu --wait\nbig = np.ones(5 << 20); pid = os.getpid()")
    for _ in range(2):
        assert "cannot save its variables" in laptop.run("%jobs cancel gpu", check=False).error
        laptop.run("%%submit --on gpu\nseen = float(big[0]), pid == os.getpid()")
        assert laptop.value("seen") == (1, True)
    assert laptop.value("nbexec.get_resident('gpu').cancel(force=True)")
    assert "`big` was lost" in laptop.run("big", check=False).error


def test_a_resident_has_a_new_kernels_code_and_environment(laptop, tmp_path):
    cell = "%%submit --on gpu --host cluster\nseen = helper.f(), os.environ.get('MODE'), os.getpid()"
    (tmp_path / "helper.py").write_text("def f(): return 1")
    laptop.run("import helper; os.environ['MODE'] = 'a'")
    laptop.run(cell)
    *first, pid = laptop.value("seen")
    (tmp_path / "helper.py").write_text("def f(): return 22")
    laptop.restart(kill=True)
    laptop.run("import helper, os")
    laptop.run(cell)
    assert (first, laptop.value("seen")) == ([1, "a"], (22, None, pid))
    laptop.run("%jobs cancel gpu")
