"""What spans the ranks of a job leaves it without its process group."""

from __future__ import annotations

import functools
import os
import pickle
import sys
from typing import Any

from nbexec.serialization.instances import ByOwnPickling
from nbexec.serialization.kinds import Comparison


class DataParallel(ByOwnPickling):
    """Sends a DistributedDataParallel without its process group. It joins the one that it next finds."""

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        return object.__new__, (type(value),), _without_group(value), None, None, fill_distributed

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        return "distributed", _without_group(value)

    def apply(self, target: Any, how: str, content: Any) -> None:
        vars(target).clear()
        fill_distributed(target, content)


def _without_group(wrapper: Any) -> dict[str, Any]:
    if getattr(getattr(wrapper, "process_group", None), "group_desc", "default_pg") != "default_pg":
        raise pickle.PicklingError("it works in a process group of its own, which cannot leave its job")
    own = {
        name: each
        for name, each in vars(wrapper).items()
        if name not in ("process_group", "reducer", "logger")
    }
    if getattr(own.get("forward"), "func", None) is _forward_alone:
        del own["forward"]
    return own


def fill_distributed(wrapper: Any, state: dict[str, Any]) -> None:
    vars(wrapper).update(state, forward=functools.partial(_forward_alone, wrapper))


def _forward_alone(wrapper: Any, *args: Any, **named: Any) -> Any:
    if not sys.modules["torch"].distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and sys.modules["torch"].is_grad_enabled():
            raise RuntimeError(
                "Call init_process_group() before this DistributedDataParallel trains on ranks."
            )
        return wrapper.module(*args, **named)
    del vars(wrapper)["forward"]
    if wrapper.device_ids:  # they were rank 0's
        wrapper.device = next(wrapper.parameters()).device
        wrapper.device_ids, wrapper.output_device = [wrapper.device.index], wrapper.device.index
    wrapper.__setstate__({**vars(wrapper)})
    return wrapper.forward(*args, **named)
