"""An array's folder holds its script, and a link from each index to that job's log.

A scheduler names a task's log only by a pattern, and a listing shows no more of a task than its index.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence

from nbexec.backends.base import JobSpec
from nbexec.errors import SubmitError

_PRUNE_AFTER_S = 3600.0


def submit_in_parts(
    specs: Sequence[JobSpec],
    submit_part: Callable[[Sequence[JobSpec], str | None], list[str]],
    cancel: Callable[[Sequence[str]], None],
) -> list[str]:
    """Submit arrays until all are queued. `submit_part` queues one, and is given the last id so far.

    A limit holds only within an array, so under a limit each part must wait for that job's array.
    """
    ids: list[str] = []
    try:
        while len(ids) < len(specs):
            ids += submit_part(specs[len(ids) :], ids[-1] if ids else None)
    except (SubmitError, OSError):
        if not ids:
            raise
    except BaseException:
        if ids:
            with contextlib.suppress(SubmitError):
                cancel(ids)
        raise
    return ids


def create(home: str, specs: Sequence[JobSpec], first: int = 0) -> str:
    os.makedirs(home, 0o700, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="array-", dir=home)
    for index, spec in enumerate(specs, first):
        os.symlink(spec.log, f"{folder}/{index}")
    return folder


def shorten(folder: str, old: int, new: int) -> None:
    for index in range(new, old):
        os.unlink(f"{folder}/{index}")


def script(folder: str, specs: Sequence[JobSpec], variable: str, first: int = 0) -> str:
    """Return the script that runs the task whose index is in `variable`."""
    cases = "".join(f"{index}) exec {shlex.join(spec.argv)} ;;\n" for index, spec in enumerate(specs, first))
    return f'exec >>{shlex.quote(folder)}/"${variable}" 2>&1\ncase ${variable} in\n{cases}esac\n'


def job_id(folder: str, index: int) -> str | None:
    try:
        return os.path.basename(os.path.dirname(os.readlink(f"{folder}/{index}")))
    except OSError:
        return None


def prune(home: str) -> None:
    with contextlib.suppress(OSError), os.scandir(home) as entries:
        for entry in entries:
            if entry.name.startswith("array-") and time.time() - entry.stat().st_mtime > _PRUNE_AFTER_S:
                links = (f"{entry.path}/{name}" for name in os.listdir(entry.path) if name.isdigit())
                if not any(map(os.path.exists, links)):
                    shutil.rmtree(entry.path, ignore_errors=True)
