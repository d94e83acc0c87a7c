"""Finds the files that a cell, a call or a command names, in its text or in its inputs."""

from __future__ import annotations

import ast
import collections
import contextlib
import itertools
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from nbexec.cells.analysis import outside_use, rules, syntax
from nbexec.cells.analysis.footprint import Footprint
from nbexec.job_context.shipping import Named
from nbexec.objects.reach import Reach
from nbexec.serialization import owned
from nbexec.serialization.kinds import FAULTS
from nbexec.store.sync.outputs import JOURNALS

_MOST_VALUES = 100_000
_LONGEST = 1000
_MOST_ELSEWHERE = 50
_LONGEST_TEXT, _MOST_WORDS = 20_000, 5000
_BETWEEN_WORDS = re.compile(r"""[\s'"`,;()<>=|&?]+|:(?:///?)?""")
_CALL = ast.parse("_function()")


def of_cell(found: Footprint, reach: Reach, values: Iterable[Any], strings: Iterable[str] = ()) -> Named:
    """Return the files that a cell names. `values` are the variables that it reaches."""
    values = list(values)
    reads = {path for path in found.reads if _is_telling(path, is_listed=path in found.listed)}
    given = set(_in_values(values, reach))
    # A folder that the code makes, or joins a name to, is not named as a whole.
    parents = {os.path.dirname(path) for path in (*reads, *found.writes)} | found.makes | found.writes
    own = [*strings, *(text for each in reach.functions for text in _constants(each.__code__))]
    spelt = set(_files_in(own))
    texts = (value for value, is_single in itertools.islice(_parts(values, reach), _MOST_VALUES) if is_single)
    words = spelt.union(_files_in(text for text in texts if type(text) is str))
    return Named(reads | (given - parents), found.writes | found.makes, words, spelt)


def elsewhere(found: Footprint, strings: Iterable[str]) -> list[str]:
    """Return the files and folders outside the working folder that a cell's text names, and may read."""
    named = {*found.reads, *_files_in(text for text in strings if "/" in text)} - found.writes - found.makes
    outside = (path for path in named if not path.startswith(os.path.join(os.getcwd(), "")))
    return sorted(path for path in outside if os.path.exists(path) and path.count("/") > 1)[:_MOST_ELSEWHERE]


def _constants(code: types.CodeType) -> Iterator[str]:
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _constants(each)
        else:
            yield from (text for text in _unpacked(each) if type(text) is str)


def _unpacked(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _files_in(texts: Iterable[str]) -> Iterator[str]:
    """Yield the files that any word of these names, also inside SQL, a URL or a command."""
    words = {
        word for text in texts if len(text) < _LONGEST_TEXT for word in (text, *_BETWEEN_WORDS.split(text))
    }
    for word in itertools.islice(words, _MOST_WORDS):
        if word and "\0" not in word and os.path.isfile(path := os.path.abspath(word)):
            yield from filter(os.path.isfile, (path + suffix for suffix in ("", *JOURNALS)))


def of_calls(fn: Any, calls: Sequence[Any], namespace: dict[str, Any]) -> Named:
    arguments = [value for args, named in calls[:_MOST_VALUES] for value in (*args, *named.values())]
    tree, values = _CALL, {"_function": fn}
    if len(calls) == 1:
        args, by_name = calls[0]
        values |= {f"_{number}": value for number, value in enumerate(arguments)}
        keywords = (f"{key}=_{number}" for number, key in enumerate(by_name, len(args)))
        with contextlib.suppress(SyntaxError):
            tree = ast.parse(f"_function({', '.join([*(f'_{n}' for n in range(len(args))), *keywords])})")
    reach = Reach(namespace, namespace).add([fn, *arguments])
    found = outside_use.read(syntax.of_tree(tree), collections.ChainMap(values, namespace), reach)
    cells = (
        cell for function in (fn, *reach.functions) for cell in getattr(function, "__closure__", None) or ()
    )
    enclosed = [cell.cell_contents for cell in cells if "empty" not in repr(cell)[-8:]]
    named = of_cell(found, reach, [*arguments, *enclosed, *map(namespace.get, reach.names)])
    named.spelt.update(_files_in(os.fspath(each) for each in arguments if isinstance(each, str | PurePath)))
    return named


def of_command(words: Sequence[str]) -> Named:
    files = set(_files_in(words))
    named = Named(words=files, spelt=files.copy())
    for word in (*words, *(word.partition("=")[2] for word in words)):
        named.reads.update(_path(word, may_be_folder=True))
    for line in (word for word in words if " " in word):
        for how, word in rules.words_of_command(line):
            (named.reads if how == "reads" else named.writes).add(os.path.abspath(word))
    named.reads = {path for path in named.reads if _is_telling(path, is_listed=True)}
    return named


def _is_telling(path: str, *, is_listed: bool) -> bool:
    """Tell whether a path names something. The whole folder never does, nor does f"{name}.csv"."""
    first = os.path.relpath(path).split(os.sep)[0]
    return first != "." and (
        not first.startswith("*") or (is_listed and bool(re.search(r"\w", os.path.relpath(path))))
    )


def _path(text: str, *, may_be_folder: bool) -> list[str]:
    if not 0 < len(text) < _LONGEST or "\0" in text or "\n" in text:
        return []
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.isdir(path):
        return [path] if (may_be_folder or "/" in text) and path != os.getcwd() else []
    looks_like_one = re.search(r"^[^\s*]\S*/|\S\.[A-Za-z]\w*$", text)  # a job may be about to write it
    return [path] if looks_like_one or os.path.exists(path) else []


def _in_values(values: Iterable[Any], reach: Reach) -> Iterator[str]:
    """Yield the paths in these values. A bare word in a list, such as a vocabulary, names no folder."""
    seen: set[tuple[str, bool]] = set()
    for value, is_single in itertools.islice(_parts(values, reach), _MOST_VALUES):
        if type(value) is str or issubclass(type(value), PurePath):
            key = str(value), is_single or type(value) is not str
            if key not in seen:
                seen.add(key)
                yield from _path(key[0], may_be_folder=key[1])


def _parts(values: Iterable[Any], reach: Reach) -> Iterator[tuple[Any, bool]]:
    yield from ((value, True) for value in values)
    for holder in list(reach.seen.values())[1:]:  # the first is the namespace
        with contextlib.suppress(*FAULTS):
            if type(holder) in (list, tuple, set):
                for item in holder:
                    yield from ((each, False) for each in _unpacked(item))
            elif id(holder) in reach.objects:
                attributes: Mapping[Any, Any] = (
                    holder if type(holder) is dict else owned.namespace_of(holder) or {}
                )
                yield from ((value, True) for value in attributes.values())
