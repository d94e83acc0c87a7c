"""Pint: a quantity keeps its own registry. Pint's pickling would move it to the application's registry."""

from __future__ import annotations

import sys
from typing import Any

from nbexec.serialization.instances import ByOwnPickling, OtherData, fill_attributes
from nbexec.serialization.kinds import Adapter, Comparison, Kind


def _reduce(value: Any) -> Any:
    if value._REGISTRY is sys.modules["pint"].get_application_registry().get():
        return None
    attributes = tuple((name, each) for name, each in vars(value).items() if name != "_dimensionality")
    return object.__new__, (type(value),), attributes, None, None, fill_attributes


class _Quantities(OtherData):
    def children(self, value: Any) -> Any:
        return [value._magnitude]

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any]:
        return "quantity", (value._magnitude, value._units)

    def apply(self, target: Any, how: str, content: Any) -> None:
        target._magnitude, target._units = content
        target._dimensionality = None


class _Registries(ByOwnPickling):
    """Has no cell wait for the use of a registry, which fills only its caches."""

    kind = Kind.DATA

    def children(self, value: Any) -> Any:
        return ()


CALLS = {"writes": "ito ito_base_units ito_reduced_units"}
ADAPTERS = {
    "PlainQuantity": _Quantities(reducer=_reduce),
    "PlainUnit": Adapter(Kind.CONSTANT, _reduce),
    "GenericPlainRegistry": _Registries(),
}
