"""`nbexec run` on a real Slurm, here and behind a real sshd. No client is alive while it runs."""

import os
import signal
from pathlib import Path

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import Gate, until
from tests.support import account
from tests.support.programs import cli, outcome_on_disk
from tests.unattended.notebooks import cell_with, code, command, printed, submit, tools, write

pytestmark = pytest.mark.slurm


@pytest.mark.ssh
def test_two_heavy_cells_run_on_a_cluster_with_the_client_gone(sshd, slurm, store_dir):
    """The notebook is the one from the laptop, so a cell names the host that it is now on."""
    sshd.profile(f". {slurm.folder}/env")
    (config := Path(os.environ["XDG_CONFIG_HOME"], "nbexec/config.toml")).parent.mkdir(parents=True)
    config.write_text('[profiles.far]\nbackend = "slurm"\nhost = "cluster"\ncpus = 2\n')
    Path("helper.py").write_text("def load(n):\n    return int(open('parts/' + str(n)).read())\n")
    Path("parts").mkdir()
    Path("parts/3").write_text("30")
    Path("large.bin").write_bytes(bytes(33 << 20))
    (out := store_dir.parent / "the result.ipynb").write_text("an earlier one")
    with account.users_folder() as shared:
        cells = [
            code("N = 1", "parameters"),
            "%load_ext nbexec\n" + tools(shared) + "from helper import load",
            "%%submit -n one -b far\nmark('one'); meet('two'); meet('gone')\na = load(N)\nprint('one')",
            "%%submit -n two -b slurm\nmark('two'); meet('one')\nb = 12\n'two'",
            "%%submit -n near\npathlib.Path('sum.txt').write_text(str(a + b))\n"
            "pathlib.Path('model').write_bytes(bytes(17 << 20));",
            "print(a + b)",
        ]
        (gone := Gate(shared / "gone")).folder.chmod(0o777)
        earlier = set(sshd.agents())
        words = [write("a.ipynb", *cells), "-b", "slurm", "--host", "cluster", "-p", "N", "3", "-o", out]
        job_id = submit(*words)
        until(lambda: set(sshd.agents()) <= earlier, "the agent to leave")
        sshd.down()
        until(lambda: all((shared / name).exists() for name in ("one", "two")), "both cells to run")
        assert "one 2" in slurm.run("squeue", "-h", "-o", "%j %C").splitlines()
        gone.open()
        until((sshd.store / "jobs" / job_id / "1.outcome.json").exists, "the run to end")
        assert out.read_text() == "an earlier one"

        sshd.up()
        done = command("wait", job_id)
        assert done.returncode == 0 and "wrote model, which stayed on cluster" in done.stderr, done
        assert (
            printed(cell_with(out, "-n one")) == "one\n" and printed(cell_with(out, "print(a + b")) == "42\n"
        )
        assert cell_with(out, "-n two").outputs[0].data == {"text/plain": "'two'"}
        assert Path("sum.txt").read_text() == "42" and len(list(Path().glob("*.ipynb"))) == 1

        cells[5] = "%%submit -b slurm\nprint(a * b, len(open('egral'[::-1] + '.bin', 'rb').read()) >> 20)"
        write("a.ipynb", *cells)
        done = cli("run", *map(str, words), "--resume", "--wait")
        assert done.returncode == 0 and "--ship large.bin" in done.stderr, done.stderr
        assert printed(cell_with(out, "a * b")) == "360 33\n" and printed(cell_with(out, "-n one")) == "one\n"
        assert [len(Gate(shared / name).entered) for name in ("one", "two")] == [2, 2]  # a mark and a meet
        assert "Rejoined" in printed(cell_with(out, "-n near"), "stderr")


def test_a_retry_takes_the_jobs_of_a_kernel_that_died(slurm, store_dir):
    (shared := store_dir.parent / "shared").mkdir()
    write(
        "a.ipynb",
        "%load_ext nbexec\n" + tools(shared),
        "%%submit -n finished\nmark('finished'); print('once')\na = 1",
        "%%submit -n far -b slurm\nmark('far'); meet('go')\nb = a + 1",
        "%%submit -n near\nmark('near'); meet('go')\nc = a + 2",
        "mark('kernel')",
        "print(a, b, c)",
    )
    job_id = submit("a.ipynb", "-b", "slurm", "--retries", "1", "-o", "out.ipynb")
    (kernel,), _, _ = (Gate(shared / name).await_entered() for name in ("kernel", "far", "near"))
    os.kill(kernel, signal.SIGKILL)
    Gate(shared / "kernel").await_entered(2)
    Gate(shared / "go").open()
    assert (outcome := outcome_on_disk(job_id)).state == "done" and outcome.attempt == 2, outcome
    assert printed(cell_with("out.ipynb", "print(a, b")) == "1 2 3\n"
    assert printed(cell_with("out.ipynb", "-n finished")) == "once\n"
    # What was local lived in the first allocation.
    assert [len(Gate(shared / name).entered) for name in ("finished", "far", "near")] == [1, 1, 2]
    assert all(job.wait(timeout=SOON).final for job in nbexec.jobs())
