"""`nbexec.history()`, `nbexec ls` and `nbexec which` on a store of 10,000 jobs."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import Row

_JOBS, _REAL = 10_000, 20
_SWEEP = f"""
import nbexec, numpy as np, pathlib
def train(rate, depth, data):
    pathlib.Path("model.txt").write_text(str(rate))
    return {{"loss": rate / depth, "steps": 100, "weights": data * rate}}
jobs = [nbexec.submit(train, n / 7, n + 1, np.ones(10)) for n in range({_REAL})]
[job.result() for job in jobs]
"""
_HISTORY = f"""
import nbexec, pandas, time
began = time.perf_counter()
assert nbexec.history().loss.count() == {_JOBS}
print(1000 * (time.perf_counter() - began))
"""


def _fill(folder: Path) -> None:
    """Run a few jobs, and copy their folders under new ids. Running them all would take minutes."""
    _python(folder, "-c", _SWEEP)
    real = list((folder / ".nbexec" / "jobs").glob("[0-9a-f]*"))
    for number in range(_JOBS - _REAL):
        original = real[number % _REAL]
        copy = Path(shutil.copytree(original, original.with_name(os.urandom(6).hex())))
        record = json.loads((copy / "job.json").read_text())
        (copy / "job.json").write_text(json.dumps(record | {"id": copy.name}))
    time.sleep(1.1)  # a listing keeps no row of a folder that has just changed


def _python(folder: Path, *words: str) -> str:
    variables = os.environ | {"NBEXEC_HOME": str(folder / ".nbexec")}
    return subprocess.check_output([sys.executable, *words], cwd=folder, env=variables, text=True)


def _command(folder: Path, *words: str) -> float:
    began = time.perf_counter()
    _python(folder, "-m", "nbexec", *words)
    return 1000 * (time.perf_counter() - began)


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        _fill(folder := Path(name))
        first, again = (float(_python(folder, "-c", _HISTORY)) for _ in range(2))
        return [
            Row("`history()` of 10,000 jobs that it has not read before", first, target=2000),
            Row("... again, in a new process", again, target=2000),
            Row("`nbexec ls` on them, with the start of Python", _command(folder, "ls"), target=2000),
            Row("... again", _command(folder, "ls"), target=500),
            Row("`nbexec which` for a file that all of them wrote", _command(folder, "which", "model.txt")),
        ]
