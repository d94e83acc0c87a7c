"""A cell's text and number travel with its code, so that tracebacks name it as the notebook does."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Mapping

from nbexec.system import private_names

_NUMBER_OF = "In:"  # among sources, this and a cell's file name is the key of its number
_CELL = re.compile(r".*[/\\]ipykernel_\d+[/\\]\d+\.py|<(cell( \w+)?|ipython-input-[\w-]+)>")
_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)(, in <module>)?')

#: Those of the cells that came from another process, by file name.
numbers: dict[str, int] = {}
#: Secrets that a cell may have typed beside a function. Its text goes without them.
withheld: set[str] = set()


def _numbers_of_shell() -> dict[str, int]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return private_names.cell_numbers(shell) if shell else {}


def name(filename: str, number: int) -> None:
    numbers[filename] = _numbers_of_shell()[filename] = number


def _number(filename: str) -> int | None:
    return numbers.get(filename) or _numbers_of_shell().get(filename)


def label(filename: str, known: Mapping[str, int] | None = None) -> str | None:
    """Return words such as `In[3]` if the file name is a cell's."""
    if number := _number(filename) if known is None else known.get(filename):
        return f"In[{number}]"
    return "In[?]" if _CELL.fullmatch(filename) else None


def of(filename: str) -> dict[str, str]:
    """Return what has to go with code of this file name, for `install`."""
    entry = linecache.cache.get(filename, ())
    if entry[1:2] != (None,):  # it has a time, and so a file
        return {}
    number, text = _number(filename), "".join(entry[2])  # type: ignore[misc]
    for secret in sorted(withheld, key=len, reverse=True):
        text = text.replace(secret, "*" * len(secret))  # a traceback points at columns
    return {filename: text} | ({_NUMBER_OF + filename: str(number)} if number else {})


def install(sources: Mapping[str, str]) -> None:
    for key, text in sources.items():
        if not key.startswith(_NUMBER_OF):
            linecache.cache[key] = (len(text), None, text.splitlines(keepends=True), key)
        elif not _number(filename := key.removeprefix(_NUMBER_OF)):
            name(filename, int(text))


def name_cells_in(text: str, known: Mapping[str, int] | None = None) -> str:
    """Rewrite the frames in text from the `traceback` module."""

    def rewrite(frame: re.Match[str]) -> str:
        cell = label(frame["file"], known)
        return f"Cell {cell}, line {frame['line']}" if cell else frame[0]

    return _FRAME.sub(rewrite, text)
