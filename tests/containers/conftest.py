"""Apptainer does not run as root everywhere, so the kernel is an ordinary user's."""

import os
from pathlib import Path

import pytest

import nbexec
from tests.support import account
from tests.support.images import apptainer, image  # noqa: F401
from tests.support.kernel import Kernel
from tests.support.rigs import public_folder

_AS_USER = """#!/bin/sh
chown {user} "$4"
exec setpriv --reuid {user} --regid {user} --clear-groups {python} "$@"
"""
_PRELUDE = """
import nbexec, os, sys, time, numpy as np
from pathlib import Path
IMAGE = {image!r}
ex = nbexec.Executor(container=IMAGE)

def failure(job):
    assert job.exception(100), job.result()
    return job.as_dict()["cause"], job.reason
"""


@pytest.fixture(scope="session")
def _kernel(apptainer, image, slurm_rig):  # noqa: F811
    """/tmp is not mounted in its containers, so they see only what nbexec mounts."""
    with public_folder() as tools, account.users_folder() as home:
        python = account.make_python(tools, "numpy", "distributed", "cryptography")
        (site,) = tools.glob("venv/lib/*/site-packages")
        account.public_copy(Path(nbexec.__file__).parent, site / "nbexec")
        (wrapper := tools / "python").write_text(_AS_USER.format(user=account.USER, python=python))
        wrapper.chmod(0o755)
        folders = {"HOME": "home", "TMPDIR": "tmp", "NBEXEC_HOME": "store", "": "my work: a,b"}
        account.run("mkdir", "-m", "700", *(home / each for each in folders.values()), **account.as_user())
        env = {name: str(home / folder) for name, folder in folders.items() if name} | slurm_rig.env
        env |= {
            "PATH": f"{apptainer}:{account.SYSTEM_PATH}",
            "APPTAINER_NO_MOUNT": "tmp",
            "SHELL": "/bin/bash",
        }
        env |= {"XDG_CONFIG_HOME": env["HOME"], "VIRTUAL_ENV": str(tools / "venv"), "PYTHONPATH": str(site)}
        with Kernel(home / folders[""], env=env, python=os.fspath(wrapper)) as kernel:
            yield kernel
            kernel.reset()


@pytest.fixture
def kernel(_kernel, image):  # noqa: F811
    _kernel.reset()
    _kernel.run(_PRELUDE.format(image=str(image)))
    return _kernel
