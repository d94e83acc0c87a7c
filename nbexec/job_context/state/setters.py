"""Tells who can reach a name in a library: its users through a setter, or only the library for itself.

A comparison shows that a flag went from False to True, but not whether `disable_caching()` set it or a
one-time set-up did. So the functions that store to a changed name are looked up in their module's source.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbexec.serialization import owned
from nbexec.serialization.owned import Place, Root

_WRITERS = "add append cache_clear clear discard extend insert pop remove setdefault update".split()  # noqa: SIM905
_COMPUTED = object()


class Store(NamedTuple):
    """A statement of the library's that sets a name, or changes the container of that name."""

    function: ast.AST
    is_of_items: bool
    constant: Any
    is_setter: bool  # users can have it store what they choose
    follows_others: bool  # it counts up, or works its value out from an argument
    is_filler: bool  # it stores only where it has found nothing

    def could_give(self, value: Any) -> bool:
        return self.constant is _COMPUTED or (type(self.constant) is type(value) and self.constant == value)

    @property
    def is_constant(self) -> bool:
        return self.constant is not _COMPUTED


def stores_to(place: Place, step: owned.Step | None) -> list[Store]:
    """Return those that may have set this attribute, or changed the container that has this item."""
    is_of_items = type(step) is not str
    while type(step) is not str and place.parent:
        place, step = place.parent, place.step
    found = (each for home in _homes(place) for each in _stores(home).get(step, ()))
    return [each for each in found if each.is_of_items or not is_of_items]


def set_together(place: Place, name: str) -> set[str]:
    """Return the names that are stored by the functions which store this one."""
    functions = {each.function for each in stores_to(place, name)}
    found = (item for home in _homes(place) for item in _stores(home).items())
    return {other for other, stores in found if any(each.function in functions for each in stores)}


def _homes(place: Place) -> list[Root]:
    """Return the modules whose code may write to this object's attributes."""
    if place.parent and type(place.value) is threading.local:  # which has no code of its own
        return _homes(place.parent)
    cls = place.value if issubclass(type(place.value), type) else type(place.value)
    names = {place.root.name, *(base.__module__ for base in (*cls.__mro__, type(cls)))} - {"builtins"}
    return [owned.roots[name] for name in names if name in owned.roots]


@functools.lru_cache(maxsize=256)
def _stores(root: Root) -> dict[Any, list[Store]]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[root.name]))
    except Exception:  # it is compiled, or was made by hand
        return {}
    nodes = list(ast.walk(tree))
    called = {_name(each.func) for each in nodes if isinstance(each, ast.Call)}
    found: dict[Any, list[Store]] = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name != "__init__":
            for name, store in _Function(node, is_called=node.name in called).stores():
                found.setdefault(name, []).append(store)
    return found


def _name(node: Any) -> Any:
    """Return the last name in `a.b`, also under indexes, or the text in `hasattr(a, "b")`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield child
            yield from _own_nodes(child)


class _Function:
    def __init__(self, node: ast.FunctionDef, *, is_called: bool) -> None:
        self._node = node
        self._nodes: list[Any] = list(_own_nodes(node))
        self._given = {each.arg for each in self._nodes if isinstance(each, ast.arg)} - {"self", "cls"}
        self._is_public = node.name[:1] != "_" or (node.name[-2:] == "__" and node.name != "__new__")
        returned = (each.value for each in self._nodes if isinstance(each, ast.Return) and each.value)
        self._has_result = any(not isinstance(e, ast.Constant) and not self._is_given(e) for e in returned)
        self._is_a_command = self._is_public and not is_called and not self._has_result

    def _is_given(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id in self._given

    def stores(self) -> Iterator[tuple[Any, Store]]:
        shared = {name for each in self._nodes if isinstance(each, ast.Global) for name in each.names}
        writes = list(self._writes())
        rebound = {target.id for target, _, _ in writes if isinstance(target, ast.Name)}
        for target, value, is_of_items in writes:
            if is_of_items or not isinstance(target, ast.Name) or target.id in shared:
                is_given = self._is_given(value)
                is_theirs = (is_given and _name(value) not in rebound) or self._is_a_command
                is_filler = not is_theirs and self._fills(target, is_of_items)
                is_setter = is_given or (self._is_public and not is_filler and value is not None)
                constant = value.value if isinstance(value, ast.Constant) and not is_of_items else _COMPUTED
                if isinstance(value, ast.Call) and _name(value.func) == "clear":
                    constant = owned.ABSENT  # it only removes
                follows_others = value is None or any(map(self._is_given, ast.walk(value)))
                yield (
                    _name(target),
                    Store(self._node, is_of_items, constant, is_setter, follows_others, is_filler),
                )

    def _writes(self) -> Iterator[tuple[ast.expr, ast.expr | None, bool]]:
        """Yield each target, its value unless it only counts up, and whether its items are written."""
        for node in self._nodes:
            match node:
                case ast.Assign(targets, value):
                    parts = (part for each in targets for part in getattr(each, "elts", [each]))
                    yield from ((each, value, isinstance(each, ast.Subscript)) for each in parts)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    yield target, value, isinstance(target, ast.Subscript)
                case ast.AugAssign(target):
                    yield target, None, isinstance(target, ast.Subscript)
                case ast.Call(ast.Attribute(target, method), args) if method in _WRITERS:
                    yield target, args[-1] if args else node, True

    def _fills(self, target: ast.expr, is_of_items: bool) -> bool:
        """Tell whether it stores only after a test of that name, as in `if _pool is None: _pool = Pool()`."""
        if is_of_items and not self._has_result:
            return False
        names = {_name(target)}
        for node in self._nodes:
            if (
                isinstance(node, ast.Assign)
                and node.lineno < target.lineno
                and self._reads([node.value], names)
            ):
                names.update(map(_name, node.targets))  # a later test may be of this copy
            if isinstance(node, ast.If | ast.Try | ast.With) and node.lineno <= target.lineno:
                test = [node.test] if isinstance(node, ast.If) else node.body
                inner = list(ast.walk(node))
                decides = target in inner and not any(target in ast.walk(each) for each in test)
                decides |= any(isinstance(e, ast.Return) and e.lineno < target.lineno for e in inner)
                compares = any(self._is_given(each) for part in test for each in ast.walk(part))
                if decides and self._reads(test, names) and (self._has_result or not compares):
                    return True
        return any(
            getattr(each, "attr", "") == "setdefault" and _name(each.value) in names for each in self._nodes
        )

    @staticmethod
    def _reads(parts: list[Any], names: set[Any]) -> bool:
        nodes = (each for part in parts for each in ast.walk(part))
        return any(
            isinstance(e, ast.Name | ast.Attribute | ast.Constant) and _name(e) in names for e in nodes
        )
