"""Makes sure that only one object cleans up, however many copies of it there are.

A copy of an input must not delete what its original stands for. The original of an output must not either,
since the duty passes to the copy that the notebook gets.
"""

from __future__ import annotations

import contextlib
import copyreg
import gc
import os
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

from nbexec.serialization import loading, owned
from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import ATOMS
from nbexec.system import private_names

_changing_a_class = threading.RLock()
_never_freed: set[int] = set()  # the ids of those that Python cannot mark as finalized
_handed_over: set[int] = set()  # the ids of the originals among the disarmed. The others are copies


def has_destructor(cls: type) -> bool:
    return any(type(vars(base).get("__del__")) is types.FunctionType for base in cls.__mro__)


def _disarm(value: Any) -> None:
    """Let it be freed as any other object is, but without its `__del__`.

    Python finalizes an object at most once. So have it do that now, while the method skips this one.
    """
    cls: Any = type(value)
    with _changing_a_class, contextlib.suppress(TypeError, AttributeError):  # its class is compiled
        destructor, own = cls.__del__, vars(cls).get("__del__")
        type.__setattr__(cls, "__del__", lambda each: None if each is value else destructor(each))
        try:
            private_names.finalize(value)
        finally:
            if own is None:
                type.__delattr__(cls, "__del__")
            else:
                type.__setattr__(cls, "__del__", own)
    if not gc.is_finalized(value):
        _never_freed.add(id(value))
        private_names.never_free(value)


def _is_copy(value: Any) -> bool:
    return (gc.is_finalized(value) or id(value) in _never_freed) and id(value) not in _handed_over


def reduce(value: Any, reduced: Any, *, hashing: bool) -> Any:
    """Wrap the usual reduction of a value that has a destructor."""
    if isinstance(reduced, str) or hashing:
        return reduced
    return rebuild_with_destructor, (reduced[0], reduced[1], _is_copy(value)), *reduced[2:]


def rebuild_with_destructor(make: Any, args: tuple[Any, ...], is_copy: bool) -> Any:
    value = make(*args)
    if is_copy or not loading.current().takes_over:
        _handed_over.discard(id(value))  # an object that is gone had this id
        _disarm(value)
    return value


def hand_over(cleaners: Iterable[Any], sent: Callable[[], Container[int]]) -> None:
    """Keep what is in a job's packed result from cleaning up. `sent` gives the ids of all that is in it."""
    for value in cleaners:
        if has_destructor(type(value)) and not _is_copy(value):
            _handed_over.add(id(value))
            _disarm(value)
            for part in _parts_of(value):
                if id(part) not in sent():  # it may clean up for its owner, as a temporary file does
                    private_names.never_free(part)
    for finalizer in private_names.finalizers():
        if (found := finalizer.peek()) and id(found[0]) in sent():
            finalizer.detach()


def _parts_of(value: Any) -> list[Any]:
    attributes = owned.namespace_of(value)
    others = (part for part in gc.get_referents(value) if part is not attributes)
    return [part for part in (*others, *(attributes or {}).values()) if type(part) not in ATOMS]


class TemporaryDirectories(ByOwnPickling):
    cleans_up = True

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        attributes = {name: each for name, each in vars(value).items() if type(each) is not weakref.finalize}
        state = attributes, not sink.hashing and private_names.finalizer_of(value).alive
        return copyreg.__newobj__, (type(value),), state, None, None, fill_temporary_directory  # type: ignore[attr-defined]


def fill_temporary_directory(value: tempfile.TemporaryDirectory[str], state: tuple[Any, bool]) -> None:
    attributes, removes = state
    vars(value).update(attributes)
    finalizer, loader = private_names.give_finalizer(value), loading.current()
    if not (removes and loader.takes_over):
        finalizer.detach()
    elif not os.path.isdir(value.name):
        loader.warnings.append(
            f"The job's temporary folder {value.name} does not exist on this machine. "
            "Pass `dir` a folder that both machines see."
        )
