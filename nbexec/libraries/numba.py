"""Numba: a `jitclass` is compiled again on the other side, from the plain class that it was made of."""

from __future__ import annotations

from typing import Any

from nbexec.serialization.instances import CONSTANT
from nbexec.serialization.kinds import Adapter, Kind


def _reduce_jitclass(cls: Any) -> tuple[Any, ...]:
    return rebuild_jitclass, (cls.__base__, list(cls.class_type.struct.items()))


def rebuild_jitclass(plain: type, fields: list[tuple[str, Any]]) -> Any:
    from numba.experimental import jitclass

    return jitclass(plain, fields)


# Calling a compiled function only adds to its compiled versions.
ADAPTERS = {"JitClassType": Adapter(Kind.CLASS, _reduce_jitclass), "Dispatcher": CONSTANT, "DUFunc": CONSTANT}
NOT_CARRIED = r"numba\.(core|np|cpython|experimental|typed)\."
