import gc

import pytest

from nbexec.cli import main
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401


@pytest.fixture
def command(capsys):
    """Run `nbexec` in this process, check its exit code, and return all that it printed."""

    def run(*words, code=0):
        capsys.readouterr()
        found = main([*map(str, words)])
        gc.enable()  # `ls` expects its process to end
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    return run
