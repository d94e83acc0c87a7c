"""A mistake, or a thing that a job does otherwise than a user may think, is told with its fix."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest

import nbexec
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support.programs import cli


def test_options_in_the_wrong_place():
    with pytest.raises(nbexec.SubmitError, match=r"Executor\(cpus=\.\.\.\)"):
        nbexec.submit(lambda x: x, 1, cpus=2)
    assert nbexec.submit(lambda cpus, **more: cpus + more["mem"], cpus=2, mem=1).result(SOON) == 3
    with pytest.raises(TypeError, match="backend='slurm'"):
        nbexec.Executor("slurm")
    Path("nbexec.toml").write_text("[gpu]\ngpus = 1\n")
    with pytest.raises(nbexec.SubmitError, match=r"write \[profiles.gpu\]"):
        nbexec.submit(abs, 1)


def test_a_failed_setup_line_is_named_without_our_script():
    job = nbexec.Executor(setup="nosuchprogram load").submit(abs, 1)
    assert job.wait(timeout=SOON) == "failed"
    assert job.reason.startswith("it could not start: nosuchprogram: command not found")


def test_a_setup_that_activates_another_python_says_that_it_is_not_used(tmp_path):
    jobs = [nbexec.Executor(setup=f"export VIRTUAL_ENV={p}").submit(abs, 1) for p in (tmp_path, sys.prefix)]
    assert [job.result(SOON) and "`setup` activated" in job.stderr for job in jobs] == [True, False]


@pytest.mark.parametrize("draws", [True, False])
def test_a_resumed_job_is_told_that_global_numbers_repeat(draws):
    def work():
        if nbexec.restore() is None:
            nbexec.checkpoint(draws and random.random())
            os.kill(os.getpid(), signal.SIGKILL)

    job = nbexec.Executor(retries=1).submit(work)
    job.result(SOON)
    assert ("global generator of random is not where it was" in job.stderr) == draws


def test_the_command_line():
    assert "Run this in the notebook's folder" in cli("ls").stdout
    job = nbexec.submit(lambda: exec("raise ValueError('\\nboom')"))
    assert job.wait(timeout=SOON) == "failed" and job.reason == "ValueError: boom"
    assert "Traceback" in cli("logs", job.id).stderr
    assert "Everything works" in cli("doctor", "local").stdout


def test_a_warning_points_at_the_users_line(tmp_path):
    with pytest.warns(UserWarning, match="same random generator") as caught:
        nbexec.Executor().sweep(lambda rng, _: rng.random(), [random.Random(0)] * 2, range(2))
    assert caught[0].filename == __file__
