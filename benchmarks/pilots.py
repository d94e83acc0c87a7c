"""A running pilot against sbatch, submitit and bare Dask: on a private Slurm cluster, in a real kernel."""

from __future__ import annotations

import contextlib
import statistics
import time

from benchmarks.table import Row, markdown
from tests.support.kernel import Kernel
from tests.support.rigs import private_slurm, public_folder

SHORT_JOBS = 200
_PAUSE_S = 0.04

_PRELUDE = f"""
import statistics, time, warnings
import numpy, pandas, sklearn
import distributed, submitit
import nbexec

warnings.filterwarnings("ignore", "The job store")  # both nodes are this machine
x = 1

def inc(n):
    return n + 1

def timed(call):
    began = time.perf_counter()
    assert call()
    return 1000 * (time.perf_counter() - began)

def in_turn(calls, count):
    times = [[] for _ in calls]
    for n in range(count):
        for call, its_times in zip(calls, times):
            time.sleep({_PAUSE_S})
            its_times.append(timed(lambda: call(n) == n + 1))
    return [statistics.median(its_times) for its_times in times]

items = range({SHORT_JOBS})
expected = [n + 1 for n in items]
"""

# The pilot has as many CPUs as submitit's array can use: the whole cluster.
_START = """
pilot = nbexec.Pilot(name="p", backend="slurm", cpus=8, time="10m")
assert pilot.wait("running", 120) == "running", pilot.reason
ex = nbexec.Executor(backend="p")
assert ex.submit(inc, 0).result() == 1
"""

_DASK = """
loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
client = distributed.Client(n_workers=2, threads_per_worker=1, **loopback)
calls = [lambda n: ex.submit(inc, n).result(), lambda n: client.submit(inc, n, pure=False).result()]
in_turn(calls, 20)
"""

_SUBMITIT = """
peer = submitit.AutoExecutor(folder="submitit", cluster="slurm")
peer.update_parameters(timeout_min=5, slurm_partition="main")
"""


def _cell(kernel: Kernel, backend: str, count: int) -> float:
    times = []
    for n in range(count):
        kernel.run(f"x = {n}")
        time.sleep(_PAUSE_S)
        began = time.perf_counter()
        kernel.run(f"%%submit -b {backend}\ny = x + 1")
        kernel.run(f"assert y == {n + 1}")
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def measure() -> list[Row]:
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(private_slurm())
        kernel = stack.enter_context(Kernel(stack.enter_context(public_folder()), env=rig.env))
        stack.callback(rig.run, "scancel", "--me")
        kernel.run(_PRELUDE)
        sbatch = _cell(kernel, "slurm", 5)
        kernel.run(_START)
        kernel.run(_DASK)
        call, dask = kernel.value("in_turn(calls, 60)")
        kernel.run("client.close()")
        cell = _cell(kernel, "p", 30)
        sweep = statistics.median(
            kernel.value("timed(lambda: ex.sweep(inc, items).results() == expected)") for _ in range(3)
        )
        kernel.run("pilot.cancel()")
        kernel.run(_SUBMITIT)
        array = kernel.value(
            "timed(lambda: [job.result() for job in peer.map_array(inc, items)] == expected)", timeout=600
        )
    return [
        Row("a trivial cell on a running pilot", cell, {"%%submit through sbatch": sbatch}, 0.1),
        Row(f"{SHORT_JOBS} short jobs on a running pilot", sweep, {"submitit's array": array}, 0.2),
        Row("a trivial call on a running pilot", call, {"Dask": dask}, 2.0),
    ]


if __name__ == "__main__":
    print(markdown(measure()))
