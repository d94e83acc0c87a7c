"""Root may do what users may not, and has every package."""

from pathlib import Path

import numpy
import pytest

import nbexec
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
