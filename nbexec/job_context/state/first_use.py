"""Tells a library's settings from what it sets up or caches on first use, by how its own code writes to them.

Each process has to do its own set-up, so a flag that says it is done must not travel. Only the functions that
name a changed variable are read, as bytecode.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_STORES = ("STORE_GLOBAL", "STORE_ATTR")
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_CONST", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING = ("EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN", "PUSH_NULL", "TO_BOOL", "UNARY_NOT")
_SETTER = re.compile(
    r"_?(set|use|enable|disable|config(ure)?|register|add|bind|define|update|push|activate|install)(_|[A-Z]|$)"
    r"|__set(item|attr)__"
)
_COMPUTED, _ARGUMENT = object(), object()


class _Write(NamedTuple):
    code: types.CodeType
    value: Any  # a constant, or one of the two above
    guarded: bool  # the function first looks whether it is set


@functools.cache
def _functions(module: str) -> tuple[types.CodeType, ...]:
    try:
        found = [sys.modules[module].__spec__.loader.get_code(module)]  # type: ignore[union-attr]
        for code in found:
            found += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    except Exception:  # it is compiled, or was made by hand
        return ()
    return tuple(code for code in found[1:] if code.co_flags & 1)  # not the bodies of classes


def forget() -> None:
    """Forget all that was read, since a module has been reloaded."""
    for each in (_functions, _writes, is_cache, has_adder):
        each.cache_clear()


@functools.lru_cache(maxsize=512)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _PADDING]


def _arguments(code: types.CodeType) -> set[str]:
    count = code.co_argcount + code.co_kwonlyargcount
    return {*code.co_varnames[:count], *code.co_freevars} - {"self", "cls"}


def _loaded(code: types.CodeType, step: dis.Instruction) -> Any:
    if step.opname in _CONSTANTS:
        return step.argval
    name = step.argval[0] if type(step.argval) is tuple and step.argval else step.argval
    is_local = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return _ARGUMENT if is_local and name in _arguments(code) else _COMPUTED


def _looks_first(code: types.CodeType, before: list[dis.Instruction], name: str) -> bool:
    for at, step in enumerate(before):
        if step.opname in _LOADS and step.argval == name:
            if not {"AttributeError", "NameError"}.isdisjoint(code.co_names):
                return True
            following = [each.opname for each in before[at + 1 : at + 5]]
            for position, opname in enumerate(following):
                if "JUMP" in opname:
                    return True
                compared = opname == "COMPARE_OP" and position and following[position - 1] in _CONSTANTS
                if not compared and not opname.startswith((*_CONSTANTS, "IS_OP", "LOAD_GLOBAL", "CALL")):
                    break
    return False


@functools.lru_cache(maxsize=4096)
def _writes(modules: tuple[str, ...], name: str) -> list[_Write]:
    found = []
    for code in (code for module in modules for code in _functions(module) if name in code.co_names):
        steps = _steps(code)
        for at, step in enumerate(steps):
            if step.opname in _STORES and step.argval == name and code.co_name != "__init__":
                fused = type(steps[at - 1].argval) is tuple  # one instruction loads the value and its owner
                value = _loaded(code, steps[at - 1 - (step.opname == "STORE_ATTR" and not fused)])
                found.append(_Write(code, value, _looks_first(code, steps[:at], name)))
    return found


def _returns_a_result(code: types.CodeType) -> bool:
    steps = _steps(code)
    returned = (steps[at - 1] for at, step in enumerate(steps) if step.opname == "RETURN_VALUE")
    return any(_loaded(code, step) is _COMPUTED for step in returned)


def _is_for_users(code: types.CodeType, modules: Iterable[str]) -> bool:
    """Tell whether only users call it, as with `enable()`, which looks first only to do nothing twice."""
    called = any(code.co_name in other.co_names for module in modules for other in _functions(module))
    return code.co_name[:1] not in "_<" and not called and not _returns_a_result(code)


def _possible(modules: tuple[str, ...], name: str, value: Any) -> Iterator[_Write]:
    for write in _writes(modules, name):
        equal = type(write.value) is type(value) and write.value == value
        if equal or write.value is _COMPUTED or write.value is _ARGUMENT:
            yield write


def is_set_on_first_use(modules: tuple[str, ...], name: str, value: Any) -> bool:
    """Tell whether all the code that could have stored this value first looks if one is there."""
    writes = list(_possible(modules, name, value))
    return bool(writes) and all(
        write.guarded and write.value is not _ARGUMENT and not _is_for_users(write.code, modules)
        for write in writes
    )


def has_writer(modules: tuple[str, ...], name: str) -> bool:
    return bool(_writes(modules, name))


def has_setter(modules: tuple[str, ...], name: str) -> bool:
    writes = _writes(modules, name)
    return any(write.value is _ARGUMENT or _SETTER.match(write.code.co_name) for write in writes)


@functools.lru_cache(maxsize=4096)
def has_adder(modules: tuple[str, ...], name: str) -> bool:
    """Tell whether a function with a name such as `register` uses this container, or one hands it out."""
    codes = (code for module in modules for code in _functions(module) if name in code.co_names)
    return any(_SETTER.match(c.co_name) or (c.co_name[:4] == "get_" and c.co_names == (name,)) for c in codes)


def is_told(modules: tuple[str, ...], name: str) -> bool:
    """Tell whether a function that users may call stores it, and so may act on their word."""
    return any(
        write.code.co_name[:1] != "_" or write.code.co_name[-2:] == "__" for write in _writes(modules, name)
    )


def set_together(modules: tuple[str, ...], name: str) -> set[str]:
    """Return the names that are stored by the functions which store this one."""
    codes = {write.code for write in _writes(modules, name)}
    return {step.argval for code in codes for step in _steps(code) if step.opname in _STORES}


@functools.lru_cache(maxsize=4096)
def is_cache(modules: tuple[str, ...], name: str) -> bool:
    """Tell whether a function looks into this container, adds to it, and returns what it has worked out."""
    for code in (code for module in modules for code in _functions(module) if name in code.co_names):
        steps = _steps(code)
        uses = [at for at, step in enumerate(steps) if step.opname in _LOADS and step.argval == name]
        stores = any(step.opname == "STORE_SUBSCR" for step in steps)
        adds = "setdefault" in code.co_names or (stores and len(uses) > 1)
        if adds and _returns_a_result(code):
            return True
    return False
