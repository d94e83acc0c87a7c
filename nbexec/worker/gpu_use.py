"""Samples what a job's processes do on NVIDIA's GPUs, through NVML. That starts no CUDA."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Collection
from typing import Any

import psutil

from nbexec.store import JobFolder, gpus
from nbexec.store.gpus import Gpu


@functools.cache
def _nvml(pid: int) -> Any:
    """Return the library, started for this process, or None if the machine or this Python lacks it."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    """Return None for what a GPU does not tell, as one does that is divided by MIG."""
    try:
        return question(*arguments)
    except _nvml(os.getpid()).NVMLError:
        return None


class GpuUse:
    """Follows one job. Its GPUs are those that its processes hold, since their numbers mean little."""

    def __init__(self, asked: int) -> None:
        self._asked, self._began = asked, time.monotonic()
        self._sampled = self._began
        self._last: dict[str, Gpu] = {}

    def sample(self, pids: Collection[int]) -> list[Gpu]:
        if not (nvml := _nvml(os.getpid())):
            return []
        now, count = time.monotonic(), _ask(nvml.nvmlDeviceGetCount) or 0
        devices = filter(None, (_ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)))
        looks = [_look(nvml, device, pids, has_all=count == self._asked) for device in devices]
        found = [self._add(look, now) for look in looks]
        self._sampled = now
        return gpus.joined(found, self._asked, max)

    def _add(self, look: Gpu, now: float) -> Gpu:
        """Return a GPU's figures with all the earlier samples taken in."""
        last = self._last.get(look.uuid, Gpu(look.name))
        step, mean, idle = now - self._sampled, last.mean_use, 0.0
        if look.use is not None:
            mean = (mean or 0.0) + (look.use - (mean or 0.0)) * step / max(now - self._began, 1e-9)
            idle = 0.0 if look.use else last.idle + step
        peak = last.peak_memory if look.memory is None else max(last.peak_memory or 0, look.memory)
        uuid = look.uuid if look.memory or last.uuid else ""
        self._last[look.uuid] = look._replace(uuid=uuid, mean_use=mean, peak_memory=peak, idle=idle)
        return self._last[look.uuid]


def _look(nvml: Any, device: Any, pids: Collection[int], *, has_all: bool) -> Gpu:
    """Read one GPU. If its processes cannot be told, it counts whole where the job `has_all` GPUs."""
    gpu = Gpu(_ask(nvml.nvmlDeviceGetName, device) or "GPU", _ask(nvml.nvmlDeviceGetUUID, device) or "")
    holders = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, device)
    own = [each.usedGpuMemory for each in holders or () if each.pid in pids]
    # In a container, a process of the job is listed under an id that nothing has here.
    if not own and holders is not None and all(psutil.pid_exists(each.pid) for each in holders):
        return gpu._replace(use=0.0, memory=0)
    if not (own or has_all):
        return gpu
    rates, whole = (
        _ask(nvml.nvmlDeviceGetUtilizationRates, device),
        _ask(nvml.nvmlDeviceGetMemoryInfo, device),
    )
    memory = sum(own) if own and None not in own else whole and whole.used
    return gpu._replace(use=rates and rates.gpu / 100, memory=memory)


def note_last_look(folder: JobFolder, attempt: int) -> None:
    """From inside a job whose code has ended: add a GPU that it has taken since the last sample."""
    asked, usage = folder.record.options["gpus"], folder.read_usage(attempt) or {}
    if last := GpuUse(asked).sample([os.getpid()]):
        unknown = (each._replace(mean_use=None, idle=0.0) if each.uuid else each for each in last)
        folder.write_usage(
            attempt, usage | {"gpus": gpus.joined([*gpus.of_usage(usage), *unknown], asked, max)}
        )
