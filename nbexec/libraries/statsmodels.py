"""statsmodels: a model evaluates its formula again as it loads, so what the formula names goes with it."""

from __future__ import annotations

import re
import types
from typing import Any

from nbexec.serialization.kinds import Comparison
from nbexec.serialization.left_out import WithAttributes
from nbexec.serialization.namespace import main_namespace


def _named_by_formula(data: Any) -> dict[str, Any]:
    """Return what the formula names: the right side as patsy kept it, and the rest from the notebook."""
    notebook = main_namespace()
    called = re.findall(r"(?<![\w.])(\w+)(?:\.\w+)*\(", data.formula)
    named = {name: notebook[name] for name in called if name in notebook}
    spec = vars(data).get("model_spec") or vars(data).get("design_info")
    for factor in getattr(spec, "factor_infos", {}).values():
        for namespace in getattr(factor.state.get("eval_env"), "_namespaces", ()):
            named |= namespace
    return named


def fill_model_data(data: Any, content: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Call `__setstate__` under frames that have the names, since it looks in up to four of its callers."""
    state, named = content
    call = types.FunctionType((lambda f, *args: f(*args)).__code__, main_namespace() | named)
    call(call, call, call, data.__setstate__, state)


class _ModelData(WithAttributes):
    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        if not isinstance(vars(value).get("formula"), str):
            return super().reduce(value, sink, bases)
        make, arguments, state, *_ = value.__reduce_ex__(5)
        return make, arguments, (state, _named_by_formula(value)), None, None, fill_model_data

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        if not isinstance(vars(value).get("formula"), str):
            return super().patch(value, change)
        return "formula", change.reduce(value)[2]

    def apply(self, target: Any, how: str, content: Any) -> None:
        if how == "formula":
            fill_model_data(target, content)
        else:
            super().apply(target, how, content)


ADAPTERS = {"ModelData": _ModelData()}
