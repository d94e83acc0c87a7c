"""Lets a job, a sweep or a pilot show itself. This is the client's one call up into `notebook`."""

from __future__ import annotations

import importlib
from typing import Any


def _presenter() -> Any:
    return importlib.import_module("nbexec.notebook.present")


class HasCard:
    def widget(self) -> Any:
        """Return its card, to place in a layout."""
        return _presenter().widget_for(self)

    def _ipython_display_(self) -> None:
        _presenter().show(self)
