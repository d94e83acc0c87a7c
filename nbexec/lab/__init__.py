"""The extension for Jupyter's server, and in `static/` the one for JupyterLab and Notebook 7.

    kernel: PageCard -> the card's note in the job's folder -> `cards` -> static/cells.js -> the cell
    store -> `jobs` -> static/panel.js -> the Jobs panel

The server reads JSON and logs, and writes requests. It unpickles nothing, and starts and asks no backend.
What needs a backend, the page gives to a kernel (`errands`). `stores` says where the server may read.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    if sys.platform != "win32":
        importlib.import_module("nbexec.lab.routes").add_to(server)
