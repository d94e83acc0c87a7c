"""Plot, print and warning settings: read in the kernel, set in the job once it imports their library."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from nbexec import private_names
from nbexec.job_context.modules import edits
from nbexec.job_context.on_import import when_imported
from nbexec.serialization.adapters import LIBRARIES, library_file
from nbexec.serialization.pickling import plain_dumps

shell: dict[str, Any] = {}  # in the job: what the kernel's IPython was set to


class Setting(NamedTuple):
    state: Callable[[Any], Any]  # cheap, and equal while nothing has changed
    write: Callable[[Any, Any], object]
    changes: Callable[[Any, Any], Any] = lambda module, state: state  # what to send; nothing if false
    bearing_on_values: Callable[[Any, Any], Any] = lambda module, state: None  # what counts in a cache key


def for_each_key(write: Callable[[Any, str, Any], object]) -> Callable[[Any, dict[str, Any]], None]:
    def write_all(module: Any, values: dict[str, Any]) -> None:
        for key, value in values.items():
            with contextlib.suppress(KeyError, TypeError):  # another version lacks the key
                write(module, key, value)

    return write_all


def _decimal_state(decimal: Any) -> dict[str, Any]:
    now, default = decimal.getcontext(), decimal.DefaultContext
    keys = ("prec", "rounding", "Emin", "Emax")
    return {key: getattr(now, key) for key in keys if getattr(now, key) != getattr(default, key)}


def _logging_state(logging: Any) -> dict[str, Any]:
    for handler in logging.root.handlers:
        if type(handler) is logging.StreamHandler and handler.formatter:
            text, style = private_names.log_format(handler.formatter)
            return {
                "level": logging.root.level,
                "format": text,
                "datefmt": handler.formatter.datefmt,
                "style": style,
                "stream": "stdout" if handler.stream is sys.stdout else "stderr",
            }
    return {}


def _log_files(logging: Any) -> list[tuple[Any, ...]]:
    """Return those that the notebook set up. A module adds its own again when the job imports it."""
    return [
        (logger.name, logger.level, handler.baseFilename, handler.level, handler.formatter)
        for logger in (logging.root, *logging.root.manager.loggerDict.values())
        for handler in getattr(logger, "handlers", ())
        if type(handler) is logging.FileHandler and _is_the_notebooks(logger.name)
    ]


def _is_the_notebooks(logger: str) -> bool:
    texts = (text for text in edits.of_main().texts if re.search(r"FileHandler|basicConfig", text))
    return any(logger in ("root", "__main__") or logger in text for text in texts)


def _set_log_files(logging: Any, files: list[tuple[Any, ...]]) -> None:
    for name, level, path, own_level, formatter in files:
        if os.path.isfile(path):
            handler = logging.FileHandler(path, delay=True)
            handler.setLevel(own_level)
            handler.setFormatter(formatter)
            logging.getLogger(name).addHandler(handler)
            logging.getLogger(name).setLevel(level)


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


def _set_filters(_: Any, wanted: list[tuple[Any, ...]]) -> None:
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


_DECIMAL = Setting(
    _decimal_state,
    for_each_key(lambda decimal, key, value: setattr(decimal.getcontext(), key, value)),
    bearing_on_values=lambda _, state: state,
)
_LOGGING = Setting(
    _logging_state,
    lambda logging, state: logging.basicConfig(**{**state, "stream": getattr(sys, state["stream"])}),
)
_WARNINGS = Setting(lambda _: warnings.filters, _set_filters, lambda _, now: [*map(_describe_filter, now)])
_STANDARD = {
    "decimal": _DECIMAL,
    "logging": _LOGGING,
    "log files": Setting(_log_files, _set_log_files),
    "recursion": Setting(lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit)),
    "warnings": _WARNINGS,
    "shell": Setting(_shell_state, lambda _, state: shell.update(state)),
}
# A setting is stored under the name of its module, except for these.
_MODULES = {"plots": "matplotlib", "log files": "logging", "recursion": "sys", "shell": "builtins"}
_NAMES = [*_STANDARD, *("plots" if name == "matplotlib" else name for name in reversed(LIBRARIES))]
_last: dict[str, tuple[Any, bytes, str, Any]] = {}  # each one's state, pickle, problem and bearing on values


def _setting(name: str) -> Setting | None:
    return _STANDARD.get(name) or getattr(library_file(_MODULES.get(name, name)), "SETTING", None)


def equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:
        return False


def _snapshot(value: Any) -> Any:
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_snapshot, value))
    return list(value) if type(value) is list else value


def capture() -> tuple[dict[str, bytes], list[str], dict[str, Any]]:
    """Return the loaded libraries' settings, warnings for those that cannot go, and a part of cache keys."""
    packed, problems, bearing = {}, [], {}
    for name in _NAMES:
        if (module := sys.modules.get(_MODULES.get(name, name))) is None or not (setting := _setting(name)):
            continue
        try:
            state = setting.state(module)
        except (AttributeError, TypeError):
            continue  # half imported, or another module of that name
        if name not in _last or not equal(_last[name][0], state):
            try:
                changes, problem = setting.changes(module, state), ""
                data = plain_dumps(changes) if changes else b""
            except Exception as error:
                data, problem = b"", f"The {name} settings did not reach the job: {error}"
            _last[name] = _snapshot(state), data, problem, setting.bearing_on_values(module, state)
        _, packed[name], problem, bearing[name] = _last[name]
        problems += [problem] if problem else []
    return {k: v for k, v in packed.items() if v}, problems, {k: v for k, v in bearing.items() if v}


def apply(packed: dict[str, bytes]) -> None:
    for name in dict.fromkeys([*packed, *LIBRARIES]):
        when_imported(_MODULES.get(name, name), functools.partial(_write, name, packed.get(name)))


def _write(name: str, data: bytes | None, module: Any) -> None:
    try:
        if data and (setting := _setting(name)):
            setting.write(module, pickle.loads(data))
        if prepare := getattr(library_file(name), "in_job", None):
            prepare(module)
    except Exception as error:
        print(f"nbexec: the kernel's {name} settings do not apply here: {error}", file=sys.stderr)
