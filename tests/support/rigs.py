"""Real services for tests. The fixtures here work in every test folder."""

import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from nbexec.supervisor.job_queue import visible_gpus
from nbexec.testing.gate import until

RIGS = Path(__file__).parents[1] / "rigs"
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def require(condition, why):
    """Skip with the reason. In CI, where everything is meant to be installed, fail instead."""
    if not condition:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(f"CI must not skip this: {why}", pytrace=False)
        pytest.skip(why)


def need_torch():
    """Importing it here would take seconds, and only kernels use it."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")


def need_gpu():
    """CI has none, so this skips there too."""
    need_torch()
    if not visible_gpus(os.environ) or importlib.metadata.version("torch").endswith("+cpu"):
        pytest.skip("needs a GPU, and PyTorch with CUDA")


def installed(*programs):
    return all(shutil.which(program, path=_SYSTEM_PATH) for program in programs)


@contextlib.contextmanager
def public_folder():
    """A temporary folder that is short enough for sockets, and that every user can search."""
    path = Path(tempfile.mkdtemp(prefix="nbx", dir="/tmp"))
    path.chmod(0o755)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


class SlurmRig:
    """A private cluster: nodes node1, node2... with 8 CPUs and 16 GB, partitions `main` and `debug`."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def up(self, *flags, **settings):
        """Also restarts the daemons that are dead."""
        self.run(RIGS / "slurm-up", self.folder, *flags, **settings)

    def run(self, *argv, **variables):
        """The output of a command, such as `squeue`, that must succeed."""
        env = {"PATH": _SYSTEM_PATH, **self.env, **variables}
        done = subprocess.run(argv, env=env, cwd=self.folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{argv} exited with {done.returncode}: {done.stderr}"
        return done.stdout.strip()

    def field(self, native_id, code):
        """What `squeue -o` prints for a job: %T is its state, %r its reason, %j its name."""
        return self.run("squeue", "-h", "-r", "-t", "all", "-j", native_id, "-o", code)

    def queue(self):
        """The ids of the jobs that have not ended."""
        return self.run("squeue", "-h", "-r", "-o", "%i").split()

    def kill(self, daemon):
        """SIGKILL for `slurmctld`, or for a node's daemon by the node's name."""
        pid = int((self.folder / f"{daemon}.pid").read_text())
        os.kill(pid, signal.SIGKILL)
        until(lambda: not _command_line(pid), f"{daemon} to die")

    def daemons(self):
        """Its controller, nodes and job steps, which all work in its log folder."""
        found = []
        for process in psutil.process_iter(["name", "cmdline"]):
            with contextlib.suppress(psutil.Error, OSError):  # it has just ended
                if process.info["name"].startswith("slurm") and process.cwd() == f"{self.folder}/log":
                    found.append(process)
        return found

    def use(self, monkeypatch):
        """Point this process, and the kernels that it starts from now on, at this cluster."""
        for key in [key for key in os.environ if key.startswith(("SLURM", "SBATCH_"))]:
            monkeypatch.delenv(key)
        monkeypatch.setenv("SLURM_CONF", self.env["SLURM_CONF"])
        return self


def _command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


@contextlib.contextmanager
def private_slurm(*, nodes=1, gpus=0, accounting=False, conf=(), min_job_age=300):
    """A cluster for tests that disturb it or need other settings. `conf` holds slurm.conf lines."""
    require(installed("slurmctld", "slurmd", "munged", "ss"), "needs Slurm: slurm-wlm, munge and iproute2")
    require(os.geteuid() == 0, "only root can start the Slurm test cluster")
    if accounting:
        require(installed("slurmdbd", "mariadbd"), "needs Slurm's accounting: slurmdbd and mariadb-server")
    with public_folder() as folder:
        rig = SlurmRig(folder)
        try:
            rig.up(
                *(["--acct"] if accounting else []),
                NODES=str(nodes),
                GPUS=str(gpus or ""),
                MIN_JOB_AGE=str(min_job_age),
                EXTRA_CONF="\n".join(conf),
            )
            yield rig
        finally:
            rig.run(RIGS / "slurm-down", folder)
        until(lambda: not rig.daemons(), "the cluster's processes to end", 10)


@pytest.fixture(scope="session")
def slurm_rig():
    """One cluster for each pytest process: two nodes with two pretend GPUs each, and no accounting."""
    with private_slurm(nodes=2, gpus=2) as rig:
        yield rig


@pytest.fixture
def slurm(slurm_rig, monkeypatch):
    """The shared cluster, made this test's Slurm. Whatever the test leaves in the queue is cancelled."""
    yield slurm_rig.use(monkeypatch)
    slurm_rig.run("scancel", "--me")
