"""Transformers: `TrainingArguments` chooses a device once. Each process that gets one chooses again."""

from __future__ import annotations

import sys
from typing import Any

from nbexec.libraries.accelerate import rebuild_chosen_device
from nbexec.libraries.torch.devices import is_rank
from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Deferred


def _reduce_arguments(arguments: Any) -> Any:
    state = dict(vars(arguments))
    if "_setup_devices" in state and not arguments.use_cpu:
        state["_setup_devices"] = Deferred(lambda *_: (rebuild_chosen_device, (True,)))
        if state.get("_n_gpu") == sys.modules["torch"].cuda.device_count():  # else something has set it
            state["_n_gpu"] = Deferred(lambda *_: (rebuild_gpu_count, ()))
    return object.__new__, (type(arguments),), state


def rebuild_gpu_count() -> int:
    """Return how many GPUs one process trains on."""
    import torch

    return int(min(torch.cuda.device_count(), 1) if is_rank() else torch.cuda.device_count())


WRAPS_SETTERS = True
ADAPTERS = {"TrainingArguments": ByOwnPickling(reducer=_reduce_arguments)}
