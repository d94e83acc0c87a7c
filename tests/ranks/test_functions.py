import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import nbexec
from nbexec.client import rank_logs
from nbexec.store import current_store
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.clusters import failure
from tests.support.programs import cli, script
from tests.support.ranks import AS_ROOT, RanksSuite, place, rank, sum_by_mpi

pytestmark = pytest.mark.usefixtures("quiet")


class TestLocal(RanksSuite):
    @pytest.fixture
    def options(self):
        return {}


@pytest.fixture
def ex():
    return nbexec.Executor(ranks=2)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            {"ranks": 5, "nodes": 2},
            "5 ranks do not divide evenly among 2 nodes. Nothing was submitted. Ask for 4 or 6",
        ),
        ({"ranks": 1, "nodes": 2}, "1 rank does not divide evenly among 2 nodes"),
        ({"ranks": 0}, "from 1 up"),
        ({"ranks": 10**6}, "4,096 ranks, not 1,000,000"),
        ({"mpi": "pmix"}, "Add --ranks N"),
        ({"ranks": 2, "mpi": True}, "such as pmix"),
        ({"nodes": 2, "gpus": 64}, "asks for 64 GPU(s), and this machine shows"),
        ({"ranks": 2, "backend": "dask"}, "'dask' cannot honour 'ranks'"),
        ({"nodes": 2, "backend": "htcondor"}, "'htcondor' cannot honour 'nodes'"),
        ({"nodes": 2, "backend": "psij:cobalt"}, "must share one node, not 2"),
        ({"ranks": 2, "on": "gpu"}, "a resident is one process"),
        ({"ntasks": 2}, "Did you mean 'ranks'?"),
    ],
)
def test_bad_requests_are_refused(options, said):
    with pytest.raises(nbexec.SubmitError, match=re.escape(said)):
        nbexec.Executor(**options).submit(abs, 1)
    assert not nbexec.jobs()


def test_what_cannot_have_ranks_says_so(ex, monkeypatch):
    with pytest.raises(nbexec.SubmitError, match="Use `sweep`"):
        ex.map(abs, [1])
    with pytest.raises(nbexec.SubmitError, match="A pilot cannot have ranks"):
        nbexec.Pilot(ranks=2)
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(nbexec.SubmitError, match="needs `mpiexec`"):
        ex.options(mpi="pmix")


def test_a_request_larger_than_the_machine_runs_and_says_so(monkeypatch):
    monkeypatch.setenv("NBEXEC_LOCAL_CPUS", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.warns(UserWarning, match=r"2 nodes \(it is one\) and 4 CPUs \(it has 2\)"):
        job = nbexec.Executor(nodes=2, gpus=2).submit(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert job.results(SOON) == ["4,5"] * 4


def test_seeded_generators_start_equal_and_the_others_differ():
    code = """
        import random, warnings, numpy as np
        warnings.simplefilter("ignore")
        {}
        a, b = nbexec.Executor(ranks=2).submit(lambda: (random.random(), np.random.rand())).results()
        print(a[0] == b[0], a[1] == b[1])
    """
    assert script(code.format("")) == "False False"
    assert script(code.format("random.seed(1); np.random.seed(1)")) == "True True"


def test_a_sweep_a_command_and_a_job_without_ranks(ex):
    group = ex.sweep(lambda x: x + rank(), [10, 20])
    command = ex.command(["sh", "-c", "echo $RANK; exit $((RANK * 3))"])
    assert [job.results(SOON) for job in group] == [[10, 11], [20, 21]]
    assert nbexec.submit(abs, -1).results(SOON) == [1]
    with pytest.raises(subprocess.CalledProcessError):
        command.result(SOON)
    assert (command.exit_code, command.reason) == (3, "rank 1: CalledProcessError: sh exited with code 3")


def test_inputs_are_stored_once_and_the_cache_tells_numbers_of_ranks_apart(ex):
    data = np.arange(1 << 20)
    add = ex.options(cache=True)
    assert add.submit(np.sum, data).results(SOON) == [data.sum()] * 2
    assert add.submit(np.sum, data).as_dict()["cached_from"]
    assert add.options(ranks=1).submit(np.sum, data).results(SOON) == [data.sum()]
    stored = [os.path.join(folder, n) for folder, _, names in os.walk(current_store().root) for n in names]
    assert sum(os.path.getsize(path) >= data.nbytes for path in stored) == 1


def test_logs_have_equal_lines_once(ex):
    job = ex.options(ranks=3, env={"GIVEN": ""}).submit(place)
    job.result(SOON)
    assert rank_logs.labelled(rank_logs.read(job._folder, 1)).startswith("[ranks 0, 1, 2] same line\n")
    assert cli("logs", job.id).stdout == "same line\nline of 0\n[rank 1] line of 1\n[rank 2] line of 2\n"


def save_on_rank_0_and_die():
    if (found := nbexec.restore()) is not None:
        return found
    if rank() == 0:
        nbexec.checkpoint("of rank 0")
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_resubmit_gives_rank_0s_checkpoint_to_ranks_that_save_none(ex):
    job = ex.submit(save_on_rank_0_and_die)
    assert "rank 0: it was killed by SIGKILL" in failure(job)
    again = job.resubmit()
    assert again.results(SOON) == ["of rank 0"] * 2
    assert "[rank 1] nbexec: this rank saved no checkpoint" in rank_logs.of_others(again._folder)


def blame_the_messenger(gate):
    if rank() == 0:
        gate.await_entered()
        gate.open()
        raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gate.block()
    print("last words", file=sys.stderr)
    os._exit(5)


def test_a_broken_connection_is_not_blamed_though_it_is_seen_first(ex, gate):
    said = failure(ex.submit(blame_the_messenger, gate))
    assert "rank 1: its process exited with code 5" in said and "last words" in said and "gloo" not in said


def kill_my_shepherd(gate):
    if rank():
        gate.await_entered()
        os.kill(os.getppid(), signal.SIGKILL)
    gate.block()


def test_a_rank_that_leaves_no_word_is_named(ex, gate):
    assert "rank 1: it ended with no result" in failure(ex.submit(kill_my_shepherd, gate), nbexec.JobLost)


def test_an_mpi_world_of_the_wrong_size_names_the_flag(ex):
    with pytest.raises(RuntimeError, match=r"world has 1 rank, but the job has 2.*--mpi"):
        ex.options(env=AS_ROOT).submit(sum_by_mpi).result(SOON)


def test_a_job_that_a_rank_submits_is_no_rank():
    job = nbexec.Executor(ranks=1).submit(lambda: nbexec.submit(os.getenv, "WORLD_SIZE").result())
    assert job.result(SOON) is None
