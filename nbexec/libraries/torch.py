"""PyTorch: a tensor travels as a NumPy array, with its gradient and hooks but without its autograd graph."""

from __future__ import annotations

import functools
import operator
import os
import pickle
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from nbexec.configuration.environment import JOB_VARIABLE
from nbexec.job_context.randomness import GENERATORS
from nbexec.job_context.standard_settings import Setting
from nbexec.libraries.numpy import rebuild_array, reduce_array, reduce_view
from nbexec.serialization import loading
from nbexec.serialization.array_overlap import Memory
from nbexec.serialization.buffers import Sink
from nbexec.serialization.instances import CONSTANT, ByOwnPickling, RandomGenerator
from nbexec.serialization.kinds import Adapter, Comparison, Deferred, Kind
from nbexec.serialization.left_out import WithAttributes
from nbexec.serialization.namespace import main_namespace

if TYPE_CHECKING:
    from nbexec.cells.analysis.rules import LibraryCall

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SOME_GRADIENTS = ("grad", "inputs=")  # unlike a whole backward pass, these calls do not raise
_DRAWING_CALLS = r"""(?x)
    rand\w* | \w*(normal|uniform|orthogonal)_? | \w*dropout\w* | r?sample | generate | fit | train
    | (bernoulli|poisson|exponential|geometric|cauchy|multinomial)_? | gumbel_softmax | reset_parameters
    | from_(config|pretrained) | DataLoader | pca_lowrank | svd_lowrank"""
_DRAWING_CLASSES = "Dropout|RReLU|DataLoader|Sampler|Random|Lazy|Trainer"
_LOST_GRAPH = (
    "{} was computed in another process, and its autograd graph stayed there. "
    "Compute it and call backward() in one cell."
)
_ON_THE_CPU = (
    "The job's tensors were on {0}, which this kernel does not have, so here they are on the CPU. "
    "A job that has {0} gets them on it again."
)
_unseeded: dict[int, int] = {}  # by process
_gpu_generators: dict[int, list[bytes]] = {}  # by the seed that they came with
_told: set[str] = set()


class _Tensors(Adapter):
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
        return reduce_tensor(value, sink, bases) if is_plain_tensor(value) else value.__reduce_ex__(5)

    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        is_cut = is_cut_off(value) if is_sent else _came(value)
        matters = is_cut and any(name in calls for name in _SOME_GRADIENTS)
        travels = "goes" if is_sent else "came from its job"
        return f"{travels} without its autograd graph, so no gradient passes through it" if matters else ""

    def place(self, value: Any) -> Any:
        from torch.multiprocessing.reductions import StorageWeakRef

        if not is_plain_tensor(value):
            return None
        # The weak reference keeps a later storage from getting this one's address.
        return StorageWeakRef(value.untyped_storage()), value.storage_offset(), value.stride()

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        has_memory = is_plain_tensor(value) and value.is_cpu and not _overruns(value)
        return numpy_of(value, lasting=lasting) if has_memory else None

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
        if _device_of(new) != _device_of(target) and target.is_cpu and new.is_cpu:
            _homes()[target] = _device_of(new)
        if isinstance(target, sys.modules["torch"].nn.parameter.UninitializedTensorMixin):  # a lazy module's
            target.__class__ = type(new)
        if target.is_leaf:
            target.requires_grad_(new.requires_grad)
        vars(target).clear()
        fill_tensor(target, state)


class _Scripts(WithAttributes):
    """Finds the tensors that a TorchScript module keeps in compiled code, and may share with another."""

    def children(self, value: Any) -> Iterable[Any]:
        return [*super().children(value), *value.parameters(), *value.buffers()]


class _Distributed(ByOwnPickling):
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
    try:
        dtype = data.new_empty(0).numpy().dtype
    except TypeError:
        data = data.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[data.element_size()])
        dtype = data.new_empty(0).numpy().dtype
    if not data.numel():
        return numpy.empty(tuple(data.shape), dtype)
    return data.numpy() if lasting or not data.data_ptr() else numpy.asarray(_Borrowed(data, dtype))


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
    array = numpy_of(tensor)
    data = (bases and tensor.is_cpu and reduce_view(tensor, array, bases)) or reduce_array(array, sink)
    facts = (type(tensor), tensor.dtype, _device_of(tensor), tensor.requires_grad, is_cut_off(tensor))
    return rebuild_tensor, (data, *facts), state_of_tensor(tensor), None, None, fill_tensor


@functools.cache
def _homes() -> Any:
    """Return the device of each tensor that is on the CPU only because this process lacks that device."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def _device_of(tensor: Any) -> str:
    return (tensor.is_cpu and _homes.cache_info().currsize and _homes().get(tensor)) or str(tensor.device)


@functools.cache
def _has_device(name: str) -> bool:
    import torch

    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return True
    module = getattr(torch, device.type, None)
    return bool(module and module.is_available() and (device.index or 0) < module.device_count())


def is_cut_off(tensor: Any) -> bool:
    return not tensor.is_leaf or _came(tensor)


def state_of_tensor(tensor: Any) -> tuple[Any, ...]:
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = () if is_cut_off(tensor) else ((name, getattr(tensor, name, None)) for name in _HOOKS)
    return gradient, tuple(vars(tensor).items()), *(pair for pair in tables if pair[1])


def rebuild_tensor(data: Any, cls: Any, dtype: Any, device: str, requires_grad: bool, cut_off: bool) -> Any:
    import torch

    tensor = torch.from_numpy(data[0](*data[1]))
    if data[0] is rebuild_array and not isinstance(data[1][0], str):
        tensor = tensor.clone()  # a small one owns its memory, so that it can be resized
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype)
    if is_here := _has_device(device):
        tensor = tensor.to(device)
    elif not _told and JOB_VARIABLE not in os.environ:
        _told.add(device)
        loading.current().warnings.append(_ON_THE_CPU.format(device))
    if cls is torch.nn.Parameter:
        tensor = cls(tensor, requires_grad)
    if not is_here:
        _homes()[tensor] = device
    tensor.requires_grad_(requires_grad)
    if cut_off and requires_grad:
        tensor.register_hook(_refuse_backward)
    return tensor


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
    """Send a loader without its persistent workers, which belong to a process. It starts new ones."""
    return getattr(loader, "persistent_workers", False) and _reduce_attributes(loader, _iterator=None)


def _reduce_module(module: Any) -> Any:
    """Send a module whose class refuses pickling, as the one does that `weight_norm` gives it."""
    return "parametrizations" in vars(module).get("_modules", ()) and _reduce_attributes(module)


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
        elif name != "device" or _has_device(value):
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
    "flash attention": _calls("backends.cuda.flash_sdp_enabled", "backends.cuda.enable_flash_sdp", True),
    **{f"cudnn.{name}": _backend(f"cudnn.{name}", False) for name in ("deterministic", "benchmark")},
    **{name: _backend(name, True) for name in ("cudnn.enabled", "cudnn.allow_tf32", "mkldnn.enabled")},
}


def in_job(torch: Any) -> None:
    """Number the job's hooks apart from the kernel's, which they would otherwise replace."""
    torch.utils.hooks.RemovableHandle.next_id = int.from_bytes(os.urandom(7), "big")


class _Generators(RandomGenerator):
    def state(self, value: Any) -> Any:
        return value.get_state().tolist()

    def set_state(self, value: Any, state: Any) -> None:
        value.set_state(sys.modules["torch"].ByteTensor(state))

    def is_seeded(self, value: Any) -> bool:
        return True  # a new one always starts from the same seed


def save_generator(torch: Any) -> bytes:
    states, seed = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else (), torch.initial_seed()
    of_gpus = [bytes(each.tolist()) for each in states] or _gpu_generators.get(seed, [])
    return pickle.dumps((seed, bytes(torch.get_rng_state().tolist()), of_gpus), 5)


def load_generator(torch: Any, data: bytes) -> None:
    """Set the generators. A process with no GPU keeps the GPUs' states for the next job that has one."""
    seed, of_cpu, of_gpus = pickle.loads(data)
    GENERATORS["torch"].seed(torch, seed << 65)
    first, *others = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in (of_cpu, *of_gpus))
    torch.set_rng_state(first)
    _gpu_generators.clear()
    _gpu_generators[seed] = of_gpus
    if others and _has_device("cuda"):
        torch.cuda.set_rng_state_all(others[: torch.cuda.device_count()])


def forget_generator() -> None:
    _gpu_generators.clear()


def is_seeded(torch: Any) -> bool:
    """Tell whether the seed differs from the one of 64 random bits that PyTorch starts from."""
    seed = torch.initial_seed()
    return seed < 1 << 32 or _unseeded.setdefault(os.getpid(), seed) != seed


def start_unseeded(torch: Any, number: int) -> None:
    GENERATORS["torch"].seed(torch, number)
    _unseeded[os.getpid()] = torch.initial_seed()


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
    "notices_copies": " ".join(_SOME_GRADIENTS),
    "gives_own_part": "contiguous cpu detach expand flatten float narrow numpy permute select t to unsqueeze",
    "gives_own_items": "chunk unbind",
    "gives_part": "as_tensor from_numpy",
    "is_of_generator": r"torch\.(\w+\.)*(seed|manual_seed(_all)?|set_state|set_rng_state)",
    "seeds": "manual_seed(_all)? set_rng_state",
    "spares_numpy": r"torch\..*",
    "is_of_process": "set_num_interop_threads set_sharing_strategy",
}
ADAPTERS = {
    "Tensor": _Tensors(),
    "Generator": _Generators(),
    **dict.fromkeys(("device", "dtype", "layout", "Size"), CONSTANT),
    # An optimizer's own pickling leaves out hooks, what a scheduler added, and a subclass's attributes.
    "torch.optim.optimizer.Optimizer": ByOwnPickling(reducer=_reduce_attributes),
    "torch.utils.data.dataloader.DataLoader": ByOwnPickling(reducer=_reduce_loader),
    "torch.nn.parallel.distributed.DistributedDataParallel": _Distributed(),
    "torch.jit._script.ScriptModule": _Scripts(reducer=_reduce_module),
    "torch.nn.modules.module.Module": WithAttributes(reducer=_reduce_module),
}
SETTING = Setting(
    _read_settings,
    _write_settings,
    lambda torch: {name: default for name, (_, _, default) in _SWITCHES.items()},
    lambda key: not key.startswith("print "),
)
OF_THE_MACHINE = r"torch\.(backends\.)?(cuda|mps|xpu|accelerator)"
NOT_CARRIED = (
    r"torch\.(cuda|xpu|mps|mtia|fx|distributed\.distributed_c10d|utils\.(_device|_stats|hooks))\."
    r"|torch\._((dynamo|inductor)\.(?!config\._config)|C\.|GLOBAL|tensor_str|guards|logging|library|ops)"
    r"|torch\._(functorch|subclasses|export|decomp|dispatch|higher_order_ops|prims|refs|jit_internal)"
)
