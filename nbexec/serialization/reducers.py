"""Types that cloudpickle refuses, or gets wrong."""

from __future__ import annotations

import collections
import copy
import copyreg
import functools
import gc
import io
import itertools
import operator
import pickle
import sys
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from nbexec.serialization import code, instances
from nbexec.stored_names import stored

_NOT_SEQUENCES: tuple[Any, ...] = ({}, {}.values(), {}.items(), set(), collections.OrderedDict())
_LRU_CACHE = type(functools.lru_cache(len))


def _refuse_file(file: Any) -> None:
    raise pickle.PicklingError("a file belongs to the process that opened it")


def _refuse_view(view: Any) -> None:
    raise pickle.PicklingError("a copy would be no view")


def _reduce_dict_view(method: Any, view: Any) -> tuple[Any, ...]:
    return method, (gc.get_referents(view)[0],)


def _reduce_weakref(reference: Any) -> tuple[Any, ...]:
    target = reference()
    return (rebuild_dead_weakref, ()) if target is None else (weakref.ref, (target,))


def _reduce_iterator(iterator: Any) -> tuple[Any, ...]:
    """It would load as a list's iterator, whose state cannot be put back into this one."""
    return map, (operator.itemgetter(0), zip(iterator.__reduce__()[1][0], strict=False))


def _reduce_cycle(cycle: Any) -> Any:
    """In its second round, its own pickle has a position in a list that may be filled only later."""
    if sys.version_info >= (3, 14):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        _, (rest,), (saved, going_round) = cycle.__reduce__()
    return (itertools.cycle, (iter(list(copy.copy(rest))),), (list(saved), True)) if going_round else None


def reduce_typed_dict(cls: Any) -> tuple[Any, ...]:
    return rebuild_typed_dict, (cls.__name__, dict(cls.__annotations__), cls.__total__)


@stored
def rebuild_typed_dict(name: str, fields: dict[str, Any], total: bool) -> Any:
    return typing.TypedDict(name, fields, total=total)  # type: ignore[operator]


@stored
def rebuild_dead_weakref() -> Any:
    return weakref.ref(set())


BY_TYPE: dict[type, Callable[[Any], Any]] = {
    types.CellType: code.reduce_cell,
    types.CodeType: code.reduce_code,
    _LRU_CACHE: code.reduce_lru_cache,
    functools.cached_property: code.reduce_cached_property,
    io.TextIOWrapper: _refuse_file,
    memoryview: _refuse_view,
    **{
        type(method(cls())): functools.partial(_reduce_dict_view, method)
        for cls in (dict, collections.OrderedDict)
        for method in (cls.keys, cls.values, cls.items)
    },
    **{type(iter(each)): _reduce_iterator for each in _NOT_SEQUENCES},
    itertools.cycle: _reduce_cycle,
    weakref.ref: _reduce_weakref,
    weakref.WeakKeyDictionary: lambda value: (type(value), (), None, None, iter(list(value.items()))),
    weakref.WeakValueDictionary: lambda value: (type(value), (), None, None, iter(list(value.items()))),
    typing.NewType: lambda value: (  # type: ignore[dict-item]
        (typing.NewType, (value.__name__, value.__supertype__)) if value.__module__ == "__main__" else None
    ),
}


def _refuse_bar(bar: Any) -> None:
    raise pickle.PicklingError("a progress bar belongs to the process that draws it")


_BY_BASE: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("IPython.core.interactiveshell", "InteractiveShell"): lambda shell: (rebuild_shell, ()),
    ("tqdm.std", "tqdm"): _refuse_bar,
    # Its own pickling leaves out hooks, what a scheduler added, and a subclass's attributes.
    ("torch.optim.optimizer", "Optimizer"): lambda value: (object.__new__, (type(value),), dict(vars(value))),
    # Persistent workers belong to a process, and the loader starts new ones.
    ("torch.utils.data.dataloader", "DataLoader"): lambda value: (
        (object.__new__, (type(value),), {**vars(value), "_iterator": None})
        if getattr(value, "persistent_workers", False)
        else None
    ),
    # Under `weight_norm` and the like, a module gets a class of its own that refuses pickling.
    ("torch.nn.modules.module", "Module"): lambda value: (
        (object.__new__, (type(value),), dict(vars(value)))
        if "parametrizations" in vars(value).get("_modules", ())
        else None
    ),
}


@functools.lru_cache(maxsize=2000)
def reducer_for(cls: Any) -> Callable[[Any], Any] | None:
    # Importing Dask registers every exception, in a way that loses some of its text.
    if cls in copyreg.dispatch_table and not issubclass(cls, BaseException):
        return None
    named = (_BY_BASE.get((base.__module__, base.__name__)) for base in cls.__mro__)
    return next(filter(None, named), None) or instances.reducer_for(cls)


@stored
def rebuild_shell() -> Any:
    from IPython import get_ipython

    return get_ipython()
