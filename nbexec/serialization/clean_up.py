"""Makes sure that only one object cleans up, however many copies of it there are.

A copy of an input must not delete what its original stands for. The original of an output must not either,
since the duty passes to the copy that the notebook gets.
"""

from __future__ import annotations

import copyreg
import os
import tempfile
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

from nbexec.serialization import loading
from nbexec.serialization.instances import ByOwnPickling
from nbexec.system import private_names

_copies: set[int] = set()  # the ids of those that stand for an original elsewhere


def has_destructor(cls: type) -> bool:
    return any(type(vars(base).get("__del__")) is types.FunctionType for base in cls.__mro__)


def reduce(value: Any, reduced: Any, *, hashing: bool) -> Any:
    if isinstance(reduced, str) or hashing:
        return reduced
    return rebuild_with_destructor, (reduced[0], reduced[1], id(value) in _copies), *reduced[2:]


def rebuild_with_destructor(make: Any, args: tuple[Any, ...], is_copy: bool) -> Any:
    value = make(*args)
    if is_copy or not loading.current().takes_over:
        _copies.add(id(value))
        private_names.never_free(value)
    return value


def hand_over(cleaners: Iterable[Any], sent: Callable[[], Container[int]]) -> None:
    """Call it in a job that has packed its result. `sent` gives the ids of all that is in it."""
    for value in cleaners:
        private_names.never_free(value)
    for finalizer in private_names.finalizers():
        if (found := finalizer.peek()) and id(found[0]) in sent():
            finalizer.detach()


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
