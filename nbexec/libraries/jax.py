"""JAX: its options and pytree classes are kept in compiled code, so they are set through its own calls."""

from __future__ import annotations

import enum
import os
import sys
from typing import Any

from nbexec.job_context.standard_settings import Setting
from nbexec.serialization.instances import OtherData
from nbexec.serialization.kinds import ATOMS

_FROM_VARIABLES = "environment"


def _read(jax: Any) -> dict[str, Any]:
    values = {k: v for k, v in jax.config.values.items() if type(v) in ATOMS or isinstance(v, enum.Enum)}
    return values | {_FROM_VARIABLES: {k: v for k, v in os.environ.items() if k.startswith("JAX_")}}


def _write(jax: Any, values: dict[str, Any]) -> None:
    """An option keeps what the job's own environment gives it, as through `--env JAX_PLATFORMS=cuda`."""
    now, variables = jax.config.values, values.get(_FROM_VARIABLES, os.environ)
    for name, value in values.items():
        if now.get(name, value) != value and variables.get(name.upper()) == os.environ.get(name.upper()):
            jax.config.update(name, value)


def _register_pytree(cls: type, entry: Any) -> None:
    tree_util = sys.modules["jax._src.tree_util"]
    if cls not in tree_util._registry:
        tree_util.register_pytree_node(cls, entry.to_iter, entry.from_iter)


ADAPTERS = {"Array": OtherData(), "PRNGKeyArray": OtherData()}
SETTING = Setting(_read, _write, bears_on_values=lambda key: key != _FROM_VARIABLES)
REGISTRIES = {"jax._src.tree_util._registry": _register_pytree}
NOT_CARRIED = r"jax\.(_src|config)\."
