"""Finds the submodules, classes and functions of an extension module that their own names do not lead to.

Bindings to Rust and C++ often make those. A copy of one would lack its compiled code.
"""

from __future__ import annotations

import sys
import types
from importlib.machinery import ExtensionFileLoader
from typing import Any

from nbexec.serialization import owned

_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)


def _is_unnamed_module(value: Any) -> bool:
    return type(value) is types.ModuleType and sys.modules.get(value.__name__) is not value


def _may_be_one(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return value.__module__ is not None and value.__module__ not in sys.modules
    if isinstance(value, type):
        methods = (each for each in vars(value).values() if type(each) in _COMPILED_METHODS)
        return any(
            getattr(each, "__objclass__", getattr(each, "__self__", None)) is value for each in methods
        )
    return _is_unnamed_module(value)


def address_of(value: Any) -> owned.Address | None:
    if not _may_be_one(value):
        return None
    homes: list[tuple[owned.Address, Any]] = [
        ((name, ()), module)
        for name, module in sorted(sys.modules.items())
        if type(module) is types.ModuleType and type(vars(module).get("__loader__")) is ExtensionFileLoader
    ]
    for (name, path), home in homes:
        for key, member in list(vars(home).items()):
            if member is value:
                return name, (*path, key)
            if len(path) < 3 and _is_unnamed_module(member):
                homes.append(((name, (*path, key)), member))
    return None
