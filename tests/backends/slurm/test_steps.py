"""Steps of memory and time, on Slurm."""

import os
import time

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON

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
