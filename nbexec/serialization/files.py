"""A closed file travels as a closed file. One that a module keeps open for writing is opened again."""

from __future__ import annotations

import fcntl
import io
import os
import pickle
from typing import Any

TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def reduce_closed(file: Any) -> tuple[Any, ...]:
    if not file.closed:
        raise pickle.PicklingError("an open file belongs to the process that opened it")
    name = getattr(file, "name", "")
    return rebuild_closed_file, (name, getattr(file, "mode", "r"), getattr(file, "encoding", None))


def rebuild_closed_file(name: Any, mode: str, encoding: str | None) -> Any:
    text_mode = f"{mode}".replace("x", "w") if encoding or "b" in f"{mode}" else "rb"
    with open(os.devnull, text_mode, encoding=encoding) as file:
        layers: Any = getattr(file, "buffer", file)
        layers.raw.name = name
    return file


class PathToReopen:
    """Arrives as a path's text. Behind `host`, one in the notebook's folder leads into the job's."""

    def __init__(self, path: str) -> None:
        self._path = for_client(os.path.abspath(path))

    def __reduce__(self) -> tuple[Any, ...]:
        here = os.path.join(for_client(os.path.join(os.getcwd(), "")), "")
        # A whole path would count as one that the other machine must have: see `refuse_absent_files`.
        return rebuild_path, (here, self._path[len(here) :]) if self._path.startswith(here) else (self._path,)


def rebuild_path(*parts: str) -> str:
    return for_here(os.path.join(*parts))


def reduce_archive(archive: Any) -> tuple[Any, ...] | None:
    """Have an archive that is open for reading opened again by its path."""
    is_readable = archive.mode == "r" and archive.fp and archive.filename and os.path.isfile(archive.filename)
    return (type(archive), (PathToReopen(archive.filename),)) if is_readable else None


def is_log(file: Any) -> bool:
    if type(file) not in TYPES or file.closed or file.readable() or not isinstance(file.name, str):
        return False
    return os.path.isfile(file.name) and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))


def share(file: Any) -> None:
    """Have a file write at its end from now on, so that it overwrites nothing that a job has added."""
    file.flush()
    fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)


def reduce_log(file: Any) -> tuple[Any, ...]:
    share(file)
    return rebuild_log_file, (for_client(os.path.abspath(file.name)), getattr(file, "encoding", None))


def rebuild_log_file(path: str, encoding: str | None) -> Any:
    path = for_log(path)
    return open(path, "a", buffering=1, encoding=encoding) if encoding else open(path, "ab", buffering=0)


# On another machine, a job's own folder stands for the client's. A path that travels is the client's.

_own = _clients = ""


def set_folders(own: str, clients: str) -> None:
    global _own, _clients
    _own, _clients = os.path.join(own, ""), os.path.join(clients, "")


def is_own(path: str) -> bool:
    return bool(_own) and path.startswith(_own)


def for_client(path: str) -> str:
    return _clients + path.removeprefix(_own) if is_own(path) else path


def for_here(path: str) -> str:
    return _own + path.removeprefix(_clients) if path.startswith(_clients) else path


def for_log(path: str) -> str:
    """Return where a log goes here. One whose folder is missing goes into the working folder."""
    if is_own(path := for_here(path)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return path if os.path.isdir(os.path.dirname(path)) else os.path.abspath(os.path.basename(path))
