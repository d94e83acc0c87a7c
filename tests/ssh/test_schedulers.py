"""Real schedulers behind `host`."""

import os
from pathlib import Path

import pytest

import nbexec
from nbexec.client import rank_logs
from nbexec.testing import work
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support import account
from tests.support.clusters import client

pytestmark = [pytest.mark.ssh, pytest.mark.filterwarnings("ignore:On cluster. The job store")]


@pytest.mark.slurm
def test_slurm(sshd, slurm, store_dir, gate):
    ex = nbexec.Executor(backend="slurm", host="cluster", setup=f". {slurm.folder}/env")
    first = ex.options(name="far away", cpus=2).submit(gate.block, 2)
    second = ex.submit(pow, first, 5)
    stuck = ex.options(queue="debug", time="1d").submit(abs, 1)
    gate.await_entered()
    assert slurm.field(first.native_id, "%j %u %C") == f"far away {account.USER} 2"
    assert slurm.field(second.native_id, "%E").startswith(f"afterok:{first.native_id}")
    gate.open()
    assert second.result(SOON) == 32
    assert ex.sweep(abs, [-1, -2]).results(SOON) == [1, 2]
    until(lambda: stuck.reason.count("never start") == 1, "Slurm's reason")
    assert stuck.cancel()
    until(lambda: not slurm.queue(), "an empty queue")
    with pytest.raises(nbexec.SubmitError, match=r"(?i)On cluster: .*invalid partition"):
        ex.options(queue="absent").submit(abs, 1)


@pytest.mark.slurm
def test_ranks(sshd, slurm, store_dir, gate):
    def work():
        print("I am", os.environ["RANK"])
        return gate.block(int(os.environ["RANK"]))

    job = nbexec.Executor(backend="slurm", host="cluster", setup=f". {slurm.folder}/env", nodes=2).submit(
        work
    )
    gate.await_entered(2)
    job.wait("running", SOON)
    assert job.stack().startswith("--- ranks 0, 1\n")
    gate.open()
    assert (job.results(SOON), job.stdout) == ([0, 1], "I am 0\n")
    assert rank_logs.of_others(job._folder) == "[rank 1] I am 1"


@pytest.mark.slurm
def test_the_agent_feeds_slurm_after_the_client_has_gone(sshd, slurm, store_dir, gate):
    earlier = set(sshd.agents())
    ids = client(f"""
        ex = nbexec.Executor(backend="slurm", host="cluster", setup=". {slurm.folder}/env", limit=1)
        gate = Gate(Path({str(gate.folder)!r}))
        print(*(ex.submit(gate.block, n).id for n in range(2)))
    """)
    gate.open()
    until((sshd.store / "jobs" / ids[1] / "1.outcome.json").exists, "the second job to end")
    until(lambda: set(sshd.agents()) <= earlier, "the agent to leave")
    assert [nbexec.get_job(job_id).result(SOON) for job_id in ids] == [0, 1]


@pytest.mark.htcondor
@pytest.mark.parametrize("transfer", ["NO", "YES"])
def test_htcondor(pool, sshd, store_dir, transfer):
    native = {"should_transfer_files": transfer}
    ex = nbexec.Executor(backend="htcondor", host="cluster", setup=f". {pool.folder}/env", native=native)
    first = ex.options(retries=1).submit(work.die_until, 2)
    assert ex.submit(pow, first, 5).result(SOON) == 32
    assert pool.run("condor_history", first.native_id, "-af", "NbexecJob") == first.id
    ex.options(fetch="made").command(["sh", "-c", "echo there >made"]).result(SOON)
    assert (store_dir.parent / "work/made").read_text() == "there\n"


@pytest.mark.htcondor
@pytest.mark.parametrize("transfer", ["NO", "YES"])
def test_files_pass_along_a_chain_on_htcondor_and_come_home(pool, sshd, store_dir, transfer):
    def first():
        os.remove("old.txt")
        os.mkdir("empty")
        Path("made.txt").write_text("made")
        with open("log.txt", "a") as log:
            log.write("first\n")

    def second(_):
        Path("empty/seen.txt").write_text(f"{Path('made.txt').read_text()} {os.path.exists('old.txt')}")
        with open("log.txt", "a") as log:
            log.write("second\n")

    Path("old.txt").write_text("old")
    Path("log.txt").write_text("before\n")
    native = {"should_transfer_files": transfer}
    ex = nbexec.Executor(
        backend="htcondor", host="cluster", setup=f". {pool.folder}/env", native=native, ship="old.txt"
    )
    held = ex.options(hold=True).submit(first)
    last = ex.submit(second, held)
    with open("log.txt", "a") as log:
        log.write("here\n")
    held.release()
    last.result(SOON)
    assert (Path("made.txt").read_text(), Path("empty/seen.txt").read_text()) == ("made", "made False")
    assert Path("log.txt").read_text() == "before\nhere\nfirst\nsecond\n"


@pytest.mark.htcondor
@pytest.mark.parametrize("writer_has_ended", [False, True])
def test_a_large_file_goes_to_the_htcondor_job_that_names_it(pool, sshd, store_dir, writer_has_ended):
    def write():
        Path("wanted.bin").write_bytes(bytes(20 << 20))
        Path("other.bin").write_bytes(bytes(60 << 20))

    def read(_):
        on_the_node = Path(os.environ["_CONDOR_SCRATCH_DIR"]).rglob("*")
        large = {path.name for path in on_the_node if path.stat().st_size > 16 << 20}
        return len(Path("wanted.bin").read_bytes()), large

    native = {"should_transfer_files": "YES"}
    ex = nbexec.Executor(backend="htcondor", host="cluster", setup=f". {pool.folder}/env", native=native)
    writer = ex.options(hold=True).submit(write)
    if writer_has_ended:
        writer.release()
        writer.result(SOON)
    reader = ex.submit(read, writer)
    if not writer_has_ended:
        writer.release()
    assert reader.result(SOON) == (20 << 20, {"wanted.bin"})
    until(lambda: pool.run("condor_history", reader.native_id, "-af", "RequestDisk"), "the job's history")
    assert int(pool.run("condor_history", reader.native_id, "-af", "RequestDisk")) >> 10 == 1024 + 3 * 20
