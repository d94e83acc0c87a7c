"""Turns every tqdm bar in a job into the job's progress."""

from __future__ import annotations

import functools
import sys
from typing import Any

from nbexec.job_context.tracking.tracker import when_imported
from nbexec.worker.job_api import as_number, report

_MOST_BARS = 6
_WIDGET_METHODS = ("status_printer", "display", "colour", "__iter__", "update", "close", "clear", "reset")

_open: dict[int, dict[str, Any]] = {}  # outermost first


class _NullFile:
    """A bar that goes to the card draws itself here."""

    encoding = "utf-8"

    def write(self, text: str) -> int:
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return True  # or `disable=None` would turn the bar off


def install() -> None:
    when_imported("tqdm.std", _patch_text_bar)
    when_imported("tqdm.notebook", _patch_widget_bar)


def forget_bars() -> None:
    _open.clear()


def _patch_text_bar(module: Any) -> None:
    bar_class = module.tqdm
    start, display, close = bar_class.__init__, bar_class.display, bar_class.close

    @functools.wraps(start)
    def new_start(bar: Any, *args: Any, **options: Any) -> None:
        file = args[4] if len(args) > 4 else options.get("file")
        if file in (None, sys.stdout, sys.stderr) and not options.get("gui"):
            bar.nbexec_card = True
            if len(args) > 4:
                args = (*args[:4], _NullFile(), *args[5:])
            else:
                options["file"] = _NullFile()
        start(bar, *args, **options)

    @functools.wraps(display)
    def new_display(bar: Any, *args: Any, **options: Any) -> Any:
        if not hasattr(bar, "nbexec_card"):
            return display(bar, *args, **options)
        if not bar.disable:
            _open[id(bar)] = _describe(bar)
            _report()
        return True

    @functools.wraps(close)
    def new_close(bar: Any) -> None:
        if id(bar) in _open:
            if len(_open) == 1:  # the last bar stays on the card, with its final count
                _open[id(bar)] = _describe(bar)
                _report()
            _open.pop(id(bar), None)
        close(bar)

    bar_class.__init__, bar_class.display, bar_class.close = new_start, new_display, new_close


def _patch_widget_bar(module: Any) -> None:
    """Patch the class in place, so that it still means the widget bar if it goes back to the kernel."""
    bar_class = module.tqdm_notebook
    for name in _WIDGET_METHODS:
        if name in vars(bar_class):
            delattr(bar_class, name)

    def start(bar: Any, *args: Any, display: bool = True, **options: Any) -> None:
        if isinstance(options.get("ncols"), str):  # a CSS width
            del options["ncols"]
        super(bar_class, bar).__init__(*args, **options)

    bar_class.__init__ = start


def _describe(bar: Any) -> dict[str, Any]:
    state = bar.format_dict
    done, elapsed = as_number(state["n"]) or 0, state["elapsed"]
    words = (str(state["prefix"] or "").rstrip(": "), str(state["postfix"] or ""))
    return {
        "done": done,
        "total": as_number(state["total"]),
        "text": " ".join(filter(None, words)),
        "rate": as_number(state["rate"] or ((done - state.get("initial", 0)) / elapsed if elapsed else None)),
        "unit": str(state["unit"]),
    }


def _report() -> None:
    bars = list(_open.values())[:_MOST_BARS]
    if bars:
        report({**bars[0], "inner": bars[1:]})
