"""What `scenario.write_basics` left under each release opens, runs and merges."""

import json
import os

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.kernel import Kernel
from tests.support.programs import cli
from tests.support.rigs import need_torch
from tests.upgrade import scenario
from tests.upgrade.archives import move_in, same_python

pytestmark = same_python


@pytest.fixture(autouse=True, params=["4b74432", "d620c92"])
def release(request, store_dir):
    move_in(request.param, store_dir)
    return request.param


@pytest.fixture
def kernel(store_dir):
    with Kernel(os.getcwd(), env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        kernel.run(scenario.DEFINITIONS + scenario.MODULE)
        yield kernel


def test_records(release):
    listed = {job["name"]: job["state"] for job in json.loads(cli("ls", "--json").stdout)}
    expected = {
        **dict.fromkeys(["changes", "swept[0]", "swept[1]", "torch", "value", "command", "handle"], "done"),
        **dict.fromkeys(["grid[0]", "grid[1]"], "done"),
        **dict.fromkeys(["failed", "error", "crash"], "failed"),
        **dict.fromkeys(["held", "held call", "held batch[0]"], "held"),
        "dependent": "waiting",
    }
    if release == "d620c92":
        expected |= dict.fromkeys(["base", "derived", "in_place", "ranked", "ours", "ranks"], "done")
        expected |= dict.fromkeys(["on0", "on1", "call on gpu", "far", "far call"], "done")
        expected |= {"gpu": "cancelled", "last": "held", "ranks crash": "failed"}
    assert listed == expected


def test_functions_give_their_values_and_errors():
    array, total = nbexec.get_job("value").result()
    assert (array.tolist(), total) == ([0, 2, 4], 3)
    # That result is a Job, which is looked for where its store was.
    assert "is not in the store at /tmp/project" in str(nbexec.get_job("handle").exception())
    assert nbexec.get_group("grid").results() == [0, 2]
    assert nbexec.get_job("command").result().stdout == "hello\n"
    error = nbexec.get_job("error").exception()
    assert (type(error).__name__, str(error)) == ("Refusal", "refused with 4")


def test_held_functions_run():
    jobs = [nbexec.get_job("held call"), nbexec.get_job("held batch[0]")]
    for job in jobs:
        job.release()
    assert [job.result(SOON) for job in jobs] == [(3, 0.5), [(True, 0), (True, 2), (True, 4)]]


def test_a_checkpoint_is_restored():
    assert nbexec.get_job("crash").resubmit().result(SOON) == (0.25, [0, 1, 2])


def test_finished_cells_merge(kernel, release):
    if release != "4b74432":  # since then, what a module owns is stored as its address
        kernel.run("import settings; settings.CFG['layers'].append(2)")
    kernel.run("%jobs attach changes")
    kernel.run(scenario.CHANGES_ARRIVED)
    kernel.shows("trained")
    kernel.run("%jobs attach swept")
    assert kernel.value("twice") == [2, 4]


def test_a_failed_cell_raises_and_brings_what_it_had_set(kernel):
    kernel.run("%jobs attach failed")
    assert "Refusal: refused with 7" in kernel.run("before", check=False).error
    assert kernel.value("before") == 4


def test_held_and_dependent_cells_run_and_merge(kernel):
    kernel.run("%jobs attach dependent\n%jobs release held")
    assert kernel.value("final") == [0.5, 3, 0.5, 2]


def test_a_torch_cell_merges(kernel):
    need_torch()
    kernel.run("%jobs attach torch")
    kernel.run(scenario.TORCH_ARRIVED)
