"""The user's own modules, frozen at submit as this process imported them."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import marshal
import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from nbexec.store import Blobs, digest
from nbexec.transport.surroundings.startup import nbexec_frozen

Version = bytes | tuple[bytes]  # source, or marshalled code when the source is gone

_NEVER = {"nbexec", "nbexec_frozen", "__main__", "__mp_main__", "sitecustomize", "usercustomize"}
_ASSIGNMENT = re.compile(r"^([A-Za-z]\w*) *(?::[^=\n]+)?=(?!=) *(.*(?:\n[ \t)\]}].*|\n(?=\n[ \t]))*)", re.M)
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_LARGEST_CONSTANT = 100_000  # items


@functools.cache
def installed(folder: str) -> bool:
    """Whether a folder belongs to the interpreter or to an installer, not to the user's project."""
    if {"site-packages", "dist-packages"} & set(folder.split(os.sep)) or folder.endswith(".egg"):
        return True
    library = sysconfig.get_path("stdlib")
    real = os.path.realpath(folder) + os.sep
    return real.startswith(os.path.realpath(library) + os.sep) or bool(re.search(r"python\d+\.zip$", folder))


@functools.cache
def installed_beside(folder: str) -> frozenset[str]:
    """The top-level names that `pip install --target` put in a folder."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                with contextlib.suppress(OSError, ValueError), open(f"{folder}/{entry}/RECORD") as record:
                    names.update(re.split(r"[/.,]", line, maxsplit=1)[0] for line in record)
    return frozenset(names)


def attributes(module: Any) -> dict[str, Any]:
    """A module's namespace, without waking a lazy one."""
    try:
        return object.__getattribute__(module, "__dict__")
    except (AttributeError, TypeError):
        return {}


def is_local(name: str, module: Any) -> bool:
    top = name.partition(".")[0]
    names = attributes(module)
    if top in _NEVER or getattr(names.get("__spec__"), "name", None) != name:
        return False
    file = names.get("__file__")
    if file is None:
        try:
            folders = list(names.get("__path__", ()))
        except Exception:
            return False
        return bool(folders) and not any(installed(folder) or "__editable__" in folder for folder in folders)
    if not isinstance(file, str) or not file.endswith(".py") or installed(os.path.dirname(file)):
        return False
    root = file.rsplit(os.sep, name.count(".") + 1 + ("__path__" in names))[0]
    return top not in installed_beside(root)


@functools.cache
def _process_start() -> float:
    import psutil

    return psutil.Process().create_time() - 2  # it is known only to about a second


@dataclass
class _Module:
    spec: Any  # a reload makes a new one
    path: str
    stamp: tuple[int, ...] | None
    on_disk: bytes | None
    imported: Version | None  # None if it cannot be read at all
    settled: bool = False
    warning: str = ""
    told: bool = False  # of a harmless edit, which is mentioned once
    constants: dict[str, Any] = field(default_factory=dict)


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size, stat.st_ino


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _look(name: str, names: dict[str, Any], before: _Module | None) -> _Module:
    """Find the version of a module that this process runs, which the file may no longer hold."""
    spec = names["__spec__"]
    if before and before.spec is not spec:
        before = None
    path = before.path if before else os.path.abspath(names["__file__"])
    stamp = _stamp(path)
    # A warning is checked again: autoreload may have patched the functions since.
    if before and before.stamp == stamp and not before.warning:
        return before
    source = read(path)
    found = _Module(spec, path, stamp, source, source)
    loader = getattr(spec, "loader", None)
    if hasattr(loader, "nbexec_frozen"):  # this process is itself a job
        found.imported = loader.nbexec_frozen  # type: ignore[union-attr]
    elif stamp and stamp[0] / 1e9 < _process_start():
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
        found.constants = before.constants
    else:
        found.constants = _constants(found.imported if isinstance(found.imported, bytes) else source or b"")
    return found


def _code_of(version: Version, path: str) -> CodeType | None:
    try:
        if isinstance(version, tuple):
            return marshal.loads(version[0])
        return compile(version, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, EOFError, TypeError):
        return None


def _cached_code(names: dict[str, Any], source: bytes | None, path: str) -> Version | None:
    """The bytecode that the import left behind, if the source no longer compiles to it."""
    cached = getattr(names["__spec__"], "cached", None) or ""
    data = read(cached)
    if not data or data[:4] != importlib.util.MAGIC_NUMBER:
        return None
    if source is None:
        return (data[16:],)
    stale = sys.dont_write_bytecode or not os.access(os.path.dirname(cached), os.W_OK)
    return None if stale or _code_of((data[16:],), path) == _code_of(source, path) else (data[16:],)


def _shape(code: CodeType) -> tuple[Any, ...]:
    """What a function does, whatever line it stands on."""
    constants = tuple(_shape(c) if isinstance(c, CodeType) else _comparable(c) for c in code.co_consts)
    return code.co_name, code.co_code, code.co_names, code.co_varnames, constants


def _comparable(constant: Any) -> Any:
    return constant if isinstance(constant, frozenset) else repr(constant)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fits(version: Version, names: dict[str, Any], path: str) -> bool:
    """Whether this version defines each function and method that the live module has from its file."""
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


def _constants(source: bytes) -> dict[str, Any]:
    """Public names that the module's top level sets to one literal: what `config.LR = 0.1` overrides."""
    text = source.decode(errors="replace").replace("\r\n", "\n")
    constants = {}
    for name, literal in _ASSIGNMENT.findall(text):
        try:
            value = ast.literal_eval(literal)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            continue
        stores = re.findall(
            rf"^[ \t]*(?:(?:else|try|except.*|if.*): *)?{name} *(?::[^=\n]+)?\S?=(?!=)", text, re.M
        )
        if len(stores) == 1 or re.search(rf"^[ \t]+global .*\b{name}\b", text, re.M):
            constants[name] = value
    return constants


def _plain(value: Any) -> bool:
    pending = [value]
    for _ in range(_LARGEST_CONSTANT):
        if not pending:
            return True
        item = pending.pop()
        if type(item) is dict:
            pending += [*item, *item.values()]
        elif type(item) in (list, tuple, set, frozenset):
            pending += item
        elif type(item) not in _SCALARS:
            return False
    return False


class Freezer:
    """Remembers what it has read, so that an unchanged module costs one stat."""

    def __init__(self) -> None:
        self._seen: dict[str, _Module] = {}
        self._content: dict[str, Any] | None = None
        self._archive = b""
        self.fingerprint = ""
        self.warnings: list[str] = []

    def note(self, local: Mapping[str, Any]) -> None:
        """Read the modules that are new, before anyone edits them."""
        for name, module in local.items():
            names = attributes(module)
            known = self._seen.get(name)
            if names.get("__file__") and (known is None or known.spec is not names["__spec__"]):
                self._seen[name] = _look(name, names, None)

    def sources(self, local: Mapping[str, Any]) -> Iterator[tuple[bytes, str]]:
        """The source of each imported module, with the package that its relative imports start from."""
        for name in local:
            if (known := self._seen.get(name)) and isinstance(known.imported, bytes):
                yield known.imported, getattr(known.spec, "parent", "")

    def freeze(self, local: Mapping[str, Any], more: Mapping[str, bytes]) -> bytes:
        """The archive of the imported modules and of `more` files; empty if there are none."""
        content: dict[str, Any] = {"files": dict(more), "modules": {}, "imported": {}, "settled": []}
        self.warnings = []
        for name, module in local.items():
            names = attributes(module)
            package = [os.path.abspath(p) for p in names["__path__"]] if "__path__" in names else None
            if not names.get("__file__"):
                content["modules"][name] = (None, package)
                continue
            found = self._seen[name] = _look(name, names, self._seen.get(name))
            if found.imported is None:
                continue  # from a zip file, say
            content["modules"][name] = (found.path, package)
            if found.on_disk is not None:
                content["files"][found.path] = found.on_disk
            if found.imported != found.on_disk:
                content["imported"][name] = found.imported
            if found.settled:
                content["settled"].append(found.path)
            if found.warning and not found.told:
                self.warnings.append(found.warning)
                found.told = found.imported != found.on_disk
        content["values"] = self._changed_constants(local)
        if content != self._content:
            self._archive = pickle.dumps(content, protocol=4) if content["modules"] or more else b""
            self._content = pickle.loads(self._archive) if self._archive else content
            self.fingerprint = _fingerprint(content) if self._archive else ""
        return self._archive

    def _changed_constants(self, local: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        changed: dict[str, dict[str, Any]] = {}
        for name in local.keys() & self._seen.keys():
            names = attributes(local[name])
            for key, value in list(names.items()):
                if type(value) is FunctionType and value.__module__ == "__main__":
                    self.warnings.append(
                        f"{name}.{key} was patched in this kernel, but the job imports {name} afresh. "
                        "Patch it in the submitted code."
                    )
            for key, literal in self._seen[name].constants.items():
                live = names.get(key, literal)
                if _plain(live):
                    if type(live) is not type(literal) or live != literal:
                        changed.setdefault(name, {})[key] = live
                elif type(live) is not type(literal) and literal is not None:
                    self.warnings.append(
                        f"{name}.{key} was changed in this kernel, but the job imports {name} afresh and "
                        f"sees {literal!r:.40}. Set it in the submitted code."
                    )
        # A module that took the constant with `from config import LR` keeps the value that it took.
        latest = {key: value for values in changed.values() for key, value in values.items()}
        for name, module in local.items() if latest else ():
            names = attributes(module)
            for key in latest.keys() & names.keys():
                if names[key] is not latest[key] and _plain(names[key]):
                    changed.setdefault(name, {})[key] = names[key]
        return changed


def _fingerprint(content: dict[str, Any]) -> str:
    """By content alone, so that it is the same in another kernel and another folder."""
    named = {path for path, _ in content["modules"].values()}
    parts = sorted(digest(source) for path, source in content["files"].items() if path not in named)
    for name, (path, _) in sorted(content["modules"].items()):
        version = content["imported"].get(name, content["files"].get(path, b""))
        values = sorted(content["values"].get(name, {}).items())
        parts.append(f"{name} {digest(version if isinstance(version, bytes) else version[0])} {values!r}")
    return digest("\n".join(parts).encode(errors="replace"))


def thaw(archive: str | None, blobs: Blobs) -> None:
    """In the job: import the frozen modules from now on, here and in Python subprocesses."""
    startup = os.path.dirname(nbexec_frozen.__file__)
    if os.environ.pop(nbexec_frozen.VARIABLE, None):  # from the job that submitted this one
        others = [p for p in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if p and p != startup]
        if others:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not hasattr(finder, "nbexec_finder")]
    if archive is None:
        return
    finder = nbexec_frozen.Finder(blobs.read(archive), in_job=True)
    finder.install()
    for name in finder.names:
        sys.modules.pop(name, None)
    os.environ[nbexec_frozen.VARIABLE] = blobs.path(archive)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
