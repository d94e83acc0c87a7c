"""Finds the path to the part of a value that cannot be pickled."""

from __future__ import annotations

import io
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.serialization import classes, code
from nbexec.serialization.adapters import kind_of
from nbexec.serialization.buffers import Sink
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, type_name
from nbexec.serialization.namespace import is_sendable
from nbexec.serialization.pickling import Pickler, trial

_DEEPEST = 60
WAY_OUT = (
    "To have such an object both here and in jobs, make it in a cell that starts with %%everywhere. "
    "To make it once and go on using it there, submit those cells with --on NAME"
)


class Culprit(NamedTuple):
    name: str
    path: str
    type: str
    error: str
    needed_by: str | None = None  # the function whose global `name` is
    chain: Sequence[tuple[str, Any]] = ()  # the objects that lead to it, each after its path

    def __str__(self) -> str:
        return f"`{self.path}` is of type {self.type}, which cannot be pickled ({self.error})"


def _error(value: Any, namespace: dict[str, Any], paired: Sequence[Any]) -> BaseException | None:
    try:
        trial(value, namespace, paired=paired)
    except FAULTS as error:
        return error
    return None


def failing(parts: Mapping[Any, Any], namespace: dict[str, Any], paired: Sequence[Any] = ()) -> list[Any]:
    if not parts or not _error(list(parts.values()), namespace, paired):
        return []
    items = list(parts.items())
    halves = (items[: len(items) // 2], items[len(items) // 2 :])
    return (
        [key for half in halves for key in failing(dict(half), namespace, paired)] if halves[0] else [*parts]
    )


def find(name: str, value: Any, namespace: dict[str, Any], paired: Sequence[Any] = ()) -> Culprit | None:
    error = None if type(value) in ATOMS else _error(value, namespace, paired)
    if error is None:
        return None
    if isinstance(error.__cause__, RecursionError):
        return Culprit(name, name, type_name(value), "it is nested too deeply")
    path, chain = name, [(name, value)]
    above = {id(seed): seed for seed in paired if seed is not value}
    for _ in range(_DEEPEST):
        # Taking the objects above as given keeps a cycle from leading back up.
        above[id(value)] = value
        given = list(above.values())
        parts = [(step, part) for step, part in _parts(value, namespace) if type(part) not in ATOMS]
        while len(parts) > 1:
            half = parts[: len(parts) // 2]
            parts = half if _error([part for _, part in half], namespace, given) else parts[len(half) :]
        inner = _error(parts[0][1], namespace, given) if parts else None
        if inner is None:
            break
        path, value, error = path + parts[0][0], parts[0][1], inner
        chain.append((path, value))
    return Culprit(name, path, type_name(value), str(error) or type(error).__name__, chain=chain)


def find_with_globals(
    values: Mapping[str, Any], namespace: dict[str, Any], skip: Iterable[str] = ()
) -> Iterator[Culprit]:
    queue: list[tuple[str, Any, str | None]] = [(name, value, None) for name, value in values.items()]
    seen = {*values, *skip}
    for name, value, needed_by in queue:
        if culprit := find(name, value, namespace):
            yield culprit._replace(needed_by=needed_by)
            continue
        for function in trial(value, namespace)[0].definitions:
            if getattr(function, "__globals__", None) is namespace:
                names = sorted(code.global_names(function.__code__)[0] & namespace.keys() - seen)
                seen.update(names)
                queue += [
                    (n, namespace[n], function.__qualname__) for n in names if is_sendable(n, namespace)
                ]


def _parts(value: Any, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    kind = kind_of(type(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"[{reprlib.repr(key)}]", item
            yield " (a key)", key
    elif isinstance(value, list | tuple):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((" (an item)", item) for item in value)
    elif kind is Kind.FUNCTION:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from ((f" (its variable {name})", item) for item in code.cell_contents(cell))
        yield ".__defaults__", value.__defaults__
        yield ".__kwdefaults__", value.__kwdefaults__
        if value.__globals__ is not namespace:
            for name in code.global_names(value.__code__)[0] & value.__globals__.keys():
                yield f" (its global {name})", value.__globals__[name]
        yield from ((f".{name}", item) for name, item in vars(value).items())
    elif kind is Kind.CLASS:
        yield from ((f".{name}", item) for name, item in classes.members_of(value).items())
    else:
        yield from _reduced_parts(value, namespace)


def _reduced_parts(value: Any, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    try:
        reduced = Pickler(io.BytesIO(), Sink(), namespace, with_globals=False).reduce(value)
    except FAULTS:
        return
    if isinstance(reduced, str):
        return
    args, state, items, pairs = reduced[1], *(*reduced[2:], None, None, None)[:3]
    names = {id(item): f".{name}" for name, item in getattr(value, "__dict__", {}).items()}
    names[id(type(value))] = ".__class__"
    for part in (*args, *(state if type(state) is tuple else [state])):
        if type(part) is dict and id(part) not in names:
            yield from ((f".{name}", item) for name, item in part.items())
        else:
            yield names.get(id(part), ""), part
    yield from ((f"[{position}]", item) for position, item in enumerate(items or ()))
    yield from ((f"[{reprlib.repr(key)}]", item) for key, item in pairs or ())
