"""Says what the copy of a variable will lack, as it goes to a job or comes from one."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.instances import ByAttributes
from nbexec.serialization.kinds import ATOMS, is_an_id

# A look must cost little at every submit, so it samples what is large.
_DEEPEST, _WIDEST, _MOST_ITEMS = 4, 500, 20


def of_inputs(variables: Mapping[str, Any], calls: Container[str]) -> list[str]:
    """Warn of what a cell that makes these calls will miss in its job."""
    found = (
        (path, each, adapter_of(type(each)).caveat(each, calls, is_sent=True))
        for path, each in near(variables)
    )
    return _warnings(found)


def of_outputs(variables: Mapping[str, Any]) -> list[str]:
    return _warnings((path, each, adapter_of(type(each)).left_in_job(each)) for path, each in near(variables))


def _warnings(found: Iterator[tuple[str, Any, str]]) -> list[str]:
    first: dict[str, str] = {}
    for path, value, caveat in found:
        if caveat := caveat or _of_table(value):
            first.setdefault(caveat, path)
    return [f"`{path}` {caveat}." for caveat, path in first.items()]


def _of_table(value: Any) -> str:
    base: Any = dict if issubclass(type(value), dict) else set if issubclass(type(value), set) else None
    if base and is_an_id(next(base.__iter__(value), None)):
        return "is keyed by id(), which differs in each process. Key it by the objects, or by names"
    return ""


def near(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the variables and their parts, with their paths. What has its own pickling is not entered."""
    level, seen = list(variables.items()), set()
    for _ in range(_DEEPEST):
        following: list[tuple[str, Any]] = []
        for path, value in level:
            if type(value) is str:
                yield path, value
            elif type(value) not in ATOMS and id(value) not in seen:
                seen.add(id(value))
                yield path, value
                if len(following) < _WIDEST:
                    following += _parts(path, value)
        level = following


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (dict, list, tuple):
        items = itertools.islice(value.items() if type(value) is dict else enumerate(value), _MOST_ITEMS)
        for key, each in list(items):
            if (type(each) is str or type(each) not in ATOMS) and type(key) in ATOMS:
                yield f"{path}[{key!r}]", each
    elif type(adapter_of(type(value))) is ByAttributes:
        yield from ((f"{path}.{name}", each) for name, each in list(vars(value).items()))
