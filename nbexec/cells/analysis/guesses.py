"""Guesses the values of expressions from the variables as they are, and runs nothing of the user's for that.

A guess is a list of the values that an expression may have. It is empty if nothing is known.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from nbexec.cells.analysis.facts import Import, Item, Origin
from nbexec.job_context.randomness import GENERATORS
from nbexec.serialization import owned
from nbexec.serialization.owned import ABSENT

Guess = list[Any]
_MOST = 40
_LONGEST_PATH = 1000
_FIELD = re.compile(r"\{[^{}]*\}|%[-\d.]*[sdfr]")
_AS_IT_IS = {"str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute", "as_posix"}
_AS_IT_IS |= {"sorted", "list", "tuple", "enumerate", "tqdm", "expanduser"}
_JOINS = {"Path", "PurePath", "PosixPath", "joinpath"}


class Library(NamedTuple):
    """A module that is not the user's, or something of one."""

    name: str  # in full, with dots
    value: Any = None  # if it has been imported
    is_member: bool = False  # of something that has been

    @property
    def is_unimported(self) -> bool:
        home = self.name.rpartition(".")[0]
        is_here = home in sys.modules or home.partition(".")[0] in sys.stdlib_module_names
        return bool(home) and self.value is None and not is_here and not self.is_member


class Defined(NamedTuple):
    """A function that the code being read defines, or the methods of such a class."""

    nodes: list[Any]


class GuessedCall(NamedTuple):
    name: str
    callees: Guess
    receiver: Guess
    args: list[Guess]
    named: dict[str, Guess]

    @property
    def library(self) -> Library:
        """Return the library's function that it calls, or one with no name."""
        return next((each for each in self.callees if type(each) is Library), Library(""))

    @property
    def first(self) -> Guess:
        return self.args[0] if self.args else []

    @property
    def given(self) -> Guess:
        return [each for guess in (*self.args, *self.named.values()) for each in guess]


class Guesser:
    """Guesses the expressions of a cell, or of one call of a function.

    A name is looked for among those that the code has bound (`own`), then in `outer`, then in `values`.
    """

    def __init__(self, values: Mapping[str, Any], own: dict[str, Guess], outer: Mapping[str, Guess]) -> None:
        self.values, self.own, self._outer = values, own, outer
        self.results: dict[ast.Call, Guess] = {}  # of the calls that have been followed

    def bind(self, name: str, origin: Origin, *, is_sure: bool) -> None:
        guess = self.of(origin)
        self.own[name] = guess if is_sure else [*guess, *self.own.get(name, ())][:_MOST]

    def pass_arguments(self, parameters: ast.arguments, args: list[Guess], named: dict[str, Guess]) -> None:
        positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        keywords = [each.arg for each in parameters.kwonlyargs]
        defaults: dict[str, Origin] = dict(zip(positional[::-1], parameters.defaults[::-1], strict=False))
        defaults.update(zip(keywords, parameters.kw_defaults, strict=True))
        own = {name: self.of(defaults.get(name)) for name in (*positional, *keywords)}
        self.own = own | dict(zip(positional, args, strict=False)) | named

    def of_name(self, name: str) -> Guess:
        guess = self.own.get(name, self._outer.get(name))
        return of_value(self.values.get(name, ABSENT)) if guess is None else guess

    def of_any(self, nodes: Iterable[ast.AST]) -> Guess:
        return [each for node in nodes for each in self.of(node)]

    def of(self, node: Origin) -> Guess:
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name(name):
                return self.of_name(name)
            case ast.Attribute(owner, name):
                return attributes(self.of(owner), name)
            case ast.Call():
                return self.results[node] if node in self.results else built_by(self.call(node)) or []
            case ast.Subscript(owner, key):
                return items(self.of(owner), self.of(key))
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
                return [self.of_any(parts)]
            case ast.ListComp(part) | ast.SetComp(part) | ast.GeneratorExp(part) | ast.DictComp(part):
                return [self.of(part)]
            case ast.IfExp() | ast.BoolOp():
                return self.of_any(ast.iter_child_nodes(node))
            case ast.Starred(part) | ast.NamedExpr(_, part) | ast.FormattedValue(part, _, None):
                return self.of(part)
            case ast.JoinedStr(parts):
                return _concatenated([*map(self.of, parts)])
            case ast.BinOp(left, ast.Add(), right):
                return _concatenated([self.of(left), self.of(right)])
            case ast.BinOp(left, ast.Div(), right):
                return joined([self.of(left), self.of(right)])
            case ast.BinOp(left, ast.Mod()):
                return _formatted(self.of(left))
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef():
                return [Defined([node])]
            case ast.ClassDef():
                return [Defined([each for each in node.body if isinstance(each, ast.FunctionDef)])]
            case Import(module, member, is_top) if module[0] != ".":
                module = module.partition(".")[0] if is_top else module
                found = of_value(sys.modules[module]) if sys.modules.get(module) else [Library(module)]
                return attributes(found, member) if member else found
            case Item(
                container, is_unpacked
            ):  # `enumerate` is guessed as its argument, so its pair is a text
                whole = self.of(container)
                return items(whole) + texts(whole) if is_unpacked else items(whole)
        return []

    def call(self, node: ast.Call) -> GuessedCall:
        if isinstance(function := node.func, ast.Attribute):
            name, receiver = function.attr, self.of(function.value)
            callees = attributes(receiver, name)
        else:
            name, receiver, callees = getattr(function, "id", ""), [], self.of(function)
        named = {keyword.arg or "": self.of(keyword.value) for keyword in node.keywords}
        return GuessedCall(name, callees, receiver, [*map(self.of, node.args)], named)


def lasting(guessed: Mapping[str, Guess]) -> dict[str, Guess]:
    """Return only the guesses that hold no large value."""
    kinds = (Library, Defined, str, PurePath, types.ModuleType, types.FunctionType)
    return {
        name: [each for each in guess if issubclass(type(each), kinds)] for name, guess in guessed.items()
    }


def of_value(value: Any) -> Guess:
    cls = type(value)
    if value is ABSENT:
        return []
    if issubclass(cls, types.ModuleType):
        name = str(owned.namespace_of(value).get("__name__"))
        return [value if owned.is_users(name) else Library(name, value)]
    if value is os.environ:
        return [Library("os.environ", value)]
    if cls in (types.MethodType, types.BuiltinFunctionType):  # as after `from random import choice`
        for home in (each.module for each in GENERATORS.values()):
            if _static(sys.modules.get(home), getattr(value, "__name__", "")) is value:
                return [Library(f"{home}.{value.__name__}")]
    if (
        issubclass(cls, type)
        or cls is types.FunctionType
        or (cls is types.BuiltinFunctionType and value.__module__)
    ):
        home = value.__globals__.get("__name__") if cls is types.FunctionType else value.__module__
        return [value if owned.is_users(home) else Library(f"{value.__module__}.{value.__name__}", value)]
    if (
        (place := owned.places.get(id(value)))
        and place.root.origin is owned.Origin.INSTALLED
        and place.is_named
    ):
        return [Library(owned.spell(place.address), value)]
    return [value]


def attributes(owners: Guess, name: str) -> Guess:
    return [each for owner in owners for each in _attribute(owner, name)]


def _attribute(owner: Any, name: str) -> Guess:
    if type(owner) is Library:
        found = _unwrapped(_static(owner.value, name))
        if issubclass(type(found), types.ModuleType) and name != "path":
            return of_value(found)
        is_member = owner.is_member or owner.value is not None
        return [Library(f"{owner.name}.{name}", None if found is ABSENT else found, is_member)]
    if isinstance(owner, PurePath):
        return [getattr(owner, name)] if name in ("parent", "name", "stem", "suffix") else []
    found = _static(owner, name)
    if found is ABSENT and issubclass(type(owner), dict):
        found = dict.get(owner, name, ABSENT)
    return of_value(_unwrapped(found))


def _unwrapped(member: Any) -> Any:
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def _static(owner: Any, name: str) -> Any:
    if issubclass(type(owner), types.ModuleType):
        return owned.namespace_of(owner).get(name, ABSENT)
    return ABSENT if owner is None else inspect.getattr_static(owner, name, ABSENT)


def items(containers: Guess, keys: Guess = ()) -> Guess:  # type: ignore[assignment]
    """Return the items at these keys. With no keys, any item will do."""
    found: Guess = []
    for each in containers:
        if issubclass(type(each), dict):
            wanted = [key for key in keys if type(key) in (str, int)] or itertools.islice(
                dict.keys(each), _MOST
            )
            found += [dict.get(each, key, ABSENT) for key in wanted]
        elif type(each) in (list, tuple):
            found += [each[k] for k in keys if type(k) is int and -len(each) <= k < len(each)] or each[:_MOST]
    return [guess for each in found[:_MOST] for guess in of_value(each)]


def texts(guess: Guess) -> list[str]:
    found = (str(each) for each in guess if type(each) is str or issubclass(type(each), PurePath))
    return [text for text in found if len(text) < _LONGEST_PATH]


def _pieces(guess: Guess) -> list[str]:
    return texts(guess) or [str(each) for each in guess if type(each) is int and abs(each) < 1e18] or ["*"]


def _combinations(parts: Sequence[Guess]) -> Iterable[tuple[str, ...]]:
    return itertools.islice(itertools.product(*map(_pieces, parts)), _MOST)


def _concatenated(parts: Sequence[Guess]) -> Guess:
    return ["".join(each) for each in _combinations(parts)] if any(map(texts, parts)) else []


def joined(parts: Sequence[Guess]) -> Guess:
    return [PurePath(*each) for each in _combinations(parts)] if any(map(texts, parts)) else []


def _formatted(templates: Guess) -> Guess:
    return [_FIELD.sub("*", each) for each in texts(templates)]


def built_by(call: GuessedCall) -> Guess | None:
    """Return the guess for a call that only builds a path. For any other, return None."""
    name, receiver, args = call.name, call.receiver, call.args
    own = [receiver] if texts(receiver) else []
    if name in _AS_IT_IS:
        given = (own or args or [[]])[0]
        return (
            [PurePath(os.path.expanduser(each)) for each in texts(given)] if name == "expanduser" else given
        )
    if name in _JOINS or call.library.name.endswith("path.join"):
        return joined([*own, *args]) if own or args else [PurePath(".")]
    if name in ("getcwd", "cwd"):
        return [PurePath(os.getcwd())]
    if name == "dirname" and args:
        return [os.path.dirname(each) for each in texts(args[0])]
    if name == "format" and own:
        return _formatted(receiver)
    if name in ("with_suffix", "with_name") and own and args:
        strip = (lambda path: os.path.splitext(path)[0]) if name == "with_suffix" else os.path.dirname
        stems = [strip(each) for each in texts(receiver)]
        return joined([_concatenated([stems, args[0]])] if name == "with_suffix" else [stems, args[0]])
    return items(receiver, args[0]) if name == "get" and args and items(receiver) else None
