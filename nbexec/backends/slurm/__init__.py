"""Slurm, through its commands."""

from __future__ import annotations

from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, since every job imports `node` from this package and needs none of the rest.
    if name == "SlurmBackend":
        from nbexec.backends.slurm.backend import SlurmBackend

        return SlurmBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
