"""What the extension costs a notebook that is not submitting anything."""

from __future__ import annotations

import statistics
import time

import psutil

from benchmarks.notebook import cells, notebook
from benchmarks.table import Row
from tests.support.kernel import Kernel

_PLAIN = ["z = inc(x)"]
_SETTLE_S = 12.0
_IDLE_S = 15.0
_GATE = "import os\nwhile not os.path.exists('open'): time.sleep(0.2)"


def _in_turn(loaded: Kernel, bare: Kernel) -> tuple[float, dict[str, float]]:
    ours, theirs = zip(*((cells(loaded, _PLAIN), cells(bare, _PLAIN)) for _ in range(60)), strict=True)
    return statistics.median(ours), {"no extension": statistics.median(theirs)}


def measure() -> list[Row]:
    with notebook() as loaded, notebook(load=False) as bare:
        for kernel in (loaded, bare):
            kernel.run("x = 1")
        rows = [Row("a plain cell", *_in_turn(loaded, bare), 1.15)]
        loaded.run("large = np.ones(1 << 27)")
        for n in range(102):  # two run, and the rest are queued
            loaded.run(f"%%submit\n{_GATE}\nresult_{n} = {n}")
        time.sleep(_SETTLE_S)
        rows.append(
            Row("a plain cell, with 100 cells pending and 1 GiB of variables", *_in_turn(loaded, bare), 1.15)
        )
        process = psutil.Process(loaded.pid)
        process.cpu_percent()
        time.sleep(_IDLE_S)
        rows.append(Row("that kernel, idle", process.cpu_percent(), target=1.0, unit="% of a core"))
        loaded.run("open('open', 'w').close()\n%jobs wait")
    return rows
