"""What nbexec asks of a type. `adapters.adapter_of` finds the Adapter that answers for each."""

from __future__ import annotations

import enum
import gc
import importlib
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbexec.serialization import owned
from nbexec.serialization.buffers import Sink
from nbexec.system import private_names

ATOMS = owned.ATOMS
NAN_HOMES = ("math", "numpy")  # their `nan` is stored as its position here, a persistent id
FOLLOWS = b"+"  # stands before a pickle that completes the one before it: see `left_out.py`
FAULTS = (Exception, SystemExit)  # what a value's own pickling code may raise


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # never changes, or is the same thing in every process
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    HOLDER = enum.auto()  # never changes, but holds other values: a tuple, a bound method
    DATA = enum.auto()  # is expected to change only where code visibly writes to it: a list, an array
    OBJECT = enum.auto()  # may change whenever it is used


class Snapshot(NamedTuple):
    """One object's state. It is unchanged if the items are the same objects and the digests are equal."""

    items: Sequence[Any] = ()
    made: Any = None  # a digest of what the object would be made from, if it is compared by its pickle
    filled: Any = None  # a digest of the rest of that pickle
    met: Sequence[Any] = ()  # the paired objects that those digests stopped at; the first `in_args` in `made`
    in_args: int = 0
    attributes: Mapping[str, Any] | None = None


class Comparison(NamedTuple):
    """What comparing an object with its snapshot has found."""

    reduce: Callable[[Any], Any]  # gives the parts that the object pickles as
    same_arguments: bool  # it would be made from the same arguments as before
    removed: tuple[str, ...]  # the attributes that it has lost
    moved: bool  # its `place` differs
    rebound: tuple[str, ...]  # the attributes that are new, or are other objects now
    sink: Sink  # of the pickler that compares


class Adapter:
    """How to find, compare, pickle and patch the values of one family of types."""

    kind = Kind.OBJECT
    has_memory = False  # it is an array, which may share its elements with others
    holds_only_data = False  # whatever objects it is built of, they change only when it is written to
    is_random_generator = False
    cleans_up = False  # dropping it removes something, although it has no `__del__`
    is_parameter = False  # others hold the very object, as an optimizer does, so it must not be replaced

    def __init__(self, kind: Kind | None = None, reducer: Callable[[Any], Any] | None = None) -> None:
        self.kind, self._reducer = kind or self.kind, reducer
        self.can_change = self.kind not in (Kind.CONSTANT, Kind.HOLDER)

    def children(self, value: Any) -> Iterable[Any]:
        return gc.get_referents(value)

    def is_data(self, value: Any) -> bool:
        return self.kind is not Kind.OBJECT

    def leaves_children_behind(self, value: Any) -> bool:
        """Tell whether a copy of it lacks some of its `children`."""
        return False

    def size(self, value: Any) -> int:
        """Return about how many bytes it takes without its `children`."""
        if self.has_memory or self.holds_only_data:
            return int(getattr(value, "nbytes", 0))
        return sys.getsizeof(value) if type(value).__module__ == "builtins" else 0

    def reduce(self, value: Any, sink: Sink, bases: Any) -> Any:
        """Return what `__reduce__` should, or None to leave that to the value.

        Raw memory goes to `sink`. A view of an array in `bases`, a `Memory` or None, may go as a view.
        """
        return self._reducer and self._reducer(value)

    def caveat(self, value: Any, calls: Container[str], *, is_sent: bool) -> str:
        """Say what a cell that makes these calls will miss in a copy of the value, to follow its name.

        Unless the value `is_sent` to the cell's job, it may itself be a copy that came from one.
        """
        return ""

    def left_in_job(self, value: Any) -> str:
        """Say what the notebook will miss of a value as a job has left it, to follow its name."""
        return ""

    def snapshot(self, value: Any) -> Snapshot | None:
        """Return the value's state, or None to have it compared by its pickle."""
        return None

    def attributes(self, value: Any) -> dict[str, Any]:
        return dict(owned.namespace_of(value) or {})

    def place(self, value: Any) -> Any:
        """Return something that differs once the value has been resized, or pointed at other memory."""
        return None

    def memory(self, value: Any, *, lasting: bool = False) -> Any:
        """Return its elements as a NumPy view. Unless `lasting`, that holds only until user code runs.

        For elements on a GPU, return a `RawMemory`, or with `lasting` a copy.
        """
        return None

    def base(self, value: Any) -> Any:
        """Return the array that it is a view of, or None."""
        return None

    def patch(self, value: Any, change: Comparison) -> tuple[str, Any] | None:
        """Return a stored word and content with which `apply` makes a twin like this value, if it can."""
        return None

    def is_assembled(self, value: Any, sink: Sink) -> bool:
        """Tell whether loading it makes a new handle, and ties that to the handles of its parts.

        Such objects cannot be patched, and a new one cannot be made of parts that an old one has.
        """
        return False

    def apply(self, target: Any, how: str, content: Any) -> None:
        raise TypeError(f"a {type_name(target)} cannot be updated in place")

    def is_up_to_date(self, target: Any, content: Any) -> bool:
        """Tell whether a patch comes only from a library's own rearranging, and would change no value."""
        return False


class Deferred:
    """Pickles as whatever `reduce(sink, bases)` returns. A patch holds an array's elements this way."""

    def __init__(self, reduce: Callable[[Sink, Any], Any]) -> None:
        self.reduce = reduce


def is_an_id(value: Any) -> bool:
    """Tell whether a number is the address of something in this process, such as an object or a thread."""
    return type(value) is int and 1 << 32 < value < 1 << 56 and private_names.is_mapped(value)


def flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def nan_of(position: int) -> float:
    try:
        return importlib.import_module(NAN_HOMES[position]).nan
    except ImportError:
        return float("nan")


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def type_name(value: Any) -> str:
    cls = type(value)
    plain = cls.__module__ in ("builtins", "__main__")
    return cls.__qualname__ if plain else f"{cls.__module__}.{cls.__qualname__}"


# State that belongs to a process. A copy would repeat random numbers, or take settings that nothing reads.
_SHARED = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
    ("os", "environ"),
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("sys", "stdin"),
    ("sys", "__stdout__"),
    ("sys", "__stderr__"),
    ("matplotlib", "rcParams"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "KW_ONLY"),
    ("dataclasses", "_HAS_DEFAULT_FACTORY"),
    ("dataclasses", "_EMPTY_METADATA"),
)


def shared_objects() -> dict[int, tuple[str, str]]:
    found: dict[int, tuple[str, str]] = {}
    for module, attribute in _SHARED:
        value = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if value is not None:
            found.setdefault(id(value), (module, attribute))
    return found
