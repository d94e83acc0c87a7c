"""A model that FSDP has sharded leaves its job as the plain model that it was, with all of its weights.

A later job shards it again, over any number of ranks, and its optimizer follows.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbexec.libraries.torch import devices, tensors
from nbexec.libraries.torch.shards import WAY_OUT, Exchange, Shard, paths_to
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Sink
from nbexec.serialization.kinds import Adapter
from nbexec.serialization.namespace import main_namespace
from nbexec.store.ranks import RankFolder

_WAS_SHARDED = "was_sharded"  # an attribute of such a parameter
_FSDP = "torch.distributed.fsdp"
_TRAINS_ALONE = (
    "nbexec: this model came back whole from the job that sharded it. Call fully_shard() on it in this job "
    "too, or each rank trains a copy of its own."
)
_WITHOUT_STATE = (
    "nbexec: the optimizer of a FullyShardedDataParallel comes back without its state, such as its momentum. "
    "That of a model which fully_shard() has sharded keeps it."
)


class _Rank:
    """What this process knows as a rank."""

    exchange: Exchange | None = None  # once its code has ended
    paths: Mapping[int, list[str]] = {}  # by the id of each DTensor
    hook: Any = None


def _instances(cls: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def _is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _shard_of(tensor: Any) -> Shard | None:
    """Return this rank's part of a DTensor, unless that is a partial sum or has gaps."""
    from torch.distributed.tensor import Replicate, _utils
    from torch.distributed.tensor import Shard as Sharded

    if not all(type(each) in (Sharded, Replicate) for each in tensor.placements):
        return None
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    _, offset = _utils.compute_local_shape_and_global_offset(shape, mesh, tensor.placements)
    return Shard(tensors.waited_for(tensor._local_tensor), tuple(map(int, offset)), shape)


class ShardedTensors(tensors.Tensors):
    """Sends a DTensor whole. Only a rank's checkpoint, which that rank restores, has its shard."""

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        if devices.is_rank() and not _Rank.exchange:
            return value.__reduce_ex__(5)
        if (shard := _shard_of(value)) and shard.local.shape == value.shape:
            whole = shard.local
        elif _Rank.exchange and id(value) in _Rank.paths:
            whole = _Rank.exchange.whole(_Rank.paths[id(value)])
            devices.set_home(whole, str(value.device))
        else:
            raise pickle.PicklingError(f"it is sharded in a way that cannot be undone here. {WAY_OUT}")
        parameter = sys.modules["torch"].nn.Parameter
        is_parameter = isinstance(value, parameter)
        whole = parameter(whole, False) if is_parameter else whole
        rebuild, (data, cls, dtype, home, *_), _, *rest = tensors.reduce_tensor(whole, sink, None)
        state = value.grad if value.is_leaf else None, ((_WAS_SHARDED, True),) * is_parameter
        return rebuild, (data, cls, dtype, home, value.requires_grad, not value.is_leaf), state, *rest


def _reduce_wrapper(wrapper: Any) -> Any:
    return _Rank.exchange and (rebuild_unwrapped, (wrapper.module,))


def rebuild_unwrapped(module: Any) -> Any:
    return module


WRAPPERS = Adapter(reducer=_reduce_wrapper)


def before_rank(torch: Any) -> None:
    """Watch the optimizers, if a model has come that was sharded before."""
    modules = _instances(torch.nn.Module)
    named = ((module, name, each) for module in modules for name, each in module._parameters.items())
    places = {each: (module, name) for module, name, each in named if hasattr(each, _WAS_SHARDED)}
    if places:
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
        _Rank.hook = register(lambda optimizer, *_: _follow(optimizer, places))


def _follow(optimizer: Any, places: dict[Any, tuple[Any, str]]) -> None:
    """Before its step, give an optimizer the parameters that `fully_shard` has put in place of its own."""
    is_alone = False
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            module, name = places.pop(old, (None, ""))
            if module is not None and _is_sharded(new := module._parameters[name]):
                group["params"][position] = new
                optimizer.state[new] = dict(_sharded_like(new, optimizer.state.pop(old, {})))
            elif module is not None:
                is_alone = not hasattr(old, "_fsdp_flattened")
    averagers = sys.modules["torch"].nn.parallel.DistributedDataParallel
    if is_alone and int(os.environ["WORLD_SIZE"]) > 1 and not _instances(averagers):
        print(_TRAINS_ALONE, file=sys.stderr)


def _sharded_like(parameter: Any, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    from torch.distributed.tensor import distribute_tensor

    for key, each in state.items():
        if key != "step" and getattr(each, "shape", None) == parameter.shape:
            each = distribute_tensor(each, parameter.device_mesh, parameter.placements, src_data_rank=None)
        yield key, each


def after_rank(torch: Any, folder: RankFolder, ending: Any) -> None:
    """Undo the sharding of each model, and leave this rank's shards for the ranks that have results."""
    if _Rank.hook:
        _Rank.hook.remove()
    if not hasattr(sys.modules.get("torch.distributed.tensor"), "DTensor"):
        return
    for module in _instances(getattr(sys.modules.get(_FSDP), "FSDPModule", _Rank)):
        _make_plain(module)
    others = _instances(torch.Tensor)
    flat = [each for each in others if getattr(each, "_is_flat_param", False)]
    if not (flat or any(map(_is_sharded, others))):
        return
    paths: dict[int, list[str]] = {}
    variables = {name: each for name, each in main_namespace().items() if name[:2] != "__"}
    for path, value in paths_to({"": ending, **variables}):
        if _is_sharded(value) or (flat and isinstance(value, torch.nn.Module)):
            paths.setdefault(id(value), []).append(path)
    own = {id(each): shard for each in filter(_is_sharded, others) if (shard := _shard_of(each))}
    _Rank.paths = {key: paths[key] for key in own.keys() & paths.keys()}
    shards = {path: own[key] for key, each in _Rank.paths.items() for path in each}
    for each in flat:
        for info, shard in zip(each._param_infos, _shards_in(each), strict=True):
            shards |= dict.fromkeys(_paths_of(info, paths), shard)
    _Rank.exchange = Exchange(folder, shards, has_failed=isinstance(ending, BaseException))
    for each in flat:
        _unflatten(torch, each, paths, _Rank.exchange)


def _make_plain(module: Any) -> None:
    """Take from a module what `fully_shard` has added. Its parameters stay DTensors."""
    state = module._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        group._to_sharded()
        saves, loads = (
            getattr(group, f"_module_to_pre_{k}_state_dict_hook_handle") for k in ("save", "load")
        )
        for handle in (*saves.values(), *loads.values()):
            handle.remove()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    module.__class__ = type(module).__bases__[-1]
    contract = sys.modules["torch.distributed._composable.contract"]
    _forget(module, contract.STATE_KEY, contract.REGISTRY_KEY)


def _forget(module: Any, *names: str) -> None:
    for part in module.modules():
        for name in (*names, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
            vars(part).pop(name, None)


# FullyShardedDataParallel, the older kind, keeps a module's parameters in one flat tensor, and shards that.


def _shards_in(flat: Any) -> Iterator[Shard]:
    local = getattr(flat, "_local_shard", flat).detach()
    for info, size in zip(flat._shard_param_infos, flat._numels, strict=True):
        start = info.offset_in_shard or 0
        yield Shard(
            local[start : start + (info.numel_in_shard or 0)], (info.intra_param_start_idx or 0,), (size,)
        )


def _paths_of(info: Any, paths: Mapping[int, list[str]]) -> list[str]:
    return [f"{path}/{info.param_name}" for path in paths.get(id(info.module), ())]


def _unflatten(torch: Any, flat: Any, paths: Mapping[int, list[str]], exchange: Exchange) -> None:
    parameters = []
    for position, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        old = (
            flat._params[position]
            if flat._params
            else torch.nn.Parameter(flat.new_empty(0), flat.requires_grad)
        )
        vars(old).clear()
        try:
            old.grad, old.data = None, exchange.whole(_paths_of(info, paths)).view(shape)
            devices.set_home(old, str(flat.device))
            setattr(old, _WAS_SHARDED, True)
        except pickle.PicklingError as error:
            setattr(old, tensors.REFUSAL, str(error))  # so the notebook's module stays as it was
        parameters.append(old)
        _put(info.module, info.param_name, old)
    for info in flat._shared_param_infos:
        _put(info.module, info.param_name, getattr(info.prim_module, info.prim_param_name))
    for module in (
        each for each in _instances(torch.nn.Module) if each._parameters.get("_flat_param") is flat
    ):
        del module._parameters["_flat_param"]
    for module in flat._modules:
        _forget(module)
    replaced = {id(each) for each in (flat, *parameters)}
    for optimizer in _instances(torch.optim.Optimizer):
        for group in optimizer.param_groups:
            group["params"][:] = [
                new for old in group["params"] for new in (parameters if old is flat else [old])
            ]
        if any(id(each) in replaced for each in optimizer.state):
            optimizer.state.clear()
            print(_WITHOUT_STATE, file=sys.stderr)


def _put(module: Any, name: str, parameter: Any) -> None:
    vars(module).pop(name, None)
    module._parameters[name] = parameter
