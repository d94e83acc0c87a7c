"""The settings of Python itself and of IPython that no comparison of modules would see."""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from nbexec.configuration import environment
from nbexec.job_context.tracking.tracker import tracker, when_imported

_LOCALE = ("LC_COLLATE", "LC_TIME", "LC_NUMERIC", "LC_MONETARY")
Values = dict[str, Any]


class Setting(NamedTuple):
    """How to read and write the state that a library hides. Each function is given its module."""

    read: Callable[[Any], Values]
    write: Callable[[Any, Values], object]  # is given only some of the keys
    defaults: Callable[[Any], Values] = lambda module: {}  # a key that never had another value is not sent
    bears_on_values: Callable[[str], bool] = lambda key: False  # so it counts in a cache key
    goes_out: bool = True
    comes_back: bool = True
    accumulates: bool = False  # its values are lists, to which both sides may add


def switch(read: Callable[[Any], Any], write: Callable[[Any, Any], object], default: Any) -> Setting:
    return Setting(
        lambda module: {"value": read(module)},
        lambda module, values: write(module, values["value"]),
        lambda module: {"value": default},
    )


def _decimal(context: Any) -> Values:
    traps = sorted(signal.__name__ for signal, is_on in context.traps.items() if is_on)
    return {key: getattr(context, key) for key in ("prec", "rounding", "Emin", "Emax", "clamp")} | {
        "traps": traps
    }


def _set_decimal(decimal: Any, values: Values) -> None:
    context = decimal.getcontext()
    for key, value in values.items():
        setattr(context, key, {s: s.__name__ in value for s in context.traps} if key == "traps" else value)


def _dialects(csv: Any) -> Values:
    keys = [
        "delimiter",
        "doublequote",
        "escapechar",
        "lineterminator",
        "quotechar",
        "quoting",
        "skipinitialspace",
        "strict",
    ]
    own = set(csv.list_dialects()) - {"excel", "excel-tab", "unix"}
    return {name: {key: getattr(csv.get_dialect(name), key) for key in keys} for name in own}


@functools.cache
def _system_types(mimetypes: Any) -> dict[str, str]:
    return mimetypes.MimeTypes(filter(os.path.isfile, mimetypes.knownfiles)).types_map[True]


def _added_types(mimetypes: Any) -> Values:
    return dict(mimetypes.types_map.items() - _system_types(mimetypes).items()) if mimetypes.inited else {}


def _shell_state(_: Any) -> dict[str, Any]:
    ipython = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if ipython is None:
        return tracker.received.shell
    formatters = ipython.display_formatter.formatters
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", None)
    printers = {mime: f.type_printers[figure] for mime, f in formatters.items() if figure in f.type_printers}
    formats = [
        "retina" if "retina" in repr(printer) else mime.partition("/")[2].partition("+")[0]
        for mime, printer in printers.items()
    ]
    inline = ipython.config.get("InlineBackend", {})
    return {
        "figure_formats": formats or inline.get("figure_formats") or inline.get("figure_format"),
        "float_precision": formatters["text/plain"].float_precision,
        "interactivity": ipython.ast_node_interactivity,
        "extensions": sorted(ipython.extension_manager.loaded),
    }


def _start_method(multiprocessing: Any) -> str | None:
    """Return the method unless it is the default, which starting any process fixes too."""
    method = multiprocessing.get_start_method(allow_none=True)
    return None if method == multiprocessing.get_all_start_methods()[0] else method


def _umask(_: Any = None) -> int:
    """Read the umask by setting it. Meanwhile another thread's new file is private, which is safe."""
    os.umask(mask := os.umask(0o077))
    return mask


_FIRST_UMASK = _umask()


def _set_path(_: Any, values: Values) -> None:
    sys.path[:] = values["entries"]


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


def _set_filters(_: Any, values: Values) -> None:
    wanted = values["filters"]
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


def _filters(_: Any) -> Values:
    return {"filters": [*map(_describe_filter, warnings.filters)]}


#: By the name that each is stored under, with the module that has it.
STANDARD: dict[str, tuple[str, Setting]] = {
    "decimal": (
        "decimal",
        Setting(lambda d: _decimal(d.getcontext()), _set_decimal, lambda d: _decimal(d.DefaultContext), bool),
    ),
    "recursion": (
        "sys",
        switch(lambda _: sys.getrecursionlimit(), lambda _, n: sys.setrecursionlimit(n), None),
    ),
    "digits": (
        "sys",
        switch(lambda s: s.get_int_max_str_digits(), lambda s, n: s.set_int_max_str_digits(n), 4300),
    ),
    "csv limit": (
        "csv",
        switch(lambda csv: csv.field_size_limit(), lambda csv, n: csv.field_size_limit(n), 131072),
    ),
    "csv dialects": (
        "csv",
        Setting(_dialects, lambda csv, new: [csv.register_dialect(n, **d) for n, d in new.items() if d]),
    ),
    "file types": (
        "mimetypes",
        Setting(
            _added_types, lambda m, added: [m.add_type(kind, end) for end, kind in added.items() if kind]
        ),
    ),
    "umask": ("os", switch(_umask, lambda _, mask: os.umask(mask), _FIRST_UMASK)),
    "timeout": ("socket", switch(lambda s: s.getdefaulttimeout(), lambda s, n: s.setdefaulttimeout(n), None)),
    "locale": (
        "locale",
        Setting(
            lambda locale: {key: locale.setlocale(getattr(locale, key)) for key in _LOCALE},
            lambda locale, values: [
                locale.setlocale(getattr(locale, key), name) for key, name in values.items()
            ],
            lambda _: dict.fromkeys(_LOCALE, "C"),
            bool,
        ),
    ),
    "start method": (
        "multiprocessing",
        switch(_start_method, lambda mp, method: mp.set_start_method(method, force=True), None),
    ),
    "warnings": ("warnings", Setting(_filters, _set_filters, accumulates=True)),
    "shell": (
        "builtins",
        Setting(_shell_state, lambda _, values: tracker.received.shell.update(values), comes_back=False),
    ),
    # These reach a job by other ways.
    "environment": (
        "os",
        Setting(
            lambda _: environment.of_the_user(os.environ),
            lambda _, values: environment.update(values),
            goes_out=False,
        ),
    ),
    "working folder": (
        "os",
        switch(lambda _: os.getcwd(), lambda _, path: os.chdir(path), None)._replace(goes_out=False),
    ),
    "sys.path": (
        "sys",
        Setting(lambda _: {"entries": sys.path[:]}, _set_path, goes_out=False, accumulates=True),
    ),
}
