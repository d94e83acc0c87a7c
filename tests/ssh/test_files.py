"""What travels to the other machine and back, and what does not."""

import copyreg
import os
import re
import subprocess
import sys
from pathlib import Path

import hypothesis.errors
import numpy as np
import pytest

import nbexec
from nbexec.store import current_store, digest
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support import account
from tests.support.disks import each_in
from tests.support.kernel import Kernel

pytestmark = pytest.mark.ssh

_STALLING_DISK = """
import os, sys, threading, time

def stall(event, args):
    if event == "os.rename" and threading.current_thread().name == "nbexec-tidy":
        while not os.path.exists({end!r}):
            time.sleep(0.05)
        time.sleep(1)

sys.addaudithook(stall)
"""


def test_the_job_cannot_read_our_files_and_gets_only_changed_variables(ex, sshd, monkeypatch):
    Path("mine.txt").write_text("private")
    monkeypatch.setitem(nbexec._ENVIRON_AT_IMPORT, "OLD_SECRET", "x")
    monkeypatch.setenv("OLD_SECRET", "x")
    monkeypatch.setenv("NEW_SETTING", "y")
    job = ex.submit(work.surroundings, "OLD_SECRET", "NEW_SETTING", "HOME")
    assert job.result(SOON) == (f"{sshd.store}/jobs/{job.id}/work", None, "y", str(sshd.home))
    with pytest.warns(
        UserWarning, match="mine.txt, which exists here but not on cluster. Use a path that is rel"
    ):
        assert isinstance(ex.submit(open, Path("mine.txt").resolve()).exception(SOON), PermissionError)
    assert sshd.store.stat().st_mode & 0o077 == 0


def test_an_unchanged_array_is_sent_once_with_progress(ex, sshd, capsys):
    array = np.random.default_rng(0).random(3 << 20)
    assert ex.submit(np.sum, array).result(SOON) == array.sum()
    # The tests' own modules go with it, and so does what earlier tests have set in libraries.
    assert re.search(r"sending 24(\.\d)? MiB to cluster: 100%", capsys.readouterr().err)
    there, here = sshd.store / "blobs" / digest(array), Path(current_store().blobs.path(digest(array)))
    inodes = there.stat().st_ino, here.stat().st_ino
    assert (ex.submit(np.copy, array).result(SOON) == array).all()
    assert "sending" not in capsys.readouterr().err
    assert (there.stat().st_ino, here.stat().st_ino) == inodes


def test_fetch_brings_files_folders_and_patterns_and_says_what_is_missing(ex, shared):
    script = "mkdir -p 'out dir/sub'; echo a >'out dir/sub/é'; echo b >1.csv; echo c >cancel"
    script += f"; echo d >{shared}/far"
    wanted = ["out dir", "*.csv", "cancel", str(shared / "far"), "absent"]
    job = ex.options(fetch=wanted).command(["sh", "-c", script])
    assert "nothing to fetch at absent" in job.result(SOON).stderr
    found = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    assert found == {"out dir/sub/é": "a\n", "1.csv": "b\n", "cancel": "c\n", "far": "d\n"}


def test_items_that_fetch_one_name_each_keep_their_copy(ex):
    group = ex.options(fetch="n").sweep(lambda n: Path("n").write_text(n), "ab")
    with pytest.warns(UserWarning, match="Several items of the sweep wrote n"):
        group.results(SOON)
    assert [(job.folder / "fetched/n").read_text() for job in group] == ["a", "b"]


def test_a_pickler_for_a_class_that_is_only_here_draws_no_word(ex, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, hypothesis.errors.Flaky, repr)
    job = ex.submit(lambda: len(copyreg.dispatch_table))
    assert job.result(SOON) and "dispatch_table" not in job.stderr


@pytest.mark.dask
def test_the_picklers_that_dask_installs_here_draw_no_word_where_there_is_no_dask(laptop):
    laptop.run("import distributed, copy\njob = far.submit(lambda: ValueError in copy.dispatch_table)")
    assert laptop.value("ValueError in copy.dispatch_table, job.result(), job.stderr") == (True, False, "")


@pytest.mark.dask
def test_the_users_picklers_travel_or_draw_one_word(laptop):
    laptop.run(
        "import copy, tblib.pickling_support\ntblib.pickling_support.install()\n"
        "jobs = [ex.submit(lambda: ValueError in copy.dispatch_table) for ex in (nbexec, far)]"
    )
    assert laptop.value("[job.result() for job in jobs]") == [True, False]
    (said,) = laptop.value("jobs[1].stderr").splitlines()
    assert "copyreg.dispatch_table" in said and "more like it" in said and "tblib" in said


def test_a_fetched_file_that_cannot_be_placed_is_kept(ex):
    job = ex.options(fetch="out", hold=True).command(["sh", "-c", "mkdir out; echo a >out/x"])
    Path("out").write_text("a file, where a folder is to go")
    job.release()
    with pytest.warns(UserWarning, match="cannot put the fetched file out/x in place"):
        job.result(SOON)
    assert (job.folder / "fetched/out/x").read_text() == "a\n" and "fetched/out/x" in job.stderr


def test_a_chain_crosses_between_machines(ex, sshd, gate):
    secret = os.urandom(8).hex()
    here = nbexec.Executor(env={"TOKEN": secret})
    first = here.submit(lambda: gate.block(np.arange(100_000)))
    said = here.command(["echo", "hi"])
    second = ex.submit(lambda a, b: (a + 1, b.stdout), first, said)
    third = ex.submit(lambda pair: (pair[0].sum(), pair[1]), second)
    assert (second.state, third.state) == ("waiting", "waiting")
    gate.open()
    assert here.submit(list, third).result(SOON) == [5_000_050_000, "hi\n"]
    assert not any(secret.encode() in blob.read_bytes() for blob in (sshd.store / "blobs").iterdir())


def test_resubmit_takes_the_checkpoint_along(ex):
    job = ex.submit(work.die_until, 2)
    assert job.wait(timeout=SOON) == "failed"
    again = job.resubmit()
    assert (again.result(SOON), again.stdout) == (2, "step 2\n")


def test_the_far_store_drops_what_was_delivered_and_spares_the_rest(sshd, store_dir, gate, shared):
    """The disk there stalls during the clean-up, until the client that set it off has gone."""
    own = {"NBEXEC_REMOTE_HOME": str(sshd.home / "tidy")}
    ex, jobs = nbexec.Executor(host="cluster", env=own), sshd.home / "tidy/jobs"
    done, running = ex.submit(abs, -1), ex.submit(gate.block, 2)
    assert done.result(SOON) == 1
    until((jobs / done.id / "delivered").exists, "the receipt")
    (shared / "sitecustomize.py").write_text(_STALLING_DISK.format(end=str(shared / "gone")))
    own = {**own, "PYTHONPATH": str(shared)}
    code = f"import nbexec; print(nbexec.Executor(host='cluster', env={own}).submit(int).result())"
    env = {**os.environ, "NBEXEC_KEEP_FOR": "1ms", "NBEXEC_HOME": str(store_dir.parent / "other")}
    assert subprocess.run([sys.executable, "-c", code], env=env, capture_output=True).stdout == b"0\n"
    assert (jobs / done.id).exists()
    (shared / "gone").touch()
    until(lambda: not (jobs / done.id).exists(), "the clean-up")
    gate.open()
    assert running.result(SOON) == 2


def test_a_notebook_with_local_modules_and_a_restart(sshd, tmp_path, gate):
    (tmp_path / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "data.txt").write_text("21")
    with Kernel(tmp_path) as kernel:
        kernel.run("import helper, getpass, os, time, numpy as np\nitems = [1]\nalias = items")
        kernel.run("%%submit\nbase = np.ones(50_000)")
        kernel.run(
            "%%submit --host cluster --ship data.txt --fetch out.txt\n"
            "y = helper.double(int(open('data.txt').read())) + base.sum()\n"
            "items.append(getpass.getuser())\n"
            "print(y, file=open('out.txt', 'w'), flush=True)"
        )
        kernel.run("%%submit --host cluster --each n=range(3)\nz = float(y + n)")
        assert kernel.value("z, alias") == ([50042.0, 50043.0, 50044.0], [1, account.USER])
        assert (tmp_path / "out.txt").read_text() == "50042.0\n"
        wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): time.sleep(0.05)"
        kernel.run(f"%%submit --host cluster -n late\nprint('so', 'far')\n{wait}\nlate = 7")
        kernel.shows("so far")
        kernel.restart(kill=True)
        gate.open()
        kernel.run("%jobs attach late")
        assert kernel.value("late") == 7


def test_the_far_store_is_private_whatever_the_umask_there(ex, sshd):
    sshd.profile("umask 0")
    job = ex.options(setup="umask 0").submit(bytes, 2 << 20)
    assert len(job.result(SOON)) == 2 << 20
    assert not any(info.st_mode & 0o022 for info in each_in(sshd.store, Path.lstat).values())
    assert (sshd.store / "jobs" / job.id).stat().st_mode & 0o077 == 0
