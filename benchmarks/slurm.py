"""nbexec beside submitit and %%slurm_exec, in a real kernel, on a private Slurm cluster. Needs root.

python -m benchmarks.slurm
"""

from __future__ import annotations

import importlib.util
import statistics
import time

import pytest

from benchmarks.table import Row, markdown
from tests.support.clusters import Spy
from tests.support.kernel import Kernel
from tests.support.rigs import SlurmRig, private_slurm, public_folder

SETUP = """
import os, subprocess, time
import nbexec, submitit
peer = submitit.AutoExecutor(folder="submitit_logs", cluster="slurm")
peer.update_parameters(timeout_min=5)
x = 20
def double(n):
    return 2 * n
"""
BARE = """
subprocess.run(["sbatch", "-Q", "-o", "/dev/null", "--wrap", ": >ran"], check=True)
while not os.path.exists("ran"):
    time.sleep(0.005)
os.unlink("ran")
"""
TRIVIAL = {"nbexec": ["%%submit -b slurm\ny = 2 * x", "assert y == 40"], "bare sbatch": [BARE]}
# These look for the result once a second, so their times hardly vary, and a few rounds do.
PEERS = {
    "submitit": ["y = peer.submit(double, x).result()", "assert y == 40"],
    "%%slurm_exec": ["%%slurm_exec -i x -o y\ny = 2 * x", "assert y == 40"],
}
SWEPT = "assert y == list(range(0, 80, 2))"
SWEEP = {
    "nbexec": ["%%submit -b slurm --each n=range(40)\ny = 2 * n", SWEPT],
    "submitit": ["y = [job.result() for job in peer.map_array(double, range(40))]", SWEPT],
}
WIDE = """
group = nbexec.Executor(backend="slurm", native={"begin": "now+1hour"}).sweep(double, range(1000))
while "BeginTime" not in group[-1].reason:
    time.sleep(0.1)
group.cancel()
"""


def _race(kernel: Kernel, rig: SlurmRig, entrants: dict[str, list[str]], rounds: int) -> dict[str, float]:
    """Median milliseconds from the first cell's start to the last one's end. The entrants take turns."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for turn in range(rounds):
        for name, cells in entrants.items():
            kernel.run("y = None")
            kernel.until(lambda: not rig.queue())
            # Slurm starts jobs once a second, so each round begins at another point of that second.
            time.sleep(((turn + 0.5) / rounds - time.time()) % 1)
            began = time.perf_counter()
            for cell in cells:
                kernel.run(cell)
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure() -> list[Row]:
    # submitit needs accounting to learn a job's state.
    with (
        private_slurm(accounting=True) as rig,
        public_folder() as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        rig.use(patch)
        with Kernel(folder) as kernel:
            kernel.run(SETUP)
            entrants = dict(PEERS)
            if importlib.util.find_spec("ipy_slurm_exec"):
                kernel.run("%load_ext ipy_slurm_exec")
            else:
                del entrants["%%slurm_exec"]
            trivial = _race(kernel, rig, entrants, 2) | _race(kernel, rig, TRIVIAL, 7)
            sweep = _race(kernel, rig, SWEEP, 1)
            spy = Spy(folder / "spy", patch)
            kernel.run(f"os.environ['PATH'] = {str(spy.folder)!r} + ':' + os.environ['PATH']")
            kernel.run(WIDE)
            calls = spy.calls()
    return [
        Row(
            "Slurm: a trivial cell's value in hand",
            trivial.pop("nbexec"),
            trivial,
            0.6,
            against=("submitit",),
        ),
        Row("Slurm: a sweep of 40", sweep.pop("nbexec"), sweep, 0.7),
        Row("Slurm: submit, poll and cancel a sweep of 1,000", calls, target=7, unit="calls"),
    ]


if __name__ == "__main__":
    print(markdown(measure()))
