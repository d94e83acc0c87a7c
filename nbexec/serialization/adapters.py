"""Finds the adapter for a type. No library is imported for this."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from nbexec import boot
from nbexec.serialization import instances, left_out, owned, standard_types
from nbexec.serialization.kinds import Adapter, Kind

#: The libraries that have a file in `nbexec/libraries`, by the name that they are imported under.
LIBRARIES = sorted(n.removesuffix(".py") for n in os.listdir(f"{boot.FOLDER}libraries") if n[0] != "_")
_MOST_KNOWN = 2000
_known: dict[type, Adapter] = {}


@functools.cache
def library_file(library: str) -> Any:
    return importlib.import_module(f"nbexec.libraries.{library}") if library in LIBRARIES else None


def reduce_wrapper(function: Any) -> Any:
    """Return how a library makes again a function that its decorator has made, if its file says."""
    library = library_file(owned.package_of(str(function.__globals__.get("__name__"))))
    return hasattr(library, "reduce_wrapper") and library.reduce_wrapper(function)


def is_scratch_name(name: Any) -> bool:
    """Tell whether a library has put this name among the globals of the user's code, for its own process."""
    files = map(library_file, sys.modules.keys() & LIBRARIES) if type(name) is str and name[:1] == "_" else ()
    return any(re.fullmatch(each.SCRATCH_NAMES, name) for each in files if hasattr(each, "SCRATCH_NAMES"))


def tell_libraries(event: str, *arguments: Any) -> None:
    """Call the function of that name in the file of each library that is imported."""
    for library in sys.modules.keys() & LIBRARIES:
        if not owned.is_users(library) and (listener := getattr(library_file(library), event, None)):
            try:
                listener(sys.modules[library], *arguments)
            except Exception as error:  # the code's result matters more
                said = f"{library}'s record of its processes or devices may be wrong: {error!r}"
                print(f"nbexec: {said}", file=sys.stderr)


def load_library_files() -> None:
    """Do it before the first job, which would otherwise wait for them."""
    for library in LIBRARIES:
        library_file(library)


def adapter_of(cls: type) -> Adapter:
    try:
        return _known[cls]
    except KeyError:
        if len(_known) > _MOST_KNOWN:  # a notebook's classes come and go
            _known.clear()
        adapter = _known[cls] = _choose(cls)
        return adapter
    except TypeError:  # its metaclass made it unhashable
        return instances.BY_OWN_PICKLING


def kind_of(cls: type) -> Kind:
    return adapter_of(cls).kind


def _choose(cls: type) -> Adapter:
    is_metaclass = issubclass(cls, type)
    if not is_metaclass and (adapter := standard_types.adapter_for(cls)):
        return adapter
    # A Keras layer is also a module of PyTorch's, and may list that base first.
    packages = list(dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__))
    for base in sorted(cls.__mro__, key=lambda each: packages.index(str(each.__module__).partition(".")[0])):
        library = "" if owned.is_users(base.__module__) else str(base.__module__).partition(".")[0]
        named: Mapping[str, Adapter] = getattr(library_file(library), "ADAPTERS", None) or (
            standard_types.BY_NAME.get(library, {})
        )
        adapter = named.get(f"{base.__module__}.{base.__name__}") or named.get(base.__name__, named.get("*"))
        # A subclass that the notebook defines may have any state.
        if adapter and (adapter.kind is not Kind.CONSTANT or cls.__module__ != "__main__"):
            return adapter
    if is_metaclass:
        return standard_types.CLASSES
    is_custom = instances.has_own_pickling(cls) and left_out.has_attributes(cls)
    return left_out.WithAttributes() if is_custom else instances.adapter_for(cls)
