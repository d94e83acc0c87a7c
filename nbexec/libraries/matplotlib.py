"""matplotlib: `rcParams` follow the kernel's, and a job finds its open figures."""

from __future__ import annotations

import contextlib
from typing import Any

from nbexec.job_context import settings
from nbexec.job_context.standard_settings import Setting
from nbexec.objects.clock import equal
from nbexec.serialization.left_out import WithAttributes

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


def _style(parameters: Any) -> dict[str, Any]:
    return {key: value for key, value in dict.items(parameters) if key not in _NOT_PLOT_STYLE}


def _defaults(matplotlib: Any) -> dict[str, Any]:
    # The job's matplotlibrc may differ from the kernel's. A list of fonts is the defaults' very list.
    built_in, of_file = _style(matplotlib.rcParamsDefault), _style(matplotlib.rcParamsOrig)
    alike = ((key, value) for key, value in built_in.items() if equal(of_file.get(key), value))
    return {key: value for key, value in alike if not (key.startswith("font.") and type(value) is list)}


def _set_plot(matplotlib: Any, key: str, value: Any) -> None:
    if not equal(dict.get(matplotlib.rcParams, key), value):
        matplotlib.rcParams[key] = value


class _Figures(WithAttributes):
    rebuilds_itself = True  # a copy makes a canvas of its own


class _Callbacks(_Figures):
    """Keeps the callbacks that pickles drop, by which an image follows its norm, and a colorbar its image."""

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        for cid, reference in value.callbacks.get("changed", {}).items():
            if getattr(reference(), "__name__", "") in ("changed", "update_normal"):
                value._pickled_cids.add(cid)
        return super().reduce(value, sink, bases)


CALLS = {"changes_settings": "rc rcdefaults", "is_of_process": "setp", "spares_numpy": r"matplotlib\..*"}
ADAPTERS = {"CallbackRegistry": _Callbacks(), "Figure": _Figures()}
SETTING = Setting(lambda matplotlib: _style(matplotlib.rcParams), settings.for_each_key(_set_plot), _defaults)
NOT_CARRIED = r"matplotlib\.(rcParams|_pylab_helpers|pyplot|backends|_mathtext)"
