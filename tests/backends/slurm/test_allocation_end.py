"""From 23.02, Slurm tells a job when it ends (sbatch(1)). Here `setup` does so in its place."""

import time

import pytest

from nbexec.testing.gate import PATIENCE_S as SOON

pytestmark = pytest.mark.slurm


def test_a_job_that_is_told_its_end_asks_squeue_only_near_it(ex, spy):
    spy.fault("squeue", f'case "$*" in *%L*) echo "$*" >>{spy.folder}/asked ;; esac')
    told = "now=$(date +%s); export SLURM_JOB_START_TIME=$((now - 3600)) SLURM_JOB_END_TIME=$((now + {}))"
    far, near = (ex.options(time="2h", setup=told.format(left)).submit(time.sleep, 5) for left in (3600, 30))
    far.result(SOON), near.result(SOON)  # squeue has said that it was granted more
    assert [line.split()[2] for line in (spy.folder / "asked").read_text().splitlines()] == [near.native_id]
