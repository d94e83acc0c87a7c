"""PyTorch: a tensor travels as a NumPy array, with its gradient and hooks but without its autograd graph."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbexec.job_context.settings import Setting
from nbexec.libraries.numpy import rebuild_array, reduce_array, reduce_view
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Sink
from nbexec.serialization.instances import CONSTANT, ByOwnPickling, RandomGenerator
from nbexec.serialization.kinds import Adapter, Change, Deferred, Kind
from nbexec.stored_names import stored

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SOME_GRADIENTS = re.compile(r"\bgrad\(|\binputs=")  # unlike a whole backward pass, these do not raise
_LOST_GRAPH = (
    "This tensor was computed in another process, and its autograd graph stayed there. "
    "Compute it and call backward() in one cell."
)


class _Tensors(Adapter):
    kind, has_memory, is_parameter = Kind.DATA, True, True

    def children(self, value: Any) -> Iterable[Any]:
        return [type(value), *(state_of_tensor(value) if value.is_leaf else _leaves(value.grad_fn))]

    def is_data(self, value: Any) -> bool:
        return not value.requires_grad

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        return reduce_tensor(value, sink, bases) if is_plain_tensor(value) else value.__reduce_ex__(5)

    def caveat(self, value: Any, source: str) -> str:
        matters = is_cut_off(value) and _SOME_GRADIENTS.search(source)
        return "goes without its autograd graph, so no gradient passes through it" if matters else ""

    def place(self, value: Any) -> Any:
        from torch.multiprocessing.reductions import StorageWeakRef

        if not is_plain_tensor(value):
            return None
        # The weak reference keeps a later storage from getting this one's address.
        return StorageWeakRef(value.untyped_storage()), value.storage_offset(), value.stride()

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        return numpy_of(value, lasting=lasting) if is_plain_tensor(value) and value.is_cpu else None

    def patch(self, value: Any, change: Change) -> tuple[str, Any] | None:
        if not is_plain_tensor(value):
            return None
        # A tensor that has moved, as by `p.data = x`, may now be a view of another value.
        elements = Deferred(lambda sink, bases: reduce_tensor(value, sink, change.moved and bases)[:2])
        return "moved tensor" if change.moved else "tensor", (elements, state_of_tensor(value))

    def apply(self, target: Any, how: str, content: Any) -> None:
        # In some stored results, the content is one tensor with its state in it.
        new, state = content if type(content) is tuple else (content, state_of_tensor(content))
        forms = ((each.shape, each.dtype, each.device) for each in (target, new))  # a lazy one has none
        if how == "tensor" and len(set(forms)) == 1 and 0 not in target.stride():
            target.data.copy_(new.data)
        else:
            target.data = new.data
        if isinstance(target, sys.modules["torch"].nn.parameter.UninitializedTensorMixin):  # a lazy module's
            target.__class__ = type(new)
        if target.is_leaf:
            target.requires_grad_(new.requires_grad)
        vars(target).clear()
        fill_tensor(target, state)


def _leaves(node: Any) -> list[Any]:
    found, pending, seen = [], [node], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(getattr(node, "variable", None))
            pending += [following for following, _ in node.next_functions]
    return found


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
        and "numpy" in sys.modules
    )


class _Borrowed:
    """Shows NumPy a tensor's memory. `Tensor.numpy()` would forbid resizing that tensor ever after."""

    def __init__(self, tensor: Any, dtype: Any) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * dtype.itemsize for step in tensor.stride()),
            "typestr": dtype.str,
        }


def numpy_of(tensor: Any, *, lasting: bool = False) -> Any:
    """Return the same memory if it is on the CPU, as numbers of the same width that NumPy knows.

    Unless it is `lasting`, its elements may be touched only until user code runs again.
    """
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    data = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        dtype = data.new_empty(0).numpy().dtype
    except TypeError:
        data = data.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[data.element_size()])
        dtype = data.new_empty(0).numpy().dtype
    if not data.numel():
        return numpy.empty(tuple(data.shape), dtype)
    return data.numpy() if lasting or not data.data_ptr() else numpy.asarray(_Borrowed(data, dtype))


@stored
def _refuse_backward(gradient: Any) -> None:
    raise RuntimeError(_LOST_GRAPH)


_refuse_backward.__torch_unserializable__ = True  # type: ignore[attr-defined]


def reduce_tensor(tensor: Any, sink: Sink, bases: Any) -> tuple[Any, ...]:
    array = numpy_of(tensor)
    data = (bases and tensor.is_cpu and reduce_view(tensor, array, bases)) or reduce_array(array, sink)
    facts = (type(tensor), tensor.dtype, str(tensor.device), tensor.requires_grad, is_cut_off(tensor))
    return rebuild_tensor, (data, *facts), state_of_tensor(tensor), None, None, fill_tensor


def is_cut_off(tensor: Any) -> bool:
    return not tensor.is_leaf or _refuse_backward in (tensor._backward_hooks or {}).values()


def state_of_tensor(tensor: Any) -> tuple[Any, ...]:
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = () if is_cut_off(tensor) else ((name, getattr(tensor, name, None)) for name in _HOOKS)
    return gradient, tuple(vars(tensor).items()), *(pair for pair in tables if pair[1])


@stored
def rebuild_tensor(data: Any, cls: Any, dtype: Any, device: str, requires_grad: bool, cut_off: bool) -> Any:
    import torch

    tensor = torch.from_numpy(data[0](*data[1]))
    if data[0] is rebuild_array and not isinstance(data[1][0], str):
        tensor = tensor.clone()  # a small one owns its memory, so that it can be resized
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype)
    tensor = tensor.to(device)
    if cls is torch.nn.Parameter:
        return cls(tensor, requires_grad)
    tensor.requires_grad_(requires_grad)
    if cut_off and requires_grad:
        tensor.register_hook(_refuse_backward)
    return tensor


@stored
def fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    gradient, attributes, *hooks = state
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient
    vars(tensor).update(attributes)
    for name, table in hooks:
        if getattr(tensor, name) is not table:
            setattr(tensor, name, table)


def _reduce_attributes(value: Any, **others: Any) -> tuple[Any, ...]:
    return object.__new__, (type(value),), {**vars(value), **others}


def _reduce_loader(loader: Any) -> Any:
    """Persistent workers belong to a process, and the loader starts new ones."""
    return getattr(loader, "persistent_workers", False) and _reduce_attributes(loader, _iterator=None)


def _reduce_module(module: Any) -> Any:
    """Under `weight_norm` and the like, a module gets a class of its own that refuses pickling."""
    return "parametrizations" in vars(module).get("_modules", ()) and _reduce_attributes(module)


def _read_settings(torch: Any) -> tuple[Any, ...]:
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    switches = {}
    for name, (read, _) in _SWITCHES.items():
        with contextlib.suppress(AttributeError, RuntimeError):  # another version, or a newer call set it
            if (value := read(torch)) not in _DEFAULTS:
                switches[name] = value
    return vars(torch._tensor_str.PRINT_OPTS), dtype, torch.is_grad_enabled(), switches


def _write_settings(torch: Any, state: tuple[Any, ...]) -> None:
    printing, dtype, gradients, *more = state
    vars(torch._tensor_str.PRINT_OPTS).update(printing)
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_grad_enabled(gradients)
    for name, value in more[0].items() if more else ():
        _SWITCHES[name][1](torch, value)


def _cudnn(name: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], object]]:
    return lambda t: getattr(t.backends.cudnn, name), lambda t, value: setattr(t.backends.cudnn, name, value)


def _default_device(torch: Any) -> str:
    # `get_default_device` would start CUDA in the kernel.
    return str(getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", "cpu"))


_DEFAULTS = (0, "highest", "cpu")
_SWITCHES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "deterministic": (
        lambda t: t.get_deterministic_debug_mode(),
        lambda t, v: t.set_deterministic_debug_mode(v),
    ),
    "matmul": (lambda t: t.get_float32_matmul_precision(), lambda t, v: t.set_float32_matmul_precision(v)),
    "anomaly": (lambda t: t.is_anomaly_enabled(), lambda t, v: t.set_anomaly_enabled(v)),
    "device": (_default_device, lambda t, v: t.set_default_device(v)),
    "cudnn.deterministic": _cudnn("deterministic"),
    "cudnn.benchmark": _cudnn("benchmark"),
}


def _bearing_on_values(torch: Any, state: tuple[Any, ...]) -> list[Any]:
    _, dtype, gradients, switches = state
    return [*[dtype] * (dtype != "float32"), *["no_grad"] * (not gradients), *switches.items()]


def in_job(torch: Any) -> None:
    """PyTorch keeps hooks under a count of each process's own, so the job's would replace the kernel's."""
    torch.utils.hooks.RemovableHandle.next_id = int.from_bytes(os.urandom(7), "big")


ADAPTERS = {
    "Tensor": _Tensors(),
    "Generator": RandomGenerator(),
    **dict.fromkeys(("device", "dtype", "layout", "Size"), CONSTANT),
    # An optimizer's own pickling leaves out hooks, what a scheduler added, and a subclass's attributes.
    "torch.optim.optimizer.Optimizer": ByOwnPickling(reducer=_reduce_attributes),
    "torch.utils.data.dataloader.DataLoader": ByOwnPickling(reducer=_reduce_loader),
    "torch.nn.modules.module.Module": ByOwnPickling(reducer=_reduce_module),
}
SETTING = Setting(_read_settings, _write_settings, bearing_on_values=_bearing_on_values)
