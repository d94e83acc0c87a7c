"""A context variable travels with its default, and with the value that it has where the cell runs."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable
from typing import Any

from nbexec.serialization.kinds import Adapter, Comparison, Snapshot

#: Where a load outside any cell notes the values that it sets, since no cell will see its context.
noted: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("nbexec_noted")


def _values(variable: Any) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


class ContextVariables(Adapter):
    def children(self, value: Any) -> Iterable[Any]:
        return _values(value)

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        return rebuild_context_variable, (
            value.name,
            contextvars.Context().run(_values, value),
            _values(value),
        )

    def snapshot(self, value: Any) -> Snapshot:
        return Snapshot(_values(value))

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "value", _values(value)

    def apply(self, target: Any, how: str, content: Any) -> None:
        for value in content:
            target.set(value)
            noted.get({})[target] = value


def rebuild_context_variable(name: str, default: tuple[Any, ...], value: tuple[Any, ...]) -> Any:
    variable = contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
    ContextVariables().apply(variable, "value", value)
    return variable
