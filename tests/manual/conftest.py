"""The reader, and the sites that the pages take for granted."""

import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.backends.dask.test_backend import cluster
from tests.manual.pages import ROOT
from tests.manual.reader import Reader
from tests.support import account
from tests.support.images import apptainer, image  # noqa: F401
from tests.support.rigs import need_torch, private_slurm, public_folder, require
from tests.support.sites import pool, pool_rig, sshd, sshd_rig, users_python  # noqa: F401


def _program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def reader(monkeypatch):
    """In an empty folder, with a home of their own and this environment's programs on the PATH."""
    with public_folder() as home:
        for folder in ("work", ".ssh", "bin"):
            (home / folder).mkdir()
        monkeypatch.chdir(home / "work")
        for variable in ("NBEXEC_HOME", "NBEXEC_BACKEND", "XDG_CONFIG_HOME"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PATH", f"{home}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("SLURM_CONF", os.devnull)  # with none, Slurm would look for a cluster in the DNS
        reader = Reader()
        yield reader
        reader.close()
        reader.shell("python -c 'import nbexec; [each.cancel() for each in nbexec.jobs() + nbexec.pilots()]'")


@pytest.fixture(scope="module")
def gpu_cluster():
    with private_slurm(nodes=2, gpus=2, conf=["PartitionName=gpu Nodes=ALL"]) as rig:
        yield rig


@pytest.fixture
def slurm_site(gpu_cluster, reader, monkeypatch):
    """A partition `gpu`, and a `module` command that loads nothing."""
    _program(Path.home() / "bin/module", "#!/bin/sh\n")
    return gpu_cluster.use(monkeypatch)


@pytest.fixture
def torch_site():
    need_torch()


@pytest.fixture
def psij_site(slurm_site):
    require(importlib.util.find_spec("psij"), "needs PSI/J: the extra `psij`")


@pytest.fixture
def dask_site(reader):
    """A running Dask cluster, whose scheduler.json is in the reader's folder."""
    with cluster(Path.cwd()):
        yield


@pytest.fixture
def ssh_site(sshd, slurm_site, reader):  # noqa: F811
    """`cluster` has Slurm, and nbexec in ~/envs/work. The same sshd is also `gateway`."""
    sshd.profile(f"{account.index_settings()}. {slurm_site.folder}/env")
    reader.python = account.make_laptop_python(Path.home() / "laptop")
    (sshd.home / ".bashrc").write_text("")
    sshd.config.write_text(sshd.config.read_text().replace("Host cluster", "Host cluster gateway"))
    reader.ssh_config = sshd.config
    env = sshd.home / "envs/work"
    account.run(sshd.python, "-m", "venv", "--without-pip", env, umask=0o022)
    (site,), (shared,) = (e.glob("lib/*/site-packages") for e in (env, Path(sshd.python).parents[1]))
    (site / "shared.pth").write_text(f"{shared}\n")
    shutil.copytree(ROOT / "nbexec", site / "nbexec")
    _program(env / "bin/nbexec", f'#!/bin/sh\nexec {env}/bin/python -m nbexec "$@"\n')
    account.run("chmod", "-R", "a+rX", env.parent)
    yield sshd
    subprocess.run(["ssh", "-O", "exit", "cluster"], capture_output=True)
    shutil.rmtree(env.parent)


@pytest.fixture
def overnight_site(sshd, slurm_site, reader, monkeypatch):  # noqa: F811
    """`cluster` has Slurm, and NOTIFY has the address of a server here. Yields the messages that it gets."""
    sshd.profile(f". {slurm_site.folder}/env")
    messages = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("NOTIFY", f"json://127.0.0.1:{server.server_port}/")
        yield messages
        server.shutdown()


@pytest.fixture
def container_site(sshd, slurm_site, apptainer, image):  # noqa: F811
    """`cluster` has Slurm and Apptainer. Its image is a folder, since only root can mount a file in CI."""
    sshd.profile(f". {slurm_site.folder}/env\nPATH={apptainer}:$PATH")
    (link := sshd.home / "science.sif").symlink_to(image)
    yield sshd
    link.unlink()


@pytest.fixture
def condor_site(pool, users_python, reader):  # noqa: F811
    """The pool's user can write the reader's folder, and run the Python in the reader's config file."""
    shutil.chown(Path.cwd(), account.USER)
    (config := Path.home() / ".config/nbexec").mkdir(parents=True)
    (config / "config.toml").write_text(f'python = "{users_python}"\n')
    return pool


@pytest.fixture
def plugin_site(reader, monkeypatch):
    """pip installs offline, into a folder of its own. pytest runs one test; others run them all."""
    require(all(map(importlib.util.find_spec, ["pip", "hatchling"])), "needs pip and hatchling")
    site = str(Path.home() / "site")
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # 0 turns it off
    where = {"PIP_TARGET": site, "PYTHONPATH": site, "PYTEST_ADDOPTS": "-k states_and_record"}
    for key, value in (offline | where).items():
        monkeypatch.setenv(key, value)
