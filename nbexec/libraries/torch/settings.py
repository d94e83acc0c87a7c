"""The settings that PyTorch keeps in compiled code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from nbexec.job_context.standard_settings import Setting
from nbexec.libraries.torch.devices import has_device


def _read_settings(torch: Any) -> dict[str, Any]:
    values = {f"print {key}": value for key, value in vars(torch._tensor_str.PRINT_OPTS).items()}
    for name, (read, _, _) in _SWITCHES.items():
        try:
            values[name] = read(torch)
        except (AttributeError, RuntimeError):  # another version, or a newer call set it
            continue
    return values


def _write_settings(torch: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name.startswith("print "):
            setattr(torch._tensor_str.PRINT_OPTS, name.removeprefix("print "), value)
        elif value is not None and (name != "device" or has_device(value)):
            _SWITCHES[name][1](torch, value)


def _backend(path: str, default: Any) -> _Switch:
    owner, _, name = f"backends.{path}".rpartition(".")
    find = operator.attrgetter(owner)
    return lambda torch: getattr(find(torch), name), lambda torch, v: setattr(find(torch), name, v), default


def _calls(read: str, write: str, default: Any) -> _Switch:
    return lambda t: operator.attrgetter(read)(t)(), lambda t, v: operator.attrgetter(write)(t)(v), default


def _default_device(torch: Any) -> str:
    # `get_default_device` would start CUDA in the kernel.
    return str(getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", "cpu"))


# The older switches set some of these, so these come last.
_OF_PRECISION = {
    **{f"cuda.matmul.allow_{kind}_reduced_precision_reduction": True for kind in ("fp16", "bf16")},
    "cuda.matmul.allow_fp16_accumulation": False,
    **{f"{owner}fp32_precision": "none" for owner in ("", "cudnn.", "cuda.matmul.", "mkldnn.matmul.")},
    **{f"cudnn.{owner}.fp32_precision": "tf32" for owner in ("conv", "rnn")},
}
_Switch = tuple[Callable[[Any], Any], Callable[[Any, Any], object], Any]  # to read, to write, and the default
_SWITCHES: dict[str, _Switch] = {
    "dtype": (
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
        "float32",
    ),
    "device": (
        _default_device,
        lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
    "gradients": _calls("is_grad_enabled", "set_grad_enabled", True),
    "deterministic": _calls("get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    "matmul": _calls("get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
    "anomaly": _calls("is_anomaly_enabled", "set_anomaly_enabled", False),
    **{
        f"{kind} attention": _calls(
            f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp", True
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{f"cudnn.{name}": _backend(f"cudnn.{name}", False) for name in ("deterministic", "benchmark")},
    **{name: _backend(name, True) for name in ("cudnn.enabled", "cudnn.allow_tf32", "mkldnn.enabled")},
    **{name: _backend(name, default) for name, default in _OF_PRECISION.items()},
}
SETTING = Setting(
    _read_settings,
    _write_settings,
    lambda torch: {name: default for name, (_, _, default) in _SWITCHES.items()},
    lambda key: not key.startswith("print "),
)
