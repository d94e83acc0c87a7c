"""What following the state of large libraries adds to their imports, and to the cells that use them."""

from __future__ import annotations

import statistics
import tempfile
import time

from benchmarks.notebook import cells
from benchmarks.table import Row
from tests.support.kernel import Kernel

_SETTLE_S = 20.0  # until the fork server has imported the same
_PAUSE_S = 0.1
_IMPORTS = """\
import numpy as np, pandas as pd, sklearn.ensemble, matplotlib.pyplot as plt, torch
from transformers import BertModel"""
_VALUES = "x, array, frame, tensor = 1, np.ones(9), pd.DataFrame({'a': [1]}), torch.ones(9)"
_NO_LIBRARY = "a cell that uses no library"
_WORK = {
    _NO_LIBRARY: "x + 1",
    "... a trivial cell that uses NumPy": "array.sum()",
    "... pandas": "frame.a.sum()",
    "... PyTorch": "tensor.sum()",
}


def measure() -> list[Row]:
    turns = [[_time_imports(load=load) for load in (True, False)] for _ in range(5)]
    ours, bare = map(statistics.median, zip(*turns, strict=True))
    work = "importing NumPy, pandas, scikit-learn, matplotlib, PyTorch and Transformers"
    return [Row(work, ours, {"no nbexec": bare}, 1.1), *_time_cells()]


def _time_imports(*, load: bool) -> float:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Kernel(folder, load=load) as kernel,
    ):
        time.sleep(2)
        return cells(kernel, [_IMPORTS])


def _time_cells() -> list[Row]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Kernel(folder) as kernel:
        kernel.run(f"{_IMPORTS}\n{_VALUES}")
        time.sleep(_SETTLE_S)
        times = {work: _median(kernel, [f"%%submit\ny = {code}", "y"]) for work, code in _WORK.items()}
    plain = {_NO_LIBRARY: times.pop(_NO_LIBRARY)}
    return [Row(work, ours, plain, 1.5) for work, ours in times.items()]


def _median(kernel: Kernel, sources: list[str]) -> float:
    return statistics.median(time.sleep(_PAUSE_S) or cells(kernel, sources) for _ in range(30))
