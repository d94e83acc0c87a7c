"""Decides whether a change to a module travels.

In the user's modules every change does. In a library, what the user has set does, and what the library has
built for itself does not. That is judged by what the new value is, and by who can reach its name:

    the value                           travels
    is the user's code or variable      unless it is in a table that the library fills for itself
    is plain data                       unless the library fills it in for itself, or no user can add it
    holds objects of a library's        only if users can reach it, by a public name or through a setter
"""

from __future__ import annotations

import contextvars
import enum
import functools
import importlib.machinery
import re
import sys
import threading
import types
from typing import Any

from nbexec.job_context.state import setters
from nbexec.job_context.tracking import origins, walking
from nbexec.job_context.tracking.differences import EXTEND, Difference
from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization import owned
from nbexec.serialization.adapters import is_scratch_name, library_file
from nbexec.serialization.dumping import in_memory
from nbexec.serialization.kinds import ATOMS, FAULTS
from nbexec.serialization.left_out import near_parts, points_into_process
from nbexec.serialization.owned import ABSENT, ENTRY, ITEMS, Origin, Place, package_of
from nbexec.serialization.references import Refer

# What belongs to the process, or travels as a setting. A library's file may list its own.
_NOT_CARRIED = re.compile(
    r"sys\.(?!argv|tracebacklimit)|builtins\.(_+|display|get_ipython|input|exit|quit|open)$|getpass\."
    r"|(os|posix)\.environ|copyreg\._|tempfile\._|mimetypes\.|warnings\.(filters|_)|asyncio\.(.*\.)?(Task|Future)$"
    r"|(cython_runtime|jaxlib|llvmlite|triton|grpc|multiprocess|loky|joblib\.externals|optree\.registry)\."
)
_OF_THE_PROCESS = frozenset(
    """
    _thread threading multiprocessing concurrent asyncio _asyncio queue _queue _socket _ssl subprocess _ctypes
    ctypes mmap select selectors
    """.split()  # noqa: SIM905
)
_OF_EACH_PROCESS = re.compile(r"tempfile\.tempdir")  # unless a cell assigns it


class Content(enum.IntEnum):
    """What a changed value holds. Each stands for those before it too."""

    PLAIN = 0  # data, and what goes by its name or its address
    BUILT = 1  # objects of a library's
    LIVE = 2  # such objects with a lock or a handle, as a connection has
    USERS = 3  # the user's code or objects


def is_assigned(change: Difference) -> bool:
    return type(change.step) is str and (id(change.place.value), change.step) in tracker.sent.assigned


def is_users(change: Difference) -> bool:
    return change.place.root.origin is Origin.USER


def adder_of(address: owned.Address) -> Any:
    """Return the function through which entries are added to this dict, if its library needs one."""
    registries = getattr(library_file(package_of(address[0])), "REGISTRIES", None)
    return registries and registries.get(owned.spell(address))


def home_of(value: Any) -> Any:
    """Return the name of the module whose code a function, a class or an object runs."""
    value = value.func if type(value) is functools.partial else value
    if type(value) in (types.MethodType, classmethod, staticmethod):
        value = value.__self__ if type(value) is types.MethodType else value.__func__
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__")
    return (value if issubclass(type(value), type) else type(value)).__module__


def is_machinery(value: Any) -> bool:
    return value is not ABSENT and home_of(value) != "__main__" and origins.is_machinery(home_of(value))


# What is no change of anyone's


def is_incidental(change: Difference) -> bool:
    """Tell whether Python, nbexec or a library's own workings have made it, in any module."""
    step, value = change.step, change.value
    if step in owned.PYTHONS_OWN or (step == "__getattr__" and package_of(home_of(value)) == "nbexec"):
        return True
    if type(step) is str and not change.place.parent and is_scratch_name(step):
        return True
    if issubclass(type(value), types.ModuleType):
        return bool(owned.namespace_of(value).get("__name__") == f"{change.place.root.name}.{step}")
    return not is_assigned(change) and _is_self_made(change)


def _is_self_made(change: Difference) -> bool:
    """Tell whether it is in, or puts on a class, an object that its library completes in each process."""
    classes = [type(change.value)] if issubclass(type(change.place.value), type) else []
    for cls in (*classes, *(type(at.value) for at in change.place.lineage())):
        pattern = getattr(library_file(package_of(cls.__module__)), "SELF_MADE", None)
        if pattern and re.match(pattern, f"{cls.__module__}.{cls.__name__}"):
            return not owned.is_users(cls.__module__)
    return False


# In the user's modules


def handle_around(change: Difference) -> Place | None:
    """Return the writer, client or thread whose insides these are, if they belong to one process."""
    threads = threading.enumerate()
    parts = [each for thread in threads for each in (thread, *vars(thread).values())]
    parts += [each for part in parts if type(part) is tuple for each in part]
    parts += [each.__self__ for each in parts if type(each) is types.MethodType]
    worked_on = set(map(id, parts))
    holders = [at for at in change.place.lineage() if at.parent and is_a_librarys(at)]
    if busy := [at for at in holders if id(at.value) in worked_on]:
        return busy[-1]
    nearest = next(at for at in change.place.lineage() if type(at.value) not in owned.CONTAINERS)
    if nearest not in holders or nearest.is_leaf or is_per_thread(nearest) or _can_be_pickled(nearest):
        return None
    is_option = change.place is nearest and type(change.old) in ATOMS and type(change.value) in ATOMS
    return None if is_option and is_public_step(change.step) and not is_standard(nearest.value) else nearest


def is_a_librarys(place: Place) -> bool:
    cls = type(place.value)
    is_plain = cls.__module__ in ("builtins", "types", "collections") or issubclass(cls, type)
    return issubclass(cls, threading.Thread) or not (is_plain or owned.is_users(cls.__module__))


def is_standard(value: Any) -> bool:
    module = type(value).__module__
    return package_of(module) in sys.stdlib_module_names and not owned.is_users(module)


@functools.lru_cache(maxsize=1024)
def _can_be_pickled(place: Place) -> bool:
    try:
        in_memory(place.value, Refer.NEVER)
    except FAULTS:
        return False
    return True


# In a library


def _runs_the_process(value: Any) -> bool:
    """Tell whether it is a thread, a lock, a pool or the like, of any library that builds on Python's own."""
    return any(package_of(base.__module__) in _OF_THE_PROCESS for base in type(value).__mro__)


def _is_compiled(place: Place) -> bool:
    loader = None if place.parent else owned.namespace_of(place.value).get("__loader__")
    return isinstance(loader, importlib.machinery.ExtensionFileLoader)


def is_public_step(step: Any) -> bool:
    return type(step) is not str or step[:1] != "_"


class InLibrary:
    """Who can reach one change in a library, and so whether it travels."""

    def __init__(self, change: Difference) -> None:
        self._change, place = change, change.place
        self.is_public = all(map(is_public_step, (*place.root.name.split("."), *place.path, change.step)))
        is_variable = type(change.value) is contextvars.ContextVar  # which only ever holds a setting
        self._is_declared = is_assigned(change) or is_variable or bool(adder_of(place.address))
        self._is_attribute = type(change.step) is str

    @functools.cached_property
    def _stores(self) -> list[setters.Store]:
        found = setters.stores_to(self._change.place, self._change.step)
        return [each for each in found if each.could_give(self._change.value)]

    @property
    def has_setter(self) -> bool:
        return self._is_declared or any(each.is_setter for each in self._stores)

    @property
    def is_offered(self) -> bool:
        """Tell whether the library's users are meant to make such a change."""
        return self.is_public or self.has_setter

    @functools.cached_property
    def is_filled(self) -> bool:
        """Tell whether the library fills this in when it finds nothing there, or what this lies in."""
        return not self._is_declared and (self._is_automatic or any(each.is_filler for each in self._stores))

    @functools.cached_property
    def _is_automatic(self) -> bool:
        """Tell whether a property has kept its result, or the library has put its own code there."""
        change = self._change
        if self._is_attribute and change.old is ABSENT and change.sets:
            descriptors = (vars(base).get(str(change.step)) for base in type(change.place.value).__mro__)
            if any(hasattr(each, "__get__") and not callable(each) for each in descriptors):
                return True
        return self._is_own_code()

    @property
    def is_cache_entry(self) -> bool:
        return not self._is_attribute and self.is_filled and not self.has_setter

    def _is_own_code(self) -> bool:
        """Tell whether it has imported or wrapped its own code, as it does on first use in each process."""
        change, value = self._change, self._change.value
        if not self._is_attribute or (change.place.parent and not issubclass(type(change.place.value), type)):
            return False  # an instance, such as a config, may be given any callable
        if issubclass(type(value), types.ModuleType):
            return change.old is ABSENT or change.old is None
        value = value.fget if type(value) is property else value
        if package_of(home_of(value)) != package_of(change.place.root.name):
            return False
        is_wrapper = bool(getattr(getattr(value, "__func__", value), "__closure__", None))
        is_made = is_wrapper or getattr(value, "__name__", None) == change.step
        is_added = change.old is ABSENT and change.place.root.origin is Origin.INSTALLED and callable(value)
        return (is_made or is_added) and not any(each.is_setter for each in self._stores)

    def is_never_carried(self) -> bool:
        change, label = self._change, str(self._change)
        if adder_of(change.place.address):
            return False
        of_library = getattr(library_file(package_of(change.place.root.name)), "NOT_CARRIED", None)
        if _NOT_CARRIED.match(label) or (of_library and re.match(of_library, label)):
            return True
        if self._is_declared:
            return False
        if type(change.step) is tuple and points_into_process(change.step[0]):
            return True
        if any(map(_runs_the_process, near_parts(change.value, 2))):
            return True
        if self._is_attribute and str(change.step)[:2] == "__" and not callable(change.value):
            return str(change.step)[-2:] == "__" and change.step not in ("__defaults__", "__kwdefaults__")
        return bool(_OF_EACH_PROCESS.match(label)) or is_machinery(
            change.value if change.sets else change.old
        )

    def travels(self, content: Content) -> bool:
        change = self._change
        if self._is_declared:
            return True
        if content is Content.USERS:
            return not self.is_cache_entry
        if change.place.root.is_shallow and not self.is_public:
            return False
        if content is Content.BUILT and self._is_named_entry and not self._stores:
            return True
        if content is not Content.PLAIN:
            return self.is_offered and not (
                self.is_filled and (content is Content.LIVE or self._is_automatic)
            )
        if self.is_filled:
            is_flag = all(each.is_constant for each in self._stores if each.is_filler)
            return not self._is_automatic and (self.has_setter or (self.is_public and not is_flag))
        if self.is_offered or change.how in (EXTEND, ITEMS):
            return not isinstance(change.place.value, set) or self.is_public or self._is_attribute
        if change.old is not ABSENT and change.sets:
            if type(change.value) is bool and _is_compiled(change.place):
                return False  # such a flag tells what compiled code has set up
            is_told = any(each.follows_others for each in self._stores)
            return is_told or not self._is_attribute or not setters.stores_to(change.place, change.step)
        return is_per_thread(change.place) or self._is_named_entry

    @property
    def _is_named_entry(self) -> bool:
        step = self._change.step
        return type(step) is tuple and type(step[0]) is str and isinstance(self._change.place.value, dict)

    def is_setting(self) -> bool:
        """Tell whether the user means it. A count, or a private table's new entry, may be bookkeeping."""
        change = self._change
        if is_per_thread(change.place) and change.old is ABSENT and change.value is None:
            return False
        is_set = change.sets and (change.old is not ABSENT or is_per_thread(change.place))
        return self.is_offered or (is_set and not self.is_count)

    @property
    def is_count(self) -> bool:
        return self._is_attribute and type(self._change.value) is type(self._change.old) is int

    def is_worth_a_word(self) -> bool:
        """Tell whether the user should hear that this change cannot be carried."""
        change, place = self._change, self._change.place
        if self.is_filled:
            return False
        is_addition = self._is_attribute and change.old is ABSENT
        is_inner = place.depth > 1 or (place.depth and place.baseline[0] is not None)
        if is_addition or (is_inner and not issubclass(type(place.value), type)):
            return self.has_setter and (self._is_attribute or type(place.step) is str)
        return self.is_offered


def is_an_option(change: Difference) -> bool:
    """Tell whether it surely alters what other code gets, so that a cell which missed it must be told."""
    access, values = InLibrary(change), (change.old, change.value)
    if is_users(change):
        return access.is_offered and not access.is_filled
    is_scalar = all(type(each) in ATOMS or isinstance(each, enum.Enum) for each in values)
    return change.how == ENTRY and is_scalar and (access.has_setter if access.is_count else access.is_offered)


def is_per_thread(place: Place) -> bool:
    return issubclass(type(place.value), walking.PER_THREAD)
