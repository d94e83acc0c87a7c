"""After a rank's death, all ranks go on from one step, or none does."""

import os
import signal

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.kernel import Kernel
from tests.support.ranks import rank

pytestmark = pytest.mark.usefixtures("quiet")


def save_steps(steps, gate):
    """Each rank saves its number of steps, the first of them together. Then the last rank dies."""
    if (gate.folder / "died").exists():
        return nbexec.restore("nothing")
    for step in range(1, steps[rank()] + 1):
        nbexec.checkpoint((rank(), step))
        (gate.folder / f"first-{rank()}").touch()
        until(lambda: len(list(gate.folder.glob("first-*"))) == sum(map(bool, steps)))
    if rank() < len(steps) - 1:
        gate.block()
    gate.await_entered(len(steps) - 1)
    saved = nbexec.get_job(os.environ["NBEXEC_JOB_ID"]).folder / "1.ranks/0"
    until(lambda: len(list(saved.glob("*.checkpoint"))) < 10, "the old checkpoints to be removed")
    (gate.folder / "died").touch()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("steps", "restored"),
    [
        ((5, 2), [(0, 2), (1, 2)]),
        ((2, 5), [(0, 2), (1, 2)]),
        ((40, 1), [(0, 1), (1, 1)]),
        ((7, 4, 3), [(0, 3), (1, 3), (2, 3)]),
        ((40, 0), [(0, 40), (0, 40)]),
        ((0, 3), ["nothing"] * 2),
        ((3, 3, 0), ["nothing"] * 3),
    ],
    ids=str,
)
def test_ranks_that_are_apart_go_on_from_one_step(gate, steps, restored):
    job = nbexec.Executor(ranks=len(steps), retries=1).submit(save_steps, steps, gate)
    assert (job.results(SOON), job.attempts) == (restored, 2)


def test_so_do_those_of_a_cell(tmp_path, gate):
    with Kernel(tmp_path) as kernel:
        kernel.run(
            "from pathlib import Path\nfrom nbexec.testing.gate import Gate\n"
            f"from {__name__} import save_steps\ngate = Gate(Path({str(gate.folder)!r}))"
        )
        kernel.run("%%submit --ranks 2 --retries 1 --gather found\nfound = save_steps((5, 2), gate)")
        assert kernel.value("found") == [(0, 2), (1, 2)]
