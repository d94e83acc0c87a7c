"""scikit-learn: `set_config` follows the kernel's, and a Bunch counts as a plain container."""

from __future__ import annotations

from typing import Any

from nbexec.job_context.standard_settings import Setting
from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Kind


def _set_sklearn(sklearn: Any, state: dict[str, Any]) -> None:
    now = sklearn.get_config()
    if changes := {key: value for key, value in state.items() if now.get(key, value) != value}:
        sklearn.set_config(**changes)


ADAPTERS = {"Bunch": ByOwnPickling(Kind.DATA)}
SETTING = Setting(
    lambda sklearn: sklearn.get_config(),
    _set_sklearn,
    lambda sklearn: sklearn._config._global_config,
    lambda key: key != "display",
)
SWITCHES = "sklearn.experimental"
NOT_CARRIED = r"sklearn\._config"
