"""A store of format 1 opens whole. Never write `store-b9d5af0.tar.xz` again: users have stores like it.

It holds what these cells left, under Python 3.11, in a kernel that had imported NumPy as np and defined
`class Run` as below, `history = [0]` and `def double(n): return 2 * n`:

    %%submit -n cell
    history.append(1); run = Run(0.5); table = np.arange(140_000) % 3; print("trained")

    Executor(name="value", cache=True).submit(double, 21)         and once more, named "hit"
    Executor(name="error").submit(int, "x")
    Executor(name="crash", retries=1).submit(signal.raise_signal, 9)
    Executor(name="command").command(["echo", "hello"])
    Executor(name="grid").sweep(double, range(2))
    Executor(name="held", hold=True, env={"A": "1"}).submit(double, <the job "value">)
    Executor(name="cancelled").submit(double, <the job "error">)
"""

import json
import sys

import pytest

import nbexec
from nbexec.objects import patches
from tests.support.kernel import Kernel
from tests.support.programs import cli
from tests.upgrade.archives import same_python, unpack_store


@pytest.fixture(autouse=True)
def old_store(store_dir):
    unpack_store("b9d5af0", store_dir)


def test_records():
    listed = {job["name"]: (job["state"], job["attempts"]) for job in json.loads(cli("ls", "--json").stdout)}
    assert listed == {
        **dict.fromkeys(["cell", "value", "command", "grid[0]", "grid[1]"], ("done", 1)),
        "hit": ("done", 0),
        "error": ("failed", 1),
        "crash": ("failed", 2),
        "held": ("held", 0),
        "cancelled": ("cancelled", 0),
    }


def test_results():
    assert nbexec.get_job("value").result() == nbexec.get_job("hit").result() == 42
    assert nbexec.get_group("grid").results() == [0, 2]
    assert nbexec.get_job("command").result().stdout == "hello\n"
    assert "SIGKILL" in str(nbexec.get_job("crash").exception())
    assert isinstance(nbexec.get_job("error").exception(), ValueError)


@same_python
def test_an_unfinished_job_still_runs(tmp_path):
    assert nbexec.get_job("held").resubmit(python=sys.executable, workdir=tmp_path).result(60) == 84


@same_python
def test_a_cell_still_attaches(tmp_path, store_dir):
    with Kernel(tmp_path, env={"NBEXEC_HOME": str(store_dir)}) as kernel:
        kernel.run("class Run:\n    def __init__(self, loss): self.loss = loss")
        kernel.run("%jobs attach cell")
        assert kernel.value("history, type(run) is Run, run.loss, int(table.sum())") == (
            [0, 1],
            True,
            0.5,
            139_999,
        )
        kernel.shows("trained")


def test_a_stored_change_to_a_tensor_that_is_one_tensor_with_its_gradient():
    torch = pytest.importorskip("torch")
    target, new = torch.zeros(2), torch.ones(2, requires_grad=True)
    new.grad = torch.full((2,), 3.0)
    assert patches.apply([patches.Patch(target, "tensor", new)]) == []
    assert (target.tolist(), target.grad.tolist(), target.requires_grad) == ([1, 1], [3, 3], True)
