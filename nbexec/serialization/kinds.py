"""Sorts types by what can happen to their values. No library is imported for this."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import importlib
import sys
import types
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
NAN_HOMES = ("math", "numpy")  # their `nan` is stored as its position here, a persistent id
FAULTS = (Exception, SystemExit)  # what a value's own pickling code may raise


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # never changes, or is the same thing in every process
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    HOLDER = enum.auto()  # never changes, but holds other values: a tuple, a bound method
    CONTAINER = enum.auto()  # a list, dict or set, or one of the standard variants
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    FRAME = enum.auto()  # a pandas DataFrame or Series
    DATA = enum.auto()  # another library's array or table
    OBJECT = enum.auto()


_CONSTANT_TYPES = (
    *ATOMS,
    range,
    enum.Enum,
    types.ModuleType,
    types.CodeType,
    types.GenericAlias,
    types.UnionType,
    types.EllipsisType,
    types.NotImplementedType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_CONSTANT_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "operator", "pathlib"}
_CONSTANT_MODULES |= {"uuid", "zoneinfo", "__future__"}
_CONSTANT_NAMES = {
    "dataclasses": ("Field", "_DataclassParams", "_MISSING_TYPE"),
    "logging": ("Logger", "LoggerAdapter"),
    "numpy": ("generic", "dtype", "ufunc", "_ArrayFunctionDispatcher"),
    "pandas": ("Index", "Period", "Interval", "NAType", "ExtensionDtype", "BaseOffset"),
    "re": ("Pattern", "Match"),
    "torch": ("device", "dtype", "layout", "Size"),
}
_HOLDERS = {tuple, frozenset, slice, property, staticmethod, classmethod, types.MappingProxyType}
_HOLDERS |= {types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, type(functools.cache(len))}
_HOLDERS |= {type({}.keys()), type({}.values()), type({}.items())}
_CONTAINERS = {list, dict, set, bytearray, types.CellType}
_CONTAINERS |= {collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque}
_DATA_NAMES = {
    "array": ("array",),
    "pandas": ("ExtensionArray",),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("ObjectPairs", "Array", "ChunkedArray", "RecordBatch"),
    "scipy": ("spmatrix", "sparray"),
    "xarray": ("DataArray", "Dataset"),
}
_GENERATORS = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState"), ("torch", "Generator")}
_MOST_KNOWN = 2000
_known: dict[type, Kind] = {}


def kind_of(cls: type) -> Kind:
    try:
        return _known[cls]
    except KeyError:
        if len(_known) > _MOST_KNOWN:  # a notebook's classes come and go
            _known.clear()
        kind = _known[cls] = _classify(cls)
        return kind
    except TypeError:  # its metaclass made it unhashable
        return Kind.OBJECT


def _classify(cls: type) -> Kind:
    if issubclass(cls, type):
        return Kind.CLASS
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if cls in _CONTAINERS:
        return Kind.CONTAINER
    own = cls.__module__ == "__main__"
    if cls in _HOLDERS:
        return Kind.HOLDER
    if cls is object or issubclass(cls, enum.Enum):
        return Kind.CONSTANT
    if issubclass(cls, _CONSTANT_TYPES) and not (own and cls.__dictoffset__):
        return Kind.CONSTANT
    lineage = {(str(c.__module__).partition(".")[0], c.__name__) for c in cls.__mro__}
    if not own:
        if cls.__module__ == "typing" or any(module in _CONSTANT_MODULES for module, _ in lineage):
            return Kind.CONSTANT
        if any(name in _CONSTANT_NAMES.get(module, ()) for module, name in lineage):
            return Kind.CONSTANT
    if issubclass(cls, tuple | frozenset) and not cls.__dictoffset__:
        return Kind.HOLDER
    if ("numpy", "ndarray") in lineage:
        return Kind.ARRAY
    if ("torch", "Tensor") in lineage:
        return Kind.TENSOR
    if ("pandas", "NDFrame") in lineage:
        return Kind.FRAME
    if ("sklearn", "Bunch") in lineage:
        return Kind.CONTAINER
    if any(name in _DATA_NAMES.get(module, ()) for module, name in lineage):
        return Kind.DATA
    return Kind.OBJECT


def is_index(cls: type) -> bool:
    """A pandas index is a constant but for its name."""
    return cls.__name__.endswith("Index") and cls.__module__.startswith("pandas")


@functools.lru_cache(maxsize=_MOST_KNOWN)
def is_generator(cls: Any) -> bool:
    """Of random numbers."""
    return any((str(c.__module__).partition(".")[0], c.__name__) in _GENERATORS for c in cls.__mro__)


def is_frozen(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]


def nan_of(position: int) -> float:
    try:
        return importlib.import_module(NAN_HOMES[position]).nan
    except ImportError:
        return float("nan")


def type_name(value: Any) -> str:
    cls = type(value)
    plain = cls.__module__ in ("builtins", "__main__")
    return cls.__qualname__ if plain else f"{cls.__module__}.{cls.__qualname__}"


# State that belongs to a process. A copy would repeat random numbers, or take settings that nothing reads.
_SHARED = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
    ("os", "environ"),
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("sys", "stdin"),
    ("matplotlib", "rcParams"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "KW_ONLY"),
    ("dataclasses", "_HAS_DEFAULT_FACTORY"),
    ("dataclasses", "_EMPTY_METADATA"),
)


def shared_objects() -> dict[int, tuple[str, str]]:
    """By id: the module and attribute of each object that travels as its name."""
    found = {}
    for module, attribute in _SHARED:
        value = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if value is not None:
            found[id(value)] = (module, attribute)
    return found
