"""Decides on which device a tensor lands, and remembers the one that it could not have.

That device is the tensor's home. It is noted on the storage, so it holds for each view too.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from nbexec.cells import caveats
from nbexec.cells.analysis.rules import of_libraries
from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.serialization import loading
from nbexec.serialization.kinds import quoted
from nbexec.serialization.namespace import main_namespace
from nbexec.store.layout import RANK_VARIABLE

_HOME, _ASKED_FOR_CPU = "nbexec_home", "nbexec_asked_for_cpu"
_FIRST_GPU = "cuda:0"
_IN_KERNEL = (
    "The job's tensors were on {0}, which {1}, so here they are on the CPU. "
    "A job that has {0} gets them on it again."
)
_IN_JOB = "The notebook's tensors were on {0}, which this job does not have, so here they are on the CPU."
_told: set[str] = set()


@functools.cache
def has_device(name: str) -> bool:
    import torch

    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return True
    module = getattr(torch, device.type, None)
    return bool(module and module.is_available() and (device.index or 0) < module.device_count())


def home_of(tensor: Any) -> str:
    return vars(tensor.untyped_storage()).get(_HOME) or str(tensor.device)


def set_home(tensor: Any, device: str) -> None:
    if device != str(tensor.device):
        vars(tensor.untyped_storage())[_HOME] = device


def keep_beside(tensor: Any, owner: Any) -> None:
    """Give a gradient, or an optimizer's state, the home of its parameter. It may have been made here."""
    if tensor.is_cpu and owner.is_cpu:
        set_home(tensor, home_of(owner))


def is_rank() -> bool:
    return RANK_VARIABLE in os.environ


def own_device(name: str) -> str:
    """Return this process's device for one that another has named. Each rank takes a GPU of its own."""
    if name != _FIRST_GPU or not is_rank():
        return name
    import torch

    rank, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    return f"cuda:{rank % count if count else rank}"


def usable(name: str) -> str:
    """Return that device if the value that is being loaded can have it, and else say so and take the CPU."""
    loader, is_job = loading.current(), JOB_VARIABLE in os.environ
    if has_device(name) and name not in loader.avoided:
        return name
    if name not in _told:
        _told.add(name)
        if is_job:
            print(f"nbexec: {_IN_JOB.format(name)}", file=sys.stderr)
        else:
            why = "is full or taken" if has_device(name) else "this kernel does not have"
            loader.warnings.append(_IN_KERNEL.format(name, why))
    return "cpu"


def place(tensor: Any, device: str) -> Any:
    """Return a tensor that has just been loaded on the CPU, on this device if that can be."""
    device = own_device(device)
    try:
        tensor = tensor.to(usable(device))
    except RuntimeError as error:
        if JOB_VARIABLE in os.environ:  # a job must not train on the CPU for want of room
            raise
        raise loading.LoadAgain(device) from error  # so that a model is not left on two devices
    if tensor.is_cuda and is_rank():
        sys.modules["torch"].cuda.set_device(own_device(_FIRST_GPU))  # which "cuda" then means
    set_home(tensor, device)
    return tensor


def reduce_device(device: Any) -> Any:
    """Send a `torch.device`. One that a library has chosen is chosen again on the other side."""
    chosen = next(filter(None, (reduce(device) for reduce in of_libraries("reduce_chosen_device"))), None)
    return chosen or (str(device) == _FIRST_GPU and (rebuild_device, (_FIRST_GPU,)))


def rebuild_device(name: str) -> Any:
    import torch

    return torch.device(own_device(name))


def note_call_of_cpu(tensor: Any) -> None:
    if _HOME in (notes := vars(tensor.untyped_storage())):
        notes[_ASKED_FOR_CPU] = True


def caveat_of_cpu(tensor: Any) -> str:
    if not vars(tensor.untyped_storage()).pop(_ASKED_FOR_CPU, False):
        return ""
    return (
        f"is on {home_of(tensor)} again in a job that has that, since .cpu() did nothing here, where it was "
        "on the CPU already. For a tensor that stays on the CPU, call .clone()"
    )


def warn_of_choices_made_elsewhere(torch: Any) -> None:
    """In a job with GPUs, name the variables that say which device another process had."""
    variables = {name: each for name, each in main_namespace().items() if name[:1] != "_"}
    found = (pair for pair in caveats.near(variables) if type(pair[1]) in (str, torch.device))
    # An item of a list is more likely a word than a choice.
    names = {path: str(each) for path, each in found if len(str(each)) < 8 and not path[-2:-1].isdecimal()}
    own = own_device(_FIRST_GPU)
    foreign = {"cpu", "mps", "mps:0", _FIRST_GPU} - {own}
    is_deliberate = not {"cuda", own}.isdisjoint(names.values())
    wrong = {path: name for path, name in names.items() if name in foreign and path not in _told}
    if wrong and not is_deliberate:
        _told.update(wrong)
        print(
            f"nbexec: {quoted(wrong)} says {min(wrong.values())}, as another process chose, but this one "
            f"has {own}. To use that, choose the device in this cell, or under %%everywhere.",
            file=sys.stderr,
        )
