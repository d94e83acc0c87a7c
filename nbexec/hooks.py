"""The few calls that go against the direction of imports, such as a job showing its card."""

from __future__ import annotations

import importlib
from typing import Any


def late(module: str) -> Any:
    """A module of a higher layer, imported when it is first needed."""
    return importlib.import_module(module)
