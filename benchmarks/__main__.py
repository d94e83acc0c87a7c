"""Run the benchmarks and print one table. Leave the machine otherwise idle."""

from __future__ import annotations

import argparse
import importlib
import platform
import sys
from importlib.metadata import version

import psutil
import pytest

from benchmarks.table import Row, markdown

GROUPS = (
    "latency",
    "data",
    "overhead",
    "libraries",
    "observing",
    "scale",
    "history",
    "resume",
    "slurm",
    "pilots",
    "residents",
    "ranks",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no group {', '.join(unknown)}")
    rows: list[Row] = []
    for group in groups:
        print(f"Measuring {group} ...", file=sys.stderr, flush=True)
        try:
            rows += importlib.import_module(f"benchmarks.{group}").measure()
        except pytest.skip.Exception as why:  # the Slurm rig needs root, and one group a GPU
            print(f"Skipped {group}: {why}", file=sys.stderr)
    print(markdown(rows))
    peers = ", ".join(
        f"{n} {version(n)}" for n in ("loky", "distributed", "ipyparallel", "submitit", "ipykernel")
    )
    memory = psutil.virtual_memory().total >> 30
    hardware = f"{psutil.cpu_count()} cores, {memory} GiB, {platform.machine()}"
    print(f"\n{hardware}, Python {platform.python_version()}; {peers}.")


main()
