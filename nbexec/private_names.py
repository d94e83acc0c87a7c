"""The private names of the standard library and of our dependencies that nbexec uses.

Any release of theirs may change one, so they stand together. Those of a user's library are in its file
under `libraries/`, cloudpickle's in `serialization/code.py`, and IPython's in the subclass in
`worker/interactive.py`. ruff refuses them elsewhere.
"""

from __future__ import annotations

import atexit
import copyreg
import os
import pickle
import sys
from typing import Any

# The standard library. `Job` also uses its base class's `_condition` and `_done_callbacks`.
PythonUnpickler = pickle._Unpickler
slot_names = copyreg._slotnames  # type: ignore[attr-defined]
run_exit_handlers = atexit._run_exitfuncs


def raw_environment() -> Any:
    """Return the variables undecoded, which is much quicker to compare."""
    return getattr(os.environ, "_data", os.environ)


def log_format(formatter: Any) -> tuple[str, str]:
    """Return the format and the style that the formatter was made with."""
    styles = {"StrFormatStyle": "{", "StringTemplateStyle": "$"}
    return formatter._fmt, styles.get(type(formatter._style).__name__, "%")


def is_being_imported(spec: Any) -> bool:
    return bool(getattr(spec, "_initializing", False))


def dask_clients() -> list[Any]:
    return list(sys.modules["distributed"].Client._instances)


def zmq_receiver(stream: Any) -> Any:
    return stream._recv_callback
