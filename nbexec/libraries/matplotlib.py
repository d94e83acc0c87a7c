"""matplotlib: `rcParams` follow the kernel's, and a job finds its open figures."""

from __future__ import annotations

import contextlib
from typing import Any

from nbexec.job_context import settings

_JOB_BACKEND = "module://nbexec.worker.figures"
# Each job has its own way to show figures.
_NOT_PLOT_STYLE = {"backend", "backend_fallback", "interactive"}


def open_figures() -> Any:
    from matplotlib._pylab_helpers import Gcf

    return Gcf


def use_job_backend(matplotlib: Any) -> None:
    with contextlib.suppress(AttributeError):  # another module of that name
        if getattr(vars(matplotlib).get("pyplot"), "_backend_mod", None):
            matplotlib.pyplot.switch_backend(_JOB_BACKEND)
        else:
            dict.__setitem__(matplotlib.rcParams, "backend", _JOB_BACKEND)


def _plot_changes(matplotlib: Any, state: dict[str, Any]) -> dict[str, Any]:
    # The job's matplotlibrc may differ from the kernel's, so compare with the built-in defaults too.
    bases = [dict(dict.items(rc)) for rc in (matplotlib.rcParamsDefault, matplotlib.rcParamsOrig)]
    return {
        key: value
        for key, value in state.items()
        if key not in _NOT_PLOT_STYLE
        # A list of fonts that was changed in place is the defaults' list too.
        and (
            (key.startswith("font.") and type(value) is list)
            or not all(settings.equal(b.get(key), value) for b in bases)
        )
    }


def _set_plot(matplotlib: Any, key: str, value: Any) -> None:
    if not settings.equal(dict.get(matplotlib.rcParams, key), value):
        matplotlib.rcParams[key] = value


SETTING = settings.Setting(
    lambda matplotlib: dict(dict.items(matplotlib.rcParams)), settings.for_each_key(_set_plot), _plot_changes
)
