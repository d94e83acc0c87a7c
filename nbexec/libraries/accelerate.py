"""Accelerate: all its objects share one record of the processes, which is true of only one job.

The device that it has chosen is chosen again wherever it goes, and what it has prepared moves there.
"""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from nbexec.configuration import environment
from nbexec.libraries.torch import devices, tensors
from nbexec.serialization.instances import ByAttributes

_MADE_ALONE = (
    "nbexec: an Accelerator was made outside this job. It now spans the ranks, but "
    "what it prepared there does not. Call prepare() in this job, or each rank works alone."
)
_USE_CPU = "ACCELERATE_USE_CPU"
_added: list[str] = []
_arrived: weakref.WeakSet[Any] = weakref.WeakSet()


def reduce_chosen_device(device: Any) -> Any:
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    record = state._shared_state if state else {}
    is_chosen = record.get("device") is device and not record["_cpu"]
    return is_chosen and (rebuild_chosen_device, (device.index is not None,))


def rebuild_chosen_device(is_numbered: bool) -> Any:
    import torch
    from accelerate.state import PartialState

    device = PartialState.default_device.fget(None)
    is_one_gpu = device.type == "cuda" and (is_numbered or devices.is_rank())
    return torch.device(devices.own_device("cuda:0")) if is_one_gpu else device


def before_code(accelerate: Any, options: Mapping[str, Any]) -> None:
    """Move to a job's GPU what was prepared where there was none. Its batches now go there."""
    device = accelerate.state.PartialState._shared_state.get("device")
    while _arrived and device and device.type != "cpu":
        accelerator = _arrived.pop()
        for model in accelerator._models:
            if accelerator.device_placement and all(each.is_cpu for each in model.parameters()):
                model.to(device)
        for wrapper in accelerator._optimizers:
            for parameter, each in tensors.kept_beside_parameters(wrapper.optimizer):
                each.data = each.data.to(parameter.device)


def _reduce_accelerator(accelerator: Any) -> Any:
    return rebuild_accelerator, (type(accelerator),), vars(accelerator)


def rebuild_accelerator(cls: type) -> Any:
    accelerator: Any = object.__new__(cls)
    _arrived.add(accelerator)
    return accelerator


def in_rank(_: Any, mentions: Callable[[str], bool]) -> None:
    """Join ranks that have no GPU and would each stay alone, as `accelerate launch --cpu` does."""
    torch = sys.modules["torch"]
    if not (torch.cuda.device_count() or (hasattr(torch, "xpu") and torch.xpu.is_available())):
        _added.extend({_USE_CPU} - os.environ.keys())
        os.environ.setdefault(_USE_CPU, "true")


def _count_again(accelerate: Any) -> None:
    """Replace what the record says of processes and devices, and keep its other settings."""
    partial, whole = accelerate.state.PartialState, accelerate.state.AcceleratorState._shared_state
    partial._reset_state()
    partial(cpu=_USE_CPU in os.environ)
    if whole:
        whole.update(partial._shared_state)


def before_rank(accelerate: Any) -> None:
    """Renew a record that came from the kernel or from another job, since it is not this rank's."""
    if not accelerate.state.PartialState._shared_state:
        return
    if made := [
        each for each in gc.get_objects() if type(each) in (accelerate.Accelerator, accelerate.PartialState)
    ]:
        _count_again(accelerate)
        if any(vars(each).get("_models") or vars(each).get("_dataloaders") for each in made):
            print(_MADE_ALONE, file=sys.stderr)
    else:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def after_rank(accelerate: Any, *_: Any) -> None:
    """Make the record that goes back that of a single process, as the kernel is."""
    if accelerate.state.PartialState._shared_state:
        of_ranks = [name for name in os.environ if name.endswith(("RANK", "_SIZE", "NTASKS"))]
        with environment.having(dict.fromkeys(of_ranks)):
            _count_again(accelerate)
    environment.update(dict.fromkeys(_added))


ADAPTERS = {"Accelerator": ByAttributes(reducer=_reduce_accelerator)}
