"""Announces a call that looks to set state in compiled code, since no comparison sees such state."""

from __future__ import annotations

import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization.adapters import LIBRARIES, library_file

_SEEDER = r"\w*([sS]eed|srand)\w*"
_SETTER = rf"_?(set|enable|disable|register|configure|use_|push_)\w*|(\w+_)?Set[A-Z]\w*|{_SEEDER}"
_RUNS_SQL = r"sql|execute(many)?|query"
#: Only a call whose name matches this can be one.
MAY_SET = re.compile(f"{_SETTER}|{_RUNS_SQL}")
_OF_THE_PROCESS = re.compile("thread|cpu|device|trace|sharing", re.I)
_CHANGES_DATABASE = re.compile(r"\s*(create|insert|update|delete|drop|alter|set|load|attach|pragma)\b", re.I)


def is_set_by(dotted: str, function: Any, texts: Iterable[str]) -> bool:
    """Tell whether a library's function, called as a statement, sets some. `texts` are its first argument."""
    package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
    if package in sys.stdlib_module_names or _OF_THE_PROCESS.search(name):
        return False
    if re.fullmatch(_RUNS_SQL, name):
        return _is_compiled(function) and any(map(_CHANGES_DATABASE.match, texts))
    if not re.fullmatch(_SETTER, name):
        return False
    # A library that has a file of its own has had its Python functions looked at.
    may_wrap = getattr(library_file(package), "WRAPS_SETTERS", package not in LIBRARIES)
    return _is_compiled(function) or (may_wrap and any(map(_is_compiled, _called_by(function, _SETTER))))


def is_set_through(dotted: str, function: Any) -> bool:
    """Tell whether a store to a function's result sets some, as in `get_context().digits = 9`."""
    if dotted.partition(".")[0] in (*LIBRARIES, *sys.stdlib_module_names):
        return False
    finds_one = inspect.isfunction(function) and not function.__code__.co_varnames  # as a singleton's getter
    return _is_compiled(function) or (finds_one and any(map(_is_compiled, _called_by(function, r"\w+"))))


def _is_compiled(function: Any) -> bool:
    is_of_an_object = not isinstance(getattr(function, "__self__", None), types.ModuleType | None)
    if str(getattr(function, "__module__", "")).partition(".")[0] in sys.stdlib_module_names:
        return False
    is_built_in = inspect.isbuiltin(function) and (not is_of_an_object or function.__module__ is not None)
    return is_built_in or type(function).__name__ in ("cython_function_or_method", "nb_func")


def _called_by(function: Any, pattern: str) -> Iterator[Any]:
    if inspect.isfunction(function):
        names, home = function.__code__.co_names, function.__globals__
        modules = [vars(home[name]) for name in names if inspect.ismodule(home.get(name))]
        setters = [name for name in names if re.fullmatch(pattern, name)]
        if function.__code__.co_varnames[:1] == ("self",):  # SWIG's `Image_SetOrigin` sets only that object
            setters = [name for name in setters if name != function.__qualname__.replace(".", "_")]
        yield from (each.get(name) for each in (home, *modules) for name in setters)


def note(calls: Iterable[str], *, is_everywhere: bool = False) -> None:
    for call in calls:
        if is_everywhere:
            tracker.sent.hidden_calls.pop(call.partition(".")[0], None)
        else:
            tracker.sent.hidden_calls[call.partition(".")[0]] = call


def warnings_for(packages: Iterable[str]) -> list[str]:
    """Return the warnings for a job that uses these packages. Each is given once."""
    return [
        warning(tracker.sent.hidden_calls.pop(each), "the job lacks it")
        for each in sorted(tracker.sent.hidden_calls.keys() & set(packages))
    ]


def warning(call: str, so: str) -> str:
    if re.fullmatch(_SEEDER, call.rpartition(".")[2]):
        return (
            f"Compiled code holds the seed of {call}(), so it stays in its process, and elsewhere the random "
            "numbers differ from a plain run's. Make that call in each cell that draws."
        )
    return (
        f"What {call}() changes may be held by compiled code, and then {so}. Make that call in a cell that "
        "starts with %%everywhere."
    )
