"""Finds the constants of a user's module that depend on the machine, and so must be each job's own.

`DEVICE = "cuda" if cuda.is_available() else "cpu"` is one. Each name in a statement is followed through the
module's imports, here to `torch.cuda.is_available`. So the names of the user's own things decide nothing.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbexec.serialization.adapters import library_file
from nbexec.serialization.owned import package_of

_STANDARD = (
    r"os\.(environb?|getenvb?|getpid|getlogin|uname|(process_)?cpu_count|sched_getaffinity)"
    r"|os\.path\.expand(user|vars)|pathlib\.\w+\.(home|expanduser)|sys\.(executable|platform)|platform"
    r"|socket\.get(hostname|fqdn)|multiprocessing\.cpu_count|shutil\.which|tempfile\.gettempdir|getpass\.getuser"
    r"|psutil|builtins\.(id|hash|open\.fileno)"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Statement(NamedTuple):
    sets: set[str]  # the module's names, and methods with a dot in front
    uses: set[str]  # the same, and full names from other modules


def names_in(module: str, source_of: Callable[[str], bytes], above: tuple[str, ...] = ()) -> set[str]:
    """Return the module's names that a statement sets which asks the machine, or uses such a name."""
    package = getattr(sys.modules.get(module), "__package__", "") or ""
    statements, starred = _statements(source_of(module), package)
    used = {name for each in statements for name in each.uses}
    homes = {name.rsplit(".", depth)[0] for name in used for depth in range(1, name.count(".") + 1)}
    imported = (name for name in used if name.find(".") > 0 and not source_of(package_of(name)))
    asking = set(filter(_asks_the_machine, imported))
    for other in {*homes, *starred} - {module, *above}:
        if source_of(other):
            theirs = names_in(other, source_of, (*above, module))
            asking |= {name for name in theirs if name[0] == "." or other in starred}
            asking |= {name for name in used if name.removeprefix(f"{other}.").partition(".")[0] in theirs}
    size = -1
    while size != len(asking):
        size = len(asking)
        for each in statements:
            if not asking.isdisjoint(each.uses):
                asking |= each.sets
    return asking


def _asks_the_machine(dotted: str) -> bool:
    pattern = getattr(library_file(package_of(dotted)), "OF_THE_MACHINE", _STANDARD)
    return bool(re.match(rf"({pattern})(\.|$)", dotted))


@functools.lru_cache(maxsize=256)
def _statements(source: bytes, package: str) -> tuple[list[_Statement], list[str]]:
    """Return a module's statements, with each method as one of its own, and what it imports `*` from."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return [], []
    imports = [*_imports(tree, package)]
    full_names = dict(imports)
    own = {name for statement in tree.body for name in _set_by(statement)}
    full_names |= {name: f"builtins.{name}" for name in {"id", "hash", "open"} - own - full_names.keys()}
    found = [_Statement({name}, {full}) for name, full in imports if name != "*"]
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef):
            methods = [e for e in statement.body if isinstance(e, _DEFINITIONS) and e.name[:2] != "__"]
            found += [_Statement({f".{each.name}"}, {*_uses(each, full_names)}) for each in methods]
            statement.body = [each for each in statement.body if each not in methods]
        found.append(_Statement({*_set_by(statement)}, {*_uses(statement, full_names)}))
    return found, [full.removesuffix(".*") for name, full in imports if name == "*"]


def _imports(tree: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the full name of what it gets."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                yield (each.asname, each.name) if each.asname else (package_of(each.name),) * 2
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package and package.split(".")):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((each.asname or each.name, f"{home}.{each.name}") for each in node.names)


def _set_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (*_DEFINITIONS, ast.ClassDef)):
        yield node.name
        yield from (name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names)
        return
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)  # it may change its receiver
    if is_call or isinstance(getattr(node, "ctx", None), ast.Store):
        yield from filter(None, _path(node.value.func if is_call else node)[:1])  # type: ignore[attr-defined]
    for child in ast.iter_child_nodes(node):
        yield from _set_by(child)


def _uses(statement: ast.AST, full_names: dict[str, str]) -> Iterator[str]:
    nodes = list(ast.walk(statement))
    local = {each.arg for each in nodes if isinstance(each, ast.arg)}
    if isinstance(statement, (*_DEFINITIONS, ast.ClassDef)):
        local |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        local -= {*_set_by(statement)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            first, *rest = _path(node)
            yield from (f".{name}" for name in rest[-1:])
            if first and first not in local:
                yield ".".join([full_names[first], *rest]) if first in full_names else first


def _path(node: ast.AST) -> list[str]:
    """Return the names in `a.b("c").d`, or in `(a() / "c").d`. The first is empty if there is none."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name):
            return [*_path(owner), name]
        case ast.Call(inner) | ast.Subscript(inner) | ast.BinOp(inner):
            return _path(inner)
    return [""]
