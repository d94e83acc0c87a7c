import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import account

pytestmark = pytest.mark.htcondor
PROJECT = Path(__file__).parents[3]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("part", ["test_conformance.py", "test_live.py"])
def test_as_the_pools_own_user(pool, users_python, part):
    """Only that user can share a store with its jobs."""
    with account.users_folder() as copy:
        for name in ("nbexec", "tests", "pyproject.toml"):
            account.public_copy(PROJECT / name, copy / name, "__pycache__")
        for folder in (copy, *(path for path in copy.rglob("*") if path.is_dir())):
            shutil.chown(folder, account.USER)
        env = {"PATH": account.SYSTEM_PATH, "HOME": str(copy), "PYTHONPATH": str(copy), "LANG": "C.UTF-8"}
        done = subprocess.run(
            [
                users_python,
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "--basetemp=tmp",
                f"tests/backends/htcondor/{part}",
            ],
            cwd=copy,
            env={**env, "NBEXEC_TEST_POOL": os.fspath(pool.folder)},
            capture_output=True,
            text=True,
            **account.as_user(),
        )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
