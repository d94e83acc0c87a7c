"""scikit-learn: `set_config` follows the kernel's, and a Bunch counts as a plain container.

Where `random_state` is None, NumPy's global generator is used. Many other libraries follow that convention.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbexec.job_context.standard_settings import Setting
from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Kind

if TYPE_CHECKING:
    from nbexec.cells.analysis.rules import LibraryCall

_SEEDS = ("random_state", "seed", "rng", "random_seed")


def _set_sklearn(sklearn: Any, state: dict[str, Any]) -> None:
    now = sklearn.get_config()
    if changes := {key: value for key, value in state.items() if now.get(key, value) != value}:
        sklearn.set_config(**changes)


def drawn_by_call(call: LibraryCall) -> Iterator[str]:
    if not isinstance(call.function, type) and not inspect.isfunction(call.function):
        return
    try:
        defaults = {name: each.default for name, each in inspect.signature(call.function).parameters.items()}
    except Exception:
        return
    shuffles = "shuffle" in call.keywords or defaults.get("shuffle", True)
    if shuffles and any(defaults.get(name, 0) is None for name in _SEEDS):
        yield from ("numpy", "random") if "seed" in defaults else ("numpy",)


def drawn_by_use(cls: type, state: dict[str, Any]) -> Iterator[str]:
    is_unset = state.get("random_state", 0) is None and state.get("shuffle", True) is not False
    shared = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", state)
    if is_unset or any(state.get(name) is shared for name in ("random_state", "_random_state", "rng")):
        yield "numpy"


def template_in(state: dict[str, Any]) -> Any:
    """Return an ensemble's estimator. The ensemble seeds the copies that it makes of that."""
    return state.get("estimator") if "estimator_params" in state else None


CALLS = {"draws_from_numpy": "resample"}
ADAPTERS = {"Bunch": ByOwnPickling(Kind.DATA)}
SETTING = Setting(
    lambda sklearn: sklearn.get_config(),
    _set_sklearn,
    lambda sklearn: sklearn._config._global_config,
    lambda key: key != "display",
)
SWITCHES = "sklearn.experimental"
NOT_CARRIED = r"sklearn\._config"
