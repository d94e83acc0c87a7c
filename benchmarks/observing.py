"""What it costs to observe the files that a job uses, beside the last release that did not."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.notebook import TYPING_S, cells
from benchmarks.table import Row
from tests.support.kernel import Kernel
from tests.upgrade.archives import unpack_source

_RELEASE = "d620c92"
_FILES = 10_000
_PRELUDE = "import glob, numpy as np, pandas as pd, sklearn.ensemble\nx = 1"
_READ = "rows = sum(len(pd.read_csv(name)) for name in glob.glob('data/*.csv'))"
_CHECK = f"assert rows == {3 * _FILES}"
_TRIVIAL = ["%%submit\ny = x + 1", "assert y == 2"]
_UNCACHED = [f"%%submit\n{_READ}", _CHECK]
# Each row has our cells, the cells that the release runs beside them, the number of turns and the target.
_WORK = {
    "a trivial cell, observed": (_TRIVIAL, _TRIVIAL, 300, 1.05),
    f"a cell that reads {_FILES:,} small CSV files with pandas": (_UNCACHED, _UNCACHED, 5, 1.03),
    "... with `--cache`, on a miss": ([f"%%submit --cache --refresh\n{_READ}", _CHECK], _UNCACHED, 5, 1.25),
    "... with `--cache`, on a hit": ([f"%%submit --cache\n{_READ}", _CHECK], _UNCACHED, 3, None),
}


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        source, *folders = (Path(temporary, name) for name in ("source", "now", "then"))
        unpack_source(_RELEASE, source)
        for folder in folders:
            (folder / "data").mkdir(parents=True)
            for number in range(_FILES):
                (folder / "data" / f"{number}.csv").write_text(f"a,b\n{number},1\n2,3\n4,5\n")
        with Kernel(folders[0]) as now, Kernel(folders[1], env={"PYTHONPATH": str(source)}) as then:
            for kernel in (now, then):
                kernel.run(_PRELUDE)
            time.sleep(TYPING_S)
            rows = []
            for work, (sources, as_then, count, target) in _WORK.items():
                turns = [(cells(now, sources), cells(then, as_then)) for _ in range(count)]
                ours, theirs = map(statistics.median, zip(*turns, strict=True))
                rows.append(Row(work, ours, {f"nbexec at {_RELEASE}": theirs}, target))
    return rows
