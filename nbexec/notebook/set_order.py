"""Warns where two processes rely on the order of one set of strings. Each has its own, by its hash seed."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from nbexec.cells.analysis import syntax
from nbexec.cells.analysis.facts import CellFacts, function_name
from nbexec.cells.analysis.rules import effects_of

_PLAIN = (str, list, tuple, set, frozenset, dict)


def _is_set_of_text(value: Any) -> bool:
    return isinstance(value, set | frozenset) and str in map(type, value)


def _taken_in_order(facts: CellFacts) -> dict[str, str | None]:
    """Return each `name` or `set(name)` that a call takes in order. The second kind has its name."""
    found: dict[str, str | None] = {}
    for call in facts.call_nodes:
        if "takes_in_order" in effects_of(function_name(call.func) or ""):
            match call.args:
                case [ast.Name(name), *_]:
                    found[name] = None
                case [ast.Call(ast.Name("set"), [ast.Name(name)]), *_]:
                    found[f"set({name})"] = name
    return found


def of_inputs(source: str, inputs: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(_taken_in_order(syntax.of_cell(source))):
        if _is_set_of_text(inputs.get(name)):
            yield f"The set `{name}` has another order in the job than here. Use sorted({name})."


class SetOrders:
    """Remembers the last cell that took each set in order, such as `enumerate(set(text))` does."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[str, bool]] = {}

    def check(
        self, facts: CellFacts, cell: str, namespace: Mapping[str, Any], *, is_job: bool
    ) -> Iterator[str]:
        for text, made_from in _taken_in_order(facts).items():
            other, was_job = self._last.get(text, (cell, False))
            self._last[text] = cell, is_job
            if other == cell or not (is_job or was_job):
                continue
            value: Any = namespace.get(made_from or text)
            if made_from:
                matters = type(value) not in _PLAIN or str in map(type, value)
            else:
                matters = _is_set_of_text(value) and not is_job  # else its card says so
            if matters:
                yield (
                    f"An earlier cell took `{text}` in order too, in another process. If it has strings, "
                    f"the two orders differ. Use sorted({text}) in both."
                )
