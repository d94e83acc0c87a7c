"""What the check for changed arguments adds to a function's job: `python -m benchmarks.arguments`."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd

import nbexec


def _check(value: Any) -> float:
    """Repeat, in the job and on the job's own copy, what was done around this call."""
    from nbexec.functions.changed_arguments import ArgumentWatch

    times = []
    for _ in range(5):
        began = time.process_time()
        ArgumentWatch(_check, (value,), {}, (), with_self=True).warning(None)
        times.append(time.process_time() - began)
    return statistics.median(times)


def _whole_call(value: Any) -> float:
    began = time.perf_counter()
    nbexec.submit(id, value).result()
    return time.perf_counter() - began


def main() -> None:
    values = {
        "a number": 1,
        "a dict of 10 numbers": dict.fromkeys("abcdefghij", 1.0),
        "an array of 8 KiB": np.ones(1 << 10),
        "an array of 512 MiB": np.ones(1 << 26),
        "a frame of 1,000 rows": pd.DataFrame(np.ones((1000, 5))),
        "a frame of 1,000,000 rows": pd.DataFrame(np.ones((1_000_000, 5))),
        "a list of 1,000 dicts": [{"n": n} for n in range(1000)],
        "a list of 1,000,000 numbers": list(range(1_000_000)),
    }
    print("| argument | the check, in CPU time | the whole call |\n|---|---|---|")
    for name, value in values.items():
        check = nbexec.submit(_check, value).result()
        whole = statistics.median(_whole_call(value) for _ in range(3))
        print(f"| {name} | {check * 1e3:.3f} ms | {whole * 1e3:.0f} ms |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["NBEXEC_HOME"] = folder
        main()
