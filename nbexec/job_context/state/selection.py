"""Chooses the changes that travel. What belongs to the process stays: caches, handles and one-time set-up."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from nbexec.job_context.state import first_use, writing
from nbexec.job_context.state.baseline import MACHINERY, package_of
from nbexec.job_context.state.differences import DELETE, EXTEND, ITEMS, SET, Difference
from nbexec.serialization import owned
from nbexec.serialization.adapters import kind_of, library_file
from nbexec.serialization.buffers import MemoryBlobs
from nbexec.serialization.kinds import ATOMS, FAULTS, Kind, type_name
from nbexec.serialization.owned import ABSENT, Origin, Place
from nbexec.serialization.pickling import Dump, main_namespace
from nbexec.serialization.references import Refer

_PROCESS_TYPES = frozenset(
    [
        "_thread",
        "threading",
        "multiprocessing",
        "concurrent",
        "asyncio",
        "_asyncio",
        "queue",
        "_queue",
        "socket",
        "ssl",
        "subprocess",
        "ctypes",
        "_ctypes",
        "weakref",
        "_weakrefset",
        "mmap",
        "select",
        "selectors",
        "_contextvars",
    ]
)
_NOT_CARRIED = re.compile(
    r"sys\.(?!argv|tracebacklimit)|builtins\.(_+|display|get_ipython|input|exit|quit|open)$|getpass\.|os\.environ"
    r"|copyreg\._|tempfile\._|mimetypes\.|.*\.__(warningregistry|builtins|spec|loader|path|cached)__"
)
_CACHE = re.compile(r"cache|memo(?!ry)", re.I)
_LARGEST_PRIVATE = 1 << 20


class Chosen(NamedTuple):
    change: Difference
    ids: set[int]  # of the objects in its value
    holds_notebook_code: bool
    is_setting: bool  # the user means it, so it counts in a cache key, and a clash over it is told


def is_machinery(value: Any) -> bool:
    if type(value) is types.MethodType:
        value = value.__self__
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else type(value).__module__
    return home != "__main__" and value is not ABSENT and package_of(home) in MACHINERY


def _name_of(change: Difference) -> str:
    """Return the attribute that was set, or the one that holds the container."""
    steps = (*change.place.path, change.step)
    return next((step for step in reversed(steps) if type(step) is str), "")


def _homes(place: Place | None, *, of_owner: bool) -> tuple[str, ...]:
    """Return the modules whose code may write there."""
    homes = []
    while place:
        cls = place.value if issubclass(type(place.value), type) else type(place.value)
        homes += [base.__module__ for base in (*cls.__mro__, type(cls)) if base.__module__ in owned.roots]
        homes += [place.root.name] if not place.parent or not of_owner else []
        if not of_owner or cls not in owned.CONTAINERS:
            place = None if homes and set(homes) - {"builtins"} else place.parent
        else:
            place = place.parent
    return tuple(name for name in dict.fromkeys(homes) if name != "builtins")


def _is_in_a_cache(place: Place, *, grows: bool) -> bool:
    at: Place | None = place
    while at and at.parent:
        if type(at.step) is str and not issubclass(type(at.value), type):
            if _CACHE.search(at.step) or _CACHE.search(type(at.value).__name__):
                return True
            looked_up = at.step[:1] == "_" and at.baseline[1] is not None and (grows or at is not place)
            if looked_up and first_use.is_cache(_homes(at.parent, of_owner=True), at.step):
                return True
        at = at.parent
    return False


def _is_code_of(value: Any, change: Difference) -> bool:
    """A lazy import, or a reload, puts a module's own functions and classes in their place."""
    if type(value) in (property, classmethod, staticmethod):
        value = value.fget if type(value) is property else value.__func__
    if issubclass(type(value), types.ModuleType):
        return change.old is ABSENT or change.old is None
    if type(value) is types.FunctionType:
        home, name = value.__globals__.get("__name__"), value.__name__
    elif issubclass(type(value), type):
        home, name = value.__module__, value.__name__
    else:
        return False
    root = change.place.root
    is_lazy = change.old is ABSENT and not change.place.parent and package_of(home) == package_of(root.name)
    return name == change.step and (home == root.name or is_lazy)


def _is_never_carried(change: Difference) -> bool:
    label, value = str(change), change.value
    of_library = getattr(library_file(package_of(change.place.root.name)), "NOT_CARRIED", ())
    if writing.adder_of(change.place.address):
        return False
    if _NOT_CARRIED.match(label) or label.startswith(of_library):
        return True
    if change.how in (EXTEND, ITEMS) and change.place.root.origin is not Origin.USER:
        items = (*change.value[0], *change.value[1]) if change.how == EXTEND else change.value
        return any(package_of(type(each).__module__) in _PROCESS_TYPES for each in items)
    if change.how != SET:
        return is_machinery(change.old) or (change.how == DELETE and _is_code_of(change.old, change))
    if type(change.step) is str and change.step[:2] == "__" and not callable(value):
        return change.step not in ("__defaults__", "__kwdefaults__")
    return (
        is_machinery(value)
        or package_of(type(value).__module__) in _PROCESS_TYPES
        or _is_code_of(value, change)
    )


def _is_first_use(change: Difference) -> bool:
    place, step = change.place, change.step
    if type(step) is not str or change.how != SET:
        return False
    cls = type(place.value)
    if any(type(vars(base).get(step)).__name__.endswith("property") for base in cls.__mro__):
        return change.old is ABSENT  # a property has kept its result
    return first_use.is_set_on_first_use(_homes(place, of_owner=True), step, change.value)


def is_a_cache(change: Difference) -> bool:
    return _is_never_carried(change) or _is_the_librarys_own(change, ())


def _is_the_librarys_own(change: Difference, addressed: Container[int]) -> bool:
    """This is told before the value is looked at."""
    place = change.place
    if writing.adder_of(place.address) or (id(place.value) in addressed and place.baseline[0] is None):
        return False  # the job's inputs hold this very container
    grows = change.step is None or (type(change.step) is not str and ABSENT in (change.old, change.value))
    return not place.is_in_place() or _is_in_a_cache(place, grows=grows) or _is_first_use(change)


def _is_private(change: Difference) -> bool:
    steps = (*change.place.root.name.split("."), *change.place.path, change.step)
    return any(type(step) is str and step[:1] == "_" for step in steps)


def _is_own_wrapper(change: Difference) -> bool:
    """A library wraps its own functions on first use, and does so again in each process."""
    value = change.value
    value = value.__func__ if type(value) in (classmethod, staticmethod) else value
    if type(value) is not types.FunctionType or not (value.__closure__ or hasattr(value, "__wrapped__")):
        return False
    return package_of(value.__globals__.get("__name__")) == change.place.root.package and callable(change.old)


def _needs_a_reason(change: Difference) -> bool:
    """A library adds these for itself. They travel only if the notebook's own code is in them."""
    place, step = change.place, change.step
    if type(step) is str:
        homes = _homes(place, of_owner=True)
        if _is_own_wrapper(change):
            return True
        if step[:1] != "_" or first_use.has_setter(homes, step):
            return False
        if change.old is ABSENT:
            return type(place.value).__module__ not in ("_thread", "_contextvars")
        is_bookkeeping = change.old is None or type(change.value) is type(change.old) is int
        return first_use.has_writer(homes, step) and (is_bookkeeping or not first_use.is_told(homes, step))
    if step is None:
        is_edit = change.how == ITEMS and type(change.old) is list and len(change.old) == len(change.value)
        return _name_of(change)[:1] == "_" and not is_edit
    is_new = ABSENT in (change.old, change.value)
    return (is_new and type(step[0]) is not str) or (isinstance(place.value, set) and _is_private(change))


def _without_machinery(change: Difference) -> Difference | None:
    if change.how == EXTEND:
        front, back = ([each for each in part if not is_machinery(each)] for part in change.value)
        return change._replace(value=(front, back)) if front or back else None
    if change.how == ITEMS and type(change.old) is list:
        return change._replace(value=tuple(each for each in change.value if not is_machinery(each)))
    return change


def _is_the_notebooks(definition: Any) -> bool:
    is_function = type(definition) is types.FunctionType
    return definition.__globals__ is main_namespace() if is_function else definition.__module__ == "__main__"


def _look_into(change: Difference) -> tuple[set[int], bool, bool, int]:
    """Return the ids in it, whether it has the notebook's code or the user's, and its size. Or raise."""
    key = None if type(change.step) is not tuple else change.step[0]
    if type(change.value) in ATOMS and type(key) in ATOMS:
        return set(), False, False, 0
    nowhere = MemoryBlobs([])
    dump = Dump(nowhere, main_namespace(), with_globals=False, refer=Refer.TO_ALL)
    pickler = dump.write((key, None if change.value is ABSENT else change.value), reopens=True).pickler
    of_notebook = any(map(_is_the_notebooks, pickler.definitions))
    homes = (owned.roots.get(name) for name in pickler.referred)
    of_user = any(root and root.origin is Origin.USER for root in homes)
    ids = {key for key, (_, value) in pickler.memo.copy().items() if _can_change(value)}
    dump.finish()
    return ids, of_notebook, of_user, sum(memoryview(piece).nbytes for piece in nowhere.pieces)


def _can_change(value: Any) -> bool:
    return kind_of(type(value)) in (Kind.DATA, Kind.OBJECT) and id(value) not in owned.places


def choose(
    changes: Iterable[Difference], addressed: Container[int] = ()
) -> tuple[list[Chosen], dict[str, str]]:
    """Return what travels, and why each of those that should cannot.

    `addressed` has the ids of the modules' objects that the values which travel refer to.
    """
    chosen: list[Chosen] = []
    failed: list[tuple[Difference, str]] = []
    for change in _candidates(changes, addressed):
        is_users = change.place.root.origin is Origin.USER
        try:
            ids, of_notebook, of_user, size = _look_into(change)
        except FAULTS:
            failed.append(
                (
                    change,
                    f"a {type_name(change.value) if change.how == SET else 'part of it'} cannot be pickled",
                )
            )
            continue
        is_meant = is_users or of_notebook or of_user
        held = id(change.place.value) in addressed
        if (
            is_meant
            or held
            or not (_needs_a_reason(change) or (size > _LARGEST_PRIVATE and _is_private(change)))
        ):
            chosen.append(Chosen(change, ids, of_notebook, is_meant or _is_setting(change)))
    # A flag must not arrive without the connection that it stands for.
    for change, _ in failed:
        if type(change.step) is str:
            together = first_use.set_together(_homes(change.place, of_owner=True), change.step)
            chosen = [
                e for e in chosen if e.change.place is not change.place or e.change.step not in together
            ]
    return chosen, {str(change): kind for change, kind in failed if _is_worth_a_word(change)}


def _candidates(changes: Iterable[Difference], addressed: Container[int]) -> Iterator[Difference]:
    for found in changes:
        try:
            if _is_never_carried(found) or not (change := _without_machinery(found)):
                continue
            if _is_within_a_handle(change.place):
                continue
            if change.place.root.origin is Origin.USER or not _is_the_librarys_own(change, addressed):
                yield change
        except FAULTS:  # an object of some library's answered our look with an error
            continue


def _is_within_a_handle(place: Place) -> bool:
    """What a library's writer or client keeps in its attributes belongs to the process that made it."""
    at: Place | None = place if place.root.origin is Origin.USER else None
    while at and type(at.value) in owned.CONTAINERS:
        at = at.parent
    return bool(at and at.parent and not at.is_leaf and _is_a_handle(at))


@functools.lru_cache(maxsize=1024)
def _is_a_handle(place: Place) -> bool:
    home = owned.roots.get(type(place.value).__module__)
    if (
        issubclass(type(place.value), type)
        or not home
        or home.origin not in (Origin.STANDARD, Origin.INSTALLED)
    ):
        return False
    try:
        Dump(MemoryBlobs([]), main_namespace(), with_globals=False, refer=Refer.NEVER).write(place.value)
    except FAULTS:
        return True
    return False


def _is_setting(change: Difference) -> bool:
    """A count, or an entry that a private table has gained, may be no more than the library's bookkeeping."""
    if not _is_private(change):
        return True
    counts = type(change.value) is int and type(change.old) is int and type(change.step) is str
    if counts:
        return first_use.has_setter(_homes(change.place, of_owner=True), str(change.step))
    is_per_thread = type(change.place.value).__module__ in ("_thread", "_contextvars")
    return change.how == SET and (change.old is not ABSENT or is_per_thread)


def _is_worth_a_word(change: Difference) -> bool:
    if change.place.root.origin is Origin.USER:
        is_own = _is_first_use(change) or _is_in_a_cache(change.place, grows=True)
        return not is_own and (_name_of(change)[:1] != "_" or is_public_or_has_setter(change))
    if not _is_private(change):
        return not _needs_a_reason(change) and not (type(change.step) is str and change.old is ABSENT)
    return is_public_or_has_setter(change)


def is_public_or_has_setter(change: Difference) -> bool:
    if not _is_private(change):
        return True
    return type(change.step) is str and first_use.has_setter(_homes(change.place, of_owner=True), change.step)
