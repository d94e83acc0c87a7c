"""Tells a function's code, and names its arguments, for a job's record."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import operator
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from nbexec.functions.packing import Call, ResultOf
from nbexec.objects import descriptions
from nbexec.serialization.kinds import FAULTS


def source_of(fn: Any) -> str:
    """Return the text that defines a function. One that has none, as a compiled one, gives its full name."""
    with contextlib.suppress(*FAULTS):
        while isinstance(fn, functools.partial):
            fn = fn.func
        fn = inspect.unwrap(fn.__func__ if type(fn) is MethodType else fn)
        owner = fn if isinstance(fn, type) else type(fn)
        function = (
            fn if type(fn) is FunctionType else vars(owner).get("__init__" if owner is fn else "__call__")
        )
        if type(function) is FunctionType:
            code = function.__code__
            if text := _text_of(code, code.co_filename):
                return text
    named = fn if isinstance(getattr(fn, "__name__", None), str) else type(fn)
    name = getattr(named, "__qualname__", named.__name__)
    return f"{module}.{name}" if (module := getattr(named, "__module__", None)) else str(name)


@functools.lru_cache(256)
def _text_of(code: CodeType, filename: str) -> str:
    """Find the lines of some code. `inspect.getsource` would search every module for it."""
    is_file = not filename.startswith("<")
    if is_file:
        linecache.checkcache(filename)
    block = inspect.getblock(linecache.getlines(filename)[code.co_firstlineno - 1 :])
    text = textwrap.dedent("".join(block)).rstrip()
    return text if code.co_name.strip("<>") in text else ""  # else the file has been edited since


def parameter_names(fn: Any) -> Iterator[str]:
    """Yield a name for each positional argument, without end."""
    if type(fn) is FunctionType and not vars(fn):  # a signature takes much longer
        yield from (names := fn.__code__.co_varnames[: fn.__code__.co_argcount])
    else:
        names = ()
        with contextlib.suppress(ValueError, TypeError):  # it is compiled
            parameters = inspect.signature(fn).parameters.values()
            names = tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
        yield from names
    yield from (f"arg{position}" for position in itertools.count(len(names)))


class Arguments:
    """Describes the arguments of each job of one function. One that many jobs have is measured once."""

    def __init__(self, fn: Any, *, is_sweep: bool = False) -> None:
        self._describe_anew = descriptions.describe_swept if is_sweep else descriptions.describe
        self._fn, self._names = fn, list[str]()
        self._fixed: dict[str, Any] = {}
        if isinstance(fn, functools.partial):
            self._fixed = dict(zip(parameter_names(fn.func), fn.args, strict=False)) | fn.keywords
        self._known: dict[int, tuple[Any, Any]] = {}

    def of(self, calls: Sequence[Call]) -> dict[str, Any]:
        """Describe one job's. A batch of several calls has a list for each parameter."""
        args, named = calls[0]
        if len(args) > len(self._names):
            self._names = list(itertools.islice(parameter_names(self._fn), len(args)))
        values = self._fixed | dict(zip(self._names, args, strict=False)) | dict(named)
        if len(calls) == 1:
            wanted = itertools.islice(values.items(), descriptions.MOST_NAMES)
            return {name: self._describe(value) for name, value in wanted}
        rows = list(map(operator.itemgetter(0), calls))
        columns = {self._names[at]: list(map(operator.itemgetter(at), rows)) for at in range(len(args))}
        return {name: self._describe(each) for name, each in self._fixed.items()} | {
            name: descriptions.describe(column) for name, column in columns.items()
        }

    def _describe(self, value: Any) -> Any:
        if type(value) is ResultOf:
            return dict(descriptions.PENDING)
        if id(value) not in self._known:
            self._known[id(value)] = value, self._describe_anew(value)
        return self._known[id(value)][1]

    def made_by(self, calls: Sequence[Call]) -> dict[str, str]:
        """Return the id of the job that each argument stands for, where it does. Call it after `of`."""
        args, named = calls[0]
        values = (*zip(self._names, args, strict=False), *named.items()) if len(calls) == 1 else ()
        return {name: value.job_id for name, value in values if type(value) is ResultOf}


def describe_result(value: Any) -> dict[str, Any]:
    """Describe what a function returned, under the names that `to_frame` gives."""
    with contextlib.suppress(*FAULTS):
        is_long = isinstance(value, tuple) and len(value) > descriptions.MOST_NAMES
        if not is_long and 0 < len(named := descriptions.named_results(value)) <= descriptions.MOST_NAMES:
            return descriptions.describe_all(named)
    return {"result": descriptions.describe(value)}
