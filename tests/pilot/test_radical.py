"""The RADICAL-Pilot engine, end to end.

It opens ports with no authentication and pings a public address, so it runs in a network namespace
that has nothing but loopback. A process namespace makes sure that nothing outlives the test.
NBEXEC_TEST_RADICAL_BACKEND=local tries a pilot of one node in place of two on Slurm.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rigs import installed, require

# Slurm resolves no name on a host whose only address is 127.0.0.1.
_LOOPBACK = 'ip link set lo up && ip address add 10.77.0.1/32 dev lo && "$@"'


@pytest.mark.radical
@pytest.mark.slurm
@pytest.mark.timeout(900)
def test_a_pilot_on_two_nodes(tmp_path):
    python = os.environ.get("NBEXEC_TEST_RADICAL_PYTHON")
    require(python, "set NBEXEC_TEST_RADICAL_PYTHON to the Python of a venv that has nbexec[radical]")
    require(os.geteuid() == 0 and installed("unshare", "ip"), "only root can make a network namespace")
    require(installed("slurmctld", "slurmd", "munged"), "needs Slurm: slurm-wlm and munge")
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", _LOOPBACK, "sh"]
    backend = os.environ.get("NBEXEC_TEST_RADICAL_BACKEND", "slurm")
    env = dict.fromkeys(["HOME", "TMPDIR"], str(tmp_path))  # its start takes longer with each variable
    env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    done = subprocess.run(
        [*apart, sys.executable, "-m", "tests.pilot.radical_scenario", python, backend],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=850,
    )
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
