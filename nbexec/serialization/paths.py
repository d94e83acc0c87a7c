"""On another machine, a job's own folder stands for the client's. A path that travels is the client's."""

from __future__ import annotations

import os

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
