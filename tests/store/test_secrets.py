"""Secrets stay out of schedulers' queues, and leave the store with their job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbexec
from nbexec.store import cleanup, current_store
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until
from tests.support.disks import holding
from tests.support.kernel import Kernel
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401


@pytest.mark.slurm
def test_the_scheduler_gets_no_text_of_a_cell(slurm, tmp_path):
    with Kernel(tmp_path) as kernel:
        for flags in ("", "--each n=[1,2]", "-n mine"):
            kernel.run(f"%%submit -b slurm --hold {flags}\ntoken = 'hf_secret'")
        told = slurm.run("scontrol", "show", "job")
        kernel.reset()
    assert "hf_secret" not in told and "JobName=mine" in told and told.count("JobName=nbexec-cell") >= 2


@pytest.mark.parametrize(
    "options", [{}, {"env": {"A": "1"}}, pytest.param({"host": "cluster"}, marks=pytest.mark.ssh)]
)
def test_clean_up_drops_the_environment_with_the_job(store_dir, monkeypatch, request, options):
    if "host" in options:
        request.getfixturevalue("sshd")
    monkeypatch.setenv("TOKEN", secret := os.urandom(8).hex())
    assert nbexec.Executor(**options).submit(os.getenv, "HOME").result(SOON) and holding(store_dir, secret)
    until(
        lambda: cleanup.trim(current_store(), 0, 1 << 40) and not holding(store_dir, secret), "the clean-up"
    )


@pytest.mark.ssh
def test_a_dropped_job_keeps_only_the_way_to_its_files_and_only_while_they_are_there(
    store_dir,
    sshd,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setenv("TOKEN", secret := os.urandom(8).hex())
    home = f"{sshd.home}/{os.urandom(8).hex()}"
    far = nbexec.Executor(host="cluster", env={"NBEXEC_REMOTE_HOME": home})
    job = far.submit(lambda: Path("large").write_bytes(bytes(17 << 20)))
    job.result(SOON)
    until(
        lambda: cleanup.trim(current_store(), 0, 1 << 40) and not holding(store_dir, secret), "the clean-up"
    )
    subprocess.run([sys.executable, "-m", "nbexec", "fetch", job.id, "large"], check=True)
    cleanup.trim(current_store(), 0, 1 << 40)
    assert Path("large").stat().st_size == 17 << 20 and not (job.folder / "login.json").exists()
