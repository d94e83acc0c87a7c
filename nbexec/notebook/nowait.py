"""A cell that starts with `%%nowait` runs here and now, on the variables and files as they stand."""

from __future__ import annotations

import re

_FIRST_LINE = re.compile(r"\s*%%nowait[ \t]*(#.*)?(\r?\n|$)")


def is_one(source: str) -> bool:
    return bool(_FIRST_LINE.match(source))
