"""A private sshd and a private HTCondor pool. Import the fixtures into a folder's conftest.py."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from nbexec.client import control
from nbexec.client.watcher import watcher
from nbexec.testing.gate import until
from tests.support import account
from tests.support.rigs import RIGS, installed, public_folder, require


def leave_store(root):
    """Cancel what is left in a store, and stop following it."""
    root = os.path.realpath(root)
    control.request_cancel([job for job in list(watcher.tracked.values()) if job.folder.store.root == root])
    watcher.close(root)


@pytest.fixture(scope="session")
def users_python():
    """The path of a Python with nbexec's dependencies that the rigs' user can run."""
    require(os.geteuid() == 0, "only root can run jobs as the test user")
    with public_folder() as folder:
        yield str(account.make_python(folder, "numpy", "papermill", "pytest", "pytest-timeout"))


class Sshd:
    """`ssh cluster` logs in as the rigs' user, whose login prints noise and puts a Python on the PATH."""

    def __init__(self, folder, python):
        self.folder = folder
        self.home = folder / "home"
        self.store = self.home / ".nbexec-remote"
        self.config = folder / "ssh_config"
        self.python = python
        self.up()
        self._first_config = self.config.read_text()
        (folder / "bin").mkdir()
        wrapper = folder / "bin" / "ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        wrapper.chmod(0o755)
        self.reset()

    def reset(self):
        self.config.write_text(self._first_config)
        self.profile("")
        (self.home / ".bashrc").write_text("printf 'Welcome!\\n{\"do\": \\377 and no newline'\n")
        (self.home / ".bashrc").chmod(0o644)

    def profile(self, more):
        text = (
            f"echo Message of the day; read -r -t 1 answer\nPATH={Path(self.python).parent}:$PATH\n{more}\n"
        )
        (self.home / ".profile").write_text(text)
        (self.home / ".profile").chmod(0o644)

    def up(self):
        account.run(RIGS / "sshd-up", self.folder)

    def down(self):
        """Stop listening, and cut the connections that are open."""
        connections = self.connections()
        account.run(RIGS / "sshd-down", self.folder)
        for process in connections:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def connections(self):
        """The processes of this sshd that serve them."""
        pid_file = self.folder / "sshd.pid"
        found = (
            psutil.Process(int(pid_file.read_text())).children(recursive=True) if pid_file.exists() else []
        )
        served = []
        for process in found:
            with contextlib.suppress(psutil.Error):
                served += [process] if process.name().startswith("sshd") else []
        return served

    def agents(self):
        return [
            p for p in account.processes_under(self.home) if "nbexec.ssh.remote_agent" in p.info["cmdline"]
        ]

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")


@pytest.fixture(scope="session")
def sshd_rig(users_python):
    require(installed("sshd", "ssh", "ss"), "needs openssh-server, openssh-client and iproute2")
    account.account()
    with public_folder() as folder:
        rig = Sshd(folder, users_python)
        try:
            yield rig
        finally:
            rig.down()
            for process in account.processes_under(rig.home):
                with contextlib.suppress(psutil.Error):
                    process.kill()


@pytest.fixture
def sshd(sshd_rig, monkeypatch):
    monkeypatch.setenv("PATH", f"{sshd_rig.folder}/bin:{os.environ['PATH']}")
    yield sshd_rig
    sshd_rig.reset()
    if not (sshd_rig.folder / "sshd.pid").exists():
        sshd_rig.up()


class Pool:
    """One machine with 8 CPUs and 16 GB. Its commands run as the rigs' user, whoever calls them."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, program, *args):
        return account.run(self.folder / "bin" / program, *args)

    def field(self, native_id, attribute):
        """From the queue; empty once the job has left it."""
        return self.run("condor_q", native_id, "-af", attribute)

    def await_gone(self, native_id):
        until(lambda: not self.field(native_id, "JobStatus"), f"job {native_id} to leave the queue")


@pytest.fixture(scope="session")
def pool_rig():
    if folder := os.environ.get("NBEXEC_TEST_POOL"):  # root has started it for this process
        yield Pool(Path(folder))
        return
    if not os.environ.get("CONDOR_PREFIX"):
        pytest.skip("needs a live HTCondor pool: set CONDOR_PREFIX to a full install")
    if os.geteuid():
        pytest.skip("only root can start the HTCondor test pool")
    account.account()
    with public_folder() as folder:
        try:
            settings = {"CONDOR_PREFIX": os.environ["CONDOR_PREFIX"], "EXTRA_CONF": "MAX_JOBS_PER_OWNER = 40"}
            account.run(RIGS / "condor-up", folder, env=settings)
            yield Pool(folder)
        finally:
            subprocess.run([RIGS / "condor-down", folder], check=True)


@pytest.fixture
def pool(pool_rig, monkeypatch):
    monkeypatch.setenv("PATH", f"{pool_rig.folder}/bin:{os.environ['PATH']}")
    yield pool_rig
    subprocess.run([pool_rig.folder / "bin/condor_rm", "-all"], capture_output=True, cwd="/")
