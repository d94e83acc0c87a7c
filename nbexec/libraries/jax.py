"""JAX: its options and pytree classes are kept in compiled code, so they are set through its own calls."""

from __future__ import annotations

import enum
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from nbexec.job_context.standard_settings import Setting
from nbexec.serialization.instances import OtherData
from nbexec.serialization.kinds import ATOMS
from nbexec.store.layout import SECOND_PORT

_FROM_VARIABLES = "environment"
_is_loading = True  # a rank's code has not begun


def _read(jax: Any) -> dict[str, Any]:
    values = {k: v for k, v in jax.config.values.items() if type(v) in ATOMS or isinstance(v, enum.Enum)}
    return values | {_FROM_VARIABLES: {k: v for k, v in os.environ.items() if k.startswith("JAX_")}}


def _write(jax: Any, values: dict[str, Any]) -> None:
    """Set the options, but for those that the job's own environment gives, as `--env JAX_PLATFORMS=cuda`."""
    now, variables = jax.config.values, values.get(_FROM_VARIABLES, os.environ)
    for name, value in values.items():
        if now.get(name, value) != value and variables.get(name.upper()) == os.environ.get(name.upper()):
            jax.config.update(name, value)


def _register_pytree(cls: type, entry: Any) -> None:
    tree_util = sys.modules["jax._src.tree_util"]
    if cls not in tree_util._registry:
        tree_util.register_pytree_node(cls, entry.to_iter, entry.from_iter)


def in_rank(jax: Any, mentions: Callable[[str], bool]) -> None:
    """Tell JAX of the ranks. It does not read torchrun's variables, and under Slurm may take a busy port."""
    clusters = importlib.import_module("jax._src.clusters.cluster")
    bridge: Any = sys.modules["jax._src.xla_bridge"]

    def read(name: str) -> Any:
        return classmethod(lambda cls: int(os.environ[name]))

    address = f"{os.environ['MASTER_ADDR']}:{os.environ[SECOND_PORT]}"
    members = {
        "name": "nbexec",
        "is_env_present": classmethod(lambda cls: True),
        "get_coordinator_address": classmethod(lambda cls, *_, **__: address),
        "get_process_count": read("WORLD_SIZE"),
        "get_process_id": read("RANK"),
        "get_local_process_id": read("LOCAL_RANK"),
    }
    known = clusters.ClusterEnv._cluster_types
    type("Ranks", (clusters.ClusterEnv,), members)
    known.insert(0, known.pop())
    if not mentions("distributed.initialize()"):
        return
    initialize, backends = jax.distributed.initialize, bridge.backends

    # That call must come before JAX makes any array, and the job's inputs are loaded ahead of its code.
    def initialize_first() -> Any:
        bridge.backends = backends
        if not jax.distributed.is_initialized() and _is_loading:
            initialize()
            jax.distributed.initialize = lambda: None
        return backends()

    bridge.backends = initialize_first


def before_rank(jax: Any) -> None:
    global _is_loading
    _is_loading = False


ADAPTERS = {"Array": OtherData(), "PRNGKeyArray": OtherData()}
SETTING = Setting(_read, _write, bears_on_values=lambda key: key != _FROM_VARIABLES)
REGISTRIES = {"jax._src.tree_util._registry": _register_pytree}
OF_THE_MACHINE = r"jax\.((local_)?(devices|device_count)|default_backend)"
NOT_CARRIED = r"jax\.(_src|config)\."
