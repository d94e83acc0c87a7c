"""The chains of cells, the resident, the ranks and the remote jobs that `scenario.py` left under d620c92."""

import os

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.kernel import Kernel
from tests.upgrade import scenario
from tests.upgrade.archives import move_in, same_python

pytestmark = same_python


@pytest.fixture(autouse=True)
def old_store(store_dir):
    move_in("d620c92", store_dir)


@pytest.fixture
def kernel(store_dir):
    with Kernel(os.getcwd(), env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        kernel.run(scenario.DEFINITIONS)
        yield kernel


def test_cells_give_their_variables_to_a_script():
    derived = nbexec.get_job("derived").result()
    assert (derived["view"].tolist(), derived["tally"]) == ([0, 1, 2], 899_997)
    assert nbexec.get_job("in_place").result()["head"].tolist() == [9, 1, 2]
    assert nbexec.get_job("far").result()["far_total"] == 100_000


def test_a_cell_merges_with_the_large_array_of_its_upstream_job(kernel):
    kernel.run("%jobs attach base\n%jobs attach derived")
    assert kernel.value("tally, count, box['n'], notes") == (899_997, 3, 3, ["kernel", "base", "derived"])
    assert kernel.value("view.tolist(), int(big.sum()), int(box['big'].sum())") == (
        [0, 1, 2],
        899_997,
        899_997,
    )
    kernel.run("%%submit\nagain = int(big.sum()) + box['n']")
    assert kernel.value("again") == 900_000


def test_a_cell_merges_without_its_upstream_job(kernel):
    kernel.run("%jobs attach derived")
    assert kernel.value("view.tolist(), box['n'], len(box['big'])") == ([0, 1, 2], 3, 300_000)
    assert kernel.value("bool(np.shares_memory(view, box['big']))")


def test_a_held_cell_runs_on_the_results_of_finished_ones(kernel):
    kernel.run("%jobs attach last\n%jobs release last")
    assert kernel.value("ending, int(big[7])") == ([100, 3, ["kernel", "base", "derived"], 6], 100)


def test_a_change_to_a_large_input_merges(kernel):
    kernel.run("%jobs attach in_place")
    assert kernel.value("head.tolist(), int(wide.sum())") == ([9, 1, 2], 400_009)
    assert kernel.value("bool(np.shares_memory(head, wide))")


def test_values_that_name_our_own_code_load(kernel):
    kernel.run("%jobs attach ours")
    assert kernel.value("len(api), [n for n in api if api[n] is not getattr(nbexec, n)]") == (23, [])
    assert kernel.value("state is nbexec.JobState.DONE, type(refusal) is nbexec.SubmitError") == (True, True)
    assert kernel.value("type(closing).__name__, type(scratch).__name__") == ("Closing", "TemporaryDirectory")
    assert "`executor._lock` is of type" in kernel.run("executor", check=False).error


def test_a_residents_save_loads_in_a_kernel(kernel):
    assert sorted(nbexec.get_resident("gpu").variables) == ["best", "bias", "layers", "weights"]
    assert nbexec.get_job("call on gpu").result() == 2
    kernel.run("%jobs attach gpu")
    assert kernel.value("float(weights.sum()), len(bias), best.loss, steps") == (320_000, 150_000, 0.125, 1)
    assert kernel.value("layers['w'] is weights is best.weights")


def test_a_new_resident_starts_from_the_save(kernel):
    kernel.run("%%submit --on gpu\nweights += 1; seen = float(layers['w'][0, 0]), best.loss, steps")
    assert kernel.value("seen") == (3, 0.125, 1)
    assert kernel.value("float(best.weights[0, 0])") == 3
    kernel.run("nbexec.get_resident('gpu').cancel()")


def test_ranks_give_their_results_and_restore_their_checkpoints():
    assert nbexec.get_job("ranks").results() == [0, 1]
    assert nbexec.get_job("ranks crash").resubmit().results(SOON) == [(0, 150_000), (1, 300_000)]


def test_a_cell_with_ranks_merges(kernel):
    kernel.run("%jobs attach ranked")
    assert kernel.value("rank, int(share.sum())") == (0, 150_000)


def test_remote_jobs_deliver_without_their_machine(kernel):
    assert nbexec.get_job("far call").result().tolist() == [0, 1, 2]
    kernel.run("%jobs attach far")
    assert kernel.value("far_total, far_list") == (100_000, [1, 2])
    kernel.shows("away")
