"""What cells cost in a kernel that has imported large libraries, beside the first release."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.notebook import cells
from benchmarks.table import Row
from tests.support.kernel import Kernel
from tests.upgrade.archives import unpack_source

_RELEASE = "4b74432"
_SETTLE_S = 20.0  # until both fork servers have imported the same
_PAUSE_S = 0.1
_PRELUDE = """\
import numpy as np, pandas as pd, sklearn.ensemble, torch
from transformers import BertModel
x, array, frame = 1, np.ones(9), pd.DataFrame({"a": [1]})
def inc(n): return n + 1"""
_WORK = {
    "a trivial cell, with PyTorch, Transformers and pandas imported": (["%%submit\ny = x + 1", "y"], 1.1),
    "... a plain cell": (["z = inc(x)"], 1.1),
    "... a cell that uses NumPy": (["%%submit\ny = array.sum()", "y"], None),
    "... a cell that uses pandas": (["%%submit\ny = frame.a.sum()", "y"], None),
}


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        source, *folders = (Path(temporary, name) for name in ("source", "now", "then"))
        unpack_source(_RELEASE, source)
        for folder in folders:
            folder.mkdir()
        with Kernel(folders[0]) as now, Kernel(folders[1], env={"PYTHONPATH": str(source)}) as then:
            for kernel in (now, then):
                kernel.run(_PRELUDE)
            time.sleep(_SETTLE_S)
            rows = []
            for work, (sources, target) in _WORK.items():
                turns = [[_timed(kernel, sources) for kernel in (now, then)] for _ in range(60)]
                ours, theirs = map(statistics.median, zip(*turns, strict=True))
                rows.append(Row(work, ours, {f"nbexec at {_RELEASE}": theirs}, target))
    return rows


def _timed(kernel: Kernel, sources: list[str]) -> float:
    time.sleep(_PAUSE_S)
    return cells(kernel, sources)
