"""Gives a job the constants that the user's modules computed in the kernel, such as a run's name or a folder.

The job imports the module again, and then takes the kernel's values. The exception is a value that comes from
a statement which asks the machine, as `DEVICE = "cuda" if cuda.is_available() else "cpu"` does.
"""

from __future__ import annotations

import ast
import functools
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbexec.job_context.state import baseline
from nbexec.serialization import owned
from nbexec.serialization.owned import ABSENT, Place, Root, Step

_HOMES = ("pathlib", "datetime", "uuid", "decimal", "fractions")
_OF_THE_MACHINE = re.compile(
    "cuda|mps|xpu|accelerator|(local_)?devices|(local_)?device_count|default_backend|list_physical_devices"
    "|getpid|cpu_count|sched_getaffinity|virtual_memory|gethostname|getfqdn|uname|platform|executable|which"
    "|environ|getenv|expandvars|home|expanduser|gettempdir|getuser|getlogin|fileno|id|hash"
)
#: A path in the module, and the step to one value in it. With no step, the value is all of its items.
Constant = tuple[tuple[Step, ...], Step | None, Any]

_as_imported: weakref.WeakKeyDictionary[Root, list[Constant]] = weakref.WeakKeyDictionary()
_packed: weakref.WeakKeyDictionary[Root, bytes] = weakref.WeakKeyDictionary()
#: In a job, by module: gives what `pack` made in the kernel.
received: dict[str, Callable[[], bytes]] = {}


def _is_constant(value: Any) -> bool:
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return all(map(_is_constant, value))
    return any(cls is each for each in owned.ATOMS) or baseline.package_of(cls.__module__) in _HOMES


def _constants_of(place: Place) -> Iterator[tuple[Step | None, Any]]:
    attributes, items = place.baseline
    for name, value in (attributes or {}).items():
        if (
            type(name) is str
            and (not name[:2] == name[-2:] == "__" or name == "__defaults__")
            and _is_constant(value)
        ):
            yield name, value
    if items is None or isinstance(place.value, tuple):
        return
    if _is_constant(tuple(items if type(items) is list else (*items, *items.values()))):
        yield None, items.copy()
    elif type(items) is dict:
        yield from (((key,), each) for key, each in items.items() if _is_constant((key, each)))


def note_at_import(root: Root) -> None:
    """Note a module's constants, which in a job become the kernel's. Call it just as the import ends."""
    if read := received.pop(root.name, None):
        _write_constants(root, pickle.loads(read()))
    _as_imported[root] = [(each.path, *found) for each in root.places for found in _constants_of(each)]


def differ(root: Root, packed: bytes) -> bool:
    """Tell whether the kernel's import of a module gave other constants than the one here."""
    own = {(path, step): value for path, step, value in _as_imported.get(root, ())}
    return any(own.get((path, step), ABSENT) != value for path, step, value in pickle.loads(packed))


def _write_constants(root: Root, constants: list[Constant]) -> None:
    from nbexec.job_context.state import differences, writing

    places = {place.path: place for place in root.places}
    for path, step, value in constants:
        if (place := places.get(path)) is None or place.is_leaf:
            continue
        if step is None and type(place.baseline[1]) is type(value) and place.baseline[1] != value:
            items = value.items() if isinstance(place.value, dict) else value
            writing.write(place.value, differences.ITEMS, None, tuple(items))
            place.baseline = owned.contents_of(place.value)
        elif step is not None and _differs(owned.entry(place.baseline, step), value):
            writing.write(place.value, differences.SET, step, value)
            baseline.absorb(place, step, value)


def _differs(own: Any, value: Any) -> bool:
    return own is ABSENT or (_is_constant(own) and (type(own) is not type(value) or own != value))


def pack(root: Root, source_of: Callable[[str], bytes]) -> bytes:
    if root not in _packed:
        asking = of_the_machine(root.name, source_of)
        kept = [each for each in _as_imported.get(root, ()) if (*each[0], each[1])[0] not in asking]
        _packed[root] = pickle.dumps(kept, 5) if kept else b""
    return _packed[root]


def of_the_machine(module: str, source_of: Callable[[str], bytes], above: tuple[str, ...] = ()) -> set[str]:
    """Return the module's names that a statement sets which asks the machine, or uses such a name."""
    statements, imported = _statements(source_of(module), getattr(sys.modules.get(module), "__package__", ""))
    asking: set[str] = set()
    for other in imported:
        if other not in (module, *above) and source_of(other):
            asking |= of_the_machine(other, source_of, (*above, module))
    size = -1
    while size != len(asking):
        size = len(asking)
        for names, words in statements:
            if not asking.isdisjoint(words) or any(map(_OF_THE_MACHINE.fullmatch, words)):
                asking |= names
    return asking


@functools.lru_cache(maxsize=256)
def _statements(source: bytes, package: str | None) -> tuple[list[tuple[set[str], set[str]]], set[str]]:
    """Return what each statement sets and the words in it, and the modules that it may import."""
    from nbexec.job_context.modules.unimported import imports_in

    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        body = []
    dotted = imports_in(source, package or "")
    imported = {name.rsplit(".", depth)[0] for name in dotted for depth in (0, 1)}
    return [(set(_set_by(each)), set(_words(each))) for each in body], imported


def _set_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
        yield from (name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names)
        return
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)  # it may change its receiver
    if is_call or isinstance(getattr(node, "ctx", None), ast.Store):
        target: Any = node.value.func if is_call else node  # type: ignore[attr-defined]
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        yield getattr(target, "id", "")
    for child in ast.iter_child_nodes(node):
        yield from _set_by(child)


def _words(statement: ast.AST) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.id if isinstance(node, ast.Name) else node.attr


def environment_at_import(root: Root, now: dict[Any, Any]) -> dict[str, tuple[str | None, str | None]]:
    """Return each variable that has changed since the module was imported, as it was and as it is."""
    changed = {key for key, _ in root.environment.items() ^ now.items()}
    return {
        os.fsdecode(key): (_text(root.environment.get(key)), _text(now.get(key))) for key in sorted(changed)
    }


def _text(value: Any) -> str | None:
    return None if value is None else os.fsdecode(value)
