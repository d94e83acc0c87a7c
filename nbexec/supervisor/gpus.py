"""The GPUs that local jobs can be given."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Mapping


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, one a device."""
    if "CUDA_VISIBLE_DEVICES" in environ:
        return [
            name
            for name in environ["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(",")
            if name not in ("", "-1")
        ]
    return _installed()


@functools.cache
def _installed() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
