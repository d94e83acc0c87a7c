"""Functions that cannot be imported, and so travel by value."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import marshal
import re
import sys
import types
import weakref
from typing import Any

import cloudpickle.cloudpickle as cloud
import xxhash

from nbexec.serialization import loading, owned
from nbexec.serialization.kinds import ATOMS

_PYTHON = "{}.{}".format(*sys.version_info)
_READS = {"LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")

_names: weakref.WeakKeyDictionary[types.CodeType, tuple[frozenset[str], frozenset[str]]]
_names = weakref.WeakKeyDictionary()


def global_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    if code not in _names:
        reads, writes, local = set(), set(), set()
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_NAME":
                local.add(instruction.argval)
            if instruction.opname in _READS and instruction.argval not in local:
                reads.add(instruction.argval)
            if instruction.opname in _WRITES:
                writes.add(instruction.argval)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                inner_reads, inner_writes = global_names(constant)
                reads |= inner_reads
                writes |= inner_writes
            elif isinstance(constant, str):
                reads |= _names_in_text(constant, code.co_names)
        _names[code] = (frozenset(reads), frozenset(writes))
    return _names[code]


@functools.lru_cache(maxsize=1024)
def imports_in(code: types.CodeType) -> tuple[str, ...]:
    names, module = [], ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            names.append(module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            names.append(f"{module}.{instruction.argval}")
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return (*names, *(name for constant in inner for name in imports_in(constant)))


def _names_in_text(text: str, called: tuple[str, ...]) -> set[str]:
    if "get_ipython" in called:  # a magic or a shell line
        return set(re.findall(r"[^\W\d]\w*", text))
    return set(re.findall(r"@([^\W\d]\w*)", text)) if {"query", "eval"} & {*called} else set()


def by_value(thing: Any) -> bool:
    if isinstance(thing, type) and not thing.__flags__ & (1 << 9):  # written in C
        return False
    if thing.__module__ is None:  # it was made by `exec`, and cloudpickle would search every module for it
        return True
    if type(thing) is types.FunctionType and (home := thing.__globals__.get("__name__")) != thing.__module__:
        # `functools.wraps` has given it another's name. That leads to it only if the import has put it there.
        original = owned.as_imported(thing.__module__, thing.__qualname__)
        if home == "__main__" or (original is not owned.ABSENT and original is not thing):
            return True
    return not cloud._should_pickle_by_reference(thing)


def is_defined_as(thing: Any, name: str) -> bool:
    """Tell whether it is a class or a function that the notebook has defined under this name."""
    is_definition = issubclass(type(thing), type | types.FunctionType)
    return is_definition and (thing.__module__, thing.__qualname__) == ("__main__", name)


def is_rebuilder(thing: Any) -> bool:
    """Tell whether pickling itself calls it to load a value, so that it is no sign of what a job uses."""
    is_inner = thing.__name__.startswith("_") or thing.__name__.endswith("subimport")
    return is_inner and thing.__module__ in ("copyreg", cloud.__name__)


def rebuild_attribute(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    return rebuild_code, (_PYTHON, marshal.dumps(code))


def rebuild_code(python: str, data: bytes) -> types.CodeType:
    if python != _PYTHON:  # running it would crash the interpreter
        raise TypeError(f"it holds code of Python {python}, and this is Python {_PYTHON}")
    return marshal.loads(data)


def reduce_function(
    function: Any, home: dict[str, Any] | None, values: dict[str, Any], annotations: dict[str, Any]
) -> tuple[Any, ...]:
    """Send a function by value, with `values` as its globals. `home` is None for a notebook function."""
    fields = tuple((name, getattr(function, name)) for name in _FUNCTION_FIELDS)
    fields += (("__annotations__", annotations),)
    if parameters := getattr(function, "__type_params__", ()):
        fields += (("__type_params__", parameters),)
    state = (fields, tuple(vars(function).items()), tuple(values.items()))
    return rebuild_function, (function.__code__, home, function.__closure__), state, None, None, fill_function


def rebuild_function(code: types.CodeType, home: dict[str, Any] | None, cells: Any) -> Any:
    if home is not None:
        home.setdefault("__builtins__", builtins)  # C code that imports looks for it in the caller's globals
    return types.FunctionType(code, loading.current().namespace if home is None else home, None, None, cells)


def fill_function(function: Any, state: tuple[Any, Any, Any]) -> None:
    fields, attributes, values = state
    for name, value in fields:
        setattr(function, name, value)
    vars(function).update(attributes)
    loader = loading.current()
    if function.__globals__ is loader.namespace:
        loader.offer(dict(values))
    else:
        function.__globals__.update(values)


def cell_contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    # An object in its own right, so that closures which share a variable still do.
    return rebuild_cell, (), cell_contents(cell), None, None, fill_cell


def rebuild_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    elif cell_contents(cell):
        del cell.cell_contents


def reduce_lru_cache(wrapper: Any) -> tuple[Any, ...] | None:
    original = owned.as_imported(wrapper.__module__, getattr(wrapper, "__qualname__", ""))
    is_added = original is not owned.ABSENT and original is not wrapper
    if not is_added and (not by_value(wrapper.__wrapped__) or cloud._lookup_module_and_qualname(wrapper)):
        return None
    return rebuild_lru_cache, (wrapper.__wrapped__, *wrapper.cache_parameters().values())


def rebuild_lru_cache(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def reduce_cached_property(descriptor: Any) -> tuple[Any, ...]:
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


def code_digest(code: types.CodeType) -> str:
    parts = (code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_argcount)
    more = (code.co_kwonlyargcount, code.co_flags & 0x3AF, getattr(code, "co_exceptiontable", b""))
    return xxhash.xxh3_64_hexdigest(ascii((parts, more, sketch(code.co_consts))).encode())


def sketch(value: Any, depth: int = 6) -> Any:
    if type(value) in ATOMS:
        return value
    if isinstance(value, types.CodeType):
        return code_digest(value)
    if not depth:
        return None
    if isinstance(value, types.FunctionType):
        value = (value.__code__, value.__defaults__, getattr(value, "__wrapped__", None))
    elif isinstance(value, property):
        value = (value.fget, value.fset)
    elif isinstance(value, classmethod | staticmethod):
        value = (value.__func__,)
    elif isinstance(value, enum.Enum):
        value = (value._value_,)
    elif type(value) is frozenset:
        return sorted(ascii(sketch(item, depth - 1)) for item in value)
    return [sketch(item, depth - 1) for item in value] if type(value) is tuple else type(value).__name__
