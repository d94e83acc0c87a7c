"""Pydantic: `Box[int]` is one class, which each side gets from Pydantic's own table of such classes."""

from __future__ import annotations

import operator
from typing import Any

from nbexec.serialization.standard_types import Classes


def _reduce_generic(cls: Any) -> Any:
    facts = vars(cls).get("__pydantic_generic_metadata__") or {}
    return facts.get("origin") and (operator.getitem, (facts["origin"], facts["args"]))


ADAPTERS = {"ModelMetaclass": Classes(reducer=_reduce_generic)}
