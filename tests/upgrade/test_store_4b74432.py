"""The store that `scenario.py` left under the release 4b74432 opens, runs and merges."""

import json
import os
import sys

import pytest

import nbexec
from nbexec.store import Environment, current_store
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.kernel import Kernel
from tests.support.programs import cli
from tests.support.rigs import need_torch
from tests.upgrade import scenario
from tests.upgrade.archives import same_python, unpack_store

pytestmark = same_python


@pytest.fixture(autouse=True)
def old_store(store_dir):
    """Its records name the interpreter, folder and variables of another machine, so they get this one's."""
    unpack_store("4b74432", store_dir)
    store = current_store()
    store.prepare()
    here = {"python": sys.executable, "cwd": os.getcwd()}
    here["environment"] = store.put_environment(Environment(dict(os.environ), [], {}))
    for path in store_dir.glob("jobs/*/job.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | here))


@pytest.fixture
def kernel(store_dir):
    with Kernel(os.getcwd(), env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        kernel.run(scenario.DEFINITIONS + scenario.MODULE)
        yield kernel


def test_records():
    listed = {job["name"]: job["state"] for job in json.loads(cli("ls", "--json").stdout)}
    assert listed == {
        **dict.fromkeys(["changes", "swept[0]", "swept[1]", "torch", "value", "command", "handle"], "done"),
        **dict.fromkeys(["grid[0]", "grid[1]"], "done"),
        **dict.fromkeys(["failed", "error", "crash"], "failed"),
        **dict.fromkeys(["held", "held call", "held batch[0]"], "held"),
        "dependent": "waiting",
    }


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


def test_finished_cells_merge(kernel):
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
