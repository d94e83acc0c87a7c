"""Keeps the values of the environment's variables out of what a job's JSON says of its code and values."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nbexec.store import JobRecord, Notes, Outcome
from nbexec.system import private_names

_SHORTEST_LITERAL = 4  # in code, "1" and "cpu" are surely no secrets
_SHORTEST_PART, _SHORTEST_WORD = 8, 16  # inside a longer text; the second is for a value of letters alone
# A text that `getpass` or a file has given is in no variable of the environment. A wrong guess only hides.
_CREDENTIAL = re.compile(r"passw(or)?d|passphrase|secret|credential|token$|(api|access|private)_?key", re.I)

_last: tuple[object, Secrets] | None = None


class Secrets:
    """Any variable's value may be one. It is sought as a whole text, and inside others if it is long."""

    def __init__(self, variables: Iterable[tuple[str, str]]) -> None:
        self._names = {value: name for name, value in variables if value}
        self._longest_first = sorted(self._names, key=len, reverse=True)
        self.in_code = functools.lru_cache(64)(self._in_code)

    def in_text(self, text: str) -> str:
        """Return the text with `<$NAME>` in the place of each secret."""
        if text in self._names:
            return f"<${self._names[text]}>"
        return self._in_code(text) if len(text) > _SHORTEST_PART else text

    def in_word(self, word: str) -> str:
        """Do the same to a word of a command, which counts as a quoted text in code does."""
        return self.in_code(f'"{word}"')[1:-1]

    def _in_code(self, code: str) -> str:
        for value in self._longest_first:
            if len(value) < _SHORTEST_LITERAL:
                break
            for spelling in filter(code.__contains__, dict.fromkeys((value, repr(value)[1:-1]))):
                mark = f"<${self._names[value]}>"
                if _stands_out(value):
                    code = code.replace(spelling, mark)
                else:
                    code = re.sub(rf"""(?<=["'=]){re.escape(spelling)}(?=["']|$)""", mark, code, flags=re.M)
        return code

    def in_descriptions(self, described: Mapping[str, Any]) -> dict[str, Any]:
        """Return these without each text that is a secret or holds one. See `objects.descriptions`."""
        return {
            self.in_code(name): without_text(each) if _CREDENTIAL.search(name) else self._in_description(each)
            for name, each in described.items()
        }

    def leave_out_of(self, outcome: Outcome, record: JobRecord) -> None:
        """Take them out of an outcome's values, and of its error if the job was given one."""
        notes = outcome.notes
        found = Notes(inputs=self.in_descriptions(notes.inputs), outputs=self.in_descriptions(notes.outputs))
        outcome.notes = notes | found.trimmed()
        if record.meta.has_secret:
            outcome.reason = self.in_code(outcome.reason)
            outcome.error = outcome.error and {key: self.in_code(text) for key, text in outcome.error.items()}

    def _in_description(self, described: Any) -> Any:
        if isinstance(described, dict) and "scalars" in described:
            return described | {"scalars": self.in_descriptions(described["scalars"])}
        text = described.get("text") if isinstance(described, dict) else described
        if isinstance(text, str) and self.in_text(text) != text:
            return without_text(described)
        return described


def _stands_out(value: str) -> bool:
    """Tell whether a value is unlikely to be part of an innocent text, as a word or a folder's path is."""
    if len(value) < (_SHORTEST_WORD if value.isalpha() else _SHORTEST_PART):
        return False
    return not (value.startswith("/") and os.path.exists(value.partition(":")[0]))


def without_text(described: Any) -> Any:
    """Return a description that tells only the type of each text."""
    if isinstance(described, str):
        return {"type": "str", "size": len(described), "withheld": True}
    if isinstance(described, dict) and "scalars" in described:
        return described | {"scalars": {name: without_text(e) for name, e in described["scalars"].items()}}
    if isinstance(described, dict) and "text" in described:
        return {"type": described["type"], "size": described["size"], "withheld": True}
    return described


def named(addresses: Iterable[str]) -> dict[str, str]:
    """Return the addresses of `notify` as variables for `here`."""
    return {f"notify{number}": address for number, address in enumerate(addresses, 1)}


def here(*more: Mapping[str, str]) -> Secrets:
    """Return the secrets of this process, and those among some more variables."""
    global _last
    raw = private_names.raw_environment()  # a job's trace would note a use of `os.environ`
    if _last is None or _last[0] != (raw, more):
        own = [(os.fsdecode(name), os.fsdecode(value)) for name, value in raw.copy().items()]
        _last = (
            (dict(raw), tuple(map(dict, more))),
            Secrets([*own, *(p for each in more for p in each.items())]),
        )
    return _last[1]
