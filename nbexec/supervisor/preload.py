"""Tells a fork server which of the libraries that its client has imported to import too."""

from __future__ import annotations

import os
import sys
from typing import Any

from nbexec.configuration import environment
from nbexec.store import Environment, Store
from nbexec.system import wire

# Only libraries that are slow to import and known to survive a fork. Importing mpi4py, JAX or
# TensorFlow starts things that a fork cannot use.
_FORK_SAFE = (
    *("numpy", "scipy", "pandas", "xarray", "sympy", "networkx", "joblib"),
    *("matplotlib", "mpl_toolkits", "seaborn", "PIL", "skimage"),
    *("sklearn", "statsmodels", "xgboost", "lightgbm", "torch", "torchvision"),
)
_NOT_FORK_SAFE = ("tensorflow", "jax", "mpi4py")
_ON_TORCH = ("transformers", "tokenizers")
_STARTS_CUDA = ("torch.utils.cpp_extension", "torch._inductor")  # no fork could use it then
_INSTALLED = ("site-packages", "dist-packages")


class Imports:
    def __init__(self) -> None:
        self._count = 0
        self._told: set[str] = set()

    @property
    def changed(self) -> bool:
        return len(sys.modules) != self._count

    def news(self, store: Store) -> wire.Message | None:
        if not self.changed:
            return None
        first, modules = not self._count, sys.modules.copy()
        self._count = len(modules)
        packages = {name for name in _FORK_SAFE if _installed(modules.get(name))}
        packages |= {name for name in _ON_TORCH if _installed(modules.get(name)) and _is_harmless(modules)}
        names = [n for n in modules if n.partition(".")[0] in packages and n not in self._told and _wanted(n)]
        self._told.update(names)
        if not names and not first:
            return None
        ipython = modules.get("IPython")
        return {
            "environment": store.put_environment(Environment(environment.travelling(os.environ), [], {})),
            "python": sys.executable,
            "path": [entry for entry in sys.path if isinstance(entry, str) and entry.endswith(_INSTALLED)],
            "modules": sorted(names, key=lambda name: name.count(".")),
            "shell": bool(ipython and hasattr(ipython, "get_ipython") and ipython.get_ipython()),
        }


def _installed(module: Any) -> bool:
    """Tell whether a module is installed. A checkout that is being edited is frozen with each job."""
    path = getattr(module, "__file__", None) or ""
    return any(f"/{folder}/" in path for folder in _INSTALLED)


def _is_harmless(modules: dict[str, Any]) -> bool:
    """Tell whether Transformers is safe to fork: what it may have brought in here, it would there."""
    has_gpus = "+cpu" not in str(getattr(modules.get("torch"), "__version__", "+cpu"))
    return modules.keys().isdisjoint(_NOT_FORK_SAFE + _STARTS_CUDA if has_gpus else _NOT_FORK_SAFE)


def _wanted(name: str) -> bool:
    gui = name.startswith("matplotlib.backends.") and not name.endswith(".backend_agg")
    is_near_the_top = name.removeprefix("transformers.").count(".") <= 2
    return is_near_the_top and not (gui or name.startswith(_STARTS_CUDA) or name.endswith("__main__"))
