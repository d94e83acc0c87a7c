"""Tokenizers: a tokenizer's state is all of it, and can be set on one that is in use."""

from __future__ import annotations

from typing import Any

from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Comparison


class _Tokenizers(ByOwnPickling):
    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "state", (value.__getstate__(), ())


ADAPTERS = {"tokenizers.Tokenizer": _Tokenizers()}
