"""Warns where two processes rely on the order of one set of strings. Each has its own, by its hash seed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_IN_ORDER = re.compile(r"\b(?:list|tuple|enumerate|zip|iter|join)\(\s*((?:set\((\w+)\))|\w+)\s*[,)]")
_PLAIN = (str, list, tuple, set, frozenset, dict)


def _is_set_of_text(value: Any) -> bool:
    return isinstance(value, set | frozenset) and str in map(type, value)


def of_inputs(source: str, inputs: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted({name for name, _ in _IN_ORDER.findall(source)}):
        if _is_set_of_text(inputs.get(name)):
            yield f"The set `{name}` has another order in the job than here. Use sorted({name})."


class SetOrders:
    """It remembers the last cell that took each set in order, such as `enumerate(set(text))` does."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[str, bool]] = {}

    def check(self, source: str, cell: str, namespace: Mapping[str, Any], *, is_job: bool) -> Iterator[str]:
        for text, made_from in dict.fromkeys(_IN_ORDER.findall(source)):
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
