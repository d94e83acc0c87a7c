"""Adapters for the standard library's types, with reducers for those that cloudpickle gets wrong."""

from __future__ import annotations

import abc
import ast
import builtins
import collections
import contextvars
import copy
import enum
import functools
import gc
import inspect
import itertools
import math
import operator
import pickle
import sys
import types
import typing
import warnings
import weakref
from collections.abc import Container, Iterable
from typing import Any

from nbexec.serialization import classes, clean_up, code, files, instances, owned
from nbexec.serialization.context_variables import ContextVariables
from nbexec.serialization.instances import CONSTANT, HOLDER, ByOwnPickling, OtherData, RandomGenerator
from nbexec.serialization.kinds import ATOMS, Adapter, Comparison, Kind, Snapshot, flat
from nbexec.serialization.left_out import WithAttributes
from nbexec.system import private_names

ENTRIES = "entries"  # a stored word, for a patch to only some entries of a dict


class _Collections(Adapter):
    kind = Kind.DATA

    def snapshot(self, value: Any) -> Snapshot:
        return Snapshot(flat(value) if type(value) is dict else list(value))

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return owned.ITEMS, tuple(value.items() if type(value) is dict else value)

    def apply(self, target: Any, how: str, content: Any) -> None:
        deleted, entries, earlier = content
        for key in deleted:
            target.pop(key, None)
        known = {*earlier, *(key for key, _ in entries)}
        later = [(key, target.pop(key)) for key in list(target) if key not in known]
        target.update([*entries, *later])


def entries_patch(before: dict[Any, Any], now: dict[Any, Any], earlier: tuple[Any, ...], new: Any) -> Any:
    """Return a patch to only those entries of a dict that have changed.

    Its new keys will come right after the `earlier` ones. `new` has the ids of replaced values.
    """
    entries = tuple((k, v) for k, v in now.items() if before.get(k, before) is not v or id(v) in new)
    return tuple(key for key in before if key not in now), entries, earlier


class _ClosureCells(Adapter):
    kind = Kind.DATA

    def snapshot(self, value: Any) -> Snapshot:
        return Snapshot(code.cell_contents(value))

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "cell", code.cell_contents(value)

    def apply(self, target: Any, how: str, content: Any) -> None:
        code.fill_cell(target, content)


class _Functions(Adapter):
    kind = Kind.FUNCTION

    def snapshot(self, value: Any) -> Snapshot:
        return Snapshot([value.__defaults__, *flat(vars(value))] if code.by_value(value) else ())

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "function", (value.__defaults__, tuple(vars(value).items()))

    def apply(self, target: Any, how: str, content: Any) -> None:
        target.__defaults__ = content[0]
        instances.set_items(vars(target), content[1])


class Classes(Adapter):
    kind = Kind.CLASS

    def snapshot(self, value: Any) -> Snapshot:
        members = vars(value).items() if code.by_value(value) else ()
        incidental = classes.INCIDENTAL | {"__abstractmethods__", "_value2member_map_"}
        own = {name: member for name, member in members if name not in incidental}
        return Snapshot([*flat(own), *(_registered_with(value) if members else ())], attributes=own)

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        members = tuple((name, vars(value)[name]) for name in change.rebound)
        return "class", (members, change.removed, _registered_with(value))

    def apply(self, target: Any, how: str, content: Any) -> None:
        for name, member in content[0]:
            type.__setattr__(target, name, member)
        for name in vars(target).keys() & content[1]:
            type.__delattr__(target, name)
        for each in content[2]:
            abc.ABCMeta.register(target, each)


def _registered_with(cls: type) -> list[type]:
    return sorted(private_names.registered_with(cls), key=repr) if isinstance(cls, abc.ABCMeta) else []


class _DecimalContexts(ByOwnPickling):
    FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "flags", "traps")

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "context", value.copy()

    def apply(self, target: Any, how: str, content: Any) -> None:
        for name in self.FIELDS:
            setattr(target, name, getattr(content, name))


class _CachedFunctions(Adapter):
    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        return (
            "starts with an empty cache in the job, so it runs again" if is_sent and _remembers(value) else ""
        )

    def left_in_job(self, value: Any) -> str:
        return "has filled its cache only in the job, so it will run again here" if _remembers(value) else ""


def _remembers(cached: Any) -> bool:
    """Tell whether the user's function has results in its cache that working them out again may not give."""
    function = cached.__wrapped__
    is_a_librarys = type(function) is types.FunctionType and not owned.is_users(function.__module__)
    if is_a_librarys or not cached.cache_info().currsize:
        return False
    parts = [each for each in gc.get_referents(cached) if each is not vars(cached)]
    results = [*parts, *(result for each in parts if type(each) is dict for result in each.values())]
    if any(type(owned.namespace_of(each)) is dict and not inspect.isroutine(each) for each in results):
        return True  # such objects may have been changed
    if type(function) is not types.FunctionType or function.__closure__ or code.imports_in(function.__code__):
        return True
    reads, writes = code.global_names(function.__code__)
    used = (function.__globals__.get(name, cached) for name in reads)
    return bool(
        writes or reads & {"open", "input"} or any(each is not cached and each is not math for each in used)
    )


class _Tees(ByOwnPickling):
    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        return self.left_in_job(value) if is_sent else ""

    def left_in_job(self, value: Any) -> str:
        return "comes from itertools.tee, and what one of its twins takes in another process it may miss"


class _WeakReferences(ByOwnPickling):
    def children(self, value: Any) -> Iterable[Any]:
        return [value()]


_NOT_SEQUENCES: tuple[Any, ...] = ({}, {}.values(), {}.items(), set(), collections.OrderedDict())


def refusal(why: str) -> Adapter:
    def refuse(value: Any) -> None:
        raise pickle.PicklingError(why)

    return ByOwnPickling(reducer=refuse)


def _reduce_dict_view(method: Any, view: Any) -> tuple[Any, ...]:
    return method, (gc.get_referents(view)[0],)


def _reduce_weakref(reference: Any) -> tuple[Any, ...]:
    target = reference()
    return (rebuild_dead_weakref, ()) if target is None else (weakref.ref, (target,))


def _reduce_iterator(iterator: Any) -> tuple[Any, ...]:
    """Send what it has left. It would load as a list's iterator, whose state does not fit this one."""
    return map, (operator.itemgetter(0), zip(iterator.__reduce__()[1][0], strict=False))


def _reduce_cycle(cycle: Any) -> Any:
    """Send a cycle in its second round. Its own pickle has a position in a list that is filled later."""
    if sys.version_info >= (3, 14):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        _, (rest,), (saved, going_round) = cycle.__reduce__()
    return (itertools.cycle, (iter(list(copy.copy(rest))),), (list(saved), True)) if going_round else None


def reduce_typed_dict(cls: Any) -> tuple[Any, ...]:
    return rebuild_typed_dict, (cls.__name__, classes.annotations_of(cls), cls.__total__)


def rebuild_typed_dict(name: str, fields: dict[str, Any], total: bool) -> Any:
    return typing.TypedDict(name, fields, total=total)  # type: ignore[operator]


def rebuild_dead_weakref() -> Any:
    return weakref.ref(set())


def _reduce_weak_dict(value: Any) -> tuple[Any, ...]:
    return type(value), (), None, None, iter(list(value.items()))


def _reduce_forward_reference(value: Any) -> tuple[Any, ...]:
    """Send only its text: not what it was evaluated to, nor the globals it holds from Python 3.14."""
    cls: Any = type(value)
    return functools.partial(cls, module=value.__forward_module__), (value.__forward_arg__,)


def _reduce_alias(value: Any) -> Any:
    cls: Any = type(value)
    make = functools.partial(cls, type_params=value.__type_params__)
    return (make, (value.__name__, value.__value__)) if value.__module__ in ("__main__", None) else None


def _reduce_count(count: Any) -> Any:
    """Send a counter, which has no pickling of its own from Python 3.14."""
    if sys.version_info < (3, 14):
        return None
    return itertools.count, ast.literal_eval(f"({repr(count).removeprefix('count(').removesuffix(')')},)")


def _reduce_new_type(value: Any) -> Any:
    return (typing.NewType, (value.__name__, value.__supertype__)) if value.__module__ == "__main__" else None


def _reduce_sentinel(value: Any) -> Any:
    """Send the notebook's own by value. Python pickles each as a name in its module."""
    cls: Any = type(value)
    make = functools.partial(cls, repr=repr(value))
    home = {"__module__": value.__module__}
    return (make, (value.__name__,), (None, home)) if value.__module__ == "__main__" else None


def _reduce_lazy_import(value: Any) -> tuple[Any, ...]:
    """Send what it stands for, since the changes to that module must go too."""
    return operator.getitem, ((value.resolve(),), 0)


def rebuild_shell() -> Any:
    from IPython import get_ipython

    return get_ipython()


CLASSES, _CONTAINER = Classes(), ByOwnPickling(Kind.DATA)
_MEMBERS = Adapter(Kind.CONSTANT, classes.reduce_member)
_BY_TYPE: dict[Any, Adapter] = {
    **dict.fromkeys((list, dict, set), _Collections()),
    **dict.fromkeys((bytearray, collections.OrderedDict, collections.defaultdict), _CONTAINER),
    **dict.fromkeys((collections.Counter, collections.deque), _CONTAINER),
    **dict.fromkeys((tuple, frozenset, slice, property, staticmethod, classmethod), HOLDER),
    **dict.fromkeys((types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType), HOLDER),
    **{
        type(method(cls())): Adapter(Kind.HOLDER, functools.partial(_reduce_dict_view, method))
        for cls in (dict, collections.OrderedDict)
        for method in (cls.keys, cls.values, cls.items)
    },
    **{type(iter(each)): ByOwnPickling(reducer=_reduce_iterator) for each in _NOT_SEQUENCES},
    object: CONSTANT,
    types.MappingProxyType: HOLDER,
    types.FunctionType: _Functions(),
    types.CellType: _ClosureCells(reducer=code.reduce_cell),
    types.CodeType: Adapter(Kind.CONSTANT, code.reduce_code),
    type(functools.cache(len)): _CachedFunctions(Kind.HOLDER, code.reduce_lru_cache),
    type(itertools.tee(())[0]): _Tees(),
    functools.cached_property: ByOwnPickling(reducer=code.reduce_cached_property),
    **dict.fromkeys(files.TYPES, ByOwnPickling(reducer=files.reduce_closed)),
    contextvars.ContextVar: ContextVariables(),
    memoryview: refusal("a copy would be no view"),
    itertools.cycle: ByOwnPickling(reducer=_reduce_cycle),
    itertools.count: ByOwnPickling(reducer=_reduce_count),
    typing.ForwardRef: Adapter(Kind.CONSTANT, _reduce_forward_reference),
    getattr(typing, "TypeAliasType", None): Adapter(Kind.CONSTANT, _reduce_alias),
    getattr(builtins, "sentinel", None): Adapter(Kind.CONSTANT, _reduce_sentinel),
    getattr(builtins, "frozendict", None): HOLDER,
    getattr(types, "LazyImportType", None): Adapter(Kind.CONSTANT, _reduce_lazy_import),
    weakref.ref: _WeakReferences(reducer=_reduce_weakref),
    weakref.WeakKeyDictionary: ByOwnPickling(reducer=_reduce_weak_dict),
    weakref.WeakValueDictionary: ByOwnPickling(reducer=_reduce_weak_dict),
    typing.NewType: Adapter(Kind.CONSTANT, _reduce_new_type),
}
_CONSTANT_TYPES = (
    *ATOMS,
    *(range, types.ModuleType, types.GenericAlias, types.UnionType, types.EllipsisType),
    *(types.NotImplementedType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
#: By module and class name, as in a library's file; "*" is any class. These need no more than a word.
BY_NAME: dict[str, dict[str, Adapter]] = {
    "datetime": dict.fromkeys(("date", "time", "timedelta", "timezone"), CONSTANT),
    "decimal": {"Decimal": CONSTANT, "Context": _DecimalContexts()},
    "fractions": {"Fraction": CONSTANT},
    "ipaddress": {"_IPAddressBase": CONSTANT},
    "operator": dict.fromkeys(("attrgetter", "itemgetter", "methodcaller"), CONSTANT),
    "pathlib": {"PurePath": CONSTANT},
    "tempfile": {"TemporaryDirectory": clean_up.TemporaryDirectories()},
    "uuid": {"UUID": CONSTANT},
    "zipfile": {"ZipFile": ByOwnPickling(reducer=files.reduce_archive)},
    "zoneinfo": {"ZoneInfo": CONSTANT},
    "__future__": {"_Feature": CONSTANT},
    "array": {"array": OtherData()},
    "dataclasses": dict.fromkeys(("Field", "_DataclassParams", "_MISSING_TYPE"), CONSTANT),
    "random": {"Random": RandomGenerator()},
    "re": dict.fromkeys(("Pattern", "Match"), CONSTANT),
    "IPython": {"InteractiveShell": ByOwnPickling(reducer=lambda shell: (rebuild_shell, ()))},
    "polars": dict.fromkeys(("DataFrame", "Series"), OtherData()),
    "pyarrow": dict.fromkeys(("Table", "Array", "ChunkedArray", "RecordBatch"), OtherData()),
    "scipy": dict.fromkeys(("spmatrix", "sparray"), OtherData()),
    "xarray": dict.fromkeys(("DataArray", "Dataset"), OtherData()),
}


def adapter_for(cls: type) -> Adapter | None:
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    may_have_state = cls.__module__ == "__main__" and cls.__dictoffset__
    if issubclass(cls, enum.Enum):
        return _MEMBERS
    if issubclass(cls, tuple(ATOMS)) and owned.slots_of(cls) and cls.__reduce__ is not object.__reduce__:
        return WithAttributes(Kind.CONSTANT)  # such as a parser's token, which is a text with a position
    constant = issubclass(cls, _CONSTANT_TYPES) and not may_have_state
    return CONSTANT if constant or cls.__module__ == "typing" else None
