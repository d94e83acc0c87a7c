"""Notes what the objects of each module hold once it is imported, and finds those that hold something else.

With PyTorch and Transformers there are some 60,000 such objects. So they are compared in batches: one call
lists all that a batch holds, and the list's bytes are compared. Only a batch that differs is looked into.
"""

from __future__ import annotations

import contextvars
import itertools
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbexec.serialization import owned
from nbexec.serialization.object_pairs import collector_paused
from nbexec.serialization.owned import Contents, Origin, Place, Root, Step
from nbexec.system import private_names

#: These run the kernel or nbexec itself. Nothing of theirs is watched or carried.
MACHINERY = frozenset(
    """
    nbexec nbexec_frozen __main__ __mp_main__ cloudpickle psutil xxhash threadpoolctl IPython IPKernelApp
    ipykernel ipywidgets comm Comm traitlets jupyter_client jupyter_core zmq tornado nest_asyncio
    debugpy pydevd _pydevd_bundle _pydev_bundle _pydevd_frame_eval pydev_ipython pydevd_file_utils jedi parso
    prompt_toolkit pygments stack_data executing matplotlib_inline pytest _pytest pluggy xdist execnet
    hypothesis coverage distributed setuptools nest_asyncio2 pkg_resources _distutils_hack
    """.split()  # noqa: SIM905
)
_DEEPEST = {Origin.INSTALLED: 4, Origin.USER: 14}
_MOST_ITEMS = 1000  # a larger container is not looked into, or for the user's modules is compared as a whole
_BATCH = 400
_NEVER = owned.ATOMS | {
    types.BuiltinFunctionType,
    property,
    classmethod,
    staticmethod,
    types.MethodType,
    frozenset,
}
_NEVER |= {types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, range}
_NEVER_IDS = frozenset(map(id, _NEVER))  # a metaclass may make its classes unhashable
_OF_FUNCTIONS = ("__defaults__", "__kwdefaults__", "__closure__", "__wrapped__")
_PER_THREAD = (contextvars.ContextVar, threading.local)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SKIP, _LEAF, _OPEN, _MACHINERY = range(4)

clock = itertools.count(1)
lock = threading.RLock()
#: The user's own modules, and their `%%everywhere` cells.
users_roots: list[Root] = []
_batches: list[_Batch] = []
_polled: dict[int, Place] = {}  # those that have changed, and those that a batch would not show
_treatments: dict[tuple[int, bool], tuple[type, int]] = {}
_loggers: set[str] = set()
_placeholders: set[str] = set()  # names that only stand above other loggers so far
#: The packages to look at, as in `Root.package`. None means all.
Extent = frozenset[str] | None


def _new_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def package_of(name: Any) -> str:
    return name.partition(".")[0] if type(name) is str else ""


def _holders(place: Place) -> list[Any]:
    value = place.value
    if type(value) is types.FunctionType and value.__code__ is owned.DISPATCHER:
        return private_names.referents(vars(value)["registry"])
    names = None if place.baseline[0] is None else owned.namespace_of(value)
    if issubclass(type(value), type):
        return private_names.referents(names)
    return [value] if names is None else [value, names]


class _Batch:
    def __init__(self, places: list[Place]) -> None:
        self.package = places[0].root.package
        self.places: list[Place] = []
        self._holders: list[Any] = []
        self.add(places)

    def add(self, places: list[Place]) -> None:
        self.places += places
        self._holders += [holder for place in places for holder in _holders(place)]
        self._addresses = self._read()

    def _read(self) -> bytes:
        return private_names.addresses_in(private_names.referents(*self._holders))

    def differs(self) -> bool:
        return self._read() != self._addresses


def _identical(old: Any, new: Any) -> bool:
    if old is None or new is None:
        return old is new
    if len(old) != len(new) or not all(map(operator.is_, old, new)):
        return False
    return type(old) is list or all(map(operator.is_, old.values(), new.values()))


def same(old: Contents, new: Contents) -> bool:
    return _identical(old[0], new[0]) and _identical(old[1], new[1])


def copy(contents: Contents) -> Contents:
    attributes, items = contents
    return None if attributes is None else attributes.copy(), None if items is None else items.copy()


def read(place: Place) -> Contents:
    try:
        return owned.contents_of(place.value)
    except Exception:  # another thread is changing it, or a key no longer hashes
        return place.baseline


def changed(extent: Extent = None) -> dict[Place, Contents]:
    """Return what each object holds now, for those that differ from their baseline or from a job's start."""
    with lock, collector_paused():
        _add_loggers(lambda name: False)
        now = next(clock)
        within = (batch for batch in _batches if extent is None or batch.package in extent)
        for batch in [batch for batch in within if batch.differs()]:
            _batches.remove(batch)
            _watch(batch.places)
        found = {}
        for place in _polled.values():
            if extent is None or place.root.package in extent:
                contents = read(place)
                if place.start or place.changed_at or not same(place.baseline, contents):
                    found[place], place.changed_at = contents, place.changed_at or now
        return found


def touch(interrupted: Callable[[], object]) -> None:
    """Look at every batch while a fork is idle, since its first look copies every page that it sees."""
    for batch in _batches:
        if interrupted():
            return
        batch.differs()


def _watch(places: Iterable[Place], *, fresh: bool = False) -> None:
    quiet: dict[str, list[Place]] = {}
    for place in places:
        if place.is_leaf or type(place.value) is tuple or owned.places.get(id(place.value)) is not place:
            continue
        per_thread = issubclass(type(place.value), _PER_THREAD)
        if per_thread or place.root.origin is Origin.USER or not (fresh or same(place.baseline, read(place))):
            _polled[id(place.value)] = place
        else:
            quiet.setdefault(place.root.package, []).append(place)
    for package, group in quiet.items():
        # Most modules are small, and each batch costs a few calls.
        last = next((each for each in reversed(_batches[-20:]) if each.package == package), None)
        if last and len(last.places) < _BATCH // 2 and not last.differs():
            last.add(group[: _BATCH // 2])
            del group[: _BATCH // 2]
        _batches.extend(_Batch(group[at : at + _BATCH]) for at in range(0, len(group), _BATCH))


def forget(root: Root) -> None:
    """Stop watching a root and sending its objects as addresses. Those can still be followed."""
    with lock:
        users_roots[:] = [each for each in users_roots if each is not root]
        for place in root.places:
            disown(place)


def disown(place: Place) -> None:
    with lock:
        if owned.places.get(id(place.value)) is place:
            del owned.places[id(place.value)]
            _polled.pop(id(place.value), None)


def add(modules: Iterable[tuple[Root, Any]]) -> None:
    """Take the baseline of these. They are walked side by side, so each object gets its shortest path."""
    with lock, collector_paused():
        level = []
        for root, module in modules:
            if old := owned.roots.get(root.name):
                forget(old)
            if id(module) not in owned.places and owned.namespace_of(module) is not None:
                owned.roots[root.name] = root
                if root.origin is Origin.USER:
                    users_roots.append(root)
                level.append(_place(module, root, None, "", owned.contents_of(module)))
        _grow(level)


def _place(value: Any, root: Root, parent: Place | None, step: Step, contents: Contents) -> Place:
    place = owned.places[id(value)] = Place(value, root, parent, step, contents)
    root.places.append(place)
    return place


def _grow(level: list[Place]) -> None:
    new = []
    while level:
        new += level
        level = [child for place in level for child in _children(place, _entries(place))]
    _watch(new, fresh=True)


def _entries(place: Place) -> Iterator[tuple[Step, Any]]:
    """Yield those that may be worth watching. Most are functions and scalars, which C code sorts out."""
    (attributes, items), deep = place.baseline, place.root.origin is Origin.USER
    if place.depth >= _DEEPEST[max(place.root.origin, Origin.INSTALLED)]:
        return
    for name, value in (attributes or {}).items():
        cls = type(value)
        if cls is types.FunctionType and not deep and (place.depth or value.__code__ is not owned.DISPATCHER):
            if place.depth or "<" not in value.__qualname__:  # else it is a closure, which only we can name
                continue
        elif type(cls) is type and cls in _NEVER:
            continue
        if type(name) is str and (not name[:2] == name[-2:] == "__" or (deep and name in _OF_FUNCTIONS)):
            yield name, value
    if items and len(items) <= _MOST_ITEMS and (deep or type(place.value) is not tuple):
        pairs = enumerate(items) if type(items) is list else items.items()
        for key, value in pairs:
            cls = type(value)
            if (
                not (type(cls) is type and cls in _NEVER) and (type(key) is str or (deep and _is_key(key)))
            ) or (type(key) is int and id(cls) not in _NEVER_IDS and place.depth < 3 and len(items) < 20):
                yield (key,), value


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else id(type(key)) in _NEVER_IDS and not callable(key)


def _children(parent: Place, entries: Iterable[tuple[Step, Any]]) -> Iterator[Place]:
    root, deep = parent.root, parent.root.origin is Origin.USER
    for step, value in entries:
        if id(value) in owned.places:
            continue
        cls = type(value)
        if (id(cls), deep) not in _treatments:
            _treatments[id(cls), deep] = cls, _treatment(cls, deep)
        treatment = _treatments[id(cls), deep][1]
        if treatment == _MACHINERY:  # a client that the user has made is theirs
            treatment = _LEAF if root.name.startswith(owned.EVERYWHERE) and not parent.depth else _SKIP
        try:
            if treatment == _SKIP or not _belongs(value, cls, parent):
                continue
            contents = owned.contents_of(value) if treatment == _OPEN else (None, None)
        except Exception:  # a metaclass can do anything
            continue
        if (cls is types.FunctionType and not deep and value.__code__ is not owned.DISPATCHER) or (
            deep and len(contents[1] or ()) > _MOST_ITEMS and not _are_atoms(contents[1])
        ):
            contents = None, None
        yield _place(value, root, parent, step, contents)


def _are_atoms(items: Any) -> bool:
    return _NEVER_IDS.issuperset(map(id, map(type, items if type(items) is list else items.values())))


def _belongs(value: Any, cls: type, parent: Place) -> bool:
    """Tell whether it is the module's own, and no class or namespace that it has from elsewhere."""
    name = parent.root.name
    if cls is dict:
        return value is not sys.modules and "__builtins__" not in value and "__loader__" not in value
    if cls is tuple:
        return not _are_atoms(list(value))
    if issubclass(cls, type):
        home = type.__getattribute__(value, "__dict__").get("__module__")
        if value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return False
    elif cls is types.FunctionType:
        home = value.__module__
    else:
        return all(value is not each for each in (os.environ, sys.path, sys.stdout, sys.stderr, sys.stdin))
    if home == "__main__" or package_of(home) in MACHINERY:
        return name.startswith(owned.EVERYWHERE) and home == "__main__"
    # One that its own module lists is found there.
    listed = (owned.namespace_of(sys.modules.get(home)) or {}).get(value.__name__) is value
    return not listed or (home == name and not parent.depth)


def _treatment(cls: type, deep: bool) -> int:
    try:
        package = package_of(cls.__module__)
        if issubclass(cls, (type, types.FunctionType, types.CellType, *_PER_THREAD)):
            return _OPEN
        of_the_process = package in ("weakref", "_weakrefset", "typing", "re", "_frozen_importlib", "enum")
        logs = issubclass(cls, getattr(sys.modules.get("logging"), "Logger", ()))
        if of_the_process or logs or issubclass(cls, types.ModuleType):
            return _SKIP
        if package in MACHINERY and package != "__main__":
            return _MACHINERY
        if issubclass(cls, sys.modules["enum"].Enum) or (issubclass(cls, tuple) and not deep):
            return _SKIP
        if deep:
            return _users_treatment(cls)
        if issubclass(cls, owned.CONTAINERS) or _is_pure_python(cls):
            return _OPEN
        return _SKIP if hasattr(cls, "__get__") or issubclass(cls, tuple(owned.ATOMS)) else _LEAF
    except Exception:
        return _SKIP


def _is_pure_python(cls: type) -> bool:
    """Tell whether its instances keep all their state in attributes."""
    if cls is types.SimpleNamespace:
        return True
    written = all(
        "__dict__" in vars(base) or "__slots__" in vars(base) or _adds_nothing(base) for base in cls.__mro__
    )
    return (
        cls is not object
        and written
        and all(b.__flags__ & _HEAP_TYPE for b in cls.__mro__[:-1])
        and not _compiled(cls)
    )


def _adds_nothing(cls: type) -> bool:
    return (
        cls.__base__ is None or cls.__basicsize__ == cls.__base__.__basicsize__ or "__weakref__" in vars(cls)
    )


def _compiled(cls: type) -> bool:
    slots = len(owned.slots_of(cls))
    return cls.__basicsize__ > object.__basicsize__ + (slots + 2) * tuple.__itemsize__ or bool(
        cls.__itemsize__
    )


def _users_treatment(cls: type) -> int:
    # Not at the top, since `import nbexec` loads this file and must stay quick.
    from nbexec.serialization.adapters import adapter_of
    from nbexec.serialization.kinds import Kind

    adapter = adapter_of(cls)
    if cls is object:
        return _LEAF
    if issubclass(cls, tuple):
        return _OPEN
    if adapter.kind in (Kind.CONSTANT, Kind.HOLDER):
        return _SKIP
    if issubclass(cls, owned.CONTAINERS):
        return _OPEN
    return (
        _OPEN
        if adapter.kind is Kind.OBJECT and _is_pure_python(cls) and not adapter.is_random_generator
        else _LEAF
    )


def add_loggers(is_an_imports: Callable[[str], bool]) -> None:
    """Take the baseline of new loggers: as they are now if an import has set them up, and else blank."""
    with lock:
        _add_loggers(is_an_imports)


def _add_loggers(is_an_imports: Callable[[str], bool]) -> None:
    if not (root := owned.roots.get("logging")):
        return
    top = root.places[0].value.root
    named = top.manager.loggerDict
    if len(named) + 1 == len(_loggers) and not any(owned.is_logger(named.get(n)) for n in _placeholders):
        return
    for name, logger in [("root", top), *named.items()]:
        _loggers.add(name)
        (_placeholders.discard if owned.is_logger(logger) else _placeholders.add)(name)
        if id(logger) in owned.places or name in _placeholders or package_of(name) in MACHINERY:
            continue
        place = _place(logger, root, None, ("logger", name), owned.contents_of(logger))
        lists = list(_children(place, _entries(place)))
        if is_as_imported := logger is not top and is_an_imports(name):
            _grow(lists)
        else:
            place.baseline[0].update(level=30 * (logger is top), propagate=True, disabled=False)  # type: ignore[union-attr]
            for each in lists:
                each.baseline = None, []
        _watch([place] if is_as_imported else [place, *lists])


def absorb(place: Place, step: Step | None, value: Any) -> None:
    """Make one entry part of the baseline, or with no step all of a list's items."""
    if step == "__class__":
        place.cls = value
        return
    with lock:
        for contents in filter(None, (place.baseline, place.start)):
            if step is None:
                contents[1][:] = value
            else:
                owned.set_entry(contents, step, value)


def poll(place: Place) -> None:
    """Have each look read this object, whose baseline has been edited to differ from what it holds."""
    with lock:
        if owned.places.get(id(place.value)) is place:
            _polled[id(place.value)] = place


def watch_again(places: Iterable[Place]) -> None:
    """Watch the objects that these hold after `absorb`, and stop polling those that are as at import."""
    with lock, collector_paused():
        for place in places:
            children = list(_children(place, _entries(place)))
            for child in children:
                child.is_named = False  # a job that lacks the later import lacks this
            _grow(children)
        calm = [p for p in places if not p.start and id(p.value) in _polled and same(p.baseline, read(p))]
        for place in calm:
            place.changed_at = 0
            del _polled[id(place.value)]
        _watch(calm, fresh=True)
