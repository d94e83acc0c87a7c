"""Which version of a module this process runs. The file may have been edited since its import."""

from __future__ import annotations

import dis
import functools
import importlib.machinery
import importlib.util
import marshal
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from nbexec.system import file_versions

Version = bytes | tuple[bytes]  # source, or marshalled code when the source is gone


@functools.cache
def _process_start() -> float:
    import psutil

    return psutil.Process().create_time() - 2  # it is known only to about a second


@dataclass
class Imported:
    spec: Any  # a reload makes a new one
    path: str
    stamp: file_versions.Version | None
    on_disk: bytes | None
    imported: Version | None  # None if it cannot be read at all
    settled: bool = False
    warning: str = ""
    told: bool = False  # of a harmless edit, which is mentioned once


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def look(name: str, names: dict[str, Any], before: Imported | None) -> Imported:
    spec = names["__spec__"]
    if before and before.spec is not spec:
        before = None
    path = before.path if before else os.path.abspath(names["__file__"])
    stamp = file_versions.look(path)
    # A warning is checked again: autoreload may have patched the functions since.
    if before and before.stamp == stamp and not before.warning:
        return before
    source = read(path)
    found = Imported(spec, path, stamp, source, source)
    loader = getattr(spec, "loader", None)
    if hasattr(loader, "nbexec_frozen"):  # this process is itself a job
        found.imported = loader.nbexec_frozen  # type: ignore[union-attr]
    elif stamp and stamp.ctime / 1e9 < _process_start():
        found.settled = True
    elif type(loader) is importlib.machinery.SourceFileLoader:
        older = before.imported if before else _cached_code(names, source, path)
        versions = [version for version in dict.fromkeys((older, source)) if version is not None]
        fitting = next((v for v in versions if _fits(v, names, path)), None)
        edited = f"{path} has changed since this kernel imported it."
        reload = f"To use the new code, run importlib.reload({name})."
        if fitting is None and source is not None:
            found.warning = f"{edited} The job runs the new code, while plain cells run the old. {reload}"
        elif fitting != source:
            found.imported = fitting
            if source is not None:
                found.warning = f"{edited} The job runs the old code, as a plain cell would. {reload}"
    if before and before.imported == found.imported:
        found.told = before.told and before.stamp == stamp
    return found


def _code_of(version: Version, path: str) -> CodeType | None:
    try:
        if isinstance(version, tuple):
            return marshal.loads(version[0])
        return compile(version, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, EOFError, TypeError):
        return None


def _cached_code(names: dict[str, Any], source: bytes | None, path: str) -> Version | None:
    """Return the bytecode that the import left behind, if the source no longer compiles to it."""
    cached = getattr(names["__spec__"], "cached", None) or ""
    data = read(cached)
    if not data or data[:4] != importlib.util.MAGIC_NUMBER:
        return None
    if source is None:
        return (data[16:],)
    stale = sys.dont_write_bytecode or not os.access(os.path.dirname(cached), os.W_OK)
    return None if stale or _code_of((data[16:],), path) == _code_of(source, path) else (data[16:],)


def _shape(code: CodeType) -> tuple[Any, ...]:
    constants = tuple(_shape(c) if isinstance(c, CodeType) else _comparable(c) for c in code.co_consts)
    # Autoreload compiles a function alone, and a call of an imported module's function then differs in form.
    steps = (each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG"))
    plain = tuple(
        (each.opname.replace("METHOD", "ATTR").replace("FUNCTION", "ATTR"), _argument(each)) for each in steps
    )
    return code.co_name, plain, code.co_varnames, constants


def _argument(step: dis.Instruction) -> Any:
    if step.opcode in (*dis.hasjrel, *dis.hasjabs):
        return None
    return step.argval if step.opcode in dis.hasname else step.arg


def _comparable(constant: Any) -> Any:
    return constant if isinstance(constant, frozenset) else repr(constant)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fits(version: Version, names: dict[str, Any], path: str) -> bool:
    """Tell whether this version defines each function that the live module has from its file."""
    code = _code_of(version, path)
    if code is None:
        return False
    shapes = {_shape(inner) for inner in _nested(code)}
    defined = {inner.co_name for inner in _nested(code)}
    members = list(names.values())
    members += [m for v in members if issubclass(type(v), type) for m in vars(v).values()]
    for member in members:
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        if type(member) is FunctionType and member.__code__.co_filename == names["__file__"]:
            live = member.__code__
            # A reload leaves behind the functions that the new version dropped.
            if live.co_name in defined and _shape(live) not in shapes:
                return False
    return True
