"""The private names of the standard library and of our dependencies that nbexec uses.

Any release of theirs may change one, so they stand together. Those of a user's library are in its file
under `libraries/`, cloudpickle's in `serialization/{code,classes}.py`, and IPython's in the subclass in
`worker/interactive.py`. ruff refuses them elsewhere.
"""

from __future__ import annotations

import atexit
import copyreg
import ctypes
import gc
import importlib
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

# The standard library. `Job` also uses its base class's `_condition` and `_done_callbacks`.
PythonUnpickler = pickle._Unpickler
slot_names = copyreg._slotnames  # type: ignore[attr-defined]
run_exit_handlers = atexit._run_exitfuncs


def raw_environment() -> Any:
    """Return the variables undecoded, which is much quicker to compare."""
    return getattr(os.environ, "_data", os.environ)


referents = gc.get_referents
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def addresses_in(items: list[Any]) -> bytes:
    """Return the ids of a list's items, a hundred times faster than a loop would."""
    array = ctypes.c_void_p.from_address(id(items) + list.__basicsize__ - 2 * _POINTER).value
    return ctypes.string_at(array, len(items) * _POINTER) if array else b""


def is_mapped(address: int) -> bool:
    """Tell whether this process has memory at an address."""
    size = os.sysconf("SC_PAGESIZE")
    return not ctypes.pythonapi.msync(ctypes.c_void_p(address - address % size), ctypes.c_size_t(1), 1)


def wrap_process_start(before: Any) -> None:
    """Have `multiprocessing` call `before()` as it spawns a process, for which Python has no audit event."""
    module: Any = importlib.import_module("_posixsubprocess")
    start = module.fork_exec
    module.fork_exec = lambda *args: (before(), start(*args))[1]


def renew_pathlib_stat() -> None:
    """Give `pathlib` today's `os.stat`. In Python 3.10 it keeps the one that it found at its import."""
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):
        accessor.stat = staticmethod(os.stat)


def never_free(value: Any) -> None:
    """Keep it alive, even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def finalize(value: Any) -> None:
    """Run its `__del__` now. Python then marks it, and does not run that again as it frees the object."""
    ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))


def finalizers() -> list[Any]:
    return list(weakref.finalize._registry)  # type: ignore[attr-defined]


def finalizer_of(temporary_directory: Any) -> Any:
    return temporary_directory._finalizer


def give_finalizer(temporary_directory: Any) -> Any:
    temporary_directory._finalizer = weakref.finalize(
        temporary_directory, temporary_directory._rmtree, temporary_directory.name, ignore_errors=True
    )
    return temporary_directory._finalizer


def registered_with(abc: type) -> list[type]:
    if "_abc_impl" not in vars(abc):  # `type.__new__` has made it, as for six's `with_metaclass`
        return []
    references = sys.modules["_abc"]._get_dump(abc)[0]
    return [cls for reference in references if (cls := reference()) is not None]


def is_being_imported(spec: Any) -> bool:
    return bool(getattr(spec, "_initializing", False))


def when_import_ends(spec: Any, action: Callable[[], object]) -> None:
    """Follow an import that began before any hook of ours was there. Its last step is to clear that flag."""
    cls: Any = type(spec)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = cls
            action()

    spec.__class__ = type(cls.__name__, (cls,), {"__setattr__": __setattr__})


def dask_clients() -> list[Any]:
    return list(sys.modules["distributed"].Client._instances)


def zmq_receiver(stream: Any) -> Any:
    return stream._recv_callback


def cell_numbers(shell: Any) -> dict[str, int]:
    """Return the numbers by which IPython's tracebacks name cells, by their file names."""
    return shell.compile._filename_map


def displays_of(client: Any) -> dict[str, dict[int, list[int]]]:
    """Return where nbclient has put each display id: by a cell's index, the indexes of its outputs."""
    return getattr(client, "_display_id_map", {})
