"""Steps of memory and time, on Slurm."""

import os
import time
import warnings

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.kernel import Kernel

pytestmark = pytest.mark.slurm


def test_each_item_that_slurm_kills_for_memory_asks_for_its_next_step(ex):
    def hold(megabytes):
        taken, limit = b"x" * (megabytes << 20), int(os.environ["SLURM_MEM_PER_NODE"])
        if len(taken) >> 20 > limit:
            time.sleep(600)
        return limit

    group = ex.options(mem="200M,400M").sweep(hold, [1, 210, 410])
    total = ex.submit(sum, group[:2])
    assert total.result(SOON) == 600 and group.wait(SOON)
    assert [job.attempts for job in group] == [1, 2, 2]
    assert group[2].as_dict()["peak_memory"] >= 400 << 20
    with pytest.raises(nbexec.JobFailed, match=r"too much memory.* Try 1G\."):
        group[2].result()


def test_a_last_step_that_slurm_would_refuse_is_told_at_once(ex, spy):
    with pytest.warns(UserWarning, match="with its last step .*: Requested node configuration"):
        ex.options(mem="1G,1T")
    with warnings.catch_warnings(record=True) as caught:
        ex.options(mem="1G,2G", time="1h,2h").options(name="again")
    assert not caught and spy.calls("sbatch") == 2


def test_a_cell_keeps_its_checkpoint_when_a_step_is_refused(slurm, tmp_path):
    cell = """%%submit -b slurm --wait --mem {}
if (found := nbexec.restore()) is None:
    nbexec.checkpoint("saved"), b"x" * (400 << 20), time.sleep(600)
"""
    with Kernel(tmp_path, env={"NBEXEC_POLL_INTERVAL": "0.3s"}) as kernel:
        kernel.run("import nbexec, time")
        assert "refused its next attempt" in kernel.run(cell.format("300M,1T"), check=False).error
        kernel.run(cell.format("1G"))
        assert kernel.value("found") == "saved"
