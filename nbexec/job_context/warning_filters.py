"""Describes the filters of `warnings` as plain data, and sets them from that."""

from __future__ import annotations

import functools
import re
import sys
import warnings
from typing import Any, NamedTuple

from nbexec.job_context.on_import import when_imported


class _Pattern(NamedTuple):
    """A regular expression that is compiled only if a warning is ever raised."""

    pattern: str
    flags: int

    def match(self, text: str) -> Any:
        return re.match(self.pattern, text, self.flags)


def _pattern(regex: Any) -> Any:
    return regex if regex is None or isinstance(regex, str) else (regex.pattern, regex.flags)


def _describe_filter(entry: tuple[Any, ...]) -> tuple[Any, ...]:
    action, message, category, module, line = entry
    kinds = category if isinstance(category, tuple) else (category,)
    return action, _pattern(message), kinds[0].__module__, kinds[0].__qualname__, _pattern(module), line


class _ByName(type):
    """Matches a warning class that the notebook defines, which arrives later with the inputs."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(c.__module__ == "__main__" and c.__qualname__ == cls.__name__ for c in other.__mro__)


def _build_filter(described: tuple[Any, ...]) -> tuple[Any, ...] | None:
    action, message, home, name, module, line = described
    if home == "__main__":
        category: Any = _ByName(name, (Warning,), {})
    else:
        category = functools.reduce(lambda o, n: getattr(o, n, None), name.split("."), sys.modules.get(home))
    if not isinstance(category, type):
        return None

    message, module = (_Pattern(*text) if isinstance(text, tuple) else text for text in (message, module))
    return action, message, category, module, line


def write(wanted: list[tuple[Any, ...]]) -> None:
    filters: list[Any] = warnings.filters  # type: ignore[assignment]

    def arrange(first: bool) -> None:
        present = {_describe_filter(entry): entry for entry in filters}
        kernel = [entry for d in wanted if (entry := present.pop(d, None) or _build_filter(d))]
        filters[:] = kernel if first else [*present.values(), *kernel]
        warnings.simplefilter("default", Warning, lineno=sys.maxsize, append=True)  # drops the caches
        filters.pop()

    arrange(first=True)
    for home in {described[2] for described in wanted if described[2] not in sys.modules}:
        when_imported(home, lambda _: arrange(first=False))


def read() -> list[tuple[Any, ...]]:
    return [*map(_describe_filter, warnings.filters)]
