"""logging: a handler of any class travels without its lock, and adds to the end of its file."""

from __future__ import annotations

import copyreg
import logging
import sys
from collections.abc import Iterable
from typing import Any

from nbexec.job_context.standard_settings import Setting
from nbexec.serialization import files
from nbexec.serialization.instances import CONSTANT, ByOwnPickling
from nbexec.serialization.kinds import Adapter, Comparison, Kind

_OF_THE_PROCESS = ("lock", "_closed", "_builtin_open")


def _state(handler: Any) -> tuple[tuple[str, Any], ...]:
    state = {name: value for name, value in vars(handler).items() if name not in _OF_THE_PROCESS}
    if isinstance(handler, logging.FileHandler):
        if files.is_log(stream := state.pop("stream", None)):
            files.share(stream)
        del state["mode"]
        state["baseFilename"] = files.for_client(handler.baseFilename)
    elif type(state.get("stream")).__module__.startswith("ipykernel") and state["stream"] is not sys.stdout:
        state["stream"] = sys.stderr
    return tuple(state.items())


class _Handlers(ByOwnPickling):
    def children(self, value: Any) -> Iterable[Any]:
        return [type(value), *(each for name, each in vars(value).items() if name not in ("lock", "stream"))]

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        return copyreg.__newobj__, (type(value),), _state(value), None, None, fill_handler  # type: ignore[attr-defined]

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "handler", tuple(item for item in _state(value) if item[0] in change.rebound)

    def apply(self, target: Any, how: str, content: Any) -> None:
        vars(target).update(content)


def fill_handler(handler: Any, state: Any) -> None:
    logging.Handler.__init__(handler)
    vars(handler).update(state)
    if isinstance(handler, logging.FileHandler):
        vars(handler).update(stream=None, mode="a", _builtin_open=open)
        handler.baseFilename = files.for_log(handler.baseFilename)


class _Loggers(Adapter):
    """Has a cell that uses a logger claim only the notebook's own handlers that its records reach."""

    def children(self, value: Any) -> Iterable[Any]:
        own = [each for each in value.handlers if type(each).__module__ == "__main__"]
        return [*own, *filter(None, [value.propagate and value.parent])]


CALLS = {"changes_settings": "basicConfig dictConfig fileConfig", "is_harmless": "info debug"}
ADAPTERS = {"Handler": _Handlers(), "Logger": _Loggers(Kind.HOLDER), "LoggerAdapter": CONSTANT}
NOT_CARRIED = r"logging\.(_handlerList|Logger\.manager|lastResort|_srcfile|_warnings_showwarning)"
SETTING = Setting(
    lambda logging: {
        "disable": logging.root.manager.disable,
        "captureWarnings": logging._warnings_showwarning is not None,
    },
    lambda logging, values: [getattr(logging, name)(value) for name, value in values.items()],
    lambda logging: {"disable": 0, "captureWarnings": False},
)
