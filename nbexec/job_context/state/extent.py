"""Works out which packages a job can reach, so that a job of plain Python pays nothing for the others."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterable

from nbexec.job_context.tracking.baseline import Extent
from nbexec.serialization import code, owned
from nbexec.serialization.adapters import library_file
from nbexec.serialization.owned import Origin, package_of
from nbexec.serialization.pickling import Pickler

PLAIN: Extent = frozenset({"builtins"})
_OF_PICKLING = {"", "None", "__main__", "builtins", "nbexec"}
# With one of these, code can import anything.
_NAMES = {"__import__", "__builtins__", "eval", "exec", "get_ipython", "globals"}
_MODULES = {
    "importlib",
    "pickle",
    "_pickle",
    "pkgutil",
    "pydoc",
    "runpy",
    "shelve",
    "sys",
    "timeit",
    "unittest",
}


def packages_in(pickler: Pickler) -> set[str]:
    """Return those of all that it has pickled, or that a function among that imports."""
    modules = {
        *pickler.referred,
        *pickler.imports,
        *(place.root.name for place in pickler.addressed.values()),
    }
    modules.update(cls.__module__ for cls, _, _ in pickler.types.values())
    functions = (each for each in pickler.definitions if type(each) is types.FunctionType)
    if any(not _NAMES.isdisjoint(code.global_names(each.__code__)[0]) for each in functions):
        modules.add("importlib")
    if any(name == "nbexec" or str(name).startswith("nbexec.client.") for name in modules):
        modules.add("pickle")  # it can load other jobs' results, which may be of any library
    return set(map(package_of, modules)) - _OF_PICKLING


def of(packages: Iterable[str], names: Iterable[str], mentions: Callable[[str], bool]) -> Extent:
    """Return the extent of a job that uses these packages, and whose own text reads the globals `names`.

    `mentions(word)` tells whether its code may have that word.
    """
    packages = set(packages)
    if not _NAMES.isdisjoint(names) or not _MODULES.isdisjoint(packages):
        return None
    others = {name for name in packages if name not in sys.stdlib_module_names or may_be_users(name)}
    for name in others:
        ways_out = getattr(library_file(name), "REACHES_OTHERS_BY", None)
        if ways_out is None or (may_be_users(name) and name in sys.modules) or any(map(mentions, ways_out)):
            return None
    return frozenset({"builtins", owned.STANDARD, *others}) if packages else PLAIN


def joined(extents: Iterable[Extent]) -> Extent:
    whole = PLAIN
    for each in extents:
        whole = None if whole is None or each is None else whole | each
    return whole


def may_be_users(package: str) -> bool:
    """Tell whether a package may be the user's own, as any may that has not been imported here."""
    root = owned.roots.get(package)
    if root or package.startswith(owned.EVERYWHERE):
        return not root or root.origin is Origin.USER
    return package not in sys.stdlib_module_names and package not in sys.modules
