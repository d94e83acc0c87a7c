"""`%jobs resume` in a new kernel, for a notebook with many jobs and large results."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.table import Row
from tests.support.kernel import Kernel

_JOBS = 200
_MIB = 256  # of each job's array, so 50 GiB in all
_AT_ONCE = 2
_ROUNDS = 5


def _cell(number: int) -> str:
    return f"%%submit\nv{number} = np.zeros({_MIB} << 20, np.uint8)\nv{number}[0] = n{number} = {number}"


def _make_sparse(blobs: Path, done: set[Path]) -> None:
    """Give back the room of each new large blob. All but its start is zeros."""
    for blob in {each for each in blobs.iterdir() if "." not in each.name} - done:
        if (size := blob.stat().st_size) >= _MIB << 20:
            blob.chmod(0o600)
            os.truncate(blob, 1 << 12)
            os.truncate(blob, size)
        done.add(blob)


def _ms(kernel: Kernel, code: str) -> float:
    start = time.perf_counter()
    kernel.run(code)
    return (time.perf_counter() - start) * 1000


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, Kernel(folder) as kernel:
        blobs, done = Path(folder, ".nbexec", "blobs"), set[Path]()
        kernel.run("import numpy as np")
        for number in range(_JOBS):
            kernel.run(_cell(number))
            if (number + 1) % _AT_ONCE == 0:
                kernel.run("%jobs wait")
                _make_sparse(blobs, done)
        stored = sum(each.stat().st_size for each in done)
        resumes, uses = [], []
        for _ in range(_ROUNDS):
            kernel.restart()
            kernel.run("import numpy as np")
            resumes.append(_ms(kernel, "%jobs resume"))
            uses.append(_ms(kernel, "assert v77[0] == 77 and n199 == 199"))
        again = sum(_ms(kernel, _cell(number)) for number in range(_JOBS))
        assert len(os.listdir(Path(folder, ".nbexec", "jobs"))) == _JOBS, "A cell has run again."
    return [
        Row(
            f"`%jobs resume` of {_JOBS} jobs with {stored / 2**30:.0f} GiB of results",
            statistics.median(resumes),
            target=1000,
        ),
        Row(f"then the first use of an array of {_MIB} MiB", statistics.median(uses)),
        Row(f"then Run All, in which all {_JOBS} cells take their earlier jobs", again),
    ]
