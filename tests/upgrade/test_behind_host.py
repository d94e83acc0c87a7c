"""Jobs that the last release sent to another machine deliver their values and files to a new kernel."""

import pytest

from tests.cells.notebooks import blocked
from tests.ssh.conftest import shared  # noqa: F401
from tests.support.kernel import Kernel
from tests.support.sites import sshd, sshd_rig, users_python  # noqa: F401
from tests.upgrade.archives import unpack_source

pytestmark = pytest.mark.ssh
WORK = """\
count = int(open('count.txt').read()) + 1
open('count.txt', 'w').write(str(count))
open('log.txt', 'a').write('job\\n')
import numpy as np
large = np.arange(3 << 20) % 2; box = {'large': large}
open('large.bin', 'wb').write(bytes(17 << 20))"""


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_job_of_the_last_release_brings_its_files_home(sshd, tmp_path, gate, has_ended):  # noqa: F811
    source, folder = tmp_path / "source", tmp_path / "notebook"
    unpack_source("d620c92", source)
    folder.mkdir()
    (folder / "count.txt").write_text("1")
    (folder / "log.txt").write_text("kernel\n")
    with Kernel(folder, env={"PYTHONPATH": str(source)}) as old:
        old.run(f"%%submit -n old --host cluster\n{blocked(gate.folder / 'open')}{WORK}")
        old.run("import nbexec; nbexec.get_job('old').wait('running')")
        if has_ended:
            gate.open()
            old.run("nbexec.get_job('old').wait()")
    gate.open()
    with Kernel(folder) as new:
        new.run("%jobs attach old")
        assert new.value("count, len(open('large.bin', 'rb').read())") == (2, 17 << 20)
        assert new.value("int(large.sum()), box['large'] is large") == (3 << 19, True)
    assert (folder / "count.txt").read_text() == "2"
    assert (folder / "log.txt").read_text() == "kernel\njob\n"
    assert not [*folder.glob("*.*.*")]
