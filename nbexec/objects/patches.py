"""A change to one object, as data that makes the same change to its twin."""

from __future__ import annotations

import array
import collections
import contextlib
import copyreg
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbexec.objects.snapshot import Snapshot, Snapshots
from nbexec.serialization import arrays, code, frames
from nbexec.serialization.array_overlap import copy_into, is_plain_tensor
from nbexec.serialization.instances import fill_container, has_only_attributes
from nbexec.serialization.kinds import ATOMS, Kind, kind_of

# A `__setstate__` in C may expect a blank object. Those of these modules are known not to.
_SETTABLE = ("builtins", "_io", "functools", "numpy.random", "random", "_random", "torch._C")
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray, array.array)


class Patch(NamedTuple):
    position: int  # of the object, among the known ones
    how: str
    content: Any
    before: str  # the signature of its state as it was sent


def describe(
    value: Any, before: Snapshot, after: Snapshot, states: Snapshots, *, new_args: bool, moved: bool
) -> tuple[str, Any] | None:
    """How and with what to patch the twin of a changed object; None if it has to be replaced.

    `new_args` says that something it is made from will be replaced, `moved` that a tensor has other memory.
    """
    cls = type(value)
    kind = kind_of(cls)
    if cls is list or cls is set:
        return "items", tuple(value)
    if cls is dict:
        return "items", tuple(value.items())
    if cls is types.CellType:
        return "cell", code.cell_contents(value)
    if kind is Kind.FUNCTION:
        return "function", (value.__defaults__, tuple(vars(value).items()))
    if kind is Kind.ARRAY:
        return "array", arrays.Content(value)
    if kind is Kind.TENSOR and is_plain_tensor(value):
        content = (arrays.Content(value, moved=moved), arrays.state_of_tensor(value))
        return "moved tensor" if moved else "tensor", content
    if kind is Kind.FRAME:
        copy = value.copy(deep=False)
        arrays.fill_attributes(copy, frames.users_attributes(value))
        return "frame", copy
    if kind is Kind.CONSTANT or kind is Kind.TENSOR:
        return None
    if states.is_plain(cls):
        return "attributes", (cls, tuple(vars(value).items()))
    try:
        reduced = states.signer.reduce(value)
    except Exception:
        return None
    if reduced[-1] is fill_container:
        return "content", reduced[2]
    state = reduced[2] if len(reduced) > 2 else None
    state = dict(state) if type(state) is dict else state
    removed = tuple(name for name in before.attributes or () if name not in (after.attributes or ()))
    if base := _container_type(value):
        items = tuple(base.items(value) if issubclass(base, dict) else value)
        factory = (value.default_factory,) if isinstance(value, collections.defaultdict) else ()
        return "container", (items, state, removed, *factory)
    setter = getattr(cls, "__setstate__", None)
    settable = (
        setter is None or isinstance(setter, types.FunctionType) or cls.__module__.startswith(_SETTABLE)
    )
    settable = settable and (state is not None or setter is None)
    if before.made == after.made and not new_args and settable and len(reduced) < 6 and not any(reduced[3:]):
        return "state", (state, removed)
    if has_only_attributes(cls):
        return "attributes", (cls, tuple(vars(value).items()))
    return None


def apply(target: Any, how: str, content: Any) -> None:
    _APPLY[how](target, content)


def rehash(containers: Iterable[Any]) -> None:
    """After a change to objects that hash by their content: dicts and sets have them under old hashes."""
    for each in containers:
        if type(each) in (dict, set) and not set(map(type, each)) <= ATOMS:
            _items(each, tuple(each.items() if type(each) is dict else each))


def is_idle(target: Any, how: str, content: Any) -> bool:
    """pandas may rearrange a frame's blocks while it only reads."""
    if how != "frame" or not target.equals(content):
        return False
    return bool(_frame_labels(target) == _frame_labels(content))


def _frame_labels(frame: Any) -> str:
    return repr(
        (
            [axis.names for axis in frame.axes],
            frame.attrs,
            frame.ndim == 1 and frame.name,
            frames.users_attributes(frame),
        )
    )


def _container_type(value: Any) -> Any:
    return next((base for base in _CONTAINERS if isinstance(value, base)), None)


def _items(target: Any, items: tuple[Any, ...]) -> None:
    # Through the base type: a subclass's methods have had their say in the job.
    base = _container_type(target)
    if base is array.array:
        target[:] = array.array(target.typecode, items)
        return
    base.clear(target)
    if base is collections.OrderedDict:
        for key, item in items:
            base.__setitem__(target, key, item)
    else:
        (base.update if base in (dict, set) else base.extend)(target, items)


def _container(target: Any, content: Any) -> None:
    _items(target, content[0])
    _state(target, content[1:3])
    if len(content) > 3:
        target.default_factory = content[3]


def _state(target: Any, content: Any) -> None:
    state, removed = content
    for name in removed:
        vars(target).pop(name, None)
    if hasattr(type(target), "__setstate__"):
        if state is not None:
            target.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    filtered = getattr(type(target), "__getstate__", None) is not getattr(object, "__getstate__", None)
    for name in () if filtered else {*copyreg._slotnames(type(target))} - slots.keys():  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            object.__delattr__(target, name)
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


def _attributes(target: Any, content: Any) -> None:
    cls, attributes = content
    if type(target) is not cls:
        object.__setattr__(target, "__class__", cls)
    _items(vars(target), attributes)


def _function(target: Any, content: Any) -> None:
    target.__defaults__ = content[0]
    _items(vars(target), content[1])


def _array(target: Any, new: Any) -> None:
    plain = sys.modules["numpy"].asarray
    if target.flags.writeable or new.flags.writeable:
        target.flags.writeable = True
        copy_into(plain(target), plain(new))
        target.flags.writeable = new.flags.writeable
    if hasattr(target, "__dict__") and type(target) is type(new):
        attributes = dict(vars(new))  # a mask, a unit
        old, mask = vars(target).get("_mask"), attributes.get("_mask")
        if getattr(old, "ndim", 0) and getattr(mask, "shape", ()) == old.shape:  # type: ignore[union-attr]
            old[...] = attributes.pop("_mask")  # type: ignore[index]  # views share it
        vars(target).update(attributes)


def _tensor(target: Any, content: Any, *, moved: bool = False) -> None:
    # In some stored results, the content is one tensor with its state in it.
    new, state = content if type(content) is tuple else (content, arrays.state_of_tensor(content))
    if moved or _form(target) != _form(new) or 0 in target.stride():
        target.data = new.data
    else:
        target.data.copy_(new.data)
    if isinstance(target, sys.modules["torch"].nn.parameter.UninitializedTensorMixin):  # a lazy module's
        target.__class__ = type(new)
    if target.is_leaf:
        target.requires_grad_(new.requires_grad)
    vars(target).clear()
    arrays.fill_tensor(target, state)


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


_APPLY: dict[str, Any] = {
    "items": _items,
    "cell": code.fill_cell,
    "container": _container,
    "content": fill_container,
    "state": _state,
    "attributes": _attributes,
    "function": _function,
    "array": _array,
    "tensor": _tensor,
    "moved tensor": functools.partial(_tensor, moved=True),
    "frame": frames.fill_frame,
}
