"""h5py: a file that is open for reading is opened again by its path, and so are its groups and datasets."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any

from nbexec.serialization.files import PathToReopen
from nbexec.serialization.kinds import Adapter, Kind


def _reduce(value: Any) -> tuple[Any, ...]:
    if not value.id.valid:
        return rebuild_closed_hdf5, (type(value),)
    file = value.file
    if file.mode != "r" or not os.path.isfile(file.filename):
        raise pickle.PicklingError("only a file on disk that is open for reading can be opened again")
    is_file = isinstance(value, sys.modules["h5py"].File)
    return rebuild_hdf5, (PathToReopen(file.filename), None if is_file else value.name, file.swmr_mode)


def rebuild_hdf5(path: str, name: str | None, swmr: bool) -> Any:
    import h5py

    file = h5py.File(path if os.path.exists(path) else os.path.basename(path), "r", swmr=swmr)
    return file if name is None else file[name]


def rebuild_closed_hdf5(cls: type) -> Any:
    import h5py

    with h5py.File(os.urandom(8).hex(), "w", driver="core", backing_store=False) as file:
        return {h5py.File: file, h5py.Group: file["/"]}.get(cls) or file.create_dataset("closed", (), "i")


CALLS = {"writes_file": "create_(array|group)"}
ADAPTERS = {"HLObject": Adapter(Kind.CONSTANT, _reduce)}
