"""The settings of Python itself and of IPython that no comparison of modules would see."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbexec.configuration import environment
from nbexec.job_context import warning_filters

_LOCALE = ("LC_COLLATE", "LC_TIME", "LC_NUMERIC", "LC_MONETARY")
Values = dict[str, Any]
shell: Values = {}  # in the job: what the kernel's IPython was set to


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
        return shell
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
    """Starting a process fixes the method too, which is no choice of the user's."""
    method = multiprocessing.get_start_method(allow_none=True)
    return None if method == multiprocessing.get_all_start_methods()[0] else method


def _umask(_: Any = None) -> int:
    """It can be read only by setting it. Meanwhile another thread's new file is private, which is safe."""
    os.umask(mask := os.umask(0o077))
    return mask


_FIRST_UMASK = _umask()


def _set_path(_: Any, values: Values) -> None:
    sys.path[:] = values["entries"]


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
    "warnings": (
        "warnings",
        Setting(
            lambda _: {"filters": warning_filters.read()},
            lambda _, values: warning_filters.write(values["filters"]),
            accumulates=True,
        ),
    ),
    "shell": ("builtins", Setting(_shell_state, lambda _, values: shell.update(values), comes_back=False)),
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
