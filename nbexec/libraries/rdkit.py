"""RDKit: by default its pickles drop a molecule's properties, and round its coordinates."""

from __future__ import annotations

import sys
from typing import Any

from nbexec.serialization.instances import ByOwnPickling


def _reduce(molecule: Any) -> tuple[Any, ...]:
    options = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    make, _, *state = molecule.__reduce__()
    return make, (molecule.ToBinary(options.AllProps | options.CoordsAsDouble),), *state


ADAPTERS = {"rdkit.Chem.rdchem.Mol": ByOwnPickling(reducer=_reduce)}
