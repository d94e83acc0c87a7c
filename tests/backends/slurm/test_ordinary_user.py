"""Root may do what users may not, and has every package."""

from pathlib import Path

import numpy
import pytest

import nbexec
from nbexec.testing.gate import until
from tests.support import account
from tests.support.clusters import failure
from tests.support.rigs import public_folder

pytestmark = pytest.mark.slurm
SCRIPT = """
import nbexec, os, signal

def twice():
    if nbexec.restore() is None:
        nbexec.checkpoint(os.getuid())
        os.kill(os.getpid(), signal.SIGKILL)
    return nbexec.restore()

ex = nbexec.Executor(backend="slurm", hold=True)
job, dropped = ex.options(retries=1).submit(twice), ex.submit(abs, 1)
first = job.native_id
job.release()
dropped.cancel()
print(job.result(100), job.native_id == first, dropped.native_id)
"""


@pytest.fixture(scope="module")
def python(slurm_rig):
    """It has what nbexec needs, and no NumPy."""
    with public_folder() as folder:
        yield account.make_python(folder)


def test_hold_release_requeue_and_cancel(slurm, python):
    with account.users_folder() as home:
        account.public_copy(Path(nbexec.__file__).parent, home / "nbexec")
        env = {**slurm.env, "HOME": str(home), "PYTHONPATH": str(home), "NBEXEC_HOME": str(home / "store")}
        uid, same_id, dropped = account.run(python, "-c", SCRIPT, env=env, **account.as_user()).split()
    assert (int(uid), same_id) == (account.account().pw_uid, "True")
    assert slurm.field(dropped, "%T") == "CANCELLED"


def test_a_package_that_the_node_lacks_shows_both_sides(ex, python):
    job = ex.options(python=python).submit(sum, numpy.ones(3))
    said = failure(job, Exception)
    assert job.as_dict()["cause"] == "setup"
    assert f"has numpy {numpy.__version__}" in said and "has no numpy" in said and str(python) in said


STEPS = """
import nbexec, os, resource, subprocess, time

def outgrow(needs):
    assert needs != "mending"
    megabytes = int(os.environ["SLURM_MEM_PER_NODE"])
    if needs == "memory" and megabytes < 600:
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))  # as a site with VSizeFactor does
        bytes(9 << 30)
    if needs == "time" and nbexec.restore() is None:
        nbexec.checkpoint(1)
        time.sleep(600)
    limit = subprocess.check_output(["squeue", "-h", "-r", "-o", "%A %l"], text=True).split()
    return megabytes, limit[limit.index(os.environ["SLURM_JOB_ID"]) + 1]

ex = nbexec.Executor(backend="slurm", keep_going=True)
group = ex.options(mem="300M,600M", time="5s,10m", hold=True).sweep(outgrow, ["memory", "time", "mending"])
print(ex.submit(print, group).id)
group.release()
"""


def test_steps_and_keep_going_need_no_client_and_no_privilege(slurm, python):
    with account.users_folder() as home:
        account.public_copy(Path(nbexec.__file__).parent, home / "nbexec")
        env = {**slurm.env, "HOME": str(home), "PYTHONPATH": str(home), "NBEXEC_HOME": str(home / "store")}
        last = account.run(python, "-c", STEPS, env=env, **account.as_user()).strip()
        until(lambda: not slurm.queue(), "the sweep and the job after it")
        said = (home / f"store/jobs/{last}/1.stdout").read_text()
    assert said == "[(600, '1:00'), (300, '10:00'), None]\n"
