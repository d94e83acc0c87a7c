"""PyTorch needs several files. This one has its tables, and its rules for modules and optimizers.

`tensors` sends tensors, and `devices` decides where each one lands. `distributed`, `fsdp` and `shards`
are for models that span ranks.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from nbexec.libraries.torch import devices, distributed, fsdp, generators, tensors
from nbexec.libraries.torch.fsdp import after_rank, before_rank
from nbexec.libraries.torch.generators import (
    generator_state,
    is_seeded,
    load_generator,
    save_generator,
    seed_generator,
    start_unseeded,
)
from nbexec.libraries.torch.settings import SETTING
from nbexec.serialization.instances import CONSTANT, ByOwnPickling
from nbexec.serialization.kinds import Adapter, Kind
from nbexec.serialization.left_out import WithAttributes

if TYPE_CHECKING:
    from nbexec.cells.analysis.rules import LibraryCall

__all__ = [
    "SETTING",
    "after_rank",
    "before_rank",
    "generator_state",
    "is_seeded",
    "load_generator",
    "save_generator",
    "seed_generator",
    "start_unseeded",
]

_DRAWING_CALLS = r"""(?x)
    rand\w* | \w*(normal|uniform|orthogonal)_? | \w*dropout\w* | r?sample | generate | fit | train
    | (bernoulli|poisson|exponential|geometric|cauchy|multinomial)_? | gumbel_softmax | reset_parameters
    | from_(config|pretrained) | DataLoader | pca_lowrank | svd_lowrank"""
_DRAWING_CLASSES = "Dropout|RReLU|DataLoader|Sampler|Random|Lazy|Trainer"


class _Scripts(WithAttributes):
    """Finds the tensors that a TorchScript module keeps in compiled code, and may share with another."""

    def children(self, value: Any) -> Iterable[Any]:
        return [*super().children(value), *value.parameters(), *value.buffers()]


class _Recurrent(WithAttributes):
    """Puts an LSTM's weights on a GPU in one piece again. cuDNN would otherwise do that at every call."""

    def reduce(self, value: Any, sink: Any, bases: Any) -> Any:
        reduced = super().reduce(value, sink, bases)
        return (
            (*reduced[:5], fill_recurrent) if reduced and len(reduced) == 5 and not sink.hashing else reduced
        )


def fill_recurrent(module: Any, state: dict[str, Any]) -> None:
    import torch

    module.__setstate__(state)
    storages = (each.untyped_storage() for each in module.parameters() if each.is_cuda)
    # Its tensor holds each, and so does this look. A third holder is a view, which would be cut off.
    if {torch._C._storage_Use_Count(each._cdata) for each in storages} == {2}:
        module.flatten_parameters()


def _reduce_attributes(value: Any, **others: Any) -> tuple[Any, ...]:
    return object.__new__, (type(value),), {**vars(value), **others}


def _reduce_optimizer(optimizer: Any) -> Any:
    """Send all of it. Its own pickling leaves out hooks, what a scheduler added, and a subclass's parts."""
    for parameter, each in tensors.kept_beside_parameters(optimizer):
        devices.keep_beside(each, parameter)
    return _reduce_attributes(optimizer)


def _reduce_loader(loader: Any) -> Any:
    """Send a loader without its persistent workers, which belong to a process. It starts new ones."""
    return getattr(loader, "persistent_workers", False) and _reduce_attributes(loader, _iterator=None)


def _reduce_module(module: Any) -> Any:
    """Send a module whose class refuses pickling, as the one does that `weight_norm` gives it."""
    return "parametrizations" in vars(module).get("_modules", ()) and _reduce_attributes(module)


def reduce_wrapper(function: Any) -> Any:
    """Send what `torch.compile` was given, with its options. The other side compiles that for itself."""
    if vars(function).get("_torchdynamo_wrapper_id", id(function)) != id(function):
        return None  # another decorator has copied these attributes
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    original = vars(function).get("_torchdynamo_orig_callable")
    return original and "self" in cells and (rebuild_compiled, (cells["self"].cell_contents, original))


def rebuild_compiled(context: Any, original: Any) -> Any:
    return context(original)


def in_job(torch: Any) -> None:
    """Number the job's hooks apart from the kernel's, which they would otherwise replace."""
    torch.utils.hooks.RemovableHandle.next_id = int.from_bytes(os.urandom(7), "big")


def before_code(torch: Any, options: Mapping[str, Any]) -> None:
    if options.get("gpus"):
        devices.warn_of_choices_made_elsewhere(torch)


def drawn_by_call(call: LibraryCall) -> Iterator[str]:
    if isinstance(call.function, type):
        makes_layer = any(base.__name__ == "Module" for base in _own_bases(call.function))
    else:
        makes_layer = bool(re.fullmatch(r"torch\.nn\.(modules\.\w+\.)?[A-Z]\w*", call.full_name))
    if makes_layer or ("torch" in call.packages and re.fullmatch(_DRAWING_CALLS, call.name)):
        yield "torch"


def drawn_by_use(cls: type, state: dict[str, Any]) -> Iterator[str]:
    names, rate = " ".join(base.__name__ for base in _own_bases(cls)), state.get("dropout")
    is_drawer = names and (re.search(_DRAWING_CLASSES, names) or (type(rate) is float and rate))
    is_active = state.get("training", True) is not False
    if (is_drawer or cls.__name__ == "Trainer") and is_active and state.get("p", 1) != 0:
        yield "torch"


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("torch")]


RESTORES_GENERATOR = {"set_rng_state", "set_rng_state_all"}
CALLS = {
    "writes": "backward",
    "is_in_place": r"\w*[^_]_",
    "is_module": "torch nn init F",
    "notices_copies": " ".join((*tensors.SOME_GRADIENTS, "cpu")),
    "gives_own_part": "contiguous cpu detach expand flatten float narrow numpy permute select t to unsqueeze",
    "gives_own_items": "chunk unbind",
    "gives_part": "as_tensor from_numpy",
    "is_of_generator": r"torch\.(\w+\.)*(seed|manual_seed(_all)?|set_state|set_rng_state)",
    "seeds": "manual_seed(_all)? set_rng_state",
    "spares_numpy": r"torch\..*",
    "is_of_process": "set_num_interop_threads set_sharing_strategy",
}
ADAPTERS = {
    "Tensor": tensors.Tensors(),
    **dict.fromkeys(("TypedStorage", "UntypedStorage"), tensors.Storages()),
    "Generator": generators.Generators(),
    "device": Adapter(Kind.CONSTANT, devices.reduce_device),
    **dict.fromkeys(("dtype", "layout", "Size"), CONSTANT),
    "torch.optim.optimizer.Optimizer": ByOwnPickling(reducer=_reduce_optimizer),
    "torch.utils.data.dataloader.DataLoader": ByOwnPickling(reducer=_reduce_loader),
    "torch.nn.parallel.distributed.DistributedDataParallel": distributed.DataParallel(),
    "FullyShardedDataParallel": fsdp.WRAPPERS,
    "DTensor": fsdp.ShardedTensors(),
    "RNNBase": _Recurrent(reducer=_reduce_module),
    "torch.jit._script.ScriptModule": _Scripts(reducer=_reduce_module),
    "torch.nn.modules.module.Module": WithAttributes(reducer=_reduce_module),
}
SCRATCH_NAMES = r"""(?x)  # those of torch.compile
    __(builtins_dict__|compiled_fn|resume_at|import|gen_rand_values|warnings_warn_wrapper|comprehension)_\w+
    | \w*_\d{6,}_c\w+"""
OF_THE_MACHINE = r"torch\.(backends\.)?(cuda|mps|xpu|accelerator)"
NOT_CARRIED = (
    r"torch\.(cuda|xpu|mps|mtia|fx|distributed|utils\.(_device|_stats|hooks))\."
    r"|torch\._((dynamo|inductor)\.(?!config\._config)|C\.|GLOBAL|tensor_str|guards|logging|library|ops)"
    r"|torch\._(functorch|subclasses|export|decomp|dispatch|higher_order_ops|prims|refs|jit_internal)"
)
