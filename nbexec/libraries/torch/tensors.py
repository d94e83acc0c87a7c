"""A tensor travels as a NumPy array, with its gradient and hooks but without its autograd graph."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any

from nbexec.libraries.numpy import rebuild_array, rebuild_view, reduce_array, reduce_view, view_on_device
from nbexec.libraries.torch import devices
from nbexec.serialization.array_overlap import Layout, Memory, RawMemory
from nbexec.serialization.buffers import Sink
from nbexec.serialization.kinds import Adapter, Comparison, Deferred, Kind
from nbexec.serialization.namespace import main_namespace

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
REFUSAL = "nbexec_refusal"  # an attribute that says why a tensor must not travel
SOME_GRADIENTS = ("grad", "inputs=")  # unlike a whole backward pass, these calls do not raise
_LOST_GRAPH = (
    "{} was computed in another process, and its autograd graph stayed there. "
    "Compute it and call backward() in one cell."
)


class Tensors(Adapter):
    kind, has_memory, is_parameter = Kind.DATA, True, True

    def children(self, value: Any) -> Iterable[Any]:
        return [type(value), *(state_of_tensor(value) if value.is_leaf else _leaves(value.grad_fn))]

    def leaves_children_behind(self, value: Any) -> bool:
        return not value.is_leaf

    def size(self, value: Any) -> int:
        return int(value.nbytes) if is_plain_tensor(value) else 0

    def is_data(self, value: Any) -> bool:
        return not value.requires_grad

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        return reduce_tensor(value, sink, bases) if is_plain_tensor(value) else _reduce_other(value)

    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        if is_plain_tensor(value):
            if is_sent and (of_cpu := devices.caveat_of_cpu(value)):
                return of_cpu
            if not is_sent and "cpu" in calls and "numpy" not in calls:
                devices.note_call_of_cpu(value)
        is_cut = is_cut_off(value) if is_sent else _came(value)
        matters = is_cut and any(name in calls for name in SOME_GRADIENTS)
        travels = "goes" if is_sent else "came from its job"
        return f"{travels} without its autograd graph, so no gradient passes through it" if matters else ""

    def place(self, value: Any) -> Any:
        from torch.multiprocessing.reductions import StorageWeakRef

        if not is_plain_tensor(value):
            return None
        # The weak reference keeps a later storage from getting this one's address.
        return StorageWeakRef(value.untyped_storage()), value.storage_offset(), value.stride()

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        if not (is_plain_tensor(value) and (value.is_cpu or value.is_cuda)) or _overruns(value):
            return None
        return numpy_of(value, lasting=lasting) if value.is_cpu or lasting else _raw_memory(value)

    def base(self, value: Any) -> Any:
        return None if value.requires_grad else value._base

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        if not is_plain_tensor(value):
            return None
        # A tensor that has moved, as by `p.data = x`, may now be a view of another value.
        elements = Deferred(lambda sink, bases: reduce_tensor(value, sink, change.moved and bases)[:2])
        return "moved tensor" if change.moved else "tensor", (elements, state_of_tensor(value))

    def apply(self, target: Any, how: str, content: Any) -> None:
        # In some stored results, the content is one tensor with its state in it.
        new, state = content if type(content) is tuple else (content, state_of_tensor(content))
        forms = ((each.shape, each.dtype) for each in (target, new))  # a lazy one has none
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


def _numpy_type(tensor: Any) -> Any:
    """Return NumPy's type for its elements, or for integers of the same width."""
    torch = sys.modules["torch"]
    try:
        return torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype
    except TypeError:
        return sys.modules["numpy"].dtype({1: "u1", 2: "i2", 4: "i4"}[tensor.element_size()])


def _raw_memory(tensor: Any) -> RawMemory:
    size = tensor.element_size()
    layout = Layout(
        tensor.data_ptr(), tuple(tensor.shape), tuple(step * size for step in tensor.stride()), size
    )
    return RawMemory(tensor, layout, _numpy_type(tensor))


def _overruns(tensor: Any) -> bool:
    """Tell whether reading it would crash. PyTorch sets a new shape before it asks for the memory."""
    return bool(tensor.is_contiguous() and tensor.nbytes > tensor.untyped_storage().nbytes())


def numpy_of(tensor: Any, *, lasting: bool = False) -> Any:
    """Return the same memory if it is on the CPU, as numbers of the same width that NumPy knows.

    Unless it is `lasting`, its elements may be touched only until user code runs again.
    """
    numpy, torch = sys.modules["numpy"], sys.modules["torch"]
    if _overruns(tensor):
        raise pickle.PicklingError("it is larger than its memory, as after a `resize_` that failed")
    data = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = _numpy_type(data)
    if not data.numel():
        return numpy.empty(tuple(data.shape), dtype)
    if lasting or not data.data_ptr():
        return data.view(getattr(torch, dtype.name)).numpy()
    return numpy.asarray(_raw_memory(data))  # `numpy()` would forbid resizing that tensor ever after


def _refuse_backward(gradient: Any) -> None:
    variables = main_namespace().items()
    names = [name for name, each in variables if name[:1] != "_" and is_plain_tensor(each) and _came(each)]
    frame: Any = sys._getframe()
    while frame and frame.f_globals is not main_namespace():
        frame = frame.f_back
    used = [name for name in names if frame and name in frame.f_code.co_names]
    raise RuntimeError(
        _LOST_GRAPH.format(" or ".join(f"`{name}`" for name in used or names) or "This tensor")
    )


def _came(tensor: Any) -> bool:
    return _refuse_backward in (tensor._backward_hooks or {}).values()


_refuse_backward.__torch_unserializable__ = True  # type: ignore[attr-defined]


def reduce_tensor(tensor: Any, sink: Sink, bases: Any) -> tuple[Any, ...]:
    if REFUSAL in vars(tensor) and not sink.hashing:
        raise pickle.PicklingError(vars(tensor)[REFUSAL])
    is_lazy = tensor.is_conj() or tensor.is_neg()
    memory = Tensors().memory(tensor) if bases and not is_lazy else None
    data = memory is not None and reduce_view(tensor, memory, bases)
    data = data or reduce_array(numpy_of(waited_for(tensor)), sink)
    if tensor.is_leaf and is_plain_tensor(tensor.grad):
        devices.keep_beside(tensor.grad, tensor)
    facts = (type(tensor), tensor.dtype, devices.home_of(tensor), tensor.requires_grad, is_cut_off(tensor))
    return rebuild_tensor, (data, *facts), state_of_tensor(tensor), None, None, fill_tensor


def waited_for(tensor: Any) -> Any:
    """Return its elements, once every stream is done with them. A copy waits only for the current one."""
    cuda = sys.modules["torch"].cuda
    with contextlib.suppress(RuntimeError):  # after an assert on the GPU, what is on the CPU can still go
        if cuda.is_initialized() and (tensor.is_cuda or tensor.is_pinned()):
            cuda.synchronize(tensor.device if tensor.is_cuda else None)
    return tensor.detach()


def _reduce_other(tensor: Any) -> Any:
    """Send a subclass or a sparse tensor in its own way. Its storage, or its inner tensors, go in ours."""
    torch, reduced = sys.modules["torch"], tensor.__reduce_ex__(5)
    if not (reduced[1] and reduced[1][0] is torch._utils._rebuild_wrapper_subclass):
        return reduced
    _, cls, arguments, state = reduced[1]
    inner = (each for each in vars(tensor).values() if is_plain_tensor(each) and each.device == tensor.device)
    home = next(map(devices.home_of, inner), str(tensor.device))
    return reduced[0], (rebuild_wrapper, cls, (*arguments[:6], home, *arguments[7:]), state)


def rebuild_wrapper(*arguments: Any) -> Any:
    import torch

    device = torch.device(devices.usable(devices.own_device(arguments[6])))
    rebuild: Any = torch._utils._rebuild_wrapper_subclass
    return rebuild(*arguments[:6], device, *arguments[7:])


class Storages(Adapter):
    """Sends a storage as a tensor of bytes. Its own pickling demands the device that it had."""

    kind = Kind.DATA

    def reduce(self, value: Any, sink: Sink, bases: Memory | None) -> Any:
        torch, untyped = sys.modules["torch"], getattr(value, "_untyped_storage", value)
        whole = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        dtype = None if untyped is value else value.dtype
        return is_plain_tensor(whole) and (rebuild_storage, (reduce_tensor(whole, sink, None)[1], dtype))


def rebuild_storage(arguments: tuple[Any, ...], dtype: Any) -> Any:
    import torch

    untyped = rebuild_tensor(*arguments).untyped_storage()
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True) if dtype else untyped


def kept_beside_parameters(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each parameter of an optimizer with each tensor of its state that must be on its device."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if is_plain_tensor(parameter) and type(state) is dict:
            # PyTorch counts steps on the CPU, unless its kernel is fused.
            is_fused = any(optimizer.defaults.get(key) for key in ("fused", "capturable"))
            parts = (each for key, each in state.items() if key != "step" or is_fused)
            yield from ((parameter, each) for each in parts if is_plain_tensor(each))


def is_cut_off(tensor: Any) -> bool:
    return not tensor.is_leaf or _came(tensor)


def state_of_tensor(tensor: Any) -> tuple[Any, ...]:
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = () if is_cut_off(tensor) else ((name, getattr(tensor, name, None)) for name in _HOOKS)
    return gradient, tuple(vars(tensor).items()), *(pair for pair in tables if pair[1])


def rebuild_tensor(data: Any, cls: Any, dtype: Any, device: str, requires_grad: bool, cut_off: bool) -> Any:
    import torch

    base = data[1][0] if data[0] is rebuild_view and isinstance(data[1][0], torch.Tensor) else None
    tensor = _view_on_gpu(dtype, *data[1]) if base is not None and base.is_cuda else None
    if tensor is None:
        tensor = torch.from_numpy(data[0](*data[1]))
        if data[0] is rebuild_array and not isinstance(data[1][0], str):
            tensor = tensor.clone()  # a small one owns its memory, so that it can be resized
        if tensor.dtype != dtype:
            tensor = tensor.view(dtype)
        if base is not None and base.is_cpu:
            devices.keep_beside(tensor, base)
        else:
            tensor = devices.place(tensor, device)
    if cls is torch.nn.Parameter:
        tensor = cls(tensor, requires_grad)
    tensor.requires_grad_(requires_grad)
    if cut_off and requires_grad:
        tensor.register_hook(_refuse_backward)
    return tensor


def _view_on_gpu(dtype: Any, base: Any, *place: Any) -> Any:
    if (view := view_on_device(_raw_memory(base), *place)) is None:
        return None
    storage, steps = base.untyped_storage(), [step // view.itemsize for step in view.strides]
    start = (view.address - storage.data_ptr()) // view.itemsize
    return base.new_empty(0, dtype=dtype).set_(storage, start, view.shape, steps)


def fill_tensor(tensor: Any, state: tuple[Any, ...]) -> None:
    gradient, attributes, *hooks = state
    if tensor.is_leaf and tensor.grad is not gradient:
        if gradient is not None and gradient.device != tensor.device:
            gradient.data = gradient.data.to(tensor.device)
        tensor.grad = gradient
    vars(tensor).update(attributes)
    for name, table in hooks:
        if getattr(tensor, name) is not table:
            setattr(tensor, name, table)
