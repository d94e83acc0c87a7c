"""The kernel that the local benchmarks run in, and each peer as its docs advise, with two workers."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence

from tests.support.kernel import Kernel

PAUSE_S = 0.04
TYPING_S = 6.0

_PRELUDE = f"""
import statistics, time
import numpy as np, pandas as pd, sklearn.ensemble
import nbexec

def inc(n): return n + 1
def total(array): return float(array.sum())
def ones(count): return np.ones(count)

def timed(call):
    began = time.perf_counter()
    assert call()
    return 1000 * (time.perf_counter() - began)

def median(call, count):
    return statistics.median(time.sleep({PAUSE_S}) or timed(call) for _ in range(count))
"""

# Each defines call(fn, arg), send(fn, array) and many(fn, items); then how it is stopped.
_TOOLS = {
    "nbexec": (
        """
ex = nbexec.Executor()
call = send = lambda fn, arg: ex.submit(fn, arg).result()
many = lambda fn, items: list(ex.map(fn, items))
""",
        "ex.shutdown()",
    ),
    "a resident": (
        """
ex = nbexec.Executor(on="r")
call = send = lambda fn, arg: ex.submit(fn, arg).result()
""",
        "nbexec.get_resident('r').cancel()",
    ),
    "loky": (
        """
import loky
ex = loky.get_reusable_executor(max_workers=2, timeout=600)
call = send = lambda fn, arg: ex.submit(fn, arg).result()
many = lambda fn, items: list(ex.map(fn, items))
""",
        "ex.shutdown()",
    ),
    "Dask": (
        """
import distributed
ex = distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
call = lambda fn, arg: ex.submit(fn, arg, pure=False).result()
kept = []
send = lambda fn, array: kept.append(ex.scatter(array)) or call(fn, kept[-1])
""",
        "kept.clear(); ex.shutdown()",
    ),
    "ipyparallel": (
        """
import ipyparallel
cluster = ipyparallel.Cluster(n=2, log_level=40)
ex = cluster.start_and_connect_sync(activate=True)
ex[:].use_cloudpickle()
balanced, engine = ex.load_balanced_view(), ex[0]
call = send = lambda fn, arg: balanced.apply_sync(fn, arg)
many = lambda fn, items: ex[:].map_sync(fn, items)
""",
        "ex.close(); cluster.stop_cluster_sync()",
    ),
    "submitit": (
        """
import submitit
ex = submitit.AutoExecutor(folder="submitit", cluster="local", local_max_pickle_size_gb=2)
call = send = lambda fn, arg: ex.submit(fn, arg).result()
""",
        "import shutil; shutil.rmtree('submitit')",
    ),
}


@contextlib.contextmanager
def notebook(*, load: bool = True) -> Iterator[Kernel]:
    """A kernel with NumPy, pandas and scikit-learn imported, once a person has had time to type."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Kernel(folder, load=load) as kernel,
    ):
        kernel.run(_PRELUDE)
        time.sleep(TYPING_S if load else 0)
        yield kernel


@contextlib.contextmanager
def using(kernel: Kernel, tool: str) -> Iterator[None]:
    start, stop = _TOOLS[tool]
    kernel.run(start)
    kernel.run(f"for _ in range({1 if tool == 'submitit' else 6}): send(total, call(ones, 1))")
    try:
        yield
    finally:
        kernel.run(stop)


def cells(kernel: Kernel, sources: Sequence[str], count: int = 1) -> float:
    """The median milliseconds from sending the first of these cells to the end of the last."""
    times = []
    for _ in range(count):
        time.sleep(PAUSE_S)
        began = time.perf_counter()
        for number, source in enumerate(sources):
            kernel.run(source, cell_id=f"timed-{number}", timeout=900)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)
