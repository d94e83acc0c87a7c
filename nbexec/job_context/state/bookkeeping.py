"""Tells a change that someone means from what belongs to the process: caches, handles and one-time set-up."""

from __future__ import annotations

import enum
import functools
import re
import types
from typing import Any

from nbexec.job_context.state import first_use, writing
from nbexec.job_context.state.baseline import MACHINERY, package_of
from nbexec.job_context.state.differences import DELETE, EXTEND, ITEMS, SET, Difference
from nbexec.serialization import owned
from nbexec.serialization.adapters import library_file
from nbexec.serialization.dumping import in_memory
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.owned import ABSENT, Origin, Place
from nbexec.serialization.references import Refer

_PROCESS_MODULES = re.compile(
    r"_?(thread(ing)?|multiprocessing|concurrent|asyncio|queue|socket|ssl|subprocess|ctypes|weakref(set)?|mmap"
    r"|select(ors)?)"
)
_PROCESS_TYPES = re.compile(r"(Lock|Pool|Executor|Thread|Semaphore)$|^Token$")
_NOT_CARRIED = re.compile(
    r"sys\.(?!argv|tracebacklimit)|builtins\.(_+|display|get_ipython|input|exit|quit|open)$|getpass\."
    r"|(os|posix)\.environ|copyreg\._|tempfile\._|mimetypes\."
    r"|(jaxlib|llvmlite|triton|grpc|mpi4py|multiprocess|loky|joblib\.externals|optree\.registry)\."
    r"|.*\.__(warningregistry|builtins|spec|loader|path|cached)__"
)
_CACHE = re.compile(r"cache|memo(?!ry)", re.I)
#: The attributes that a cell's text assigns, each after its owner's id. A change to one is surely meant.
assigned: set[tuple[int, str]] = set()


def is_assigned(change: Difference) -> bool:
    return type(change.step) is str and (id(change.place.value), change.step) in assigned


def is_users(change: Difference) -> bool:
    return change.place.root.origin is Origin.USER


def is_machinery(value: Any) -> bool:
    if type(value) is types.MethodType:
        value = value.__self__
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else type(value).__module__
    return home != "__main__" and value is not ABSENT and package_of(home) in MACHINERY


def _is_of_the_process(value: Any) -> bool:
    cls = type(value)
    is_standard = _PROCESS_MODULES.fullmatch(package_of(cls.__module__))
    return bool(is_standard or (cls.__module__ != "__main__" and _PROCESS_TYPES.search(cls.__name__)))


def _is_per_thread(place: Place) -> bool:
    return type(place.value).__module__ in ("_thread", "_contextvars")


def is_private(change: Difference) -> bool:
    steps = (*change.place.root.name.split("."), *change.place.path, change.step)
    return any(type(step) is str and step[:1] == "_" for step in steps)


def homes_of(place: Place | None) -> tuple[str, ...]:
    """Return the modules whose code may write to this object, or to the one that holds this container."""
    while place and place.parent and type(place.value) in owned.CONTAINERS:
        place = place.parent
    if place is None:
        return ()
    cls = place.value if issubclass(type(place.value), type) else type(place.value)
    homes = [*(base.__module__ for base in (*cls.__mro__, type(cls))), place.root.name]
    return tuple(name for name in dict.fromkeys(homes) if name in owned.roots and name != "builtins")


def _attribute_of(change: Difference) -> tuple[tuple[str, ...], str]:
    """Return the attribute that was set or that holds the container, with the modules that may use it."""
    place, step = change.place, change.step
    while type(step) is not str and place.parent:
        place, step = place.parent, place.step
    return homes_of(place), step if type(step) is str else ""


def has_setter(change: Difference) -> bool:
    """Tell whether the module offers a function to make such a change."""
    if is_assigned(change):
        return True
    offers = first_use.has_setter if type(change.step) is str else first_use.has_adder
    return offers(*_attribute_of(change))


def is_named_a_cache(place: Place) -> bool:
    if type(place.step) is not str or issubclass(type(place.value), type):
        return False
    return bool(_CACHE.search(place.step) or _CACHE.search(type(place.value).__name__))


def _is_in_a_cache(place: Place, *, grows: bool) -> bool:
    at = place
    while at.parent:
        if is_named_a_cache(at):
            return True
        if type(at.step) is str and at.step[:1] == "_" and at.baseline[1] is not None:
            homes, may_grow = homes_of(at.parent), grows or at is not place
            if may_grow and first_use.is_cache(homes, at.step) and not first_use.has_adder(homes, at.step):
                return True
        at = at.parent
    return False


def _is_code_of(value: Any, change: Difference) -> bool:
    """Tell whether it is the module's own code, as a lazy import or a reload puts in its place."""
    if type(value) in (property, classmethod, staticmethod):
        value = value.fget if type(value) is property else value.__func__
    if issubclass(type(value), types.ModuleType):
        is_import = owned.namespace_of(value).get("__name__") == f"{change.place.root.name}.{change.step}"
        return is_import or change.old is ABSENT or change.old is None
    if type(value) is types.FunctionType:
        home, name = value.__globals__.get("__name__"), value.__name__
    elif issubclass(type(value), type):
        home, name = value.__module__, value.__name__
    else:
        return False
    root = change.place.root
    is_lazy = change.old is ABSENT and not change.place.parent and package_of(home) == package_of(root.name)
    return name == change.step and (home == root.name or is_lazy)


def is_never_carried(change: Difference) -> bool:
    label, value = str(change), change.value
    if writing.adder_of(change.place.address):
        return False
    of_library = getattr(library_file(package_of(change.place.root.name)), "NOT_CARRIED", None)
    if (
        _NOT_CARRIED.match(label)
        or (of_library and re.match(of_library, label))
        or _is_within_a_handle(change.place)
        or _is_self_made(change)
    ):
        return True
    if change.how in (EXTEND, ITEMS) and not is_users(change):
        return any(map(_is_of_the_process, (*value[0], *value[1]) if change.how == EXTEND else value))
    if change.how != SET:
        return is_machinery(change.old) or (change.how == DELETE and _is_code_of(change.old, change))
    if type(change.step) is str and change.step[:2] == change.step[-2:] == "__" and not callable(value):
        return change.step not in ("__defaults__", "__kwdefaults__")
    return is_machinery(value) or _is_of_the_process(value) or _is_code_of(value, change)


def _is_self_made(change: Difference) -> bool:
    """Tell whether it is in, or puts on a class, an object that its library completes in each process."""
    classes = [type(change.value)] if isinstance(change.place.value, type) else []
    at: Place | None = change.place
    while at:
        classes.append(type(at.value))
        at = at.parent
    for cls in classes:
        pattern = getattr(library_file(package_of(cls.__module__)), "SELF_MADE", None)
        if pattern and re.match(pattern, f"{cls.__module__}.{cls.__name__}"):
            return not is_assigned(change)
    return False


def _is_within_a_handle(place: Place) -> bool:
    """Tell whether it is in a library's writer or client, whose attributes belong to one process."""
    at: Place | None = place if place.root.origin is Origin.USER else None
    while at and type(at.value) in owned.CONTAINERS:
        at = at.parent
    return bool(at and at.parent and not at.is_leaf and _is_a_handle(at))


@functools.lru_cache(maxsize=1024)
def _is_a_handle(place: Place) -> bool:
    home = owned.roots.get(type(place.value).__module__)
    if issubclass(type(place.value), type) or not home or home.origin is Origin.USER:
        return False
    try:
        in_memory(place.value, Refer.NEVER)
    except FAULTS:
        return home.origin is not Origin.BUILTINS
    return False


def _is_first_use(change: Difference) -> bool:
    place, step = change.place, change.step
    if type(step) is not str or change.how != SET:
        return False
    if any(type(vars(base).get(step)).__name__.endswith("property") for base in type(place.value).__mro__):
        return change.old is ABSENT  # a property has kept its result
    return first_use.is_set_on_first_use(homes_of(place), step, change.value)


def is_cached(change: Difference) -> bool:
    """Tell whether the module has only kept something that it would work out again."""
    place = change.place
    if writing.adder_of(place.address) or is_assigned(change):
        return False
    if type(change.step) is str and change.step[:1] == "_" and change.step.lower().endswith("cache"):
        return not is_users(change) or change.old is None
    grows = change.step is None or (
        type(change.step) is not str and (change.old is ABSENT or change.value is ABSENT)
    )
    return _is_in_a_cache(place, grows=grows) or _is_first_use(change)


def _is_own_wrapper(change: Difference) -> bool:
    """Tell whether a library has wrapped its own function, as it does on first use in each process."""
    if change.place.parent and not issubclass(type(change.place.value), type):
        return False  # an instance, such as a config, may be given any callable
    value = change.value
    value = value.__func__ if type(value) in (classmethod, staticmethod) else value
    is_function = type(value) is types.FunctionType
    home = value.__globals__.get("__name__") if is_function else type(value).__module__
    is_made = change.old is ABSENT or (is_function and (value.__closure__ or "__wrapped__" in vars(value)))
    return callable(value) and bool(is_made) and package_of(home) == change.place.root.package


def needs_a_reason(change: Difference) -> bool:
    """Tell whether a library makes this change for itself. It travels only with the user's code in it."""
    place, step = change.place, change.step
    homes = homes_of(place)
    if type(step) is str and _is_own_wrapper(change) and not has_setter(change):
        return True
    if isinstance(place.value, set) and type(step) is not str:  # mostly of what has been done already
        return is_private(change)
    if step is None or has_setter(change):
        return False
    if type(step) is not str:
        is_new = change.old is ABSENT or change.value is ABSENT
        return is_new and type(step[0]) is not str and is_private(change)
    if step[:1] != "_":
        return False
    if change.old is ABSENT:
        return not _is_per_thread(place)
    is_count_or_handle = change.old is None or type(change.value) is type(change.old) is int
    return first_use.has_writer(homes, step) and (is_count_or_handle or not first_use.is_told(homes, step))


def is_setting(change: Difference) -> bool:
    """Tell whether the user means it. A count, or a private table's new entry, may be mere bookkeeping."""
    if _is_per_thread(change.place) and change.old is ABSENT and change.value is None:
        return False
    if is_offered(change):
        return True
    is_count = type(change.value) is type(change.old) is int and type(change.step) is str
    return not is_count and change.how == SET and (change.old is not ABSENT or _is_per_thread(change.place))


def is_an_option(change: Difference) -> bool:
    """Tell whether it surely alters what other code gets, so that a cell which missed it must be told."""
    if is_users(change):
        return is_offered(change) and not is_cached(change)
    is_scalar = all(type(each) in ATOMS or isinstance(each, enum.Enum) for each in (change.old, change.value))
    is_count = type(change.value) is type(change.old) is int and not has_setter(change)
    return change.how == SET and is_scalar and not is_count and is_offered(change)


def is_offered(change: Difference) -> bool:
    """Tell whether the module's users are meant to make such a change."""
    return not is_private(change) or has_setter(change)


def is_worth_a_word(change: Difference) -> bool:
    """Tell whether the user should hear that this change cannot be carried."""
    if is_users(change):
        return not is_cached(change) and (_attribute_of(change)[1][:1] != "_" or has_setter(change))
    is_addition = type(change.step) is str and change.old is ABSENT
    is_inner = change.place.depth > 1 or (change.place.depth and change.place.baseline[0] is not None)
    is_inner = is_inner and not issubclass(type(change.place.value), type)
    if is_addition or is_inner:
        return has_setter(change)
    return is_offered(change) and not needs_a_reason(change)
