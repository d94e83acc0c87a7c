"""Large values stay on the other machine until something here reads them."""

import subprocess
import sys

import numpy as np
import pytest

import nbexec
from nbexec.client import registry
from nbexec.client.handle import handle_of
from nbexec.ssh import session
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support import account, disks
from tests.support.minimal import Minimal

pytestmark = pytest.mark.ssh
FAR = "%%submit --host cluster"
MB = 1 << 20
N = 5 << 20  # so many floats are 40 MiB


def test_a_chain_with_a_gibibyte_between_its_cells_moves_under_a_megabyte(laptop, wire):
    laptop.value("far.submit(int).result()")  # nbexec's own source goes once
    before = wire.moved
    laptop.run(f"{FAR}\nbig = np.arange(1 << 27, dtype=float)\nsize = big.nbytes")
    laptop.run(f"{FAR}\nsample = big[::1 << 20].copy()")
    assert laptop.value("size") == 1 << 30  # so the first job is merged before the third is submitted
    laptop.run(f"{FAR}\ntotal = float(sample.sum() + big[-1])")
    assert laptop.value("total") == sum(range(0, 1 << 27, 1 << 20)) + (1 << 27) - 1
    laptop.run("%jobs wait")
    laptop.shows("stayed on cluster")
    assert "big" in laptop.run("print(globals().get('bi' + 'g'))").stderr
    laptop.run("del big")
    assert "NameError" in laptop.run("big", check=False).error
    assert wire.moved - before < 1_000_000


def test_what_stays_there_is_as_in_a_plain_run(laptop, wire):
    cells = [
        f"class Net:\n    pass\nnet = Net(); net.w = np.zeros({N}); net.lr = 1; alias = [net]; log = []; "
        f"big = 'old'",
        f"{FAR}\nbig = np.ones({N}); twin = big; head = big[:3]; cfg = {{'k': 1}}; "
        f"box = {{'big': big, 'cfg': cfg}}",
        f"{FAR}\nnet.w += 2; log.append('trained'); loss = 0.5",
        "cfg['k'] += loss",
        f"{FAR}\nbig[0] = cfg['k']; net.lr = 7; log.append('again')",
        "mark = len(log)",
        f"{FAR}\nseen = float(twin[0] + alias[0].lr + box['cfg']['k']); own = np.full({N}, seen)",
    ]
    for cell in cells:
        laptop.run(cell)
    assert laptop.value("seen, log, mark") == (10.0, ["trained", "again"], 2)
    before = wire.moved
    assert laptop.value("float(own[-1])") == 10.0
    assert 40 * MB < wire.moved - before < 50 * MB  # nothing else came with it
    assert laptop.value("head.tolist(), twin is big is box['big'], box['cfg'] is cfg") == (
        [1.5, 1, 1],
        True,
        True,
    )
    assert laptop.value("np.shares_memory(head, big), alias[0].lr, float(net.w.min())") == (True, 7, 2.0)
    assert "nbexec:" not in laptop.text.replace("nbexec: fetching", "").replace("nbexec: sending", "")


def test_changes_that_no_search_would_find_in_what_stayed(laptop, shared):
    laptop.run(
        "import dataclasses\n@dataclasses.dataclass(unsafe_hash=True)\nclass Key:\n    n: int\nkey = Key(1)"
    )
    laptop.run(f"{FAR}\nkey.n = 2; key.w = np.ones({N}); seen = {{key}}")
    assert laptop.value("Key(2) in seen")
    far = f"{FAR} --python {account.make_python(shared, 'pandas')}"
    laptop.run(f"{far}\nimport pandas as pd; frame = pd.DataFrame(np.zeros(({N}, 1)), columns=['a'])")
    laptop.run(f"{far}\nlabels = frame.columns; pair = [labels, frame.copy(), key]")
    laptop.run(f"{far}\nframe.columns.name = 'renamed'")
    assert laptop.value("frame.columns.name, list(pair[0]), pair[2] is key") == ("renamed", ["a"], True)


def test_a_sweep_brings_its_scores_and_leaves_its_models(laptop, wire):
    laptop.value("far.submit(int).result()")
    before = wire.moved
    laptop.run(f"{FAR} --each n=[3,{N}]\nmodel = np.ones(n); score = n")
    assert laptop.value("score") == [3, N]
    laptop.run(f"{FAR}\nsizes = [len(each) for each in model]; model.append(None)")
    assert laptop.value("sizes") == [3, N] and wire.moved - before < MB
    assert laptop.value("[each if each is None else int(each.sum()) for each in model]") == [3, N, None]


def test_a_job_here_a_rerun_and_a_failure(laptop, wire, gate):
    wait = f"while not os.path.exists({str(gate.folder / 'open')!r}): __import__('time').sleep(0.05)"
    laptop.run(f"{FAR}\n{wait}\nbig = np.ones({N}); np.save('big.npy', big)")
    laptop.run("%%submit\nhere = float(big.sum() + np.load('big.npy').sum())")  # the kernel stays free
    gate.open()
    assert laptop.value("here") == 2 * N
    for _ in range(2):
        laptop.run(f"{FAR}\nbig = big + 1; done = True", cell_id="again")
        assert laptop.value("done")
    before = wire.moved
    failed = laptop.run(f"{FAR} --wait\nkept = big * 2\n1 / 0", check=False)
    assert "ZeroDivisionError" in failed.error and wire.moved - before < MB
    assert laptop.value("float(kept[0]), float(big[0])") == (6.0, 3.0)


def test_reading_while_the_link_is_down_says_so_and_the_download_resumes(laptop, wire, sshd):
    laptop.run(f"{FAR} -n maker\nbig = np.random.default_rng(0).random({2 * N}); done = True")
    assert laptop.value("done")
    boot = next((sshd.store / "code").glob("*/nbexec/boot.py"))
    collect = (
        f"NBEXEC_HOME={sshd.store} PYTHONPATH={boot.parents[1]} {sshd.python} -m nbexec gc --older-than 0"
    )
    assert b"uncollected" in subprocess.check_output(["ssh", "cluster", collect])
    before = wire.moved
    wire.cut_after(60 * MB)
    cut = laptop.run("first = big[0]", check=False)
    assert "`big` is on cluster, and cannot be fetched now" in cut.error and "fetching 80 MiB" in cut.stderr
    assert "cannot be fetched now" in laptop.run("big", check=False).error
    wire.mend()
    assert laptop.value("float(big.sum())") == np.random.default_rng(0).random(2 * N).sum()
    assert wire.moved - before < 95 * MB


def test_a_new_kernel_gets_what_was_left(laptop, wire):
    first, second = (
        f"{FAR} -n maker\nbig = np.ones({N}); n = 2",
        f"{FAR} -n user\ntotal = float(big.sum()) * n",
    )
    laptop.run(first, cell_id="first")
    laptop.run("n")
    laptop.restart(kill=True)
    before = wire.moved
    laptop.run("import nbexec, numpy as np")
    assert "Rejoined" in laptop.run(first, cell_id="first").text
    laptop.run(second)
    assert laptop.value("total") == 2 * N and wire.moved - before < MB
    laptop.restart(kill=True)
    laptop.run("%jobs attach maker")
    assert wire.moved - before < MB
    assert laptop.value("float(big.sum()), n") == (N, 2)
    assert laptop.value("sorted(__import__('nbexec').get_job('maker').result())") == ["big", "n"]


def test_cutting_the_link_during_each_transfer_loses_nothing(wire, store_dir, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_S", (0.2, 0.2))
    ex, data = nbexec.Executor(host="cluster"), np.random.default_rng(1).random(N)

    def work(data):
        np.save("small.npy", data[: N // 4])
        np.save("asked.npy", data + 1)
        np.save("left.npy", data + 2)
        return data + 3

    def cut(action):
        wire.cut_after(20 * MB)
        with pytest.raises(nbexec.NbexecError, match="link to cluster is down"):
            action()
        wire.mend()
        return action()

    job = cut(lambda: ex.options(fetch="asked.npy", hold=True).submit(work, data))
    assert nbexec.jobs() == [job]
    wire.cut_after(5 * MB)
    job.release()
    for more in (30 * MB, 1000 * MB):  # during the small file, and then during the one that was asked for
        until(lambda: wire.is_down, "the cut")
        assert not job.done()
        wire.cut_after(more)
        wire.mend()
    assert job.wait(timeout=SOON) == "done"
    assert (np.load("small.npy") == data[: N // 4]).all() and (np.load("asked.npy") == data + 1).all()
    assert (ex.submit(np.sum, job).result(SOON)) == (data + 3).sum()
    assert (cut(job.result) == data + 3).all()
    assert (np.load(cut(lambda: job.fetch("left.npy"))[0]) == data + 2).all()


def test_a_full_disk_here_is_not_called_a_broken_link(sshd, store_dir, gate, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_S", (0.2, 0.2))
    with disks.mounted(store_dir, 80):
        ex = nbexec.Executor(host="cluster")
        large, small = ex.submit(np.ones, N), ex.submit(lambda: gate.block(bytes(1 << 20)))
        large.wait(timeout=SOON), small.wait("running", SOON)
        with disks.full(store_dir):
            with pytest.raises(nbexec.NbexecError, match="on this machine is full"):
                large.result()
            gate.open()
            until(lambda: "on this machine is full" in small.reason, "it to say so")
        assert (len(small.result(SOON)), large.result().sum()) == (1 << 20, N)


def test_clean_up_warns_before_it_gives_up_the_only_copy(ex, sshd):
    job = ex.command(["truncate", "-s", "20M", "model.bin"])
    job.result(SOON)

    def gc(*flags):
        argv = [sys.executable, "-m", "nbexec", "gc", "--older-than", "0", *flags]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout

    assert "only copy" in gc() and "only copy" in gc("--uncollected") and job.folder.exists()
    assert not (sshd.store / "jobs" / job.id / "delivered").exists()
    assert "only copy" not in gc("--uncollected") and not job.folder.exists()
    nbexec.Executor(host="cluster", setup="true").submit(int).result(SOON)  # a new link
    until((sshd.store / "jobs" / job.id / "delivered").exists, "the other machine to hear of it")


@pytest.mark.parametrize("where", [{}, {"on": "near"}, {"backend": "minimal"}, {"host": "other"}], ids=str)
def test_a_job_waits_for_a_download_and_its_submit_does_not(
    where, wire, sshd, store_dir, monkeypatch, shared
):
    monkeypatch.setattr(session, "_RETRY_S", (0.2, 0.2))
    registry.register("minimal", Minimal)
    if "host" in where:  # a second name for the machine, with another store and no wire
        sshd.config.write_text(
            f"{sshd.config.read_text()}\n{wire.direct.replace('Host cluster', 'Host other')}"
        )
        where = where | {"env": {"NBEXEC_REMOTE_HOME": str(shared / "other")}}
    large = nbexec.Executor(host="cluster").submit(np.ones, N)
    assert large.wait(timeout=SOON) == "done"
    wire.cut()
    job = nbexec.Executor(**where).submit(np.sum, large)
    until(lambda: "left on cluster: the link to cluster is down" in job.reason, "the reason")
    assert job.state == "waiting"
    wire.mend()
    assert job.result(SOON) == N
    for resident in nbexec.residents():
        resident.cancel()


def test_a_job_whose_input_cannot_come_is_cancelled(ex, sshd):
    large = ex.submit(np.full, N, 0.25)
    assert large.wait(timeout=SOON) == "done"
    [blob] = handle_of(large).outcome.notes.deferred
    (sshd.store / "blobs" / blob).unlink()
    job = nbexec.submit(np.sum, large)
    assert job.wait(timeout=SOON) == "cancelled" and f"cannot get what job {large.id} made" in job.reason
