"""`sync` builds an environment in an account that has no Python packages. It needs a package index."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nbexec
from nbexec.ssh import remote_agent
from nbexec.store import open_store
from nbexec.testing.gate import PATIENCE_S as SOON
from tests.support import account
from tests.support.kernel import Kernel

pytestmark = pytest.mark.ssh


def distribution(site, name, version, **texts):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    for file, text in texts.items():
        (folder / file.replace("_json", ".json")).write_text(text)


@pytest.fixture
def bare(sshd, shared):
    """The account's only Python has no packages, and not even pip."""
    account.run(Path(sshd.python).resolve(), "-m", "venv", "--without-pip", shared / "bare", umask=0o022)
    own = f"PATH={shared}/bare/bin:/usr/bin:/bin; export NBEXEC_REMOTE_HOME={shared}/store"
    sshd.profile(account.index_settings() + own)
    return shared / "store"


@pytest.fixture
def laptop_python(tmp_path):
    """It has nbexec, NumPy, an editable package, and a version of a package that no index has."""
    python = account.make_laptop_python(folder := tmp_path / "env")
    site, project = next(folder.glob("venv/lib/*/site-packages")), tmp_path / "project"
    (project / "mylab").mkdir(parents=True)
    (project / "mylab/__init__.py").write_text(
        "from pathlib import Path\nSCALE = Path(__file__).with_name('scale.txt')"
    )
    (project / "mylab/scale.txt").write_text("3")
    (site / "mylab.pth").write_text(f"{project}\n")
    origin = f'{{"url": "{project.as_uri()}", "dir_info": {{"editable": true}}}}'
    distribution(site, "mylab", "0.1", direct_url_json=origin, RECORD="mylab.pth,,\n")
    distribution(site, "iniconfig", "999.0")
    return python


@pytest.mark.slurm
def test_from_an_empty_account_to_a_value(bare, slurm, laptop_python, tmp_path, wire):
    submit = f"%%submit -b slurm --host cluster --sync --setup '. {slurm.folder}/env'"
    scale = (
        "int(subprocess.check_output(['python', '-I', '-c', 'import mylab; print(mylab.SCALE.read_text())']))"
    )
    script = "import nbexec, sys; ex = nbexec.Executor(host='cluster', sync=True)\n"
    script += "print(ex.submit(lambda: sys.prefix).result())"
    (notebook := tmp_path / "notebook").mkdir()
    with Kernel(notebook, python=laptop_python) as kernel, ThreadPoolExecutor() as pool:
        kernel.run("import numpy as np, subprocess, sys")
        run = {"capture_output": True, "text": True, "cwd": notebook}
        other = pool.submit(subprocess.run, [laptop_python, "-c", script], **run)  # two builds at once
        first = kernel.run(f"{submit}\nfound = np.__version__, {scale}; prefix = sys.prefix", timeout=400)
        assert "building an environment on cluster" in first.stderr and "iniconfig: " in first.stderr
        assert kernel.value("found") == (np.__version__, 3)
        assert other.result().stdout.strip() == kernel.value("prefix"), other.result().stderr
        assert len(list((bare / "envs").iterdir())) == 2  # its folder and its link

        lacking = kernel.run(f"{submit} --wait\nimport iniconfig", check=False)
        assert "No module named 'iniconfig'" in lacking.error and "building" not in lacking.stderr

        (tmp_path / "project/mylab/scale.txt").write_text("4")
        (tmp_path / "project/mylab/table.bin").write_bytes(os.urandom(400_000))
        wire.cut_after(200_000)  # while its source is on the way
        assert "link" in kernel.run(f"{submit}\nscale = {scale}", check=False).error
        wire.mend()
        kernel.run(f"{submit}\nscale = {scale}", timeout=400)
        assert kernel.value("scale") == 4


def test_with_no_index_it_says_how_to_go_on(bare, store_dir, shared):
    with pytest.raises(nbexec.SubmitError, match=r"no package index .*UV_DEFAULT_INDEX.* --python"):
        nbexec.Executor(host="cluster", sync=True, env={"UV_DEFAULT_INDEX": (shared / "absent").as_uri()})
    assert not list((bare / "envs").iterdir())
    with pytest.raises(nbexec.SubmitError, match="Add --host"):
        nbexec.Executor(sync=True)


def test_old_environments_go(store_dir):
    store = open_store(store_dir)
    store.prepare()
    for days in (0, 2, 3, 4, 40):
        (folder := store_dir / f"envs/{days}-built").mkdir(parents=True)
        (store_dir / f"envs/{days}").symlink_to(folder.name)
        os.utime(folder, (time.time() - days * 86400,) * 2)
    remote_agent.remove_unused_environments(store)
    assert sorted(os.listdir(store_dir / "envs")) == ["0", "0-built", "2", "2-built", "3", "3-built"]


def test_another_version_there_draws_one_warning_and_doctor_lists_it(
    sshd, store_dir, shared, tmp_path, monkeypatch
):
    for site, version in ((shared, "1.5"), (tmp_path / "site-packages", "2.0")):
        site.mkdir(exist_ok=True)
        (site / "tables_lib.py").write_text(f"__version__ = '{version}'")
        distribution(site, "tables_lib", version)
    account.run("chmod", "-R", "a+rX", shared)
    monkeypatch.syspath_prepend(site)
    ex = nbexec.Executor(host="cluster", env={"PYTHONPATH": str(shared)}, python=str(sshd.python))
    first, second = (ex.submit(exec, "import tables_lib") for _ in range(2))
    with pytest.warns(UserWarning, match="tables_lib 1.5 there, 2.0 here. Add --sync") as caught:
        first.result(SOON), second.result(SOON)
    assert len(caught) == 1
    Path("nbexec.toml").write_text(f'host = "cluster"\nenv = {{ PYTHONPATH = "{shared}" }}')
    env = {**os.environ, "PYTHONPATH": str(site)}
    said = subprocess.run(
        [sys.executable, "-m", "nbexec", "doctor"], capture_output=True, text=True, env=env
    ).stdout
    assert "tables-lib is 1.5 in the job, and 2.0 here" in said and "Everything works" not in said
