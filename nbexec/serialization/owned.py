"""Objects that a module owns. Every process makes its own at import, so one can travel as its address.

`job_context/tracking/baseline.py` fills the tables here. `import nbexec` loads this, so it stays light.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import importlib
import sys
import threading
import types
from collections.abc import Hashable, Iterator
from typing import Any

from nbexec.system import private_names

#: An attribute's name; an item's key in a tuple of one; or ("logger", name), which starts a path.
Step = str | tuple[Any, ...]
Address = tuple[str, tuple[Step, ...]]
#: A copy of an object's attributes, and of its items. A set's items are the keys of a dict.
Contents = tuple[dict[str, Any] | None, Any]

# Stored words, for the patches that suit any object
ENTRY = "entry"  # the content is a step, and its value unless it is removed
ITEMS = "items"  # the content is all of a container's items

EVERYWHERE = "%%everywhere"  # starts the name of a root that such a cell made
STANDARD = "the standard library"
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, set, collections.deque)
DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
#: The attributes of modules, classes and functions that Python fills in by itself.
PYTHONS_OWN = frozenset(
    f"__{name}__"
    for name in """
    name qualname module package file path spec loader cached builtins warningregistry slotnames parameters
    annotations annotate_func annotations_cache abstractmethods firstlineno static_attributes closure doc
    """.split()  # noqa: SIM905
)
_OF_A_LOGGER = ("level", "propagate", "disabled", "handlers", "filters")


class Origin(enum.IntEnum):
    """Who wrote a module. Code that reaches one origin may reach those before it."""

    BUILTINS = 0
    STANDARD = 1
    INSTALLED = 2
    USER = 3


class Root:
    """A module, or the names that an `%%everywhere` cell bound."""

    def __init__(self, name: str, origin: Origin, time: int) -> None:
        self.name, self.origin, self.time = name, origin, time
        self.places: list[Place] = []  # the first is the module itself
        #: The objects that take no patch. They have no address, and travel as if the notebook had set them.
        self.copied: list[Place] = []
        self.environment: dict[Any, Any] = {}  # as it was during the import
        self.predates_us = False  # it may have been changed before its baseline was taken
        self.is_shallow = False  # only the module and its classes are watched
        self.needs: frozenset[str] = frozenset()  # the notebook's variables that its functions may read
        #: The standard library's modules use each other, so they count as one package.
        self.package = STANDARD if origin is Origin.STANDARD else name.partition(".")[0]


class Place:
    """An object, the way to it from its root, and what it held when the import had ended."""

    __slots__ = (
        "baseline",
        "changed_at",
        "cls",
        "depth",
        "is_named",
        "parent",
        "root",
        "start",
        "step",
        "value",
    )

    def __init__(self, value: Any, root: Root, parent: Place | None, step: Step, contents: Contents) -> None:
        self.value, self.root, self.parent, self.step, self.baseline = value, root, parent, step, contents
        self.depth: int = parent.depth + 1 if parent else 0
        # Attributes alone lead to it, so the module means to keep it. Anything else may be in a cache.
        self.is_named: bool = not parent or (parent.is_named and type(step) is str)
        self.start: Contents | None = None  # in a job: what it held when the cell began, if that differs
        self.changed_at = 0
        self.cls = type(value)  # as it was

    @property
    def is_leaf(self) -> bool:
        """Tell whether its state is beyond its attributes and items, as an array's or a connection's is."""
        return self.baseline[0] is None and self.baseline[1] is None

    @property
    def path(self) -> tuple[Step, ...]:
        return (*self.parent.path, self.step) if self.parent else (self.step,) if self.step else ()

    @property
    def address(self) -> Address:
        return self.root.name, self.path

    def lineage(self) -> Iterator[Place]:
        """Yield it, the place that holds it, and so on up to the module."""
        at: Place | None = self
        while at:
            yield at
            at = at.parent

    def now(self) -> Any:
        """Return what is at its step now."""
        return entry(contents_of(self.parent.value), self.step) if self.parent else self.value

    def is_in_place(self) -> bool:
        return all(at.now() is at.value for at in self.lineage())


roots: dict[str, Root] = {}
places: dict[int, Place] = {}  # by the object's id
failed_roots: dict[str, BaseException] = {}  # the `%%everywhere` cells that have failed in this job


def package_of(module: Any) -> str:
    return module.partition(".")[0] if type(module) is str else ""


def spell(address: Address) -> str:
    start, path = address
    if path and len(path[0]) == 2 and type(path[0]) is tuple:
        start, path = f"logging.getLogger({path[0][1]!r})", path[1:]
    text = start + "".join(f".{step}" if type(step) is str else f"[{step[0]!r}]" for step in path)
    return text.partition(".")[2] if start.startswith(EVERYWHERE) else text


def namespace_of(value: Any) -> Any:
    """Return the `__dict__` of anything, or None. No lazy module or proxy is woken."""
    cls = type(value)
    base = type if issubclass(cls, type) else threading.local if issubclass(cls, threading.local) else object
    try:
        return base.__getattribute__(value, "__dict__")  # type: ignore[call-overload,operator]
    except (AttributeError, TypeError):
        return None


def is_users(module: Any) -> bool:
    """Tell whether this names the notebook, or an imported module that the user wrote."""
    root = roots.get(module) if type(module) is str else None
    return module == "__main__" or bool(root and root.origin is Origin.USER)


def slots_of(cls: Any) -> dict[str, Any]:
    return _slots_of(cls) if isinstance(cls, Hashable) else {}


@functools.lru_cache(maxsize=4096)
def _slots_of(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: each for name, each in members if type(each) is types.MemberDescriptorType}


def is_logger(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("logging"), "Logger", ()))


def contents_of(value: Any) -> Contents:
    cls = type(value)
    if cls is dict or cls is list:
        return None, value.copy()
    if cls is tuple:
        return None, list(value)
    if cls is contextvars.ContextVar:
        return ({} if (now := value.get(ABSENT)) is ABSENT else {"value": now}), None
    if cls is types.CellType:
        return dict(zip(["cell_contents"], private_names.referents(value), strict=False)), None
    if cls is types.FunctionType:
        if value.__code__ is DISPATCHER:
            return None, dict(value.registry)
        own = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__", "__closure__")}
        return own | vars(value), None
    names = namespace_of(value)
    if issubclass(cls, type | types.ModuleType):
        return names.copy(), None
    if is_logger(value):
        return {name: names[name] for name in _OF_A_LOGGER}, None
    attributes = None if names is None or names is value else dict.copy(names)
    for name, slot in slots_of(cls).items():
        attributes = {} if attributes is None else attributes
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    return attributes, _items_of(value, cls)


def _items_of(value: Any, cls: type) -> Any:
    if issubclass(cls, dict):
        return dict(
            (collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict).items(value)
        )
    if issubclass(cls, set):
        return dict.fromkeys(set.__iter__(value), True)
    base: Any = next((base for base in (list, collections.deque, tuple) if issubclass(cls, base)), None)
    return base and list(base.__iter__(value))


def entry(contents: Contents, step: Step) -> Any:
    attributes, items = contents
    if type(step) is str:
        return attributes.get(step, ABSENT) if attributes else ABSENT
    if type(items) is list:
        return items[step[0]] if type(step[0]) is int and step[0] < len(items) else ABSENT
    return items.get(step[0], ABSENT) if items else ABSENT


def set_entry(contents: Contents, step: Step, value: Any) -> None:
    """Set one attribute or item in a copy of an object's contents. ABSENT removes it."""
    entries, key = (contents[0], step) if type(step) is str else (contents[1], step[0])
    assert entries is not None
    if value is ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value


def as_imported(module: str, qualname: str) -> Any:
    """Return what had this name when the module's import ended, or ABSENT."""
    value = roots[module].places[0].value if module in roots else ABSENT
    for step in qualname.split("."):
        value = entry(places[id(value)].baseline, step) if id(value) in places else ABSENT
    return value.__func__ if type(value) in (classmethod, staticmethod) else value


def root_named(name: str) -> Root | None:
    if name in roots or not name.startswith(EVERYWHERE):
        return roots.get(name)
    # Its last word counts the runs of that cell, which no other process knows.
    same_cell = (root for key, root in roots.items() if key.rpartition(" ")[0] == name.rpartition(" ")[0])
    return max(same_cell, key=lambda root: root.time, default=None)


def find(address: Address) -> Any:
    """Return this process's object. The path is followed as it was at import, whatever has been set since."""
    name, path = address
    if path and type(path[0]) is tuple and len(path[0]) == 2:
        value, path = importlib.import_module("logging").getLogger(path[0][1]), path[1:]
    elif not name.startswith(EVERYWHERE):
        value = importlib.import_module(name)
    elif name in failed_roots:
        raise failed_roots[name]
    elif root := root_named(name):
        value = root.places[0].value
    else:
        raise LookupError(f"`{spell(address)}` is made by an %%everywhere cell that has not run here")
    for step in path:
        place = places.get(id(value))
        found = entry(place.baseline, step) if place else ABSENT
        value = entry(contents_of(value), step) if found is ABSENT else found
        if value is ABSENT:
            raise LookupError(f"there is no {spell(address)} here")
    return value
