"""Plot, print and warning settings: read in the kernel, set in the job once it imports their library."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from nbexec.job_context.modules import edits
from nbexec.job_context.on_import import when_imported

# Each job has its own way to show figures.
_NOT_PLOT_STYLE = {"backend", "backend_fallback", "interactive"}

shell: dict[str, Any] = {}  # in the job: what the kernel's IPython was set to


class Setting(NamedTuple):
    module: str
    state: Callable[[Any], Any]  # cheap, and equal while nothing has changed
    write: Callable[[Any, Any], object]
    changes: Callable[[Any, Any], Any] = lambda module, state: state  # what to send; nothing if false


def _plot_changes(matplotlib: Any, state: dict[str, Any]) -> dict[str, Any]:
    # The job's matplotlibrc may differ from the kernel's, so compare with the built-in defaults too.
    bases = [dict(dict.items(rc)) for rc in (matplotlib.rcParamsDefault, matplotlib.rcParamsOrig)]
    return {
        key: value
        for key, value in state.items()
        if key not in _NOT_PLOT_STYLE
        # A list of fonts that was changed in place is the defaults' list too.
        and (
            (key.startswith("font.") and type(value) is list)
            or not all(_equal(b.get(key), value) for b in bases)
        )
    }


def _set_plot(matplotlib: Any, key: str, value: Any) -> None:
    if not _equal(dict.get(matplotlib.rcParams, key), value):
        matplotlib.rcParams[key] = value


def _each(write: Callable[[Any, str, Any], object]) -> Callable[[Any, dict[str, Any]], None]:
    def write_all(module: Any, values: dict[str, Any]) -> None:
        for key, value in values.items():
            with contextlib.suppress(KeyError, TypeError):  # another version lacks the key
                write(module, key, value)

    return write_all


def _pandas_changes(pandas: Any, state: dict[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, option in pandas._config.config._registered_options.items():
        value = functools.reduce(dict.get, key.split("."), state)  # type: ignore[arg-type]
        if not _equal(value, option.defval):
            changes[key] = value
    return changes


def _set_pandas(pandas: Any, key: str, value: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the kernel has heard of any deprecation
        pandas.set_option(key, value)


def _set_numpy(numpy: Any, state: tuple[dict[str, Any], dict[str, str]]) -> None:
    printing, errors = state
    if printing != (now := numpy.get_printoptions()):
        numpy.set_printoptions(**{key: value for key, value in printing.items() if key in now})
    if errors != numpy.geterr():
        numpy.seterr(**{key: mode for key, mode in errors.items() if mode not in ("call", "log")})


def _torch_state(torch: Any) -> tuple[Any, ...]:
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    switches = {}
    for name, (read, _) in _TORCH_SWITCHES.items():
        with contextlib.suppress(
            AttributeError, RuntimeError
        ):  # another version, or set through a newer call
            if (value := read(torch)) not in _TORCH_DEFAULTS:
                switches[name] = value
    return vars(torch._tensor_str.PRINT_OPTS), dtype, torch.is_grad_enabled(), switches


def _set_torch(torch: Any, state: tuple[Any, ...]) -> None:
    printing, dtype, gradients, *more = state
    vars(torch._tensor_str.PRINT_OPTS).update(printing)
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_grad_enabled(gradients)
    for name, value in more[0].items() if more else ():
        _TORCH_SWITCHES[name][1](torch, value)


def _cudnn(name: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], object]]:
    return lambda t: getattr(t.backends.cudnn, name), lambda t, value: setattr(t.backends.cudnn, name, value)


def _default_device(torch: Any) -> str:
    # `get_default_device` would start CUDA in the kernel.
    return str(getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", "cpu"))


_TORCH_DEFAULTS = (0, "highest", "cpu")
_TORCH_SWITCHES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "deterministic": (
        lambda t: t.get_deterministic_debug_mode(),
        lambda t, v: t.set_deterministic_debug_mode(v),
    ),
    "matmul": (lambda t: t.get_float32_matmul_precision(), lambda t, v: t.set_float32_matmul_precision(v)),
    "anomaly": (lambda t: t.is_anomaly_enabled(), lambda t, v: t.set_anomaly_enabled(v)),
    "device": (_default_device, lambda t, v: t.set_default_device(v)),
    "cudnn.deterministic": _cudnn("deterministic"),
    "cudnn.benchmark": _cudnn("benchmark"),
}


def _own_hook_ids(hooks: Any) -> None:
    """PyTorch keeps hooks under a count of each process's own, so the job's would replace the kernel's."""
    hooks.RemovableHandle.next_id = int.from_bytes(os.urandom(7), "big")


def _set_sklearn(sklearn: Any, state: dict[str, Any]) -> None:
    now = sklearn.get_config()
    if changes := {key: value for key, value in state.items() if now.get(key, value) != value}:
        sklearn.set_config(**changes)


def _decimal_state(decimal: Any) -> dict[str, Any]:
    now, default = decimal.getcontext(), decimal.DefaultContext
    keys = ("prec", "rounding", "Emin", "Emax")
    return {key: getattr(now, key) for key in keys if getattr(now, key) != getattr(default, key)}


def _logging_state(logging: Any) -> dict[str, Any]:
    """What `logging.basicConfig` did, if it logs to the screen."""
    for handler in logging.root.handlers:
        if type(handler) is logging.StreamHandler and handler.formatter:
            formatter = handler.formatter
            style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(
                type(formatter._style)
            )
            return {
                "level": logging.root.level,
                "format": formatter._fmt,
                "datefmt": formatter.datefmt,
                "style": style or "%",
                "stream": "stdout" if handler.stream is sys.stdout else "stderr",
            }
    return {}


def _log_files(logging: Any) -> list[tuple[Any, ...]]:
    """Those that the notebook set up. A module adds its own again when the job imports it."""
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
    ipython = sys.modules["IPython"].get_ipython()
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


_SETTINGS = {
    "plots": Setting(
        "matplotlib",
        lambda matplotlib: dict(dict.items(matplotlib.rcParams)),
        _each(_set_plot),
        _plot_changes,
    ),
    "pandas": Setting(
        "pandas", lambda pandas: pandas._config.config._global_config, _each(_set_pandas), _pandas_changes
    ),
    "numpy": Setting("numpy", lambda numpy: (numpy.get_printoptions(), numpy.geterr()), _set_numpy),
    "torch": Setting("torch", _torch_state, _set_torch),
    "sklearn": Setting("sklearn", lambda sklearn: sklearn.get_config(), _set_sklearn),
    "decimal": Setting("decimal", _decimal_state, _each(lambda d, k, v: setattr(d.getcontext(), k, v))),
    "logging": Setting(
        "logging",
        _logging_state,
        lambda logging, state: logging.basicConfig(**{**state, "stream": getattr(sys, state["stream"])}),
    ),
    "log files": Setting("logging", _log_files, _set_log_files),
    "recursion": Setting("sys", lambda _: sys.getrecursionlimit(), lambda _, n: sys.setrecursionlimit(n)),
    "warnings": Setting(
        "warnings",
        lambda _: warnings.filters,
        _set_filters,
        lambda _, filters: [_describe_filter(entry) for entry in filters],
    ),
    "shell": Setting(
        "builtins",
        lambda m: _shell_state(m) if "IPython" in sys.modules else shell,
        lambda _, s: shell.update(s),
    ),
}

_last: dict[str, tuple[Any, bytes, str]] = {}


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:
        return False


def _snapshot(value: Any) -> Any:
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return (
        tuple(map(_snapshot, value))
        if type(value) is tuple
        else copy.copy(value)
        if type(value) is list
        else value
    )


def capture() -> tuple[dict[str, bytes], list[str]]:
    """The settings of the libraries that are loaded, and a warning for each that cannot travel."""
    import cloudpickle

    packed, problems = {}, []
    for name, setting in _SETTINGS.items():
        if (module := sys.modules.get(setting.module)) is None:
            continue
        try:
            state = setting.state(module)
        except (AttributeError, TypeError):
            continue  # half imported, or another module of that name
        if name not in _last or not _equal(_last[name][0], state):
            try:
                changes = setting.changes(module, state)
                _last[name] = (_snapshot(state), cloudpickle.dumps(changes) if changes else b"", "")
            except Exception as error:
                _last[name] = (_snapshot(state), b"", f"The {name} settings did not reach the job: {error}")
        _, data, problem = _last[name]
        if data:
            packed[name] = data
        if problem:
            problems.append(problem)
    return packed, problems


def bearing_on_values() -> dict[str, Any]:
    """Of what was last captured: the settings that alter results, where they are not at their defaults."""
    states = {name: state for name, (state, _, _) in _last.items()}
    found = {"decimal": states.get("decimal")}
    if "torch" in states:
        _, dtype, gradients, switches = states["torch"]
        found["torch"] = [*[dtype] * (dtype != "float32"), *["no_grad"] * (not gradients), *switches.items()]
    if "sklearn" in states:
        defaults = sys.modules["sklearn"]._config._global_config
        found["sklearn"] = [
            (k, v) for k, v in states["sklearn"].items() if v != defaults.get(k) and k != "display"
        ]
    if "pandas" in states and _last["pandas"][1]:
        changes = pickle.loads(_last["pandas"][1])
        found["pandas"] = [
            (k, v) for k, v in changes.items() if k.startswith(("mode.", "future.", "compute."))
        ]
    return {name: value for name, value in found.items() if value}


def apply(packed: dict[str, bytes]) -> None:
    when_imported("torch.utils.hooks", _own_hook_ids)
    for name, data in packed.items():
        if name in _SETTINGS:
            when_imported(_SETTINGS[name].module, functools.partial(_write, name, data))


def _write(name: str, data: bytes, module: Any) -> None:
    try:
        _SETTINGS[name].write(module, pickle.loads(data))
    except Exception as error:
        print(f"nbexec: the kernel's {name} settings do not apply here: {error}", file=sys.stderr)
