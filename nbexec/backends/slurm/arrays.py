"""An array's folder holds its script, and a link from each index to that job's log.

Slurm names a task's log only by a pattern, and writes into it why it ended the task.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Sequence

from nbexec.backends.base import JobSpec
from nbexec.backends.slurm import flags
from nbexec.store import Store

_PRUNE_AFTER_S = 3600.0


def home(store: Store) -> str:
    return f"{store.run_path}/slurm"


def create(store: Store, specs: Sequence[JobSpec]) -> str:
    os.makedirs(home(store), 0o700, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="array-", dir=home(store))
    for index, spec in enumerate(specs):
        os.symlink(spec.log, f"{folder}/{index}")
    return folder


def shorten(folder: str, old: int, new: int) -> None:
    for index in range(new, old):
        os.unlink(f"{folder}/{index}")


def script(folder: str, specs: Sequence[JobSpec]) -> str:
    cases = "".join(f"{index}) exec {shlex.join(spec.argv)} ;;\n" for index, spec in enumerate(specs))
    redirect = f'exec >>{shlex.quote(folder)}/"$SLURM_ARRAY_TASK_ID" 2>&1'
    return f"#!/bin/bash\n{redirect}\ncase $SLURM_ARRAY_TASK_ID in\n{cases}esac\n"


def output(folder: str) -> str:
    # A backslash turns patterns off. Then only the script's own redirection is left.
    return os.devnull if "\\" in folder else f"{flags.literal(folder)}/%a"


def job_id(folder: str, index: int) -> str | None:
    try:
        return os.path.basename(os.path.dirname(os.readlink(f"{folder}/{index}")))
    except OSError:
        return None


def prune(store: Store) -> None:
    with contextlib.suppress(OSError), os.scandir(home(store)) as entries:
        for entry in entries:
            if entry.name.startswith("array-") and time.time() - entry.stat().st_mtime > _PRUNE_AFTER_S:
                links = (f"{entry.path}/{name}" for name in os.listdir(entry.path) if name.isdigit())
                if not any(map(os.path.exists, links)):
                    shutil.rmtree(entry.path, ignore_errors=True)
