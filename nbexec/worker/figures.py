"""This matplotlib backend shows figures on the job's card, with or without IPython."""

from __future__ import annotations

import base64
import io
import struct
import sys
from typing import Any

from matplotlib import rcParams
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba

from nbexec.job_context.tracking.tracker import tracker
from nbexec.libraries.matplotlib import open_figures
from nbexec.worker.attempt import Attempt


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        """In a notebook, `figure.show()` leaves the figure for the end of the cell."""


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager  # type: ignore[assignment]


def _ipython() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _formats() -> set[str]:
    inline = ipython.config.get("InlineBackend", {}) if (ipython := _ipython()) else {}
    chosen = inline.get("figure_formats") or inline.get("figure_format")
    chosen = chosen or tracker.received.shell.get("figure_formats")
    names = {chosen} if isinstance(chosen, str) else set(chosen or ["png"])
    return {{"jpg": "jpeg", "png2x": "retina"}.get(name, name) for name in names}


def render(figure: Any, kind: str, formats: set[str] | None = None) -> Any:
    """Return what IPython's formatters do: data, or data and metadata, or None if it is not wanted."""
    formats = formats or _formats()
    retina = kind == "png" and "retina" in formats
    if not (retina or kind in formats) or not (figure.axes or figure.lines):
        return None
    if type(figure.canvas).__name__ == "FigureCanvasBase":
        FigureCanvasAgg(figure)
    file = io.BytesIO()
    colours = {"facecolor": figure.get_facecolor(), "edgecolor": figure.get_edgecolor()}
    dpi = figure.dpi * (2 if retina else 1)
    figure.canvas.print_figure(file, format=kind, dpi=dpi, bbox_inches="tight", **colours)
    data = file.getvalue()
    if kind == "svg":
        return data.decode()
    if not retina:
        return base64.b64encode(data).decode()
    width, height = struct.unpack(">ii", data[16:24])
    return base64.b64encode(data).decode(), {"width": width // 2, "height": height // 2}


def show(*_: Any, close: bool = True, **__: Any) -> None:
    """`plt.show()` calls this, to show each open figure and close it."""
    try:
        for manager in open_figures().get_all_fig_managers():
            _publish(manager.canvas.figure)
    finally:
        if close:
            open_figures().destroy_all()


def _background(figure: Any) -> dict[str, str]:
    """Return the metadata that keeps a transparent figure readable in any theme."""
    if to_rgba(figure.get_facecolor())[3] >= 0.5:
        return {}
    labels = (label for axes in figure.axes for label in axes.get_xticklabels())
    ink = next((label.get_color() for label in labels), rcParams["text.color"])
    return {"needs_background": "dark" if sum(to_rgba(ink)[:3]) > 1.5 else "light"}


def _publish(figure: Any) -> None:
    if ipython := _ipython():
        data, metadata = ipython.display_formatter.format(figure)
        ipython.display_pub.publish(data, metadata | _background(figure))
        return
    data = {"text/plain": repr(figure)}
    if image := render(figure, "png", {"png"}):
        data["image/png"] = image
    if Attempt.current:
        Attempt.current.emit({"type": "display", "data": data, "metadata": _background(figure)})


def show_the_rest() -> None:
    """Show what is open at the end of a cell, unless the cell has chosen another backend."""
    if all(isinstance(manager, FigureManager) for manager in open_figures().get_all_fig_managers()):
        show()
