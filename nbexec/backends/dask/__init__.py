"""Jobs on a Dask cluster that the user already has."""

from nbexec.backends.dask.backend import DaskBackend

__all__ = ["DaskBackend"]
