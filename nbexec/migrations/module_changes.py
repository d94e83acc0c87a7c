"""Turns a change to a module, as d620c92 stored it, into the patch that is stored today."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def upgrade(stored: Sequence[Any]) -> Sequence[Any]:
    if len(stored) == 4:
        return stored
    module, path, how, step, value, before, _ = stored
    if how == "patch":
        how, value = value
    elif how == "register":
        how, value = "class", ((), (), [value])
    elif how in ("set", "delete"):
        how, value = "entry", (step, value) if how == "set" else (step,)
    elif how == "reset":
        value = (step,)
    return (module, path), how, value, before
