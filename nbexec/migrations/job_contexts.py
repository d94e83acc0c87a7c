"""Sets up a job that an earlier release left in the queue, from the fields that its context has alone.

Up to d620c92, the context listed the shipped files. Up to 4b74432, it also had the kernel's `settings`, its
`changes` to modules as whole copies, the `switches` to import, and the `links` from variables to modules.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbexec.job_context import settings, shipping
from nbexec.job_context.state import applying
from nbexec.job_context.tracking.origins import attributes
from nbexec.job_context.tracking.tracker import tracker, when_imported
from nbexec.objects.patches import Patch, apply
from nbexec.objects.snapshot import Snapshots
from nbexec.serialization import owned
from nbexec.serialization.adapters import adapter_of
from nbexec.serialization.dumping import copy_of
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind
from nbexec.serialization.loading import Loader
from nbexec.serialization.namespace import main_namespace
from nbexec.serialization.pickling import plain_dumps
from nbexec.serialization.references import Refer
from nbexec.store import Blobs
from nbexec.store.sync.manifest import Shipped


def unpack_shipped(stored: Mapping[str, Any], blobs: Blobs) -> None:
    files = [Shipped(*file) for file in stored["shipped"]]
    shipping.unpack(files, blobs, os.getcwd(), remote=stored["remote"])


def apply_state(stored: Mapping[str, Any], blobs: Blobs) -> None:
    """Take on the kernel's settings and its changes to modules."""
    for name, data in (stored.get("settings") or {}).items():
        module = {"plots": "matplotlib", "log files": "logging"}.get(name, name)
        when_imported(settings.package_of(module), functools.partial(_set, name, module, data))
    (changes, local), switches = stored.get("changes") or ([], []), stored.get("switches") or ()
    if changes or switches:
        tracker.start()
    for name in switches:
        applying.import_with([name.partition(".")[0]], name)
    for change in changes:
        applying.once_imported([change[0]], functools.partial(_make, change, local, blobs))


def _of_torch(state: Sequence[Any]) -> dict[str, Any]:
    printing, dtype, gradients, *switches = state
    values = {f"print {key}": value for key, value in printing.items()}
    return values | {"dtype": dtype, "gradients": gradients} | (switches[0] if switches else {})


_CONVERSIONS: dict[str, Any] = {
    "numpy": lambda state: state[0] | {f"on {key}": mode for key, mode in state[1].items()},
    "torch": _of_torch,
    "recursion": lambda limit: {"value": limit},
    "warnings": lambda filters: {"filters": filters},
}


def _set(name: str, home: str, data: bytes, module: Any) -> None:
    state = pickle.loads(data)
    if name == "logging":
        module.basicConfig(**{**state, "stream": getattr(sys, state["stream"])})
    elif name == "log files":
        for logger, level, path, own_level, formatter in (each for each in state if os.path.isfile(each[2])):
            handler = module.FileHandler(path, delay=True)
            handler.setLevel(own_level)
            handler.setFormatter(formatter)
            module.getLogger(logger).addHandler(handler)
            module.getLogger(logger).setLevel(level)
    else:
        settings.apply({home: plain_dumps(_CONVERSIONS.get(name, dict)(state))})


def _at(module: str, path: Sequence[Any]) -> Any:
    value: Any = sys.modules[module]
    for step in path:
        value = getattr(value, step, None) if isinstance(step, str) else _item(value, step[0])
    return value


def _item(container: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError):
        return container[key]
    return None


def _make(change: Sequence[Any], local: list[str], blobs: Blobs) -> None:
    module, path, stored, in_place, after, holds_tensors = change
    is_attribute = isinstance(path[-1], str)
    key = path[-1] if is_attribute else path[-1][0]
    try:
        for name in after:
            __import__(name)
        owner = _at(module, path[:-1])
        if stored is None:
            with contextlib.suppress(AttributeError, LookupError):
                (delattr if is_attribute else operator.delitem)(owner, key)
            return
        (value, known), old = Loader(blobs, main_namespace()).load(stored), _at(module, path)
        twins = {id(copy): _at(home, steps) for home, steps, copy in known}
        pairs, value = [(twins[id(copy)], copy) for *_, copy in known], twins.get(id(value), value)
        named = {id(each) for name in local for each in attributes(sys.modules.get(name)).values()}
        spared = named if holds_tensors else None
        if not (old is value or (in_place and id(old) in overwrite([*pairs, (old, value)], twins, spared))):
            (setattr if is_attribute else operator.setitem)(owner, key, value)
    except FAULTS as error:
        applying.say(f"the kernel's change to {owned.spell((module, path))} does not apply here: {error!r}")


def link(stored: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Give modules the job's copy of each variable that they shared with the notebook, if it is written."""
    for name, module, attribute, is_written in stored.get("links") or ():
        if is_written and name in values:
            when_imported(module, functools.partial(_bind, attribute, values[name]))


def _bind(name: str, value: Any, module: Any) -> None:
    names = attributes(module)
    if type(old := names.get(name)) is type(value):
        names[name] = value
        for function in (each for each in names.values() if getattr(each, "__defaults__", None)):
            function.__defaults__ = tuple(value if each is old else each for each in function.__defaults__)


def overwrite(
    pairs: Iterable[tuple[Any, Any]], twins: Mapping[int, Any], spared: set[int] | None
) -> set[int]:
    """Make the first of each pair like the second, and return the ids of the objects that were updated.

    The second came with no pairing, as a module's object does, so parts are paired by keys and names.
    `twins` has, by id, the object that a part of a copy is known to stand for. Other parts are replaced,
    since the one that is there may have been a different object all along. If `spared` is given they are
    overwritten too, as a model's must be for its optimizer, but for those with an id in it.
    """
    snapshots, pending = Snapshots([], {}, Refer.NEVER), list(pairs)
    targets: dict[int, tuple[Any, Any]] = {}  # each source and its target, by the source's id
    found: dict[int, Patch] = {}  # by the target's id
    parts: dict[int, Any] = {}
    for target, source in pending:  # grows as it goes
        if id(source) in targets or id(target) in found or not (patch := _patch(target, source, snapshots)):
            continue
        targets[id(source)], found[id(target)] = (source, target), patch
        old, new = _parts(target), _parts(source)
        for key, part in new.items():
            parts[id(part)] = part
            if id(part) in twins:
                pending.append((twins[id(part)], part))
            elif spared is not None and key in old and id(old[key]) not in spared:
                pending.append((old[key], part))
    same = {key: (part, part) for key, part in parts.items()} | targets
    contents = copy_of([patch.content for patch in found.values()], *zip(*same.values(), strict=True))
    made = [patch._replace(content=content) for patch, content in zip(found.values(), contents, strict=True)]
    return found.keys() - {id(target) for target, _ in apply(made)}


def _patch(target: Any, source: Any, snapshots: Snapshots) -> Patch | None:
    adapter = adapter_of(type(target))
    if type(target) is not type(source) or target is source or adapter.kind not in (Kind.DATA, Kind.OBJECT):
        return None
    before, after = snapshots.of(target), snapshots.of(source)
    if not (before and after):
        return None
    # An attribute that the copy lacks may only have been left out of its pickle.
    before = before._replace(attributes=None)
    moved = not adapter.is_parameter and adapter.place(target) != adapter.place(source)
    described = snapshots.patch(source, before, after, new_args=False, moved=moved)
    return described and Patch(target, *described)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):  # the items of a list of another length are others
        items: Iterable[Any] = (((len(value), at), item) for at, item in enumerate(list.__iter__(value)))
    else:
        items = (((key,), item) for key, item in dict.items(value)) if isinstance(value, dict) else ()
    everything = (*items, *adapter_of(type(value)).attributes(value).items())
    return {key: part for key, part in everything if type(part) not in ATOMS}
