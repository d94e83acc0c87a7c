"""Sets aside the handles in a result, so that one part which cannot be pickled does not cost the rest.

Say a job has trained `trainer`, which has opened `trainer.callbacks[1].writer`. That attribute is set to None
while the result is packed, and an entry of a dict is taken out. A list's item is not, since the others would
move. An object that is itself a handle, such as a connection with its pool, is not taken apart.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from nbexec.serialization import find_unpicklable, owned
from nbexec.serialization.find_unpicklable import WAY_OUT, Culprit
from nbexec.serialization.kinds import type_name

_MOST = 50  # in one value
_BUILT_IN = {*map(id, vars(builtins).values()), *map(id, vars(types).values())}


class Handle(NamedTuple):
    name: str  # of the variable
    path: str
    holder: Any
    entries: dict[Any, Any]  # the holder's attributes, or the holder itself
    key: Any
    value: Any
    owner: Any  # the first object above it that is a library's and was an input, or None
    is_of_an_input: bool  # it is an attribute of an object that the kernel has too

    def is_the_librarys_own(self, has_changed: Callable[[Any], bool]) -> bool:
        """Tell whether a library has made it on first use, so that the kernel's object makes its own."""
        if self.owner is None:
            return False
        return not has_changed(self.holder) if self.is_of_an_input else "._" in self.path

    def __str__(self) -> str:
        return (
            f"`{self.path}` is of type {type_name(self.value)}, which cannot be pickled, so "
            f"`{self.name}` has come back without it. {WAY_OUT}."
        )


@contextlib.contextmanager
def set_aside(
    values: Mapping[str, Any],
    namespace: dict[str, Any],
    paired: Container[int],
    accept: Callable[[Handle], bool],
) -> Iterator[list[Handle]]:
    """Take the handles out of these values for the block. `accept` is asked of each once it is out."""
    handles: list[Handle] = []
    try:
        for name, value in values.items():
            first = len(handles)
            while (culprit := find_unpicklable.find(name, value, namespace)) and len(handles) < first + _MOST:
                if not (handle := _handle_in(culprit, paired)):
                    break
                handles.append(handle)
                if handle.holder is handle.entries:
                    del handle.entries[handle.key]
                else:
                    handle.entries[handle.key] = None
                if not accept(handle):
                    break
            if culprit:
                _put_back(handles, first)
        yield handles
    finally:
        _put_back(handles[:], 0)


def _put_back(handles: list[Handle], first: int) -> None:
    while handles[first:]:
        handle = handles.pop()
        handle.entries[handle.key] = handle.value


def _library_of(value: Any) -> str | None:
    """Return the package of an installed library's object. Bindings to Rust may call that "builtins"."""
    cls = type(value)
    package = owned.package_of(cls.__module__)
    is_standard = id(cls) in _BUILT_IN if package == "builtins" else package in sys.stdlib_module_names
    return None if is_standard or owned.is_users(cls.__module__) else package


def _handle_in(culprit: Culprit, paired: Container[int]) -> Handle | None:
    """Choose where to cut: where one library first holds another's object, or else below the user's own."""
    chosen, last, inside, owner = None, None, None, None
    for (_, holder), (path, part) in zip(culprit.chain, culprit.chain[1:], strict=False):
        inside = _library_of(holder) or (None if owned.is_users(type(holder).__module__) else inside)
        owner = holder if owner is None and _library_of(holder) and id(holder) in paired else owner
        entries = holder if isinstance(holder, dict) else owned.namespace_of(holder)
        is_open = inside or isinstance(holder, dict) or owned.is_users(type(holder).__module__)
        if type(holder) not in (list, tuple, set) and (
            (callable(part) and part is type(holder)) or not is_open
        ):
            break
        if isinstance(entries, dict) and (keys := [key for key, each in entries.items() if each is part]):
            last = Handle(
                culprit.name,
                path,
                holder,
                entries,
                keys[0],
                part,
                owner,
                entries is not holder and id(holder) in paired,
            )
        if inside and _library_of(part) not in (None, inside):
            return last
        is_optional = (
            id(holder) in paired and last and (last.holder is last.entries or str(last.key)[:1] != "_")
        )
        if not inside or is_optional:  # else the library's object would be only a shell
            chosen = last
    return chosen
